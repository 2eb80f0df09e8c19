"""A whole float product within one thread of a kernel, in tiles that are up to four vectors wide."""

import itertools
from collections.abc import Callable

from llvmlite import ir
from numba import types
from numba.core import cgutils

from homespun.ops.cpu.jit import instruction, routine
from homespun.ops.cpu.processor import LANES, STRIP_HEIGHTS
from homespun.ops.cpu.simd import FLOATS, Pointer, float_pointer, read, spread, write
from homespun.ops.cpu.tiles import add_products, row_pointers

AddProducts = Callable[[ir.IRBuilder, ir.Value, ir.Value, ir.Value], ir.Value]  # from two factors and the sums
_WIDEST = len(STRIP_HEIGHTS)


def _strip(vectors: int, combine: AddProducts) -> Callable[..., None]:
    """For just so many vectors of columns. The wider a tile, the fewer loads it needs for each product."""
    height = STRIP_HEIGHTS[vectors - 1]

    @instruction(types.void(*[float_pointer] * 3, *[types.intp] * 6, types.boolean))
    def one_tile(
        builder: ir.IRBuilder, c: ir.Value, a: ir.Value, b: ir.Value, c_row: ir.Value, a_row: ir.Value,
        a_step: ir.Value, b_step: ir.Value, rows: ir.Value, depth: ir.Value, add: ir.Value,
    ) -> None:  # fmt: skip
        lefts, outs = (row_pointers(builder, *place, rows, height) for place in ((a, a_row), (c, c_row)))
        cells = itertools.product(range(height), range(0, vectors * LANES, LANES))
        sums = {cell: cgutils.alloca_once_value(builder, FLOATS(None)) for cell in cells}
        with cgutils.for_range(builder, depth) as loop:
            down, along = builder.gep(b, [builder.mul(loop.index, b_step)]), builder.mul(loop.index, a_step)
            for (row, j), room in sums.items():
                left = spread(builder, builder.load(builder.gep(lefts[row], [along])))
                builder.store(combine(builder, left, read(builder, down, FLOATS, j), builder.load(room)), room)
        with builder.if_then(add):
            for (row, j), room in sums.items():
                builder.store(builder.fadd(builder.load(room), read(builder, outs[row], FLOATS, j)), room)
        for (row, j), room in sums.items():
            write(builder, outs[row], builder.load(room), j)

    def strip(
        c: Pointer, c_row: int, a: Pointer, a_row: int, a_step: int, b: Pointer, b_step: int,
        rows: int, depth: int, add: bool,
    ) -> None:  # fmt: skip
        for i in range(0, rows, height):
            one_tile(c + i * c_row, a + i * a_row, b, c_row, a_row, a_step, b_step, rows - i, depth, add)

    strip.__qualname__ = f"{combine.__name__}_{vectors}"  # compiled code goes by name
    return routine(strip)


def multiplier(combine: AddProducts) -> Callable[..., None]:
    strips = [_strip(vectors, combine) for vectors in range(1, _WIDEST + 1)]
    one, two, three, four = (strips * 4)[:4]  # where there is only one, the others are never reached

    def multiply(
        c: Pointer, c_row: int, a: Pointer, a_row: int, a_step: int, b: Pointer, b_step: int,
        rows: int, columns: int, depth: int, add: bool,
    ) -> None:  # fmt: skip
        """c = a b, or c += a b. Swapping a's two strides transposes it. Columns come in sixteens."""
        for j in range(0, columns, _WIDEST * LANES):
            vectors = min(_WIDEST, (columns - j) // LANES)
            arguments = c + j, c_row, a, a_row, a_step, b + j, b_step, rows, depth, add
            if vectors == 1:
                one(*arguments)
            elif vectors == 2:
                two(*arguments)
            elif vectors == 3:
                three(*arguments)
            else:
                four(*arguments)

    multiply.__qualname__ = f"{combine.__name__}_any"
    return routine(multiply)


multiply = multiplier(add_products)
