"""Multiplies straight by 4-bit codes, which is what decoding wants, since it is bound by memory.

The weights cannot be rotated, so activations get a step for each block of 32 instead. A code is turned into a byte by
a table, and each block's integer sum is scaled and added up in float. The table's bytes are levels plus 64.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba import types

from homespun.ops.cpu.byte_tiles import (
    BYTES,
    INTS,
    OUTPUTS,
    PAIRED,
    RUN,
    STREAMS,
    VECTORS,
    Prefetching,
    add_columns,
    as_ints,
    begin,
    byte_sums,
    for_any_height,
)
from homespun.ops.cpu.codes import BLOCK, Codes, look_up
from homespun.ops.cpu.elementwise import Stage
from homespun.ops.cpu.extras import Extras
from homespun.ops.cpu.jit import instruction, kernel, share
from homespun.ops.cpu.memory import empty
from homespun.ops.cpu.processor import FEATURES, LANES, PANEL, REGISTER_BITS, ROWS
from homespun.ops.cpu.product import Place, add_runs, add_totals, multiply
from homespun.ops.cpu.quantize import lane_totals, start_for, store_low_bytes
from homespun.ops.cpu.simd import (
    F32,
    FLOATS,
    I8,
    ROUNDER,
    Pointer,
    at,
    byte_pointer,
    call,
    float_pointer,
    floats,
    int_pointer,
    largest,
    load,
    magnitude,
    maximum,
    pick,
    prefetch,
    read,
    spread,
    stack_room,
    total,
    write,
)
from homespun.ops.cpu.sweep import Thin, sweep
from homespun.ops.cpu.tiles import Tile, tile

OFFSET = 64
_WORDS = BLOCK // 8  # in a block
_REALS = ir.VectorType(F32, OUTPUTS)
_NO_ZEROS = np.zeros(PANEL, np.float32)
_block_room = stack_room(float_pointer, BLOCK)


class Blocks(NamedTuple):
    """Rows in int8. In each word's 8 places, those of the low halves of bytes come first."""

    values: np.ndarray  # [tiles, runs, ROWS, RUN]
    starts: np.ndarray  # [1, tiles, blocks, ROWS]: where the sums start, see `byte_tiles`
    factors: np.ndarray  # [tiles, blocks, 2, ROWS]: each block's step, and the sum of its values
    jobs: np.ndarray  # as in `Quantized`


class Nibbles(NamedTuple):
    """A `Multiplier`. The first four fields are those of `Codes`."""

    values: np.ndarray
    scales: np.ndarray
    zeros: np.ndarray
    groups: np.ndarray
    inputs: np.ndarray  # at each place, or empty if they are in order
    table: np.ndarray
    unit: float  # what a level of 1 comes to in the table
    longest: float  # that a lane of activations may be, for its sum to fit in 16 bits

    @classmethod
    def of(cls, codes: Codes) -> "Nibbles":
        levels, unit = np.arange(16) - codes.middle, 1.0
        if len(codes.levels):  # the unit is chosen so that the levels come close to whole numbers
            levels, units = codes.levels, np.linspace(50, 63, 1000) / np.abs(codes.levels).max()
            errors = np.outer(units, levels).round() / units[:, None] - levels
            unit = float(units[np.square(errors).sum(axis=1).argmin()])
        table, inputs = (levels * unit).round(), codes.places.argsort().astype(np.int32)
        # A lane has 16 values, and rounding can lengthen each by a half.
        longest = (2**15 - 1) / (4 * np.abs(table).max()) - 2 if PAIRED else math.inf
        inputs = inputs[: len(inputs) * bool((np.diff(inputs) != 1).any())]
        return cls(*codes[:3], codes.groups, inputs, (table + OFFSET).astype(np.int8), unit, float(longest))

    def room_for(self, x: np.ndarray) -> Blocks:
        tiles, blocks = -(-len(x) // ROWS), x.shape[1] // BLOCK
        return Blocks(
            empty(tiles, x.shape[1] // RUN, ROWS, RUN, dtype=np.int8),
            np.zeros((1, tiles, blocks, ROWS), np.int32),
            np.zeros((tiles, blocks, 2, ROWS), np.float32),
            np.empty((torch.get_num_threads(), 8), np.int64),
        )

    def multiply(self, x: np.ndarray, stage: Stage, thin: Thin, extras: Extras, out: np.ndarray, room: Blocks) -> None:
        sweep(x, stage, thin=thin)
        _quantize(x, self, room)
        multiply(room, self, extras, out)


@instruction(floats(floats))
def _evens_first(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    return pick(builder, vector, [word + place for word in (0, 8) for place in (0, 2, 4, 6, 1, 3, 5, 7)])


@kernel
def _quantize(thread: int, threads: int, x: np.ndarray, matrix: Nibbles, into: Blocks) -> None:
    at(into.jobs, thread)[0] = 0
    blocks, gathered = x.shape[1] // BLOCK, _block_room()
    for row in share(len(x), thread, threads):
        top, own = row // ROWS, row % ROWS
        for block in range(blocks):
            source = at(x, row, block * BLOCK)
            if len(matrix.inputs):
                source = gathered
                for place in range(BLOCK):
                    gathered[place] = at(x, row, at(matrix.inputs, block * BLOCK + place)[0])[0]
            a, b = _evens_first(load(source)), _evens_first(load(source + LANES))
            length = math.sqrt(largest(lane_totals(a * a + b * b)))
            step = max(largest(maximum(magnitude(a), magnitude(b))) / 127, length / matrix.longest, 1e-18)
            step += 0 * total(a + b)  # not finite if the block is not, so that trouble stays visible
            a, b = a * (1 / step) + ROUNDER, b * (1 / step) + ROUNDER
            values = at(into.values, top, block // 2, own, block % 2 * BLOCK)
            store_low_bytes(values, a)
            store_low_bytes(values + LANES, b)
            sums = (a - ROUNDER) + (b - ROUNDER)
            at(into.starts, 0, top, block, own)[0] = start_for(sums, OFFSET)
            at(into.factors, top, block, 0, own)[0] = step / matrix.unit
            at(into.factors, top, block, 1, own)[0] = total(sums) * -matrix.unit


def _translated(builder: ir.IRBuilder, table: ir.Value, codes: ir.Value) -> ir.Value:
    sixteen = read(builder, table, ir.VectorType(I8, 16))
    if "avx2" not in FEATURES:
        if "neon" in FEATURES:
            return call(builder, "llvm.aarch64.neon.tbl1.v16i8", BYTES, sixteen, codes)
        return look_up(builder, sixteen, codes)
    name = "avx512.pshuf.b.512" if REGISTER_BITS == 512 else "avx2.pshuf.b"
    return call(builder, f"llvm.x86.{name}", BYTES, pick(builder, sixteen, [*range(16)] * (BYTES.count // 16)), codes)


@for_any_height
def _add_nibble_product(height: int) -> Callable[..., None]:
    """totals[height, PANEL] += one block's product. The totals are floats."""

    @instruction(byte_sums(byte_sums, byte_pointer, byte_pointer, byte_pointer, types.int32))
    def add_half(
        builder: ir.IRBuilder, sums: ir.Value, x: ir.Value, words: ir.Value, table: ir.Value, shift: ir.Value
    ) -> ir.Value:
        columns = []
        for vector in range(VECTORS):
            shifted = builder.lshr(read(builder, words, INTS, vector * BYTES.count), spread(builder, shift, OUTPUTS))
            codes = builder.and_(builder.bitcast(shifted, BYTES), BYTES([15] * BYTES.count))
            columns.append(_translated(builder, table, codes))
        return add_columns(builder, sums, x, columns, height)

    @instruction(types.void(int_pointer, byte_sums, float_pointer, float_pointer, float_pointer))
    def settle(
        builder: ir.IRBuilder, totals: ir.Value, sums: ir.Value, factors: ir.Value, scales: ir.Value, zeros: ir.Value
    ) -> None:
        def fused(*values: ir.Value) -> ir.Value:
            return call(builder, f"llvm.fmuladd.v{OUTPUTS}f32", _REALS, *values)

        for index in range(height * VECTORS):
            row, first = index // VECTORS, index % VECTORS * OUTPUTS
            step, whole = (spread(builder, read(builder, factors, F32, place), OUTPUTS) for place in (row, ROWS + row))
            counts = builder.sitofp(as_ints(builder, builder.extract_value(sums, index)), _REALS)
            counts = fused(whole, read(builder, zeros, _REALS, first), counts)
            scale = builder.fmul(step, read(builder, scales, _REALS, first))
            write(
                builder, totals, fused(counts, scale, read(builder, totals, _REALS, index * OUTPUTS)), index * OUTPUTS
            )

    def add_product(
        matrix: Nibbles, rows: Blocks, place: Place, first: int, count: int, totals: Pointer, prefetching: Prefetching
    ) -> None:
        (_, top, panel), (ahead, pace, apart), table = place, prefetching, at(matrix.table)
        for index in range(2 * count):
            block = 2 * first + index
            x, words = at(rows.values, top, block >> 1, 0, (block & 1) * BLOCK), at(matrix.values, 0, panel)
            words, sums = words + block * _WORDS * 4 * PANEL, begin(at(rows.starts, 0, top, block))
            for word in range(STREAMS):
                prefetch(ahead + ((index + (index >> 1) * 6) * pace + word * apart))
                sums = add_half(sums, x + 8 * word, words + word * 4 * PANEL, table, 0)
                sums = add_half(sums, x + (8 * word + 4), words + word * 4 * PANEL, table, 4)
            group = at(matrix.groups, block)[0]
            scales, zeros = at(matrix.scales, panel, group), at(_NO_ZEROS)
            prefetch(scales + 4 * PANEL)
            if len(matrix.zeros):
                zeros = at(matrix.zeros, panel, group)
                prefetch(zeros + 4 * PANEL)
            settle(totals, sums, at(rows.factors, top, block), scales, zeros)

    return add_product


@add_runs.register(Nibbles)
def _add_nibble_runs(
    matrix: Nibbles, rows: Blocks, place: Place, height: int, first: int, count: int,
    totals: Pointer, ahead: Prefetching,
) -> None:  # fmt: skip
    _add_nibble_product(height, (matrix, rows, place, first, count, totals, ahead))


@instruction(tile(tile, int_pointer))
def _take(builder: ir.IRBuilder, sums: ir.Value, totals: ir.Value) -> ir.Value:
    for row in range(ROWS):
        added = builder.fadd(builder.extract_value(sums, row), read(builder, totals, FLOATS, row * PANEL))
        write(builder, totals, FLOATS([0] * LANES), row * PANEL)
        sums = builder.insert_value(sums, added, row)
    return sums


@add_totals.register(Nibbles)
def _add_floats(matrix: Nibbles, rows: Blocks, place: Place, part: int, totals: Pointer, sums: Tile) -> Tile:
    return _take(sums, totals + part * LANES)
