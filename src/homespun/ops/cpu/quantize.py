"""Turns a row of floats into the int8 operand that `byte_tiles` multiplies. Weights take the same way.

Rounding alone would ruin a model, because a few channels and tokens are thousands of times larger than the
rest. So a row first loses its predictable part, which is multiplied in float (the typical row, and the
direction in which first tokens stand out). What is left is scaled by channel and rotated by a Hadamard
matrix, which makes all channels alike. The other operand gets the inverse, so the product is unchanged.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba import types

from homespun.ops.cpu.byte_tiles import LANE_NORM, PAIR_SUM, PAIRED, RUN, WEIGHT_OFFSET
from homespun.ops.cpu.jit import inline, instruction, routine
from homespun.ops.cpu.memory import empty
from homespun.ops.cpu.processor import LANES, ROWS
from homespun.ops.cpu.simd import (
    I8,
    I64,
    INTEGERS,
    ROUNDER,
    Floats,
    Pointer,
    at,
    byte_pointer,
    fill,
    float_pointer,
    floats,
    largest,
    load,
    magnitude,
    maximum,
    pick,
    stack_room,
    swap1,
    swap2,
    swap4,
    swap8,
    total,
    write,
)

SLAB = 4096  # the most channels under one scale; a block of such rows still fits in the level 2 cache
_SIGNS = np.array([[-1 if i & bit else 1 for i in range(LANES)] for bit in (1, 2, 4, 8)], np.float32)
# Rounding can lengthen each value by a half.
LANE_LIMIT = LANE_NORM - 0.5 * math.sqrt(RUN / 2)
_PAIR_LIMIT = PAIR_SUM - 1
_slab_room = stack_room(float_pointer, SLAB)


class Conditioning(NamedTuple):
    """A row x is quantised as `gains * (x - centre - amount * sink)`, where amount = (x - centre) . sink."""

    gains: np.ndarray
    centre: np.ndarray  # this and `sink` may both be empty
    sink: np.ndarray


class Quantized(NamedTuple):
    """Rows in int8. Their channels are cut into equal slabs, and the rows into tiles."""

    values: np.ndarray  # [slabs, tiles, runs, ROWS, RUN]
    starts: np.ndarray  # [slabs, tiles, runs, ROWS]: where the sums start, see `byte_tiles`
    scales: np.ndarray  # [slabs, tiles * ROWS]
    amounts: np.ndarray  # [tiles * ROWS]: how much of the sink each row held
    jobs: np.ndarray  # [threads, a cache line]: counters for the product that follows, which a sweep resets

    @classmethod
    def empty(cls, rows: int, channels: int) -> "Quantized":
        slabs = -(-channels // SLAB)
        tiles, runs = -(-rows // ROWS), -(-channels // (max(slabs, 1) * RUN))
        shape = (slabs, tiles, runs, ROWS)
        values = empty(slabs * tiles, runs * ROWS * RUN, dtype=np.int8).reshape(*shape, RUN)
        floats = np.zeros((slabs + 1, tiles * ROWS), np.float32)
        jobs = np.empty((torch.get_num_threads(), 8), np.int64)
        return cls(values, np.empty(shape, np.int32), floats[:-1], floats[-1], jobs)


@instruction(types.void(float_pointer, types.intp, floats))
def _store_groups(builder: ir.IRBuilder, first: ir.Value, stride: ir.Value, vector: ir.Value) -> None:
    for group in range(LANES // 4):
        pointer = builder.gep(first, [builder.mul(stride, I64(group))])
        write(builder, pointer, pick(builder, vector, range(4 * group, 4 * group + 4)))


@instruction(types.void(byte_pointer, floats))
def store_low_bytes(builder: ir.IRBuilder, pointer: ir.Value, rounded: ir.Value) -> None:
    write(builder, pointer, builder.trunc(builder.bitcast(rounded, INTEGERS), ir.VectorType(I8, LANES)))


@instruction(types.float32(floats, types.int32))
def _lane(builder: ir.IRBuilder, vector: ir.Value, index: ir.Value) -> ir.Value:
    return builder.extract_element(vector, index)


@inline
def lane_totals(vector: Floats) -> Floats:
    """Element 0 becomes the total of each group's first pair, and element 2 that of each second pair."""
    vector += swap8(vector)
    vector += swap4(vector)
    return vector + swap1(vector)


@inline
def start_for(values: Floats, offset: int) -> int:
    """Where the sums of a product with these activations start, if the weights are stored plus `offset`."""
    if PAIRED:
        lanes = lane_totals(values) * -offset
        return (int(_lane(lanes, 0)) & 0xFFFF) | (int(_lane(lanes, 2)) << 16)
    return int(total(values)) * -offset


@inline
def _conditioned(x: Pointer, k: int, how: Conditioning, amount: float) -> Floats:
    """16 channels from k on, conditioned and rotated among themselves."""
    if k >= len(how.gains):
        return fill(0)
    v = load(x + k)
    if len(how.centre):
        v = v - load(at(how.centre, k)) - amount * load(at(how.sink, k))
    v *= load(at(how.gains, k))
    v = swap1(v) + v * load(at(_SIGNS, 0))
    v = swap2(v) + v * load(at(_SIGNS, 1))
    v = swap4(v) + v * load(at(_SIGNS, 2))
    return swap8(v) + v * load(at(_SIGNS, 3))


@inline
def _rotate(x: Pointer, first: int, runs: int, how: Conditioning, amount: float, rotated: Pointer) -> None:
    """Blocks of 64 channels are dealt out over all runs, so that the runs come out about equally long."""
    stride = 4 * runs
    for block in range(runs):
        k = first + block * RUN
        a, b = _conditioned(x, k, how, amount), _conditioned(x, k + 16, how, amount)
        c, d = _conditioned(x, k + 32, how, amount), _conditioned(x, k + 48, how, amount)
        a, b, c, d = a + b, a - b, c + d, c - d
        place = rotated + 4 * block
        _store_groups(place, stride, a + c)
        _store_groups(place + 4 * stride, stride, b + d)
        _store_groups(place + 8 * stride, stride, a - c)
        _store_groups(place + 12 * stride, stride, b - d)


@inline
def _step_size(rotated: Pointer, runs: int) -> float:
    """The finest step with which the row keeps within the limits of this processor's byte product."""
    peak = longest = everything = fill(0)
    for run in range(runs):
        squares = fill(0)
        for k in range(0, RUN, LANES):
            size = magnitude(load(rotated + (run * RUN + k)))
            squares += size * size
            peak = maximum(peak, size + swap1(size) if PAIRED else size)
        if PAIRED:
            longest = maximum(longest, lane_totals(squares))
        everything += squares
    step = max(largest(peak) / _PAIR_LIMIT, math.sqrt(largest(longest)) / LANE_LIMIT, 1e-18)
    return step + 0 * total(everything)  # not finite if the row is not, so that trouble stays visible


@routine
def quantize_row(x: Pointer, row: int, how: Conditioning, into: Quantized) -> None:
    rotated, along = _slab_room(), fill(0)
    for k in range(0, len(how.centre), LANES):
        along += (load(x + k) - load(at(how.centre, k))) * load(at(how.sink, k))
    at(into.amounts, row)[0] = amount = total(along)

    slabs, _, runs, _ = into.starts.shape
    for slab in range(slabs):
        _rotate(x, slab * runs * RUN, runs, how, amount, rotated)
        step = _step_size(rotated, runs)
        at(into.scales, slab, row)[0] = step / 8  # the rotation lengthened the row by sqrt(64)
        per_step = fill(1 / step)
        values = at(into.values, slab, row // ROWS, 0, row % ROWS)
        starts = at(into.starts, slab, row // ROWS, 0, row % ROWS)
        sums = fill(0)
        for run in range(runs):
            for k in range(0, RUN, LANES):
                rounded = load(rotated + (run * RUN + k)) * per_step + ROUNDER
                store_low_bytes(values + (run * ROWS * RUN + k), rounded)
                sums += rounded - ROUNDER
            if PAIRED:
                starts[run * ROWS] = start_for(sums, WEIGHT_OFFSET)
                sums = fill(0)
            else:
                starts[run * ROWS] = 0  # all that is needed goes into the first
        if not PAIRED:
            starts[0] = start_for(sums, WEIGHT_OFFSET)
