"""From the codes of a checkpoint, or of a float matrix that is rounded on the way, to weights that stay packed."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from homespun.formats.bit_packing import pack
from homespun.formats.coded import Coded, Grid
from homespun.ops.cpu import nf4
from homespun.ops.cpu.byte_tiles import RUN
from homespun.ops.cpu.codes import BLOCK, Codes
from homespun.ops.cpu.memory import NO_VECTOR, pages
from homespun.ops.cpu.packed import PackedWeight
from homespun.ops.cpu.processor import LANES, PANEL


def can_pack(shape: tuple[int, int]) -> bool:
    return shape[0] % LANES == 0 and shape[1] % RUN == 0


def stays_packed(grid: Grid, shape: tuple[int, int], precision: str, backward: bool) -> bool:
    """To decode 8-bit codes, plain int8 is as small and faster."""
    return can_pack(shape) and (precision == "fp32" or (precision == "int8" and (backward or grid.bits <= 4)))


def packed_bytes(grid: Grid) -> float:
    """For each weight. Codes of 2 and 3 bits take 4."""
    return max(grid.bits, 4) / 8 + (4 if grid.symmetric else 8) / (grid.group_size if grid.group_size > 0 else 1024)


def in_nf4(read: Callable[[], Tensor]) -> tuple[Callable[[], Tensor], Callable[[], PackedWeight | None]]:
    """From a way to read a float matrix, ways to read and to pack what NF4 makes of it."""

    def coded() -> Coded:
        words, scales = nf4.round_to_nf4(read())
        groups = torch.arange(len(scales)).repeat_interleave(nf4.BLOCK)
        return Coded.on_grid(words, 4, scales, torch.zeros(()), groups)._replace(levels=nf4.LEVELS)

    return lambda: coded().widened(), lambda: packed(coded())


def packed(coded: Coded) -> PackedWeight | None:
    """None if its groups do not come in whole blocks."""
    groups, order = coded.groups.sort(stable=True)
    if not can_pack((coded.words.shape[1], len(groups))) or not torch.equal(
        groups[::BLOCK], groups[BLOCK - 1 :: BLOCK]
    ):
        return None
    words, bits = coded.words, max(coded.bits, 4)
    if bits != coded.bits or not torch.equal(groups, coded.groups):
        words = pack(coded.codes()[order], bits)
    values = _by_panel(words)
    middle = 2.0 ** (coded.bits - 1) if coded.is_on_grid else 0.0
    zeros = coded.zeros - middle
    codes = Codes(
        values=values.view(np.int8).reshape(1, len(values), -1, RUN * bits // 32, PANEL, 4),
        scales=_by_panel(coded.scales),
        zeros=_by_panel(zeros) if zeros.any() else np.empty((0, 0, 0), np.float32),
        levels=NO_VECTOR if coded.is_on_grid else coded.levels.numpy(),
        middle=middle,
        groups=groups[::BLOCK].int().numpy(),
        places=order.argsort().int().numpy(),
        outputs=words.shape[1],
    )
    return PackedWeight(codes)


def _by_panel(rows: Tensor) -> np.ndarray:
    """From [rows, outputs] to [panels, rows, PANEL]."""
    spare = -rows.shape[1] % PANEL
    panels = (F.pad(rows, (0, spare)) if spare else rows).unflatten(1, (-1, PANEL)).transpose(0, 1)
    return torch.frombuffer(pages(panels.nbytes), dtype=rows.dtype).view(panels.shape).copy_(panels).numpy()
