"""Float matrix products inside kernels, built on a tile of ROWS x 16 sums that stays in registers."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from homespun.ops.cpu.jit import inline, instruction
from homespun.ops.cpu.processor import ROWS
from homespun.ops.cpu.simd import (
    F32,
    FLOATS,
    I32,
    I64,
    Pointer,
    Registers,
    call,
    float_pointer,
    floats,
    half_pointer,
    read,
    read_floats,
    spread,
    write,
)

type Tile = Any
tile = Registers("tile", ir.ArrayType(FLOATS, ROWS))


def row_pointers(
    builder: ir.IRBuilder, first: ir.Value, stride: ir.Value, rows: ir.Value, height: int = ROWS
) -> list[ir.Value]:
    """A tile at a matrix's lower edge repeats the last row, so it needs no code of its own."""
    last = builder.sub(rows, I64(1))
    indices = [call(builder, "llvm.smin.i64", I64, I64(row), last) for row in range(height)]
    return [builder.gep(first, [builder.mul(index, stride)]) for index in indices]


def add_products(builder: ir.IRBuilder, left: ir.Value, right: ir.Value, sums: ir.Value) -> ir.Value:
    return call(builder, "llvm.fmuladd.v16f32", FLOATS, left, right, sums)


@instruction(tile(floats))
def repeat(builder: ir.IRBuilder, row: ir.Value) -> ir.Value:
    return cgutils.pack_array(builder, [row] * ROWS)


@instruction(tile(tile, float_pointer, types.intp, types.intp))
def add_tile(builder: ir.IRBuilder, sums: ir.Value, first: ir.Value, stride: ir.Value, rows: ir.Value) -> ir.Value:
    for row, pointer in enumerate(row_pointers(builder, first, stride, rows)):
        added = builder.fadd(builder.extract_value(sums, row), read(builder, pointer, FLOATS))
        sums = builder.insert_value(sums, added, row)
    return sums


@instruction(types.void(float_pointer, types.intp, types.intp, tile))
def store_tile(builder: ir.IRBuilder, first: ir.Value, stride: ir.Value, rows: ir.Value, sums: ir.Value) -> None:
    # Bottom up, so that the true last row is written after its repeats.
    for row, pointer in reversed(list(enumerate(row_pointers(builder, first, stride, rows)))):
        write(builder, pointer, builder.extract_value(sums, row))


@instruction(*(tile(b, tile, float_pointer, *[types.intp] * 3) for b in (float_pointer, half_pointer)))
def _add_outer(
    builder: ir.IRBuilder, b: ir.Value, sums: ir.Value, a: ir.Value, stride: ir.Value, rows: ir.Value, at: ir.Value
) -> ir.Value:
    right = read_floats(builder, b)
    for row, pointer in enumerate(row_pointers(builder, a, stride, rows)):
        left = spread(builder, builder.load(builder.gep(pointer, [at])))
        sums = builder.insert_value(sums, add_products(builder, left, right, builder.extract_value(sums, row)), row)
    return sums


@instruction(types.void(float_pointer, types.intp, float_pointer, types.intp))
def transpose_8x8(
    builder: ir.IRBuilder, source: ir.Value, source_row: ir.Value, target: ir.Value, target_row: ir.Value
) -> None:
    def row(pointer: ir.Value, stride: ir.Value, index: int) -> ir.Value:
        return builder.gep(pointer, [builder.mul(stride, I64(index))])

    rows = [read(builder, row(source, source_row, i), ir.VectorType(F32, 8)) for i in range(8)]
    halves = [ir.VectorType(I32, 8)([k + i // 2 + i % 2 * 8 for i in range(8)]) for k in (0, 4)]
    for _ in range(3):  # three perfect shuffles
        rows = [builder.shuffle_vector(rows[i], rows[i + 4], half) for i in range(4) for half in halves]
    for i in range(8):
        write(builder, row(target, target_row, i), rows[i])


@inline
def add_product(
    sums: Tile, a: Pointer, a_row: int, a_step: int, rows: int, b: Pointer, b_step: int, depth: int
) -> Tile:
    """sums[i, j] += a[i * a_row + k * a_step] * b[k * b_step + j], over k below depth."""
    k = 0
    while k < depth:
        sums = _add_outer(b + k * b_step, sums, a, a_row, rows, k * a_step)
        k += 1
    return sums
