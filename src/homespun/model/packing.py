"""From the codes of a checkpoint, or of a float matrix that is rounded on the way, to weights that stay packed."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from homespun.formats.coded import Coded, Grid
from homespun.ops.cpu import nf4
from homespun.ops.cpu.byte_tiles import RUN
from homespun.ops.cpu.codes import BLOCK, Codes
from homespun.ops.cpu.memory import NO_VECTOR, pages
from homespun.ops.cpu.packed import PackedWeight
from homespun.ops.cpu.processor import LANES, PANEL


def can_pack(shape: tuple[int, int]) -> bool:
    return shape[0] % LANES == 0 and shape[1] % RUN == 0


def packed_bytes(grid: Grid) -> float:
    """For each weight. Codes of 2 and 3 bits take 4."""
    return max(grid.bits, 4) / 8 + (4 if grid.symmetric else 8) / (grid.group_size if grid.group_size > 0 else 1024)


def in_nf4(matrix: Tensor) -> Coded:
    words, scales = nf4.round_to_nf4(matrix)
    groups = torch.arange(len(scales)).repeat_interleave(nf4.BLOCK)
    return Coded.on_grid(words, 4, scales, torch.zeros(()), groups)._replace(levels=nf4.LEVELS)


def packed(coded: Coded) -> PackedWeight | None:
    """None if its groups do not come in whole blocks."""
    if not can_pack((coded.words.shape[1], len(coded.groups))) or not (found := coded.in_blocks(BLOCK)):
        return None
    blocks, order = found
    words, bits, groups = blocks.words, blocks.bits, blocks.groups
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
