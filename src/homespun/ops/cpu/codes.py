"""A quantised matrix as it stays in memory: the checkpoint's own codes and scales, laid out for the kernels."""

import math
from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numba import types

from homespun.ops.cpu.byte_tiles import RUN
from homespun.ops.cpu.jit import inline, instruction, kernel, share
from homespun.ops.cpu.processor import FEATURES, LANES, PANEL
from homespun.ops.cpu.simd import (
    FLOATS,
    I32,
    INTEGERS,
    Floats,
    Pointer,
    at,
    byte_pointer,
    call,
    float_pointer,
    floats,
    load,
    pick,
    prefetch,
    read,
    spread,
    store,
)

BLOCK = 32  # places that always share a scale


class Codes(NamedTuple):
    """A weight is its group's scale times its code's level less its group's zero.

    Inputs lie in the order of their groups. Four bytes of `values` are a word of codes for one output, lowest first.
    """

    values: np.ndarray  # [1, panels, runs, words, PANEL, 4]; a run is 64 places
    scales: np.ndarray  # [panels, groups, PANEL]
    zeros: np.ndarray  # the same, or empty
    levels: np.ndarray  # [16], or empty for each code less `middle`
    middle: float
    groups: np.ndarray  # of each block
    places: np.ndarray  # of each input
    outputs: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.outputs, len(self.places)


def _fields(builder: ir.IRBuilder, words: ir.Value, shift: ir.Value, mask: ir.Value) -> ir.Value:
    return builder.and_(builder.lshr(read(builder, words, INTEGERS), spread(builder, shift)), spread(builder, mask))


@instruction(floats(byte_pointer, types.int32, types.int32))
def _codes(builder: ir.IRBuilder, words: ir.Value, shift: ir.Value, mask: ir.Value) -> ir.Value:
    return builder.sitofp(_fields(builder, words, shift, mask), FLOATS)


@instruction(floats(byte_pointer, types.int32, float_pointer))
def _levels(builder: ir.IRBuilder, words: ir.Value, shift: ir.Value, levels: ir.Value) -> ir.Value:
    codes, table = _fields(builder, words, shift, I32(15)), read(builder, levels, FLOATS)
    if "avx2" not in FEATURES or "avx512f" in FEATURES:
        return look_up(builder, table, codes)
    halves = []
    for lanes in range(8), range(8, 16):
        own = pick(builder, codes, lanes)
        low, high = (pick(builder, table, part) for part in (range(8), range(8, 16)))
        low, high = (call(builder, "llvm.x86.avx2.permps", part.type, part, own) for part in (low, high))
        halves.append(builder.select(builder.icmp_signed(">", own, own.type([7] * 8)), high, low))
    return builder.shuffle_vector(*halves, INTEGERS(list(range(LANES))))


def look_up(builder: ir.IRBuilder, table: ir.Value, indices: ir.Value) -> ir.Value:
    """Lane by lane, which LLVM turns into one instruction where there is one."""
    found = ir.VectorType(table.type.element, indices.type.count)(None)
    for lane in map(I32, range(indices.type.count)):
        found = builder.insert_element(
            found, builder.extract_element(table, builder.extract_element(indices, lane)), lane
        )
    return found


@inline
def _locate(matrix: Codes, j: int, k: int) -> tuple[Pointer, int, int]:
    """The words that hold input k of outputs j:j + 16, the bit at which it starts, and the index of its scales."""
    place, panel, lane = np.int64(at(matrix.places, k)[0]), j // PANEL, j % PANEL
    bit = place * (matrix.values.shape[3] // (RUN // 32))
    words = at(matrix.values, 0, panel, 0, bit >> 5, lane)
    return words, bit & 31, (panel * matrix.scales.shape[1] + at(matrix.groups, place // BLOCK)[0]) * PANEL + lane


@inline
def column(matrix: Codes, j: int, k: int) -> Floats:
    """The weights of outputs j:j + 16 at input k."""
    words, shift, group = _locate(matrix, j, k)
    if len(matrix.levels):
        levels = _levels(words, shift, at(matrix.levels))
    else:
        levels = _codes(words, shift, (1 << matrix.values.shape[3] // (RUN // 32)) - 1) - matrix.middle
    if len(matrix.zeros):
        levels -= load(at(matrix.zeros) + group)
    return levels * load(at(matrix.scales) + group)


@inline
def prefetch_column(matrix: Codes, j: int, k: int) -> None:
    words, _, group = _locate(matrix, j, k)
    prefetch(words)
    prefetch(at(matrix.scales) + group)
    if len(matrix.zeros):
        prefetch(at(matrix.zeros) + group)


@kernel
def widen_to_floats(thread: int, threads: int, matrix: Codes, first: int, out: np.ndarray) -> None:
    """`out` is [inputs, some outputs from the `first` on]."""
    inputs, outputs = out.shape
    for run in share(math.ceil(inputs / RUN), thread, threads):
        for j in range(0, outputs, LANES):
            for k in range(run * RUN, (run + 1) * RUN):
                store(at(out, k, j), column(matrix, first + j, k))
