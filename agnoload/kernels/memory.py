"""Raw addresses, which let one kernel serve every dtype and any number of chunks.

Nothing here checks bounds. Whoever holds an address also holds the buffer that it points into.
"""

import ctypes
import math
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]

# JAX on a CPU reads a buffer in place, without a staging copy, if it is aligned to this.
_ALIGNMENT = 64

# Address a is ADDRESS_SPACE[a - ORIGIN]; a buffer cannot start at the null pointer.
ORIGIN = 1
ADDRESS_SPACE = memoryview((ctypes.c_ubyte * 2**60).from_address(ORIGIN)).cast("B").toreadonly()


def address_of(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


def allocate(shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[Array, Array]:
    """A fresh aligned array, and the same memory as flat bytes for a kernel to fill."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    skip = -ctypes.addressof(ctypes.c_char.from_buffer(raw.data)) % _ALIGNMENT
    return np.ndarray(shape, dtype, raw, skip), raw[skip : skip + size]


def as_indices(values: Any) -> Array:
    """`values` as int64, in the one memory layout that the numba kernels are compiled for."""
    return np.require(values, np.int64, ["C", "W"])
