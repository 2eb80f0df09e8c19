"""How kernels are compiled and started.

Calling a kernel writes down its address and arguments. A `Tape` of such calls then runs on all threads, with no
interpreter in between, and can run again. Outside a recording, each call is a tape of its own.
"""

import functools
import hashlib
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, overload

from homespun.ops.cpu.processor import FEATURES

# Numba's disk cache watches only a function's own file, but kernels inline code from their neighbours.
_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
VERSION = hashlib.sha256(_SOURCES).hexdigest()[:8]
_OPTIONS = {"error_model": "numpy", "fastmath": {"contract"}, "no_cfunc_wrapper": True}
_INNER = {**_OPTIONS, "no_cpython_wrapper": True, "_nrt": False}  # kernels neither allocate nor count references
_CALL_WORDS = 320  # an address, and then the arguments
_WORDS, _I64 = types.CPointer(types.int64), ir.IntType(64)
_callee: Any = None  # see `_calling`
_one_at_a_time = threading.Lock()  # Numba's workqueue threading layer aborts if two threads enter it
_recording: ContextVar["Tape | None"] = ContextVar("recording", default=None)


def inline(function: Callable[..., Any]) -> Callable[..., Any]:
    """A few instructions, pasted into the kernels that use them."""
    return numba.njit(forceinline=True, **_INNER)(function)


def routine(function: Callable[..., Any]) -> Callable[..., Any]:
    """A loop that kernels call."""
    return numba.njit(**_INNER)(function)


def generic(declaration: Callable[..., Any]) -> Any:
    """Like `functools.singledispatch`, for kernels: the named tuple that comes first chooses what is pasted in."""
    versions: dict[type, Callable[..., Any]] = {}
    choose = functools.wraps(declaration)(lambda first, *_: versions[first.instance_class])
    overload(declaration, strict=False, jit_options={"forceinline": True, **_INNER})(choose)
    declaration.register = lambda kind: functools.partial(versions.setdefault, kind)  # type: ignore[attr-defined]
    return declaration


def instruction(*signatures: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Makes `emit(builder, *values)`, which writes LLVM IR, callable in kernels without its first argument.

    Of several signatures, the first argument's type chooses one.
    """

    def define(emit: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(emit)
        def typed(_: Any, *given: Any) -> tuple[Any, Callable[..., Any]]:
            signature = next((one for one in signatures if one.args[:1] == given[:1]), signatures[0])
            return signature, lambda context, builder, _, values: emit(builder, *values)

        return intrinsic(typed)

    return define


def _kept_on_disk(compiled: Any) -> Any:
    """Where no folder can be written to, `cache=True` would fail. Kernels are then compiled at each start."""
    with suppress(RuntimeError):
        compiled.enable_caching()
    return compiled


def kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Runs `function(thread, threads, *arguments)` once for each of torch's threads."""
    enter = routine(_calling(routine(function), _enter, function.__name__))
    write = _kept_on_disk(numba.njit(_calling(enter, _write, function.__name__), **_OPTIONS))

    @functools.wraps(function)
    def launch(*arguments: Any) -> None:
        call = np.empty((1, _CALL_WORDS), np.int64)
        write(call, arguments)
        if tape := _recording.get():
            tape.add(call, arguments)
        else:
            _play(call)

    return launch


def in_turn(action: Callable[[], object]) -> None:
    """Does it now or, in a recording, whenever the tape comes to this point."""
    if tape := _recording.get():
        tape.end_stretch()
        tape.steps.append(action)
    else:
        action()


class Tape:
    """Kernel calls that were recorded and not run. To give them new input, change their arrays in place."""

    def __init__(self) -> None:
        self.steps: list[Callable[[], object]] = []
        self._calls: list[np.ndarray] = []
        self._arguments: list[Any] = []  # the calls point into these

    @contextmanager
    def recording(self) -> Iterator[None]:
        token = _recording.set(self)
        try:
            yield
        finally:
            _recording.reset(token)
        self.end_stretch()

    def add(self, call: np.ndarray, arguments: tuple[Any, ...]) -> None:
        self._calls.append(call)
        self._arguments.append(arguments)

    def end_stretch(self) -> None:
        if self._calls:
            self.steps.append(functools.partial(_play, np.concatenate(self._calls), torch.get_num_threads()))
            self._calls.clear()

    def play(self) -> None:
        for step in self.steps:
            step()


@inline
def share(count: int, thread: int, threads: int) -> range:
    """One thread's part of `range(count)`."""
    return range(count * thread // threads, count * (thread + 1) // threads)


@instruction(types.int64(_WORDS))
def claim(builder: ir.IRBuilder, counter: ir.Value) -> ir.Value:
    """The next number from a counter that threads share."""
    return builder.atomic_rmw("add", counter, _I64(1), "acq_rel")


@instruction(types.int64(_WORDS))
def _peek(builder: ir.IRBuilder, counter: ir.Value) -> ir.Value:
    return builder.load_atomic(counter, "acquire", 8)


@instruction(types.void())
def _pause(builder: ir.IRBuilder) -> None:
    if "sse2" in FEATURES:
        kind = ir.FunctionType(ir.VoidType(), [])
        builder.call(cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.sse2.pause"), [])


@instruction(_WORDS(types.intp))
def _words_at(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.inttoptr(address, _I64.as_pointer())


@intrinsic
def _store_call(typing: Any, call: Any, enter: Any, arguments: Any) -> tuple[Any, Callable[..., Any]]:
    entered = enter.get_call_type(typing, (types.int64, types.int64, types.CPointer(arguments)), {})
    compiled = enter.dispatcher.overloads[entered.args]

    def emit(context: Any, builder: ir.IRBuilder, _: Any, values: Any) -> None:
        context.add_linking_libs([compiled.library])
        builder.store(builder.ptrtoint(context.declare_function(builder.module, compiled.fndesc), _I64), values[0])
        data = context.get_value_as_data(builder, arguments, values[2])
        assert context.get_abi_sizeof(data.type) < 8 * _CALL_WORDS
        builder.store(data, builder.bitcast(builder.gep(values[0], [_I64(1)]), data.type.as_pointer()))

    return types.void(call, enter, arguments), emit


@intrinsic
def _make_call(_: Any, call: Any, thread: Any, threads: Any) -> tuple[Any, Callable[..., Any]]:
    taken = types.int64, types.int64, _WORDS

    def emit(context: Any, builder: ir.IRBuilder, _: Any, values: Any) -> None:
        kind = context.call_conv.get_function_type(types.none, taken)
        enter = builder.inttoptr(builder.load(values[0]), kind.as_pointer())
        result = cgutils.alloca_once(builder, kind.args[0].pointee)
        error = cgutils.alloca_once(builder, kind.args[1].pointee)  # kernels raise none
        builder.call(enter, [result, error, *values[1:], builder.gep(values[0], [_I64(1)])])

    return types.void(_WORDS, types.int64, types.int64), emit


def _enter(thread: int, threads: int, arguments: Any) -> None:
    _callee(thread, threads, *arguments[0])


def _write(call: np.ndarray, arguments: tuple[Any, ...]) -> None:
    _store_call(_words_at(call.ctypes.data), _callee, arguments)


def _calling(callee: Callable[..., Any], template: Callable[..., Any], name: str) -> Callable[..., Any]:
    """A copy of `template` with its own `_callee`. Numba cannot cache a closure over a compiled function."""
    copy = FunctionType(template.__code__, globals() | {"_callee": callee})
    copy.__qualname__ = f"{name}{template.__name__}_{VERSION}"
    return copy


@routine
def _work_through(calls: Any, count: int, counters: Any, stride: int, thread: int, threads: int) -> None:
    """A thread takes its own share of each call and then any that is left, so none waits for one that never came."""
    for index in range(count):
        done = _words_at(counters + 8 * index * stride)
        for turn in range(threads):
            part = (thread + turn) % threads
            taken = _words_at(counters + 8 * (index * stride + 1 + part))
            if not _peek(taken) and not claim(taken):
                _make_call(_words_at(calls + 8 * index * _CALL_WORDS), part, threads)
                claim(done)
        while index + 1 < count and _peek(done) < threads:
            _pause()


@_kept_on_disk
@numba.njit(parallel=True, nogil=True, **_OPTIONS)
def _spread(calls: int, count: int, counters: int, stride: int, threads: int) -> None:
    for thread in numba.prange(threads):
        _work_through(calls, count, counters, stride, numba.int64(thread), threads)


def _play(calls: np.ndarray, threads: int | None = None) -> None:
    threads = threads or torch.get_num_threads()
    counters = np.zeros((len(calls), threads + 8), np.int64)  # shares done, and whether each is taken
    with _one_at_a_time:
        _match_threads(threads)
        _spread(calls.ctypes.data, len(calls), counters.ctypes.data, counters.shape[1], threads)


def _match_threads(threads: int) -> None:
    """Numba would use every core, and as it starts it makes OpenMP, and so torch, do the same."""
    before = torch.get_num_threads()
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
    if torch.get_num_threads() != before:
        torch.set_num_threads(before)
