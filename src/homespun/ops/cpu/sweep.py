"""The one pass over a product's input: it quantises the rows and does LoRA's thin products with them."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from homespun.ops.cpu.jit import kernel, share
from homespun.ops.cpu.quantize import SLAB, Conditioning, Quantized, quantize_row
from homespun.ops.cpu.simd import at
from homespun.ops.cpu.tiles import multiply

BLOCK = 24  # rows that stay in the cache from one job to the next
NO_VECTOR, NO_MATRIX = np.empty(0, np.float32), np.empty((0, 0), np.float32)


class Thin(NamedTuple):
    """Products between wide rows [tokens, channels] and thin ones. Either may be left out.

    Each block (start, stop, first) ties channels start:stop to `depth` thin columns from `first` on.
    """

    blocks: np.ndarray = np.empty((0, 3), np.int64)
    factor: np.ndarray = NO_MATRIX  # [channels, depth]: `narrowed` becomes wide times this
    narrowed: np.ndarray = NO_MATRIX
    partner: np.ndarray = NO_MATRIX  # thin rows: `gradient` gains wide' times these
    gradient: np.ndarray = np.empty((0, 0, 0), np.float32)  # [threads, channels, depth], to be summed


_NO_THIN = Thin()
_UNQUANTIZED = Conditioning(NO_VECTOR, NO_VECTOR, NO_VECTOR)


def sweep(wide: Tensor, how: Conditioning = _UNQUANTIZED, thin: Thin = _NO_THIN) -> Quantized:
    quantized = Quantized.empty(len(wide), len(how.gains))
    _sweep(wide, how, quantized, thin, torch.empty(torch.get_num_threads(), SLAB))
    return quantized


@kernel
def _sweep(
    thread: int, threads: int, wide: np.ndarray, how: Conditioning, into: Quantized, thin: Thin, scratch: np.ndarray
) -> None:
    channels, depth = wide.shape[1], max(thin.factor.shape[1], thin.gradient.shape[2])
    mine = share(len(wide), thread, threads)
    for top in range(mine.start, mine.stop, BLOCK):
        rows = min(BLOCK, mine.stop - top)
        if len(how.gains):
            for row in range(top, top + rows):
                quantize_row(at(wide, row), row, how, into, at(scratch, thread))
        for block in range(len(thin.blocks)):
            start, stop, first = thin.blocks[block, 0], thin.blocks[block, 1], thin.blocks[block, 2]
            x = at(wide, top, start)
            if len(thin.factor):
                out, stride = at(thin.narrowed, top, first), thin.narrowed.shape[1]
                multiply(out, stride, x, channels, 1, at(thin.factor, start), depth, rows, depth, stop - start, False)
            if len(thin.gradient):
                out, partner = at(thin.gradient, thread, start), at(thin.partner, top, first)
                multiply(out, depth, x, 1, channels, partner, thin.partner.shape[1], stop - start, depth, rows, True)
