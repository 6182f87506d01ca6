"""Makes structs of JSON that other programs wrote, forgiving whatever has only one meaning."""

import functools
import math
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

T = TypeVar("T")

_NO_READING = {"", "-", "n/a", "na", "none", "null", "not supported"}  # as nvidia-smi and spreadsheets write it
_STORABLE = range(-(1 << 63), 1 << 64)  # what msgpack holds

_type_info = functools.cache(inspect.type_info)


def convert_leniently(value: Any, kind: type[T]) -> T:
    """Null, NaN, N/A and integers of over 64 bits mean absent, and a number may be a float or a string.

    Anything else is a ValueError.
    """
    try:
        return msgspec.convert(_tidy(value, _type_info(kind)), kind, strict=False)  # type: ignore[arg-type]
    except (msgspec.ValidationError, OverflowError) as error:
        raise ValueError(str(error)) from None


def _tidy(value: Any, wanted: inspect.Type) -> Any:
    match wanted, value:
        case inspect.Metadata(), _:
            return _tidy(value, wanted.type)
        case inspect.UnionType(), _:
            return _tidy(value, next(kind for kind in wanted.types if not isinstance(kind, inspect.NoneType)))
        case inspect.StructType(), dict():
            return _without_nulls({f.encode_name: _tidy(value.get(f.encode_name), f.type) for f in wanted.fields})
        case inspect.DictType(), dict():
            return _without_nulls({_text(key): _tidy(item, wanted.value_type) for key, item in value.items()})
        case inspect.VarTupleType(), list():
            return [tidy for item in value if (tidy := _tidy(item, wanted.item_type)) is not None]
    return _tidy_scalar(value, wanted)


def _tidy_scalar(value: Any, wanted: inspect.Type) -> Any:
    if isinstance(wanted, inspect.StrType):
        return _text(str(value)) if type(value) in (str, int) or _is_finite_float(value) else _unless_nan(value)
    if isinstance(value, str) and isinstance(wanted, inspect.IntType | inspect.FloatType):
        try:
            value = int(value) if value.isdecimal() else float(value)
        except ValueError:
            return None if value.strip(" []").lower() in _NO_READING else value
    if isinstance(wanted, inspect.IntType) and (type(value) is int or _is_finite_float(value)):
        return round(value) if round(value) in _STORABLE else None
    return _unless_nan(value)


def _is_finite_float(value: Any) -> bool:
    return isinstance(value, float) and math.isfinite(value)


def _unless_nan(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _text(text: str) -> str:
    """Half of a surrogate pair could not be stored or sent."""
    return text.encode(errors="replace").decode()


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
