"""What is added to a product while its tile is still in registers: bias, residual and LoRA."""

from typing import NamedTuple

import numpy as np

from homespun.ops.cpu.jit import inline
from homespun.ops.cpu.memory import NO_MATRIX, NO_VECTOR
from homespun.ops.cpu.processor import LANES
from homespun.ops.cpu.simd import Floats, at, fill, load
from homespun.ops.cpu.sweep import NO_THIN
from homespun.ops.cpu.tiles import Tile, add_product


class Extras(NamedTuple):
    bias: np.ndarray = NO_VECTOR
    onto: np.ndarray = NO_MATRIX
    blocks: np.ndarray = NO_THIN.blocks  # as in `Thin`: each block of outputs gains its thin columns times `factor`
    thin: np.ndarray = NO_MATRIX
    factor: np.ndarray = np.empty((0, 0, LANES), np.float32)  # [outputs / 16, depth, 16]


@inline
def bias_at(extras: Extras, j: int) -> Floats:
    return load(at(extras.bias, j)) if len(extras.bias) else fill(0)


@inline
def add_lora(sums: Tile, extras: Extras, top: int, height: int, j: int) -> Tile:
    """To the tile that starts at row `top` and column `j`."""
    depth = extras.factor.shape[1]
    for block in range(len(extras.blocks)):
        span = at(extras.blocks, block)
        if span[0] <= j < span[1]:
            thin, factor = at(extras.thin, top, span[2]), at(extras.factor) + j * depth
            sums = add_product(sums, thin, extras.thin.shape[1], 1, height, factor, LANES, depth)
    return sums
