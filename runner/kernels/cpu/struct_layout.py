"""Checks that ctypes lays each struct out as the compiler did.

The build compiles a C++ expression for each size and offset into the library, and loading compares them.
"""

import ctypes
from collections.abc import Iterable

Structs = Iterable[type[ctypes.Structure]]


class StructLayoutError(Exception):
    """A struct in abi.py differs from its twin in `native/`, so calls would corrupt memory."""


def measures_flag(structs: Structs) -> str:
    """The compiler flag that fills the library's `struct_measures`."""
    return f"-DSTRUCT_MEASURES={','.join(_measures(structs))}"


def check_layout(library: ctypes.CDLL, structs: Structs) -> None:
    """Raises StructLayoutError. The library was built with the `measures_flag` of these structs."""
    expected = _measures(structs)
    compiled = (ctypes.c_size_t * len(expected)).in_dll(library, "struct_measures")
    for (expression, in_python), in_cpp in zip(expected.items(), compiled, strict=True):
        if in_python != in_cpp:
            raise StructLayoutError(f"{expression} is {in_cpp} in the library, but {in_python} in abi.py")


def _measures(structs: Structs) -> dict[str, int]:
    """C++ expressions, and what ctypes makes of each."""
    measures = {}
    for struct in structs:
        name = struct.__name__.removesuffix("Struct")
        for field, *_ in struct._fields_:
            measures[f"offsetof({name}, {field})"] = getattr(struct, field).offset
            measures[f"sizeof({name}::{field})"] = getattr(struct, field).size
        measures[f"sizeof({name})"] = ctypes.sizeof(struct)
    return measures
