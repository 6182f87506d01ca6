"""Converts JSON that other programs wrote into structs, accepting any deviation whose meaning is unambiguous."""

import functools
import math
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from gpuwatch.decode_errors import describe_error

T = TypeVar("T")

_NO_READING = {"", "-", "n/a", "na", "none", "null", "not supported"}  # as nvidia-smi and spreadsheets write it
_MSGPACK_INTEGERS = range(-(1 << 63), 1 << 64)

_type_info = functools.cache(inspect.type_info)


def convert_leniently(value: Any, kind: type[T]) -> T:
    """Null, NaN, N/A and integers of over 64 bits mean absent, and a number may be a float or a string.

    Anything else is a ValueError.
    """
    try:
        return msgspec.convert(_normalize(value, _type_info(kind)), kind, strict=False)  # type: ignore[arg-type]
    except msgspec.ValidationError as error:
        raise ValueError(describe_error(error, kind)) from None
    except OverflowError:
        raise ValueError("a number is too large") from None


def _normalize(value: Any, wanted: inspect.Type) -> Any:
    match wanted, value:
        case inspect.Metadata(), _:
            return _normalize(value, wanted.type)
        case inspect.UnionType(), _:
            return _normalize(value, next(kind for kind in wanted.types if not isinstance(kind, inspect.NoneType)))
        case inspect.StructType(), dict():
            return _without_nulls({f.encode_name: _normalize(value.get(f.encode_name), f.type) for f in wanted.fields})
        case inspect.DictType(), dict():
            return _without_nulls({_text(key): _normalize(item, wanted.value_type) for key, item in value.items()})
        case inspect.VarTupleType(), list():
            return [normal for item in value if (normal := _normalize(item, wanted.item_type)) is not None]
    return _normalize_scalar(value, wanted)


def _normalize_scalar(value: Any, wanted: inspect.Type) -> Any:
    if isinstance(wanted, inspect.StrType):
        is_text_or_number = type(value) in (str, int) or _is_finite_float(value)
        return _text(str(value)) if is_text_or_number else _unless_nan(value)
    if isinstance(value, str) and isinstance(wanted, inspect.IntType | inspect.FloatType):
        try:
            value = int(value) if value.isdecimal() else float(value)
        except ValueError:
            return None if value.strip(" []").lower() in _NO_READING else value
    if isinstance(wanted, inspect.IntType) and (type(value) is int or _is_finite_float(value)):
        return round(value) if round(value) in _MSGPACK_INTEGERS else None
    return _unless_nan(value)


def _is_finite_float(value: Any) -> bool:
    return isinstance(value, float) and math.isfinite(value)


def _unless_nan(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _text(text: str) -> str:
    """Replaces unpaired surrogates, which cannot be encoded for storing or sending."""
    return text.encode(errors="replace").decode()


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
