"""A few rows times float weights, at the pace of memory. For so few, torch's products are several times slower."""

import numpy as np

from homespun.ops.cpu.extras import Extras, add_lora, bias_at
from homespun.ops.cpu.jit import kernel, share
from homespun.ops.cpu.processor import LANES, ROWS
from homespun.ops.cpu.simd import at, fill, float_pointer, load, load_any, prefetch, stack_room, total
from homespun.ops.cpu.tiles import add_tile, repeat, store_tile

MOST_ROWS = 48
_dots_room = stack_room(float_pointer, MOST_ROWS * LANES)


@kernel
def multiply_floats(
    thread: int, threads: int, x: np.ndarray, matrix: np.ndarray, extras: Extras, out: np.ndarray
) -> None:
    """Four rows of the matrix are read side by side, while the next four are prefetched."""
    (outputs, inputs), dots, apart = matrix.shape, _dots_room(), 4 * matrix.shape[1]
    for block in share(outputs // LANES, thread, threads):
        j = block * LANES
        for first in range(4):
            w, ahead = at(matrix, j + first), at(matrix, j + first + 1 if first < 3 else j + LANES)
            for row in range(len(x)):
                own, a = at(x, row), fill(0)
                b = c = d = a
                for k in range(0, inputs, LANES):
                    for stream in range(4 if row == 0 else 0):
                        prefetch(ahead + (stream * apart + k))
                    values = load(own + k)
                    a += values * load_any(w + k)
                    b += values * load_any(w + (apart + k))
                    c += values * load_any(w + (2 * apart + k))
                    d += values * load_any(w + (3 * apart + k))
                sums = dots + (row * LANES + first)
                sums[0], sums[4], sums[8], sums[12] = total(a), total(b), total(c), total(d)
        for top in range(0, len(x), ROWS):
            height = len(x) - top
            tile = add_tile(
                add_lora(repeat(bias_at(extras, j)), extras, top, height, j), dots + top * LANES, LANES, height
            )
            if len(extras.onto):
                tile = add_tile(tile, at(extras.onto, top, j), outputs, height)
            store_tile(at(out, top, j), outputs, height, tile)
