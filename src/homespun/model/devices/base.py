"""What a device gives a network: its ops, its kinds of weight, its memory and its fastest arithmetic."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

import torch
from torch import Tensor

from homespun.formats.coded import Coded, Grid
from homespun.ops.calibration import Calibration
from homespun.ops.layers import FLOAT_TYPES, FloatWeight, Move, Weight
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
