"""The product of quantised rows with quantised weights, shared out among threads.

A kind of matrix has `values` of [slabs, panels, runs, groups, PANEL, 4] bytes, and says how to multiply a tile.
"""

from typing import Any

import numpy as np

from homespun.ops.cpu.byte_tiles import GROUPS, STREAMS, Prefetching
from homespun.ops.cpu.extras import Extras, add_lora, bias_at
from homespun.ops.cpu.jit import claim, generic, inline, kernel, routine, share
from homespun.ops.cpu.processor import LANES, PANEL, ROWS
from homespun.ops.cpu.simd import Pointer, at, int_pointer, prefetch, stack_room
from homespun.ops.cpu.tiles import Tile, add_tile, repeat, store_tile

type Matrix = Any
type Rows = Any  # quantised for that kind of matrix; they have `starts` and `jobs` as `Quantized` does
type Place = tuple[int, int, int]  # slab, tile of rows, panel

FEW_TILES = 3  # with no more, memory sets the pace
STRIP_BYTES = 150_000  # of weights that stay in the level 2 cache while the activations pass by
LEAST_BAND = 7  # tiles of rows; with fewer, reading all weights in each thread costs more than it saves
JOBS_PER_THREAD = 16  # at least, so that threads end together
_TILE, _GROUP_BYTES = ROWS * PANEL, 4 * PANEL
_totals_room = stack_room(int_pointer, STREAMS * FEW_TILES * _TILE)


@generic
def add_runs(
    matrix: Matrix, rows: Rows, place: Place, height: int, first: int, count: int, totals: Pointer, ahead: Prefetching
) -> None:
    """Adds the product over `count` runs to `totals`, which are [ROWS, PANEL] of the matrix's own kind of number."""


@generic
def add_totals(matrix: Matrix, rows: Rows, place: Place, part: int, totals: Pointer, sums: Tile) -> Tile:
    """Adds what the panel's `part`th 16 columns have come to, and leaves their `totals` clear."""


@kernel
def multiply(thread: int, threads: int, rows: Rows, matrix: Matrix, extras: Extras, out: np.ndarray) -> None:
    """`rows` come straight from being quantised."""
    if rows.starts.shape[1] <= FEW_TILES:
        _multiply_few(thread, threads, rows, matrix, extras, out)
    else:
        _multiply_many(thread, threads, rows, matrix, extras, out)


@inline
def _finish(rows: Rows, matrix: Matrix, extras: Extras, out: np.ndarray, place: Place, totals: Pointer) -> None:
    """Each sum is scaled, given its float terms and stored at once."""
    slab, tile, panel = place
    top, height, stride = tile * ROWS, len(out) - tile * ROWS, out.shape[1]
    for part in range(PANEL // LANES):
        j = panel * PANEL + part * LANES
        if j >= stride:
            return
        sums = repeat(0) if slab else add_lora(repeat(bias_at(extras, j)), extras, top, height, j)
        sums = add_totals(matrix, rows, place, part, totals, sums)
        if slab or len(extras.onto):
            sums = add_tile(sums, at(out, top, j) if slab else at(extras.onto, top, j), stride, height)
        store_tile(at(out, top, j), stride, height, sums)


@routine
def _multiply_few(thread: int, threads: int, rows: Rows, matrix: Matrix, extras: Extras, out: np.ndarray) -> None:
    """A thread's panels are cut into streams, which take turns run by run. Each round prefetches the next."""
    (slabs, panels, runs, groups, _, _), tiles = matrix.values.shape, rows.starts.shape[1]
    mine, totals = share(panels, thread, threads), _totals_room()
    length, pace = -(-(mine.stop - mine.start) // STREAMS), _GROUP_BYTES // tiles
    apart = length * runs * groups * _GROUP_BYTES
    for index in range(STREAMS * tiles * _TILE):
        totals[index] = 0
    for slab in range(slabs):
        for first in range(mine.start, mine.start + length):
            streams = -(-(mine.stop - first) // length)
            for run in range(runs):
                ahead = at(matrix.values, slab, first, run + GROUPS // groups)
                for stream in range(streams):
                    for tile in range(tiles):
                        turn, place = stream * tiles + tile, (slab, tile, first + stream * length)
                        prefetching = ahead + turn * (groups // STREAMS) * pace, pace, apart
                        add_runs(
                            matrix, rows, place, len(out) - tile * ROWS, run, 1, totals + turn * _TILE, prefetching
                        )
            for stream in range(streams):
                for tile in range(tiles):
                    sums = totals + (stream * tiles + tile) * _TILE
                    _finish(rows, matrix, extras, out, (slab, tile, first + stream * length), sums)


@routine
def _multiply_strip(
    rows: Rows, matrix: Matrix, extras: Extras, out: np.ndarray,
    slab: int, tile: int, left: int, right: int, upcoming: Pointer,
) -> None:  # fmt: skip
    """One tile of rows times panels left:right."""
    top, (_, _, runs, groups, _, _), totals = tile * ROWS, matrix.values.shape, _totals_room()
    for index in range(_TILE):
        totals[index] = 0
    for panel in range(left, right):
        for j in range(panel * PANEL, (panel + 1) * PANEL, LANES):
            for row in range(top, top + ROWS):
                prefetch(at(out, row, j))
                if len(extras.onto):
                    prefetch(at(extras.onto, row, j))
        pace = _pace(rows.starts.shape[1])
        prefetching = upcoming + (panel - left) * runs * groups * _GROUP_BYTES, pace, groups // STREAMS * pace
        add_runs(matrix, rows, (slab, tile, panel), len(out) - top, 0, runs, totals, prefetching)
        _finish(rows, matrix, extras, out, (slab, tile, panel), totals)


@inline
def _pace(tiles: int) -> int:
    """How many bytes a tile prefetches for each group, so that a few tiles between them prefetch all."""
    return _GROUP_BYTES // (4 if tiles < 16 else 8)


@routine
def _multiply_many(thread: int, threads: int, rows: Rows, matrix: Matrix, extras: Extras, out: np.ndarray) -> None:
    """A job is a strip of the weights times a block of the rows.

    Given enough rows, each thread has a band of them: those that it swept, and will sweep next, and that are
    therefore in its own cache. When its band is done it helps with the others.
    """
    (slabs, panels, runs, groups, _, _), tiles = matrix.values.shape, rows.starts.shape[1]
    panel_bytes = runs * groups * _GROUP_BYTES
    bands = max(1, min(threads, tiles // LEAST_BAND))
    crew = -(-threads // bands)  # threads to a band
    strips = -(-panels // max(1, min(STRIP_BYTES // panel_bytes, panels // (2 * crew))))
    blocks = min(tiles // bands, -(-JOBS_PER_THREAD * crew // strips))
    for turn in range(bands):
        band = (thread * bands // threads + turn) % bands
        for _ in range(strips * blocks):
            job = claim(at(rows.jobs, band))
            if job >= strips * blocks:
                break
            strip, block = job // blocks, band * blocks + job % blocks
            left, right = panels * strip // strips, panels * (strip + 1) // strips
            top, bottom = tiles * block // (bands * blocks), tiles * (block + 1) // (bands * blocks)
            likely_next = at(matrix.values, 0, panels * ((job + crew) // blocks) // strips)
            for slab in range(slabs):
                following = at(matrix.values, slab + 1, left) if slab + 1 < slabs else likely_next
                for tile in range(top, bottom):
                    # Each tile prefetches another part of the weights that come next.
                    upcoming = following + (tile - top) * runs * groups * _pace(tiles) % panel_bytes
                    _multiply_strip(rows, matrix, extras, out, slab, tile, left, right, upcoming)
