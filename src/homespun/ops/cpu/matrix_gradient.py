"""The gradient of a matrix that is itself trained: a sum over tokens, in bf16 where that is fast and fine enough."""

import numpy as np
import torch
from llvmlite import binding, ir
from torch import Tensor

from homespun.ops.cpu.float_strips import multiplier
from homespun.ops.cpu.int8 import Int8Weight
from homespun.ops.cpu.jit import instruction, kernel, share
from homespun.ops.cpu.memory import as_array, empty
from homespun.ops.cpu.processor import BF16_PAIRS, LANES
from homespun.ops.cpu.simd import FLOATS, INTEGERS, at, fill, floats, load, store
from homespun.ops.layers import Weight

WIDTH, DEPTH = 64, 256  # channels in a panel, and pairs of tokens whose panels stay in the cache


def add_matrix_gradient(total: Tensor, dy: Tensor, z: Tensor, weight: Weight) -> None:
    """total += dy' z, no finer than the weight's own products are."""
    is_coarse = isinstance(weight, Int8Weight) or weight.product_type == torch.bfloat16
    if BF16_PAIRS and is_coarse and not any(size % LANES for size in total.shape):
        _add_up(_in_pairs(as_array(dy)), _in_pairs(as_array(z)), total.numpy())
    else:
        total.addmm_(dy.T, z)


def _in_pairs(rows: np.ndarray) -> np.ndarray:
    """[panels, pairs of tokens, WIDTH] words, each of two bf16 values."""
    pairs, panels = -(-len(rows) // 2), -(-rows.shape[1] // WIDTH)
    paired = empty(pairs, panels * WIDTH).reshape(panels, pairs, WIDTH)
    _pair_up(rows, paired)
    return paired


@instruction(floats(floats, floats))
def _pair(builder: ir.IRBuilder, first: ir.Value, second: ir.Value) -> ir.Value:
    half, upper, shift = (INTEGERS([number] * LANES) for number in (0x8000, -0x10000, 16))
    low, high = (builder.add(builder.bitcast(vector, INTEGERS), half) for vector in (first, second))
    return builder.bitcast(builder.or_(builder.lshr(low, shift), builder.and_(high, upper)), FLOATS)


@kernel
def _pair_up(thread: int, threads: int, rows: np.ndarray, paired: np.ndarray) -> None:
    for pair in share(paired.shape[1], thread, threads):
        for k in range(0, rows.shape[1], LANES):
            second = load(at(rows, 2 * pair + 1, k)) if 2 * pair + 1 < len(rows) else fill(0)
            store(at(paired, k // WIDTH, pair, k % WIDTH), _pair(load(at(rows, 2 * pair, k)), second))


def _add_pair_products(builder: ir.IRBuilder, *values: ir.Value) -> ir.Value:
    """Written out, since llvmlite has no type for bf16."""
    binding.initialize_native_asmparser()
    return builder.asm(ir.FunctionType(FLOATS, [FLOATS] * 3), "vdpbf16ps $1, $2, $0", "=v,v,v,0", values, False)


_multiply_pairs = multiplier(_add_pair_products)


@kernel
def _add_up(thread: int, threads: int, dy: np.ndarray, z: np.ndarray, total: np.ndarray) -> None:
    (outputs, inputs), pairs = total.shape, z.shape[1]
    for first in range(0, pairs, DEPTH):
        for down in share(len(dy), thread, threads):
            for across in range(len(z)):
                top, left = down * WIDTH, across * WIDTH
                _multiply_pairs(
                    at(total, top, left), inputs, at(dy, down, first), 1, WIDTH, at(z, across, first), WIDTH,
                    min(WIDTH, outputs - top), min(WIDTH, inputs - left), min(DEPTH, pairs - first), True,
                )  # fmt: skip
