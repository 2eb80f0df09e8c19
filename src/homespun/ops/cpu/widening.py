"""Widens codes into an int8 matrix just before a product, and forgets it afterwards.

It follows the method of `Int8Matrix.of`, but here each lane of a vector is another output, so the
rotation only adds whole vectors, and each output's step is found once and kept.
"""

from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numba import types

from homespun.ops.cpu.byte_tiles import GROUPS, PAIRED, RUN, WEIGHT_OFFSET
from homespun.ops.cpu.codes import Codes, column, prefetch_column
from homespun.ops.cpu.elementwise import Stage
from homespun.ops.cpu.extras import Extras
from homespun.ops.cpu.int8_matrix import Int8Matrix, Panels
from homespun.ops.cpu.jit import inline, instruction, kernel, routine, share
from homespun.ops.cpu.memory import empty
from homespun.ops.cpu.processor import LANES, PANEL
from homespun.ops.cpu.quantize import LANE_LIMIT, SLAB, Conditioning, Quantized
from homespun.ops.cpu.simd import (
    INTEGERS,
    ROUNDER,
    Floats,
    Pointer,
    at,
    byte_pointer,
    fill,
    float_pointer,
    floats,
    load,
    magnitude,
    maximum,
    square_root,
    stack_room,
    store,
    write,
)
from homespun.ops.cpu.sweep import Thin
from homespun.ops.cpu.tiles import transpose_8x8

_PAGE = 2**20  # all matrices ask for rows of this size, and so take turns in one buffer
_block_room, _square_room = stack_room(float_pointer, RUN * LANES), stack_room(float_pointer, LANES * LANES)
_lengths_room = stack_room(float_pointer, 2 * SLAB // RUN * LANES)


class Widening(NamedTuple):
    """A `Multiplier` by the matrix or, if `back`, by its transpose."""

    codes: Codes
    back: bool
    conditioning: Conditioning
    panels: Panels  # with no values

    @classmethod
    def of(
        cls, codes: Codes, back: bool, conditioning: Conditioning, at_centre: np.ndarray, at_sink: np.ndarray
    ) -> "Widening":
        shape = Panels.shape(*codes.shape[:: -1 if back else 1])
        scales, nothing = np.ones((shape[0], shape[1] * PANEL), np.float32), np.empty((0, *shape[1:]), np.int8)
        _widen(codes, int(back), conditioning.gains, scales, nothing)
        return cls(codes, back, conditioning, Panels(nothing, scales, at_centre, at_sink))

    def widened(self) -> Int8Matrix:
        shape = len(self.panels.scales), *self.panels.values.shape[1:]
        size = int(np.prod(shape))
        values = empty(-(-size // _PAGE), _PAGE, dtype=np.int8).reshape(-1)[:size].reshape(shape)
        _widen(self.codes, int(self.back), self.conditioning.gains, self.panels.scales, values)
        return Int8Matrix(self.conditioning, self.panels._replace(values=values))

    def room_for(self, x: np.ndarray) -> Quantized:
        return Quantized.empty(*x.shape)

    def multiply(
        self, x: np.ndarray, stage: Stage, thin: Thin, extras: Extras, out: np.ndarray, room: Quantized
    ) -> None:
        self.widened().multiply(x, stage, thin, extras, out, room)


@instruction(types.void(byte_pointer, floats, floats, floats, floats))
def _store_group(builder: ir.IRBuilder, pointer: ir.Value, a: ir.Value, b: ir.Value, c: ir.Value, d: ir.Value) -> None:
    """Each lane's word gets the low bytes of the four."""
    word = builder.bitcast(d, INTEGERS)
    for rounded in c, b, a:
        byte = builder.and_(builder.bitcast(rounded, INTEGERS), INTEGERS([255] * LANES))
        word = builder.or_(builder.shl(word, INTEGERS([8] * LANES)), byte)
    write(builder, pointer, word)


@inline
def _butterfly(first: Pointer, apart: int) -> tuple[Floats, Floats, Floats, Floats]:
    a, b, c, d = load(first), load(first + apart), load(first + 2 * apart), load(first + 3 * apart)
    a, b, c, d = a + b, a - b, c + d, c - d
    return a + c, b + d, a - c, b - d


@routine
def _gather(codes: Codes, back: int, gains: np.ndarray, j: int, first: int, block: Pointer) -> None:
    """64 channels of the product's outputs j:j + 16, rotated but for the last step, which is within each group."""
    square, count = _square_room(), max(0, min(RUN, len(gains) - first))
    if back:
        for start in range(0, count, LANES):
            signs = load(at(gains, first + start))
            for k in range(LANES):
                prefetch_column(codes, first + start + RUN, j + k)
                store(square + k * LANES, column(codes, first + start, j + k) * signs)
            for row in range(0, LANES, 8):
                for k in range(0, LANES, 8):
                    transpose_8x8(square + (k * LANES + row), LANES, block + ((start + row) * LANES + k), LANES)
    else:
        for k in range(count):
            store(block + k * LANES, column(codes, j, first + k) * (np.float32(1) / at(gains, first + k)[0]))
    for k in range(count, RUN):
        store(block + k * LANES, 0)
    for apart in (16, 4):
        for k in range(GROUPS):
            place = block + (k // apart * 4 * apart + k % apart) * LANES
            a, b, c, d = _butterfly(place, apart * LANES)
            store(place, a)
            store(place + apart * LANES, b)
            store(place + 2 * apart * LANES, c)
            store(place + 3 * apart * LANES, d)


@kernel
def _widen(
    thread: int, threads: int, codes: Codes, back: int, gains: np.ndarray, scales: np.ndarray, values: np.ndarray
) -> None:
    """Writes the `values` or, if there are none, finds the `scales`. Groups are dealt out as in `quantize`."""
    runs, block, lengths = values.shape[2], _block_room(), _lengths_room()
    for slab in range(len(scales)):
        for part in share((len(codes.places) if back else codes.outputs) // LANES, thread, threads):
            j, peak, longest = part * LANES, fill(1e-18), fill(0)
            per_step, rounder = 0.125 / load(at(scales, slab, j)), fill(ROUNDER + WEIGHT_OFFSET)
            for lane in range(0 if len(values) else 2 * runs):
                store(lengths + lane * LANES, 0)
            for run in range(runs):
                _gather(codes, back, gains, j, (slab * runs + run) * RUN, block)
                for group in range(GROUPS):
                    a, b, c, d = _butterfly(block + 4 * group * LANES, LANES)
                    place = run + group * runs
                    if len(values):
                        a, b = a * per_step + rounder, b * per_step + rounder
                        c, d = c * per_step + rounder, d * per_step + rounder
                        _store_group(at(values, slab, j // PANEL, 0, place, j % PANEL), a, b, c, d)
                        continue
                    peak = maximum(
                        peak, maximum(maximum(magnitude(a), magnitude(b)), maximum(magnitude(c), magnitude(d)))
                    )
                    own = lengths + 2 * (place // GROUPS) * LANES
                    store(own, load(own) + a * a + b * b)
                    store(own + LANES, load(own + LANES) + c * c + d * d)
            if not len(values):
                for lane in range(2 * runs if PAIRED else 0):
                    longest = maximum(longest, load(lengths + lane * LANES))
                step = maximum(peak / 127, square_root(longest) / LANE_LIMIT) + 0 * load(lengths)  # NaN stays visible
                store(at(scales, slab, j), step / 8)  # the rotation lengthened the row by sqrt(64)
