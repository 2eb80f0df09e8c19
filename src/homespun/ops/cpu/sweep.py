"""The one pass over a product's input: it makes the rows, quantises them, and does LoRA's thin products."""

from typing import NamedTuple

import numpy as np

from homespun.ops.cpu.elementwise import Stage, apply_to_row
from homespun.ops.cpu.float_strips import multiply
from homespun.ops.cpu.jit import inline, kernel, routine, share
from homespun.ops.cpu.memory import NO_MATRIX, NO_VECTOR
from homespun.ops.cpu.processor import LANES
from homespun.ops.cpu.quantize import Conditioning, Quantized, quantize_row
from homespun.ops.cpu.simd import Floats, Pointer, at, load, load_bytes, store

BLOCK = 24  # rows that stay in the cache from one job to the next


class Dropout(NamedTuple):
    """Of the wide rows, on their way into the thin products."""

    mask: np.ndarray = np.empty((0, 0), np.uint8)
    gain: float = 1.0
    room: np.ndarray = np.empty((0, 0, 0), np.float32)  # [threads, BLOCK, channels]
    back: np.ndarray = NO_MATRIX  # [depth, channels]: `slopes` first gain the partner's times this, masked
    slopes: np.ndarray = NO_MATRIX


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
    dropout: Dropout = Dropout()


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
    channels, dropout = wide.shape[1], thin.dropout
    for k in range(0, thin.gradient.shape[1] * thin.gradient.shape[2], LANES):
        store(at(thin.gradient, thread) + k, 0)
    if len(how.gains):
        at(into.jobs, thread)[0] = 0
    mine, room = share(len(wide), thread, threads), at(dropout.room, thread)
    for top in range(mine.start, mine.stop, BLOCK):
        rows, block = min(BLOCK, mine.stop - top), at(wide, top)
        if len(dropout.back):
            partner, depth = at(thin.partner, top), len(dropout.back)
            multiply(room, channels, partner, depth, 1, at(dropout.back), channels, rows, channels, depth, False)
            slopes = at(dropout.slopes, top)
            for k in range(0, rows * channels, LANES):
                store(slopes + k, load(slopes + k) + load(room + k) * _kept(dropout, top, k))
        for row in range(top, top + rows):
            apply_to_row(stage, row, at(wide, row), channels, thread)
            if len(how.gains):
                quantize_row(at(wide, row), row, how, into)
        for k in range(0, rows * dropout.mask.shape[1], LANES):
            store(room + k, load(block + k) * _kept(dropout, top, k))
        _multiply_thin(thin, room if len(dropout.mask) else block, channels, top, rows, thread)


@inline
def _kept(dropout: Dropout, top: int, k: int) -> Floats:
    return load_bytes(at(dropout.mask, top) + k) * dropout.gain


@routine
def _multiply_thin(thin: Thin, wide: Pointer, channels: int, top: int, rows: int, thread: int) -> None:
    depth = max(thin.factor.shape[1], thin.gradient.shape[2])
    for index in range(len(thin.blocks)):
        start, stop, first = thin.blocks[index, 0], thin.blocks[index, 1], thin.blocks[index, 2]
        if len(thin.factor):
            out, stride, factor = at(thin.narrowed, top, first), thin.narrowed.shape[1], at(thin.factor, start)
            multiply(out, stride, wide + start, channels, 1, factor, depth, rows, depth, stop - start, False)
        if len(thin.gradient):
            out, stride, partner = at(thin.gradient, thread, start), thin.partner.shape[1], at(thin.partner, top, first)
            multiply(out, depth, wide + start, 1, channels, partner, stride, stop - start, depth, rows, True)
    narrowed = at(thin.narrowed, top)
    for k in range(0, rows * thin.narrowed.shape[1], LANES):
        store(narrowed + k, load(narrowed + k) * thin.scale)
