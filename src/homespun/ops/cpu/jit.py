"""How kernels are compiled and started."""

import functools
import hashlib
import threading
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
import torch
from numba.core import cgutils
from numba.extending import intrinsic

# Numba's disk cache watches only a function's own file, but kernels inline code from their neighbours.
_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
_VERSION = hashlib.sha256(_SOURCES).hexdigest()[:8]
_OPTIONS = {"error_model": "numpy", "fastmath": {"contract"}, "no_cfunc_wrapper": True}
_INNER = {
    **_OPTIONS,
    "no_cpython_wrapper": True,
    "_nrt": False,
}  # kernels neither allocate nor count references
_callee: Any = None  # see `_calling`
_one_at_a_time = threading.Lock()  # Numba's workqueue threading layer aborts if two threads enter it


def inline(function: Callable[..., Any]) -> Callable[..., Any]:
    """A few instructions, pasted into the kernels that use them."""
    return numba.njit(forceinline=True, **_INNER)(function)


def routine(function: Callable[..., Any]) -> Callable[..., Any]:
    """A loop that kernels call."""
    return numba.njit(**_INNER)(function)


@intrinsic
def _pointer_to(_: Any, value: Any) -> tuple[Any, Callable[..., Any]]:
    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return cgutils.alloca_once_value(builder, context.get_value_as_data(builder, value, values[0]))

    return numba.types.CPointer(value)(value), emit


def _enter(thread: int, threads: int, shared: Any) -> None:
    _callee(thread, threads, *shared[0])


def _spread(threads: int, arguments: tuple[Any, ...]) -> None:
    shared = _pointer_to(arguments)  # a parallel loop cannot take tuples within tuples
    for thread in numba.prange(threads):
        _callee(numba.int64(thread), threads, shared)


def _calling(callee: Callable[..., Any], template: Callable[..., Any], name: str) -> Callable[..., Any]:
    """A copy of `template` with its own `_callee`. Numba cannot cache a closure over a compiled function."""
    copy = FunctionType(template.__code__, globals() | {"_callee": callee})
    copy.__qualname__ = f"{name}{template.__name__}_{_VERSION}"
    return copy


def kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Runs `function(thread, threads, *arguments)` on each of torch's threads."""
    enter = routine(_calling(routine(function), _enter, function.__name__))
    compiled = numba.njit(
        _calling(enter, _spread, function.__name__), parallel=True, nogil=True, cache=True, **_OPTIONS
    )

    @functools.wraps(function)
    def launch(*arguments: Any) -> None:
        with _one_at_a_time:
            compiled(torch.get_num_threads(), arguments)

    return launch


def instruction(signature: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Makes `emit(builder, *values)`, which writes LLVM IR, callable in kernels without its first argument."""

    def define(emit: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(emit)
        def typed(*_: Any) -> tuple[Any, Callable[..., Any]]:
            return signature, lambda context, builder, _, values: emit(builder, *values)

        return intrinsic(typed)

    return define


@inline
def share(count: int, thread: int, threads: int) -> range:
    """One thread's part of `range(count)`."""
    return range(count * thread // threads, count * (thread + 1) // threads)
