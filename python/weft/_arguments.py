"""Turning Python's values into the C library's. What C cannot see is checked here."""

from __future__ import annotations

import math
import operator
from array import array
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from weft import _core
from weft._errors import InvalidArgumentError

# A NumPy array or, once weft.torch is imported, a tensor.
Array: TypeAlias = Any
# Address, count and type, as C sees them.
Buffer: TypeAlias = tuple[int, int, int]

BYTES = _core.DTYPES["bytes"]
NO_BUFFER: Buffer = (0, 0, BYTES)

_PARTS_OF_COMPLEX = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}


def element_type(name: str, itemsize: int) -> tuple[int, int]:
    """The C type that carries an element, and how many of it one element takes."""
    if name in _PARTS_OF_COMPLEX:
        return _core.dtype_named(_core.DTYPES[_PARTS_OF_COMPLEX[name]], name), 2
    if name in _core.DTYPES:
        return _core.DTYPES[name], itemsize if name == "bytes" else 1
    return _core.dtype_named(BYTES, name), itemsize


_COMPLEX = {element_type(name, 0)[0] for name in _PARTS_OF_COMPLEX}


def _name_of(dtype: np.dtype[Any]) -> str:
    """The same for equal types, and different for any others."""
    if dtype.subdtype:
        return f"{_name_of(dtype.base)}{list(dtype.shape)}"
    if dtype.fields is None:
        return str(dtype)
    fields = [f"{n!r}: {_name_of(kind)} at {at}" for n, (kind, at, *_) in dtype.fields.items()]
    return f"{{{', '.join(fields)}}} of {dtype.itemsize} bytes"


_numpy_types: dict[np.dtype[Any], tuple[int, int]] = {}


def _describe_ndarray(data: Array, name: str, written: bool) -> tuple[Buffer, int]:
    dtype = data.dtype
    if dtype not in _numpy_types:
        if dtype.hasobject:
            raise InvalidArgumentError(f"{name} holds Python objects, which cannot be sent")
        known_as = "bytes" if dtype.type is np.void and dtype.fields is None else _name_of(dtype)
        _numpy_types[dtype] = element_type(known_as, dtype.itemsize)
    if type(data) is not np.ndarray and np.ma.is_masked(data):
        raise InvalidArgumentError(f"{name} has masked elements, but a mask cannot be sent")
    if not data.flags.c_contiguous:
        raise InvalidArgumentError(f"{name} has strides {data.strides}, but must be contiguous")
    if written and not data.flags.writeable:
        raise InvalidArgumentError(f"{name} is read-only, but the call writes to it")
    code, parts = _numpy_types[dtype]
    return (data.ctypes.data, data.size * parts, code), parts


DESCRIBERS: dict[type, Callable[[Array, str, bool], tuple[Buffer, int]]] = {
    np.ndarray: _describe_ndarray
}


def describe(data: Array, name: str, written: bool) -> tuple[Buffer, int]:
    """The buffer, and how many of its C elements make one of the array's."""
    for kind in type(data).__mro__:
        if kind in DESCRIBERS:
            return DESCRIBERS[kind](data, name, written)
    raise InvalidArgumentError(f"{name} is a {type(data).__name__}, but must be an array")


def storage_of(data: Array) -> object:
    """None unless `data` is a tensor, whose memory `data.data = other` would free during a call."""
    return data.untyped_storage() if hasattr(data, "untyped_storage") else None


def integer(value: Any, name: str, bits: int = 32) -> int:
    """A whole number that fits a signed integer of C's."""
    try:
        number = operator.index(value)
    except TypeError:
        raise InvalidArgumentError(f"{name} is {value!r}, but must be an integer") from None
    if abs(number) >> (bits - 1):
        raise InvalidArgumentError(f"{name} is {number}, which overflows {bits} bits")
    return number


def dimensions(shape: int | Sequence[int]) -> list[int]:
    sizes = [
        integer(n, "a dimension", 64) for n in (shape if isinstance(shape, Sequence) else [shape])
    ]
    if min(sizes, default=0) < 0:
        raise InvalidArgumentError(f"the shape is {shape}, but must not be negative")
    return sizes


def reduction(op: str, parts: int, code: int) -> int:
    if not isinstance(op, str) or op not in _core.OPS:
        raise InvalidArgumentError(f"op is {op!r}, but must be one of {', '.join(_core.OPS)}")
    if parts == 2 and code in _COMPLEX and op not in ("sum", "avg"):
        raise InvalidArgumentError(f"op is {op!r}, but complex numbers allow only sum and avg")
    return _core.OPS[op]


def milliseconds(timeout: float | None) -> int:
    """0 stands for the default, so the shortest timeout is 1."""
    if timeout is None:
        return 0
    if not isinstance(timeout, int | float) or not timeout >= 0:
        raise InvalidArgumentError(f"timeout is {timeout!r}, but must be seconds, 0 or more")
    return max(1, math.ceil(min(timeout, 2.0**52) * 1000))


def _as_list(values: Any, name: str, size: int) -> list[Any]:
    values = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(values, str | dict | set) or not hasattr(values, "__len__"):
        raise InvalidArgumentError(f"{name} is {values!r}, but must be a list of {size} entries")
    if len(values) != size:
        raise InvalidArgumentError(
            f"{name} has {len(values)} entries, but the group has {size} ranks"
        )
    return list(values)


def _count(value: Any, name: str, parts: int) -> int:
    value = value.item() if getattr(value, "ndim", None) == 0 else value
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    number = integer(value, name, 64)
    # A negative count goes to C as it is, to be refused there by its own value.
    return number if number < 0 else integer(number * parts, name, 64)


def counts(values: Any, name: str, size: int, parts: int) -> bytes:
    """A count for each rank, as int64s."""
    row = _as_list(values, name, size)
    if parts != 1 or not all(type(value) is int and abs(value) < 1 << 63 for value in row):
        row = [_count(value, f"{name}[{i}]", parts) for i, value in enumerate(row)]
    return array("q", row).tobytes()


def count_matrix(matrix: Any, size: int, parts: int) -> bytes:
    rows = _as_list(matrix, "the matrix", size)
    return b"".join(counts(row, f"count[{i}]", size, parts) for i, row in enumerate(rows))
