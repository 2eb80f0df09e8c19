"""Vectors of 16 floats and raw pointers for Numba, which has neither.

Kernels written with these get the instructions they ask for on any processor, with no index checks or
reference counts in their loops. A number used in place of a vector fills every lane.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, lower_cast, models, overload, register_model, type_callable

from homespun.ops.cpu.jit import inline, instruction
from homespun.ops.cpu.processor import LANES

# These exist only in compiled code.
type Floats = Any
type Pointer = Any

I8, I16, I32, I64, F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
HALVES = ir.VectorType(ir.HalfType(), LANES)
FLOATS, INTEGERS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)


class Registers(types.Type):
    """A value that Numba passes around without looking inside."""

    def __init__(self, name: str, layout: ir.Type) -> None:
        super().__init__(name)
        self.layout = layout


class Vector(Registers):
    pass


@register_model(Registers)
@register_model(Vector)
class _RegistersModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Registers) -> None:
        super().__init__(manager, kind, kind.layout)


floats = Vector("floats", FLOATS)
float_pointer = types.CPointer(types.float32)
byte_pointer = types.CPointer(types.int8)
int_pointer = types.CPointer(types.int32)
half_pointer = types.CPointer(types.int16)  # to fp16, for which Numba has no type


# Writing IR


def call(builder: ir.IRBuilder, name: str, returns: ir.Type, *values: ir.Value, **options: Any) -> ir.Value:
    signature = ir.FunctionType(returns, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values, **options)


def pick(builder: ir.IRBuilder, vector: ir.Value, lanes: Sequence[int]) -> ir.Value:
    return builder.shuffle_vector(vector, vector, ir.VectorType(I32, len(lanes))(list(lanes)))


def spread(builder: ir.IRBuilder, value: ir.Value, lanes: int = LANES) -> ir.Value:
    return pick(builder, builder.insert_element(ir.VectorType(value.type, 1)(None), value, I32(0)), [0] * lanes)


def read(builder: ir.IRBuilder, pointer: ir.Value, kind: ir.Type, offset: int = 0) -> ir.Value:
    return builder.load(builder.bitcast(builder.gep(pointer, [I64(offset)]), kind.as_pointer()), align=1)


def write(builder: ir.IRBuilder, pointer: ir.Value, value: ir.Value, offset: int = 0) -> None:
    builder.store(value, builder.bitcast(builder.gep(pointer, [I64(offset)]), value.type.as_pointer()), align=1)


def read_floats(builder: ir.IRBuilder, pointer: ir.Value) -> ir.Value:
    """From fp32 or fp16."""
    if pointer.type.pointee == F32:
        return read(builder, pointer, FLOATS)
    return builder.fpext(read(builder, pointer, HALVES), FLOATS)


def _as_stored(builder: ir.IRBuilder, pointer: ir.Value, vector: ir.Value) -> ir.Value:
    if pointer.type.pointee == F32:
        return vector
    return builder.bitcast(builder.fptrunc(vector, HALVES), ir.VectorType(I16, LANES))


# Pointers


@intrinsic
def at(_: Any, array: Any, *indices: Any) -> tuple[Any, Callable[..., Any]]:
    """A pointer to `array[indices]`. Indices that are left out are 0."""

    def emit(context: Any, builder: ir.IRBuilder, _: Any, values: Any) -> ir.Value:
        given = [*cgutils.unpack_tuple(builder, values[1]), *[I64(0)] * (array.ndim - len(indices))]
        return cgutils.get_item_pointer(
            context, builder, array, context.make_array(array)(context, builder, values[0]), given
        )

    packed = types.StarArgTuple.from_types([types.intp] * len(indices))
    return types.CPointer(array.dtype)(array, packed), emit


type_callable(operator.add)(lambda _: lambda left, right: left if isinstance(left, types.CPointer) else None)


@lower_builtin(operator.add, types.CPointer, types.int64)
def _advance(context: Any, builder: ir.IRBuilder, _: Any, values: Any) -> ir.Value:
    return builder.gep(values[0], values[1:])


@intrinsic
def prefetch(_: Any, pointer: Any) -> tuple[Any, Callable[..., Any]]:
    """Asks for a cache line. The address need not be valid."""

    def emit(context: Any, builder: ir.IRBuilder, _: Any, values: Any) -> None:
        address = builder.bitcast(values[0], I8.as_pointer())
        call(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(2), I32(1))  # read, level 2, data

    return types.void(pointer), emit


def stack_room(pointer: Any, count: int) -> Callable[[], Pointer]:
    """Makes a function that gives its caller room for `count` values of 32 bits, until the caller returns."""

    @instruction(pointer())
    def reserve(builder: ir.IRBuilder) -> ir.Value:
        room = cgutils.alloca_once(builder, F32 if pointer == float_pointer else I32, count)
        room.align = 64
        return room

    return reserve


# Vectors


@lower_cast(types.Number, Vector)
def _fill(context: Any, builder: ir.IRBuilder, source: Any, _: Any, value: ir.Value) -> ir.Value:
    return spread(builder, context.cast(builder, value, source, types.float32))


def _define_operator(operators: Sequence[Callable[..., Any]], opcode: str) -> None:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        left, right = (context.cast(builder, *pair, floats) for pair in zip(values, signature.args, strict=True))
        return getattr(builder, opcode)(left, right, flags=["contract"])

    for function in operators:
        type_callable(function)(lambda _: lambda left, right: floats if floats in (left, right) else None)
        for operands in (Vector, Vector), (Vector, types.Number), (types.Number, Vector):
            lower_builtin(function, *operands)(emit)


_define_operator([operator.add, operator.iadd], "fadd")
_define_operator([operator.sub, operator.isub], "fsub")
_define_operator([operator.mul, operator.imul], "fmul")
_define_operator([operator.truediv], "fdiv")


@instruction(floats(floats))
def fill(builder: ir.IRBuilder, number: ir.Value) -> ir.Value:
    return number


@instruction(floats(float_pointer), floats(half_pointer))
def load(builder: ir.IRBuilder, pointer: ir.Value) -> ir.Value:
    return read_floats(builder, pointer)


@instruction(types.void(float_pointer, floats), types.void(half_pointer, floats))
def store(builder: ir.IRBuilder, pointer: ir.Value, vector: ir.Value) -> None:
    write(builder, pointer, _as_stored(builder, pointer, vector))


@instruction(types.void(float_pointer, floats), types.void(half_pointer, floats))
def store_column(builder: ir.IRBuilder, pointer: ir.Value, vector: ir.Value) -> None:
    """Down a matrix that is 16 wide."""
    stored = _as_stored(builder, pointer, vector)
    for lane in range(LANES):
        write(builder, pointer, builder.extract_element(stored, I32(lane)), lane * LANES)


@instruction(floats(types.CPointer(types.uint16)))
def load_bf16(builder: ir.IRBuilder, pointer: ir.Value) -> ir.Value:
    halves = builder.zext(read(builder, pointer, ir.VectorType(I16, LANES)), INTEGERS)
    return builder.bitcast(builder.shl(halves, INTEGERS([16] * LANES)), FLOATS)


@instruction(floats(types.CPointer(types.uint8)))
def load_bytes(builder: ir.IRBuilder, pointer: ir.Value) -> ir.Value:
    return builder.uitofp(read(builder, pointer, ir.VectorType(I8, LANES)), FLOATS)


def load_any(pointer: Pointer) -> Floats:
    """From fp32, fp16 or bf16."""


@overload(load_any, strict=False, jit_options={"forceinline": True})
def _choose_load(pointer: Pointer) -> Floats:
    return (lambda pointer: load_bf16(pointer)) if pointer.dtype == types.uint16 else lambda pointer: load(pointer)


@instruction(types.void(types.CPointer(types.uint16), floats))
def store_bf16(builder: ir.IRBuilder, pointer: ir.Value, vector: ir.Value) -> None:
    rounded = builder.add(builder.bitcast(vector, INTEGERS), INTEGERS([0x8000] * LANES))
    write(
        builder,
        pointer,
        builder.trunc(builder.lshr(rounded, INTEGERS([16] * LANES)), ir.VectorType(I16, LANES)),
    )


@instruction(floats(floats, floats, floats, floats))
def if_less(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, then: ir.Value, otherwise: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)


@instruction(types.boolean(floats, floats))
def any_less(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.icmp_unsigned("!=", builder.bitcast(builder.fcmp_ordered("<", a, b), I16), I16(0))


@instruction(floats(floats))
def magnitude(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    return call(builder, "llvm.fabs.v16f32", FLOATS, vector)


@instruction(floats(floats))
def square_root(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    return call(builder, "llvm.sqrt.v16f32", FLOATS, vector)


@instruction(types.float32(floats))
def total(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    return call(builder, "llvm.vector.reduce.fadd.v16f32", F32, F32(-0.0), vector, fastmath=["reassoc"])


@instruction(types.float32(floats))
def largest(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    return call(builder, "llvm.vector.reduce.fmax.v16f32", F32, vector, fastmath=["nnan"])


def _swapper(distance: int) -> Callable[..., Any]:
    return instruction(floats(floats))(lambda builder, v: pick(builder, v, [i ^ distance for i in range(LANES)]))


# Each lane trades places with the one that is this far away.
swap1, swap2, swap4, swap8 = map(_swapper, (1, 2, 4, 8))

# Adding this to a small float leaves the nearest integer in the low bits of the sum.
ROUNDER = 1.5 * 2**23


@instruction(floats(floats))
def _power_of_two(builder: ir.IRBuilder, rounded: ir.Value) -> ir.Value:
    biased = builder.add(builder.bitcast(rounded, INTEGERS), INTEGERS([127] * LANES))
    return builder.bitcast(builder.shl(biased, INTEGERS([23] * LANES)), FLOATS)


@inline
def maximum(a: Floats, b: Floats) -> Floats:
    return if_less(a, b, b, a)


@inline
def exp(x: Floats) -> Floats:
    """For x below 88. It is exactly 0 below -40, which keeps slow denormal numbers out of later products."""
    rounded = x * 1.44269504 + ROUNDER
    rest = x - (rounded - ROUNDER) * 0.69314718  # within ln(2) / 2 of zero, where a short series is enough
    series = 1 + rest * (1 + rest * (1 / 2 + rest * (1 / 6 + rest * (1 / 24 + rest * (1 / 120 + rest * (1 / 720))))))
    return if_less(x, -40, 0, series * _power_of_two(rounded))
