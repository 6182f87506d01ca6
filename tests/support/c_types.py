"""Types as a C compiler lays them out, read from its debug information, in a form that ctypes' can be compared with."""

import ctypes
import re
import struct
import subprocess
from typing import NamedTuple

from elftools.elf.elffile import ELFFile

_ALIASES = ("DW_TAG_typedef", "DW_TAG_const_type", "DW_TAG_volatile_type")
_RECORDS = ("DW_TAG_structure_type", "DW_TAG_union_type")
_FLOAT_ENCODING = 4  # DW_ATE_float


class Scalar(NamedTuple):
    """One number, pointer or string within a type."""

    offset: int
    size: int
    is_float: bool = False


class Compiled:
    """A C file, built as a library. `named` has its typedefs, functions and variables, and `enums` its enumerators."""

    def __init__(self, source, output, *flags):
        debug = ["-g", "-fno-eliminate-unused-debug-types"]
        subprocess.run(["cc", *debug, "-w", "-shared", "-fPIC", *flags, "-o", output, source], check=True)
        self.path, self.named, self.enums = output, {}, {}
        with output.open("rb") as file:
            unit = next(ELFFile(file).get_dwarf_info().iter_CUs())
        for entry in unit.get_top_DIE().iter_children():
            if entry.tag == "DW_TAG_enumeration_type":
                self.enums |= {name_of(each): _value(each, "const_value") for each in entry.iter_children()}
            elif entry.tag in ("DW_TAG_typedef", "DW_TAG_subprogram", "DW_TAG_variable"):
                self.named[name_of(entry)] = entry


def _value(entry, attribute, default=None):
    found = entry.attributes.get(f"DW_AT_{attribute}")
    return default if found is None else found.value


def name_of(entry):
    return _value(entry, "name", b"").decode()


def type_of(entry):
    """The type that an entry has or points to, without typedefs and qualifiers. None is void."""
    while "DW_AT_type" in entry.attributes:
        entry = entry.get_DIE_from_attribute("DW_AT_type")
        if entry.tag not in _ALIASES:
            return entry
    return None


def parameters(function):
    return [type_of(each) for each in function.iter_children() if each.tag == "DW_TAG_formal_parameter"]


def pointee(c_type):
    return type_of(c_type) if c_type.tag == "DW_TAG_pointer_type" else None


def is_record(c_type):
    return c_type is not None and c_type.tag in _RECORDS


def size_of(c_type):
    """None for void, an opaque struct, and a struct that ends in an array of no stated length."""
    if c_type is None:
        return None
    if c_type.tag == "DW_TAG_array_type":
        return (length := _length(c_type)) and length * size_of(type_of(c_type))
    if is_record(c_type) and any(size_of(type_of(member)) is None for member in c_type.iter_children()):
        return None
    return _value(c_type, "byte_size")


def _length(array):
    length = 1
    for dimension in array.iter_children():
        if (last := _value(dimension, "upper_bound")) is None:
            return None
        length *= last + 1
    return length


def offsets(record):
    return {name_of(member): _value(member, "data_member_location", 0) for member in record.iter_children()}


def scalars(c_type, at=0):
    """A union contributes those of all its members."""
    if is_record(c_type):
        members = ((type_of(each), _value(each, "data_member_location", 0)) for each in c_type.iter_children())
        return {scalar for member, offset in members for scalar in scalars(member, at + offset)}
    if c_type.tag == "DW_TAG_array_type" and (step := size_of(type_of(c_type))) > 1:
        return _repeated(scalars(type_of(c_type), at), step, _length(c_type) or 1)
    return {Scalar(at, size_of(c_type), _value(c_type, "encoding") == _FLOAT_ENCODING)}


def _repeated(first, step, count):
    return {scalar._replace(offset=scalar.offset + step * number) for scalar in first for number in range(count)}


def ctypes_scalars(c_type, at=0):
    if issubclass(c_type, ctypes.Structure | ctypes.Union):
        fields = ((member, getattr(c_type, name).offset) for name, member, *_ in c_type._fields_)
        return {scalar for member, offset in fields for scalar in ctypes_scalars(member, at + offset)}
    if issubclass(c_type, ctypes.Array) and (step := ctypes.sizeof(c_type._type_)) > 1:
        return _repeated(ctypes_scalars(c_type._type_, at), step, c_type._length_)
    return {Scalar(at, ctypes.sizeof(c_type), c_type in (ctypes.c_double, ctypes.c_float))}


def format_scalars(layout):
    """Those of a `struct` format, less its padding."""
    found, so_far = set(), ""
    for count, code in re.findall(r"(\d*)(\w)", layout):
        for item in [count + code] if code in "sx" else code * int(count or 1):
            so_far += item
            if code != "x":
                size = struct.calcsize(item)
                found.add(Scalar(struct.calcsize(so_far) - size, size, code in "df"))
    return found
