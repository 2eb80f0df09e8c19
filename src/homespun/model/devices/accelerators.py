"""GPUs, from any that PyTorch knows to those that take our own kernels."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property

import torch
from torch import Tensor

from homespun import machine
from homespun.formats.coded import Coded, Grid
from homespun.model import packing
from homespun.model.devices.base import Device, Packed
from homespun.ops import timing
from homespun.ops.calibration import Calibration
from homespun.ops.layers import Linear, Weight
from homespun.ops.portable import PortableOps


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

        # The head's gradient would need the likeliest tokens scored again, and it is a small part of a large model.
        if is_head:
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


class PlainCuda(Portable):
    """An NVIDIA card, with the reference ops and a memory of its own."""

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


class Cuda(PlainCuda, Triton):
    def replayable(self, work: Callable[[], Tensor]) -> Callable[[], Tensor]:
        with self.copying():  # compiling, and cuBLAS's first call, cannot be captured
            work()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=self._side, capture_error_mode="thread_local"):
            result = work()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay
