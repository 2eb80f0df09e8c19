"""Where a network runs: its ops, its kinds of weight, its memory and its fastest arithmetic."""

import importlib.util
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, cached_property
from typing import Protocol

import torch
from torch import Tensor

from homespun import machine
from homespun.errors import SettingsError
from homespun.formats.coded import Coded, Grid
from homespun.model import packing
from homespun.ops import timing
from homespun.ops.calibration import Calibration
from homespun.ops.cpu import probe, processor
from homespun.ops.cpu.int8 import Int8Weight
from homespun.ops.cpu.ops import CpuOps, fits
from homespun.ops.layers import FLOAT_TYPES, FloatWeight, Linear, Move, Weight
from homespun.ops.portable import PortableOps
from homespun.ops.reference import Ops


class Packed(Protocol):
    """A weight that keeps its codes, and multiplies in fp32."""

    def multiplying_in(self, precision: str, calibration: Calibration | None, backward: bool) -> Weight: ...

    def move(self, move: Move) -> None: ...


class Device(ABC):
    place: torch.device
    ops: Ops
    description: str
    half: str  # the float type that it runs in when nothing is checked
    micro_batch: int  # tokens; more are hardly faster
    most_in_fp32: float  # the share of weights beyond which a faster precision gains nothing
    is_host: bool = False

    @abstractmethod
    def precisions(self, quantised: bool) -> list[str]:
        """Those that train faster than fp32, the fastest first."""

    @abstractmethod
    def why_no_int8(self, quantised: bool) -> str | None: ...

    @abstractmethod
    def fits_int8(self, shape: tuple[int, int]) -> bool: ...

    @abstractmethod
    def int8(self, matrix: Tensor, calibration: Calibration, backward: bool, is_head: bool) -> Weight: ...

    @abstractmethod
    def stays_packed(self, grid: Grid, shape: tuple[int, int], precision: str, backward: bool) -> bool: ...

    @abstractmethod
    def packed(self, coded: Coded) -> Packed | None: ...

    @abstractmethod
    def used_memory(self) -> int: ...

    @abstractmethod
    def free_memory(self, budget: int | None = None) -> int: ...

    def kept_bytes(self, precision: str, residual: int, inner: int) -> int:
        """For the backward pass, of so many values of the residual stream and between ops."""
        return 4 * 3 * (residual + inner)  # plain PyTorch keeps each step's result

    def peak_memory_mb(self) -> float | None:
        """Of memory that it has to itself."""
        return None

    def floats(self, matrix: Tensor, precision: str) -> FloatWeight:
        return FloatWeight(matrix.to(self.place).to(FLOAT_TYPES[precision]).contiguous())

    def select(self) -> None:  # noqa: B027
        """Makes it this thread's current device, which is the one that Triton launches on."""

    def synchronize(self) -> None:  # noqa: B027
        """Waits for the work that it has been given."""

    def pinned(self, tensor: Tensor) -> Tensor:
        """In main memory, where the device can fetch it by itself."""
        return tensor.cpu()

    def copying(self) -> AbstractContextManager[None]:
        """For another thread's copies, which follow the work given so far, overlap later work, and end with it."""
        return nullcontext()

    def replayable(self, work: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """`work` reads only tensors that stay where they are, and does no harm if it is done twice."""
        return work


class Cpu(Device):
    place, ops, description, half = torch.device("cpu"), CpuOps(), processor.DESCRIPTION, "fp32"
    micro_batch, most_in_fp32, is_host = 512, 0.8, True

    def precisions(self, quantised: bool) -> list[str]:
        return [name for name in probe.speedups() if name == "int8" or not quantised]

    def why_no_int8(self, quantised: bool) -> str | None:
        return None if probe.int8_is_right() else "gives wrong products on this processor"

    def fits_int8(self, shape: tuple[int, int]) -> bool:
        return fits(*shape)

    def int8(self, matrix: Tensor, calibration: Calibration, backward: bool, is_head: bool) -> Weight:
        return Int8Weight.of(matrix, calibration, backward, centred=is_head)

    def stays_packed(self, grid: Grid, shape: tuple[int, int], precision: str, backward: bool) -> bool:
        """To decode 8-bit codes, plain int8 is as small and faster."""
        pays = precision == "fp32" or (precision == "int8" and (backward or grid.bits <= 4))
        return pays and packing.can_pack(shape)

    def packed(self, coded: Coded) -> Packed | None:
        return packing.packed(coded)

    def used_memory(self) -> int:
        return machine.used_memory()

    def free_memory(self, budget: int | None = None) -> int:
        return machine.free_memory(budget)


class Portable(Device):
    """Any accelerator that PyTorch knows. It takes the reference ops, and shares the machine's memory."""

    half, micro_batch, most_in_fp32 = "fp16", 1024, 0.3

    def __init__(self, place: torch.device) -> None:
        self.place, self.ops, self.description = place, PortableOps(), place.type

    def precisions(self, quantised: bool) -> list[str]:
        return [self.half]

    def why_no_int8(self, quantised: bool) -> str | None:
        return f"does not run on {self.description}"

    def fits_int8(self, shape: tuple[int, int]) -> bool:
        return False

    def int8(self, matrix: Tensor, calibration: Calibration, backward: bool, is_head: bool) -> Weight:
        raise NotImplementedError(self.why_no_int8(False))

    def stays_packed(self, grid: Grid, shape: tuple[int, int], precision: str, backward: bool) -> bool:
        return False

    def packed(self, coded: Coded) -> Packed | None:
        return None

    def used_memory(self) -> int:
        return machine.used_memory()

    def free_memory(self, budget: int | None = None) -> int:
        return machine.free_memory(budget)

    def synchronize(self) -> None:
        if self.place.type == "mps":
            torch.mps.synchronize()


class Triton(Portable):
    """The compiled ops and the kernels. Under Triton's interpreter they run on a CPU too."""

    half, micro_batch, most_in_fp32 = "bf16", 4096, 0.03

    def __init__(self, place: torch.device, **compiling: object) -> None:
        from homespun.ops.gpu.ops import GpuOps

        super().__init__(place)
        self.ops = GpuOps(**compiling)

    def precisions(self, quantised: bool) -> list[str]:
        return ["int8"] * (not self.why_no_int8(quantised) and self._int8_pays) + [self.half]

    def kept_bytes(self, precision: str, residual: int, inner: int) -> int:
        return 4 * residual + (4 if precision == "fp32" else 2) * inner

    @cached_property
    def _int8_pays(self) -> bool:
        """The whole op is timed, since rounding its input is no small part of it."""
        matrix, x = (torch.randn(rows, 4096, generator=torch.Generator().manual_seed(0)) for rows in (8192, 2048))
        x, calibration = x.to(self.place), Calibration.measure(x[:64], torch.arange(64) == 0)
        weights = {"int8": self.int8(matrix, calibration, False, False), self.half: self.floats(matrix, self.half)}
        with torch.no_grad():
            best = timing.fastest(weights, lambda weight: self.ops.project(x, Linear(weight)), self.synchronize)
        return best[self.half] >= timing.WORTHWHILE * best["int8"]

    def why_no_int8(self, quantised: bool) -> str | None:
        return "does not run on a quantised model on a GPU" if quantised else None

    def fits_int8(self, shape: tuple[int, int]) -> bool:
        from homespun.ops.gpu import int8

        return int8.fits(*shape)

    def int8(self, matrix: Tensor, calibration: Calibration, backward: bool, is_head: bool) -> Weight:
        from homespun.ops.gpu.int8 import TensorCoreWeight

        if (
            is_head
        ):  # its gradient would need the likeliest tokens scored again, and it is a small part of a large model
            return self.floats(matrix, self.half)
        return TensorCoreWeight(matrix.to(self.place), calibration, backward)

    def stays_packed(self, grid: Grid, shape: tuple[int, int], precision: str, backward: bool) -> bool:
        return packing.can_pack(shape)

    def packed(self, coded: Coded) -> Packed | None:
        from homespun.ops.gpu.codes import BLOCK, CodedWeight

        if not (found := coded.in_blocks(BLOCK)):
            return None
        blocks, order = found

        def placed(tensor: Tensor) -> Tensor:
            return tensor.contiguous().to(self.place)

        zeros = blocks.zeros[:1, :1] if blocks.zeros.min() == blocks.zeros.max() else blocks.zeros
        words, scales, zeros, groups = map(placed, (blocks.words, blocks.scales, zeros, blocks.groups[::BLOCK].int()))
        levels = None if blocks.is_on_grid else placed(blocks.levels)
        return CodedWeight(words, scales, zeros, groups, levels, placed(order.int()))


class _CudaMemory(Portable):
    def __init__(self, place: torch.device) -> None:
        super().__init__(place)
        self.select()
        self.description = torch.cuda.get_device_name(place)
        self.half = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
        self._side = torch.cuda.Stream(place)

    def used_memory(self) -> int:
        return torch.cuda.memory_allocated(self.place)

    def free_memory(self, budget: int | None = None) -> int:
        free = torch.cuda.mem_get_info(self.place)[0] + torch.cuda.memory_reserved(self.place) - self.used_memory()
        return max(0, min(free, budget - self.used_memory())) if budget else free

    def peak_memory_mb(self) -> float | None:
        return torch.cuda.max_memory_allocated(self.place) / machine.MB

    def select(self) -> None:
        torch.cuda.set_device(self.place)

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.place)

    def pinned(self, tensor: Tensor) -> Tensor:
        return tensor.cpu().pin_memory()

    def copying(self) -> AbstractContextManager[None]:
        @contextmanager
        def aside() -> Iterator[None]:
            with torch.cuda.stream(self._side):
                yield
            self._side.synchronize()

        self._side.wait_stream(torch.cuda.current_stream(self.place))
        return aside()


class Cuda(_CudaMemory, Triton):
    def replayable(self, work: Callable[[], Tensor]) -> Callable[[], Tensor]:
        with self.copying():  # compiling, and cuBLAS's first call, cannot be captured
            work()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=self._side, capture_error_mode="thread_local"):
            result = work()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay


CPU = Cpu()


def find_place(name: str) -> torch.device:
    """Without starting it, which takes memory. A TPU is reached through JAX, so to PyTorch it is the host."""
    if name == "auto":  # a Mac's GPU has only the reference ops, and would widen a quantised model
        name = "cuda" if torch.cuda.is_available() else "cpu"
    place = torch.device("cpu" if name == "tpu" else name)
    if place.type == "mps" and not torch.backends.mps.is_available():
        raise SettingsError("--device mps needs a Mac with Apple's GPU, and PyTorch finds none here.")
    if place.type != "cuda":
        return place
    if (index := place.index or 0) >= (count := torch.cuda.device_count()):
        cause = f"PyTorch finds {count}" if torch.version.cuda else f"torch {torch.__version__} was built without CUDA"
        raise SettingsError(f"--device {name} needs {'another' if count else 'a'} GPU: {cause}.")
    return torch.device("cuda", index)


def find_device(name: str) -> Device:
    return _device_at(find_place(name))


@cache
def _device_at(place: torch.device) -> Device:
    if place.type != "cuda":
        return CPU if place.type == "cpu" else Portable(place)
    has_triton = importlib.util.find_spec("triton") and torch.cuda.get_device_capability(place) >= (8, 0)
    return Cuda(place) if has_triton else _CudaMemory(place)
