"""Reuses the large arrays that every step needs.

Left to itself, the system's allocator hands them back after each step and has them faulted in again, page by
page, or scatters them over a heap that is half as large again as what it holds.
"""

import math
import mmap
import weakref
from collections import defaultdict

import numpy as np
import torch
from numpy.typing import DTypeLike

from homespun.machine import trim_heap

_SMALL = 2**16  # bytes below which the allocator does well

# By the size of one row, so that a buffer suits the same role in a batch of another length.
_idle: defaultdict[int, list[mmap.mmap]] = defaultdict(list)


def pages(size: int) -> mmap.mmap:
    """Zeroed memory outside the heap. It counts only once it is touched, and is truly given back."""
    return mmap.mmap(-1, size, access=mmap.ACCESS_COPY)


def empty(rows: int, *rest: int, dtype: DTypeLike = np.float32) -> np.ndarray:
    """Like `np.empty`. The memory comes back when the array, and every view or tensor of it, is gone."""
    count = math.prod(rest)
    row_bytes = count * np.dtype(dtype).itemsize
    if rows * row_bytes < _SMALL:
        return np.empty((rows, *rest), dtype)
    idle = _idle[row_bytes]
    try:
        buffer = idle.pop()  # the one last in use, which may still be in the cache
    except IndexError:
        buffer = None
    if buffer is None or len(buffer) < rows * row_bytes:
        buffer = pages(2 ** math.ceil(math.log2(rows)) * row_bytes)
    flat = np.frombuffer(buffer, dtype, rows * count)
    weakref.finalize(flat, idle.append, buffer).atexit = False
    return flat.reshape(rows, *rest)


def release() -> None:
    """Frees what is idle now, and what is in use as soon as its user has done with it."""
    for idle in _idle.values():
        idle.clear()
    _idle.clear()
    trim_heap()


def as_stored(tensor: torch.Tensor) -> np.ndarray:
    """Kernels take int16 for fp16, and uint16 for bf16."""
    stand_ins = {torch.float16: torch.int16, torch.bfloat16: torch.uint16}
    return tensor.detach().view(stand_ins.get(tensor.dtype, tensor.dtype)).numpy()


def as_array(tensor: torch.Tensor) -> np.ndarray:
    return np.ascontiguousarray(tensor.detach().numpy())


NO_VECTOR, NO_MATRIX = np.empty(0, np.float32), np.empty((0, 0), np.float32)  # stand for what is absent
