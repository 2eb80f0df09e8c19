"""The one pass over a product's input: it makes the rows, quantises them, and does LoRA's thin products."""

from typing import NamedTuple

import numpy as np

from homespun.ops.cpu.elementwise import Stage, apply_to_row
from homespun.ops.cpu.jit import kernel, share
from homespun.ops.cpu.memory import NO_MATRIX, NO_VECTOR
from homespun.ops.cpu.processor import LANES
from homespun.ops.cpu.quantize import Conditioning, Quantized, quantize_row
from homespun.ops.cpu.simd import at, load, store
from homespun.ops.cpu.tiles import multiply

BLOCK = 24  # rows that stay in the cache from one job to the next


class Thin(NamedTuple):
    """Products between wide rows [tokens, channels] and thin ones. Either may be left out.

    Each block (start, stop, first) ties channels start:stop to `depth` thin columns from `first` on.
    """

    blocks: np.ndarray = np.empty((0, 3), np.int64)
    factor: np.ndarray = NO_MATRIX  # [channels, depth]: `narrowed` becomes scale times wide times this
    narrowed: np.ndarray = NO_MATRIX
    scale: float = 1.0
    partner: np.ndarray = NO_MATRIX  # thin rows: `gradient` becomes wide' times these
    gradient: np.ndarray = np.empty((0, 0, 0), np.float32)  # [threads, channels, depth], to be summed


NO_STAGE, NO_THIN = Stage(), Thin()
UNQUANTIZED = Conditioning(NO_VECTOR, NO_VECTOR, NO_VECTOR)
_NOTHING = Quantized.empty(0, 0)


def sweep(
    wide: np.ndarray, stage: Stage = NO_STAGE, how: Conditioning = UNQUANTIZED, thin: Thin = NO_THIN,
    into: Quantized | None = None,
) -> Quantized:  # fmt: skip
    into = into or (_NOTHING if how is UNQUANTIZED else Quantized.empty(*wide.shape))
    _sweep(wide, stage, how, into, thin)
    return into


@kernel
def _sweep(
    thread: int, threads: int, wide: np.ndarray, stage: Stage, how: Conditioning, into: Quantized, thin: Thin
) -> None:
    channels, depth = wide.shape[1], max(thin.factor.shape[1], thin.gradient.shape[2])
    for k in range(0, thin.gradient.shape[1] * depth, LANES):
        store(at(thin.gradient, thread) + k, 0)
    if len(how.gains):
        at(into.jobs, thread)[0] = 0
    mine = share(len(wide), thread, threads)
    for top in range(mine.start, mine.stop, BLOCK):
        rows = min(BLOCK, mine.stop - top)
        for row in range(top, top + rows):
            apply_to_row(stage, row, at(wide, row), channels)
            if len(how.gains):
                quantize_row(at(wide, row), row, how, into)
        for block in range(len(thin.blocks)):
            start, stop, first = thin.blocks[block, 0], thin.blocks[block, 1], thin.blocks[block, 2]
            x = at(wide, top, start)
            if len(thin.factor):
                out, stride = at(thin.narrowed, top, first), thin.narrowed.shape[1]
                multiply(
                    out,
                    stride,
                    x,
                    channels,
                    1,
                    at(thin.factor, start),
                    depth,
                    rows,
                    depth,
                    stop - start,
                    False,
                )
            if len(thin.gradient):
                out, partner = at(thin.gradient, thread, start), at(thin.partner, top, first)
                multiply(
                    out,
                    depth,
                    x,
                    1,
                    channels,
                    partner,
                    thin.partner.shape[1],
                    stop - start,
                    depth,
                    rows,
                    True,
                )
        narrowed = at(thin.narrowed, top)
        for k in range(0, rows * thin.narrowed.shape[1], LANES):
            store(narrowed + k, load(narrowed + k) * thin.scale)
