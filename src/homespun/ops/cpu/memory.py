"""Reuses the large arrays that every step needs.

Left to itself, the system's allocator hands them back after each step and has them faulted in again, page by
page, or scatters them over a heap that is half as large again as what it holds.
"""

import math
import weakref
from collections import defaultdict

import numpy as np
import torch
from numpy.typing import DTypeLike

_LINE = 64  # bytes in a cache line
_SMALL = 2**16  # bytes below which the allocator does well

# By the size of one row, so that a buffer suits the same role in a batch of another length.
_idle: defaultdict[int, list[memoryview]] = defaultdict(list)


def empty(rows: int, *rest: int, dtype: DTypeLike = np.float32) -> np.ndarray:
    """Like `np.empty`. The memory comes back when the array, and every view or tensor of it, is gone."""
    row_bytes = math.prod(rest) * np.dtype(dtype).itemsize
    size = rows * row_bytes
    if size < _SMALL:
        return np.empty((rows, *rest), dtype)
    idle = _idle[row_bytes]
    try:
        buffer = idle.pop()  # the one last in use, which may still be in the cache
    except IndexError:
        buffer = memoryview(b"")
    if len(buffer) < size:
        block = np.empty(size + _LINE, np.uint8)
        buffer = block[-block.ctypes.data % _LINE :].data
    flat = np.frombuffer(buffer, dtype, rows * math.prod(rest))
    weakref.finalize(flat, idle.append, buffer).atexit = False
    return flat.reshape(rows, *rest)


def release() -> None:
    """Frees what is idle now, and what is in use as soon as its user has done with it."""
    for idle in _idle.values():
        idle.clear()
    _idle.clear()


def as_array(tensor: torch.Tensor) -> np.ndarray:
    return np.ascontiguousarray(tensor.detach().numpy())


NO_VECTOR, NO_MATRIX = np.empty(0, np.float32), np.empty((0, 0), np.float32)  # stand for what is absent
