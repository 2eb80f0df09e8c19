"""The int8 product of ROWS activations with PANEL weights, for each kind of processor.

Every instruction used here multiplies groups of 4 bytes. A run is 16 groups, so 64 channels:

    activations  [runs, ROWS, 16 groups, 4]     one group is broadcast at a time
    weights      [runs, 16 groups, PANEL, 4]    one vector holds a group of several outputs

x86 wants one side unsigned, so there the weights are stored plus 128, and sums start at -128 times the
activations' sum to make up for it.

Without VNNI, x86 can only multiply bytes and add neighbouring pairs into 16 bits. Widening each result to
32 bits would halve the speed, so a whole run is summed in 16 bits: two lanes of 32 products for each output.
That is exact, because `quantize` keeps both sides within LANE_NORM and PAIR_SUM: a lane's true sum then fits
(Cauchy-Schwarz), and wrapping around on the way there does no harm.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from homespun.ops.cpu.jit import inline, instruction
from homespun.ops.cpu.processor import BYTE_PRODUCT, HEIGHTS, LANES, PANEL, REGISTER_BITS, ROWS
from homespun.ops.cpu.simd import (
    FLOATS,
    I8,
    I16,
    I32,
    I64,
    INTEGERS,
    Pointer,
    Registers,
    byte_pointer,
    call,
    float_pointer,
    floats,
    int_pointer,
    pick,
    prefetch,
    read,
    spread,
    write,
)
from homespun.ops.cpu.tiles import add_products, tile

RUN = 64
GROUPS = RUN // 4
STREAMS = 4  # places in memory that are prefetched side by side; one alone gets half the bandwidth
PAIRED = BYTE_PRODUCT == "pairs"
WEIGHT_OFFSET = 128 if BYTE_PRODUCT in ("pairs", "vnni") else 0
LANE_NORM = 181.0  # the longest that a lane's 32 values may be as a vector: 181 * 181 < 2 ** 15
PAIR_SUM = 128.0  # the most that two neighbouring activations' sizes may add up to: 128 * 255 < 2 ** 15

# Where to start, the bytes from one prefetch of a stream to its next, and those between streams. There is one
# prefetch to each group, since bursts of them slow memory down.
type Prefetching = tuple[Pointer, int, int]

OUTPUTS = REGISTER_BITS // 32  # in one register
VECTORS = PANEL // OUTPUTS
BYTES, _SHORTS, INTS = (ir.VectorType(kind, REGISTER_BITS // kind.width) for kind in (I8, I16, I32))
_SUMS = _SHORTS if PAIRED else INTS
byte_sums = Registers("sums", ir.ArrayType(_SUMS, ROWS * VECTORS))


def _dot(builder: ir.IRBuilder, sums: ir.Value, weights: ir.Value, activations: ir.Value) -> ir.Value:
    if PAIRED:
        name = "avx512.pmaddubs.w.512" if REGISTER_BITS == 512 else "avx2.pmadd.ub.sw"
        return builder.add(sums, call(builder, f"llvm.x86.{name}", _SHORTS, weights, activations))
    if BYTE_PRODUCT == "vnni":
        return call(builder, f"llvm.x86.avx512.vpdpbusd.{REGISTER_BITS}", INTS, sums, weights, activations)
    if BYTE_PRODUCT == "sdot":
        return call(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", INTS, sums, weights, activations)
    wide = ir.VectorType(I32, BYTES.count)
    products = builder.mul(builder.sext(weights, wide), builder.sext(activations, wide))
    for byte in range(4):
        sums = builder.add(sums, pick(builder, products, range(byte, BYTES.count, 4)))
    return sums


def as_ints(builder: ir.IRBuilder, sums: ir.Value) -> ir.Value:
    if not PAIRED:
        return sums
    name = "avx512.pmaddw.d.512" if REGISTER_BITS == 512 else "avx2.pmadd.wd"
    return call(builder, f"llvm.x86.{name}", INTS, sums, _SHORTS([1] * _SHORTS.count))


@instruction(byte_sums(int_pointer))
def begin(builder: ir.IRBuilder, starts: ir.Value) -> ir.Value:
    rows = [builder.bitcast(spread(builder, read(builder, starts, I32, row), OUTPUTS), _SUMS) for row in range(ROWS)]
    return cgutils.pack_array(builder, [row for row in rows for _ in range(VECTORS)])


def _in_order(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """A fence that emits nothing. Left to reorder these sums, LLVM runs out of registers (20% slower)."""
    if BYTE_PRODUCT == "portable":
        return value
    register = "w" if BYTE_PRODUCT == "sdot" else "v"
    return builder.asm(ir.FunctionType(value.type, [value.type]), "", f"={register},0", [value], side_effect=True)


def add_columns(
    builder: ir.IRBuilder, sums: ir.Value, activations: ir.Value, columns: list[ir.Value], height: int
) -> ir.Value:
    """One group of each row, times one group of each of the panel's outputs."""
    for row in range(height):
        group = builder.bitcast(spread(builder, read(builder, activations, I32, row * RUN), OUTPUTS), BYTES)
        for index, column in enumerate(columns, row * VECTORS):
            added = _dot(builder, builder.extract_value(sums, index), column, group)
            sums = builder.insert_value(sums, _in_order(builder, added), index)
    return sums


def for_any_height(version_for: Callable[[int], Callable[..., None]]) -> Callable[..., None]:
    """Takes a height and then the arguments, and runs the lowest version that is high enough."""

    def named(function: Callable[..., None], suffix: object) -> Callable[..., None]:
        function.__qualname__ = f"{version_for.__name__}_{suffix}"  # compiled code goes by name
        return inline(function)

    one_row, third, two_thirds, whole = (named(version_for(height), height) for height in HEIGHTS)

    def choose(height: int, arguments: tuple[Any, ...]) -> None:
        if height > HEIGHTS[2]:
            whole(*arguments)
        elif height > HEIGHTS[1]:
            two_thirds(*arguments)
        elif height > HEIGHTS[0]:
            third(*arguments)
        else:
            one_row(*arguments)

    return named(choose, "any")


@for_any_height
def add_byte_product(height: int) -> Callable[..., None]:
    """totals[height, PANEL] += activations weights'."""

    @instruction(byte_sums(byte_sums, byte_pointer, byte_pointer))
    def add_group(builder: ir.IRBuilder, sums: ir.Value, activations: ir.Value, weights: ir.Value) -> ir.Value:
        columns = [read(builder, weights, BYTES, vector * BYTES.count) for vector in range(VECTORS)]
        return add_columns(builder, sums, activations, columns, height)

    @instruction(types.void(int_pointer, byte_sums))
    def settle(builder: ir.IRBuilder, totals: ir.Value, sums: ir.Value) -> None:
        for index in range(height * VECTORS):
            before = read(builder, totals, INTS, index * OUTPUTS)
            after = builder.add(before, as_ints(builder, builder.extract_value(sums, index)))
            write(builder, totals, after, index * OUTPUTS)

    def add_product(
        totals: Pointer, activations: Pointer, starts: Pointer, weights: Pointer, runs: int, prefetching: Prefetching
    ) -> None:
        ahead, pace, apart = prefetching
        sums = begin(starts)
        for run in range(runs):
            if PAIRED:
                sums = begin(starts + run * ROWS)
            x, w = activations + run * ROWS * RUN, weights + run * PANEL * RUN
            for step in range(GROUPS // STREAMS):
                for stream in range(STREAMS):
                    group = step * STREAMS + stream
                    prefetch(ahead + ((run * GROUPS + step) * pace + stream * apart))
                    sums = add_group(sums, x + group * 4, w + group * 4 * PANEL)
            if PAIRED:
                settle(totals, sums)
        if not PAIRED:
            settle(totals, sums)

    return add_product


@instruction(tile(tile, int_pointer, float_pointer, floats))
def drain(
    builder: ir.IRBuilder, sums: ir.Value, totals: ir.Value, row_scales: ir.Value, column_scales: ir.Value
) -> ir.Value:
    """Adds 16 columns of `totals`, scaled, to a float tile, and clears them for the next product."""
    for row in range(ROWS):
        counts = builder.sitofp(read(builder, totals, INTEGERS, row * PANEL), FLOATS)
        write(builder, totals, INTEGERS([0] * LANES), row * PANEL)
        scales = builder.fmul(spread(builder, builder.load(builder.gep(row_scales, [I64(row)]))), column_scales)
        added = add_products(builder, counts, scales, builder.extract_value(sums, row))
        sums = builder.insert_value(sums, added, row)
    return sums
