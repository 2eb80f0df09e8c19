"""The processor, with its Numba kernels."""

import torch
from torch import Tensor

from homespun import machine
from homespun.formats.coded import Coded, Grid
from homespun.model import packing
from homespun.model.devices.base import Device, Packed
from homespun.ops.calibration import Calibration
from homespun.ops.cpu import probe, processor
from homespun.ops.cpu.int8 import Int8Weight
from homespun.ops.cpu.ops import CpuOps, fits
from homespun.ops.layers import Weight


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


CPU = Cpu()
