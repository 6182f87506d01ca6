"""Rewrites msgspec's errors for people: which field is wrong, and what it should hold."""

import re
from typing import Any

import msgspec
from msgspec import inspect

from gpuwatch.text import shortened

_PLACE = re.compile(r"(?s)(.*?)(?: - at (?:`key` in )?`\$(.*)`)?")
_STEP = re.compile(r"\.([^.\[]+)|\[[^\]]*\]")
_FIELD = re.compile(r"(?s)Object (missing required|contains unknown) field `(.*)`")
# Any other message comes from one of our own checks, and is already written for people.
_WRONG_VALUE = re.compile(r"Expected `|Invalid (enum )?value|(Number|Integer value) out of range")
_MAX_QUOTED_CHARS = 80


def describe_error(error: Exception, kind: Any, whole: str = "it") -> str:
    """Why decoding or converting to `kind` failed. `whole` names the input, for an error that is about no one field."""
    if isinstance(error, msgspec.ValidationError):
        problem, path = _split(error)
        return describe_mismatch(error, kind, whole) or (f"{path.lstrip('.')}: {problem}" if path else problem)
    if isinstance(error, RecursionError):
        return f"{whole} is nested too deeply"
    if isinstance(error, UnicodeError) or re.search("(?i)utf-?8", str(error)):
        return f"{whole} is not UTF-8"
    if "truncated" in str(error):
        return f"{whole} is empty or cut off"
    if place := re.match(r"(JSON|MessagePack)\b.*\(byte (\d+)\)", str(error)):
        return f"{whole} is not valid {place[1]} near byte {place[2]}"
    return f"{whole} cannot be decoded"


def describe_mismatch(error: Exception, kind: Any, whole: str = "it") -> str | None:
    """A text that starts with the field's name. None if the error is not msgspec's complaint about a field or value."""
    problem, path = _split(error)
    if field := _FIELD.fullmatch(problem):
        name = f"{path}.{shortened(field[2], _MAX_QUOTED_CHARS)}"
        if field[1] == "missing required":
            return f"{name[1:]} is missing; it must be {_expected(_type_at(kind, name))}"
        known = ", ".join(each.encode_name for each in getattr(_type_at(kind, path), "fields", ()))
        return f"{name[1:]} is not a known field; the fields are {known}"
    if _WRONG_VALUE.match(problem):
        return f"{path.lstrip('.') or whole} must be {_expected(_type_at(kind, path))}"
    return None


def _split(error: Exception) -> tuple[str, str]:
    """The problem, and a path such as `.gpus[0].uuid`."""
    parts = _PLACE.fullmatch(str(error))
    return (parts[1], parts[2] or "") if parts else (str(error), "")


def _options(wanted: inspect.Type) -> list[inspect.Type]:
    """The types that a value may have, other than null."""
    match wanted:
        case inspect.Metadata():
            return _options(wanted.type)
        case inspect.UnionType():
            return [option for member in wanted.types for option in _options(member)]
    return [] if isinstance(wanted, inspect.NoneType) else [wanted]


def _type_at(kind: Any, path: str) -> inspect.Type:
    wanted = inspect.type_info(kind)
    for step in _STEP.finditer(path):
        wanted = next(filter(None, (_child(option, step) for option in _options(wanted))), inspect.AnyType())
    options = _options(wanted)
    return options[0] if len(options) == 1 else wanted


def _child(parent: inspect.Type, step: re.Match[str]) -> inspect.Type | None:
    match parent:
        case inspect.StructType() if step[1]:
            return next((field.type for field in parent.fields if field.encode_name == step[1]), None)
        case inspect.StructType() if step[0][1:-1].isdecimal():  # one that is stored as an array
            return next((field.type for field in parent.fields[int(step[0][1:-1]) :]), None)
        case inspect.TupleType() if step[0][1:-1].isdecimal():
            return next(iter(parent.item_types[int(step[0][1:-1]) :]), None)
        case inspect.CollectionType():
            return parent.item_type
        case inspect.DictType():
            return parent.value_type
    return None


def _expected(wanted: inspect.Type) -> str:
    return " or ".join(dict.fromkeys(map(_in_words, _options(wanted)))) or "null"


def _in_words(wanted: inspect.Type) -> str:
    match wanted:
        case inspect.BoolType():
            return "true or false"
        case inspect.IntType() | inspect.FloatType():
            return ("a whole number" if isinstance(wanted, inspect.IntType) else "a number") + _bounds(wanted)
        case inspect.StrType():
            pattern = f" that matches {wanted.pattern}" if wanted.pattern else ""
            return f"text{_length(wanted.min_length, wanted.max_length, 'characters')}{pattern}"
        case inspect.LiteralType():
            return f"one of {', '.join(map(str, wanted.values))}"
        case inspect.CollectionType():
            return f"a list{_length(wanted.min_length, wanted.max_length, 'items')}"
        case inspect.TupleType():
            return f"a list of {len(wanted.item_types)} items"
        case inspect.StructType() if wanted.array_like:
            return "a list"
        case inspect.StructType() | inspect.DictType():
            return "a set of named fields"
    return "a value of another type"


def _bounds(number: inspect.IntType | inspect.FloatType) -> str:
    if number.ge is not None and number.le is not None:
        return f" from {number.ge:.15g} to {number.le:.15g}"
    limits = {"at least": number.ge, "above": number.gt, "at most": number.le, "below": number.lt}
    given = [f"{words} {limit:.15g}" for words, limit in limits.items() if limit is not None]
    return f" that is {' and '.join(given)}" if given else ""


def _length(least: int | None, most: int | None, unit: str) -> str:
    if most is not None:
        return f" of {least} to {most} {unit}" if least else f" of at most {most} {unit}"
    if least:
        return " that is not empty" if least == 1 else f" of at least {least} {unit}"
    return ""
