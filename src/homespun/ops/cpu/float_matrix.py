"""Many rows times an fp32 matrix. torch's library leaves AVX-512 unused on AMD's processors, at half the speed."""

import numpy as np
import torch

from homespun.ops.cpu.float_strips import multiply
from homespun.ops.cpu.jit import kernel, share
from homespun.ops.cpu.memory import empty
from homespun.ops.cpu.processor import LANES
from homespun.ops.cpu.simd import at, load, store
from homespun.ops.cpu.tiles import transpose_8x8

WIDTH, DEPTH, BAND = 64, 128, 384  # a panel of the matrix fits in the level 1 cache, and a band of rows in level 2


def multiply_rows(x: np.ndarray, matrix: np.ndarray, back: bool, out: np.ndarray) -> None:
    """x matrix', or x matrix if it is `back`. The matrix's sizes come in sixteens."""
    _multiply_rows(x, matrix, int(back), out, empty(torch.get_num_threads(), DEPTH, WIDTH))


@kernel
def _multiply_rows(
    thread: int, threads: int, x: np.ndarray, matrix: np.ndarray, back: int, out: np.ndarray, room: np.ndarray
) -> None:
    (tokens, channels), outputs, panel = x.shape, out.shape[1], at(room, thread)
    bands, panels = -(-tokens // BAND), -(-outputs // WIDTH)
    for job in share(bands * panels, thread, threads):
        band, left = share(tokens, job // panels, bands), job % panels * WIDTH
        width, rows = min(WIDTH, outputs - left), band.stop - band.start
        for first in range(0, channels, DEPTH):
            depth = min(DEPTH, channels - first)
            for k in range(depth if back else 0):
                for j in range(0, width, LANES):
                    store(panel + (k * WIDTH + j), load(at(matrix, first + k, left + j)))
            for j in range(0, 0 if back else width, 8):
                for k in range(0, depth, 8):
                    transpose_8x8(at(matrix, left + j, first + k), channels, panel + (k * WIDTH + j), WIDTH)
            c, a = at(out, band.start, left), at(x, band.start, first)
            multiply(c, outputs, a, channels, 1, panel, WIDTH, rows, width, depth, first > 0)
