"""Rounds a float matrix to NF4 (Dettmers et al., 2023): 16 quantiles of a normal distribution, scaled by block."""

import numpy as np
import torch
from torch import Tensor

from homespun.ops.cpu.jit import kernel, share
from homespun.ops.cpu.processor import LANES
from homespun.ops.cpu.quantize import store_low_bytes
from homespun.ops.cpu.simd import ROUNDER, at, fill, if_less, largest, load, magnitude, maximum, total

BLOCK = 64
ROWS_AT_ONCE = 256


def _levels() -> Tensor:
    """Seven below zero and eight above, as bitsandbytes has them."""
    below, above = (torch.special.ndtri(torch.linspace(0.5, 0.9677083, count).double()) for count in (8, 9))
    return (torch.cat([-below.flip(0)[:-1], above]) / above[-1]).float()


LEVELS = _levels()
_EDGES = ((LEVELS[1:] + LEVELS[:-1]) / 2).numpy()


def round_to_nf4(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Words of codes, [inputs / 8, outputs], and scales, [blocks, outputs]. The inputs come in whole blocks."""
    outputs, inputs = matrix.shape
    octets, scales = torch.empty(outputs, inputs // 2, dtype=torch.uint8), torch.empty(outputs, inputs // BLOCK)
    rows, codes = torch.empty(ROWS_AT_ONCE, inputs), torch.empty(ROWS_AT_ONCE, inputs, dtype=torch.int8)
    for piece, own_octets, own_scales in zip(
        *(part.split(ROWS_AT_ONCE) for part in (matrix, octets, scales)), strict=True
    ):
        _round(rows[: len(piece)].copy_(piece).numpy(), codes.numpy(), own_scales.numpy())
        pairs = codes[: len(piece)].view(torch.int16)
        own_octets.copy_(pairs | pairs >> 4)
    return octets.view(torch.int32).T, scales.T


@kernel
def _round(thread: int, threads: int, rows: np.ndarray, codes: np.ndarray, scales: np.ndarray) -> None:
    for row in share(len(rows), thread, threads):
        for block in range(scales.shape[1]):
            x, peaks, sums = at(rows, row, block * BLOCK), fill(0), fill(0)
            for k in range(0, BLOCK, LANES):
                peaks, sums = maximum(peaks, magnitude(load(x + k))), sums + load(x + k)
            at(scales, row, block)[0] = scale = largest(peaks) + np.float32(0) * total(sums)  # NaN stays visible
            for k in range(0, BLOCK, LANES):
                scaled, code = load(x + k) * (np.float32(1) / max(scale, np.float32(1e-30))), fill(ROUNDER)
                for edge in range(len(_EDGES)):
                    code += if_less(at(_EDGES, edge)[0], scaled, 1, 0)
                store_low_bytes(at(codes, row, block * BLOCK + k), code)
