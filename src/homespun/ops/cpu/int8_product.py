"""The product of quantised rows with int8 weights, shared out among threads."""

from typing import NamedTuple

import numpy as np

from homespun.ops.cpu.byte_tiles import GROUPS, RUN, STREAMS, add_byte_product, drain
from homespun.ops.cpu.extras import Extras, add_lora, bias_at
from homespun.ops.cpu.jit import claim, inline, kernel, routine, share
from homespun.ops.cpu.processor import LANES, PANEL, ROWS
from homespun.ops.cpu.quantize import Quantized
from homespun.ops.cpu.simd import Pointer, at, int_pointer, load, prefetch, stack_room
from homespun.ops.cpu.tiles import add_product, add_tile, repeat, store_tile

FEW_TILES = 3  # with no more, memory sets the pace
STRIP_BYTES = 150_000  # of weights that stay in the level 2 cache while the activations pass by
LEAST_BAND = 7  # tiles of rows; with fewer, reading all weights in each thread costs more than it saves
JOBS_PER_THREAD = 16  # at least, so that threads end together
_TILE, _RUN_BYTES = ROWS * PANEL, RUN * PANEL
_totals_room = stack_room(int_pointer, STREAMS * FEW_TILES * _TILE)


class Packed(NamedTuple):
    values: np.ndarray  # [slabs, panels, runs, 16, PANEL, 4]
    scales: np.ndarray  # [slabs, panels * PANEL]
    at_centre: np.ndarray  # [outputs]: the float product with the centre
    at_sink: np.ndarray  # and with the sink, or empty


@kernel
def multiply(thread: int, threads: int, rows: Quantized, matrix: Packed, extras: Extras, out: np.ndarray) -> None:
    """`rows` come straight from a sweep."""
    if rows.starts.shape[1] <= FEW_TILES:
        _multiply_few(thread, threads, rows, matrix, extras, out)
    else:
        _multiply_many(thread, threads, rows, matrix, extras, out)


@inline
def _finish(
    rows: Quantized, matrix: Packed, extras: Extras, out: np.ndarray, slab: int, tile: int, panel: int, totals: Pointer
) -> None:
    """Each sum is scaled, given its float terms and stored at once. That leaves `totals` clear."""
    top, height, stride = tile * ROWS, len(out) - tile * ROWS, out.shape[1]
    for part in range(PANEL // LANES):
        j = panel * PANEL + part * LANES
        if j >= stride:
            return
        sums = repeat(0)
        if slab == 0:
            sums = repeat(load(at(matrix.at_centre, j)) + bias_at(extras, j))
            if len(matrix.at_sink):
                sums = add_product(sums, at(rows.amounts, top), 1, 0, ROWS, at(matrix.at_sink, j), 0, 1)
            sums = add_lora(sums, extras, top, height, j)
        sums = drain(sums, totals + part * LANES, at(rows.scales, slab, top), load(at(matrix.scales, slab, j)))
        if slab or len(extras.onto):
            sums = add_tile(sums, at(out, top, j) if slab else at(extras.onto, top, j), stride, height)
        store_tile(at(out, top, j), stride, height, sums)


@routine
def _multiply_few(thread: int, threads: int, rows: Quantized, matrix: Packed, extras: Extras, out: np.ndarray) -> None:
    """A thread's panels are cut into streams, which take turns run by run. Each round prefetches the next."""
    slabs, tiles, runs, _ = rows.starts.shape
    mine, totals = share(matrix.values.shape[1], thread, threads), _totals_room()
    length, pace = -(-(mine.stop - mine.start) // STREAMS), _RUN_BYTES // (GROUPS * tiles)
    for index in range(STREAMS * tiles * _TILE):
        totals[index] = 0
    for slab in range(slabs):
        for first in range(mine.start, mine.start + length):
            streams = -(-(mine.stop - first) // length)
            for run in range(runs):
                ahead = at(matrix.values, slab, first, run + 1)
                for stream in range(streams):
                    weights = at(matrix.values, slab, first + stream * length, run)
                    for tile in range(tiles):
                        x, starts = at(rows.values, slab, tile, run), at(rows.starts, slab, tile, run)
                        turn = stream * tiles + tile
                        prefetching = ahead + turn * (GROUPS // STREAMS) * pace, pace, length * runs * _RUN_BYTES
                        add_byte_product(
                            len(out) - tile * ROWS, totals + turn * _TILE, x, starts, weights, 1, prefetching
                        )
            for stream in range(streams):
                for tile in range(tiles):
                    sums = totals + (stream * tiles + tile) * _TILE
                    _finish(rows, matrix, extras, out, slab, tile, first + stream * length, sums)


@routine
def _multiply_strip(
    rows: Quantized, matrix: Packed, extras: Extras, out: np.ndarray,
    slab: int, tile: int, left: int, right: int, upcoming: Pointer,
) -> None:  # fmt: skip
    """One tile of rows times panels left:right."""
    top, runs, totals = tile * ROWS, rows.starts.shape[2], _totals_room()
    for index in range(_TILE):
        totals[index] = 0
    for panel in range(left, right):
        for j in range(panel * PANEL, (panel + 1) * PANEL, LANES):
            for row in range(top, top + ROWS):
                prefetch(at(out, row, j))
                if len(extras.onto):
                    prefetch(at(extras.onto, row, j))
        x, starts, weights = at(rows.values, slab, tile), at(rows.starts, slab, tile), at(matrix.values, slab, panel)
        pace = _pace(rows.starts.shape[1])
        prefetching = upcoming + (panel - left) * runs * _RUN_BYTES, pace, GROUPS // STREAMS * pace
        add_byte_product(len(out) - top, totals, x, starts, weights, runs, prefetching)
        _finish(rows, matrix, extras, out, slab, tile, panel, totals)


@inline
def _pace(tiles: int) -> int:
    """How many bytes a tile prefetches for each group, so that a few tiles between them prefetch all."""
    return _RUN_BYTES // (GROUPS * (4 if tiles < 16 else 8))


@routine
def _multiply_many(thread: int, threads: int, rows: Quantized, matrix: Packed, extras: Extras, out: np.ndarray) -> None:
    """A job is a strip of the weights times a block of the rows.

    Given enough rows, each thread has a band of them: those that it swept, and will sweep next, and that are
    therefore in its own cache. When its band is done it helps with the others.
    """
    slabs, tiles, runs, _ = rows.starts.shape
    panels, panel_bytes = matrix.values.shape[1], runs * _RUN_BYTES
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
                    upcoming = following + (tile - top) * runs * GROUPS * _pace(tiles) % panel_bytes
                    _multiply_strip(rows, matrix, extras, out, slab, tile, left, right, upcoming)
