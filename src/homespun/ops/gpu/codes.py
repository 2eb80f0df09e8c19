"""Frozen weights that stay in 4 or 8 bits on a GPU.

A few rows are multiplied straight from the codes, since reading them is all that it costs. For more, and for the
backward pass, the matrix is widened just before cuBLAS gets it.
"""

import copy

import torch
import triton
import triton.language as tl
from torch import Tensor

from homespun.ops.calibration import Calibration
from homespun.ops.gpu.opaque import opaque
from homespun.ops.layers import FLOAT_TYPES, Move, Weight

BLOCK = 32  # neighbouring inputs that share a group
OUTPUTS = 128  # of one program
FEW_ROWS = 16
BUSY_PROGRAMS = 1024


@triton.jit
def _widened(
    codes: tl.tuple, block: tl.tensor, columns: tl.tensor, outputs: int, BITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[BLOCK inputs, columns], in fp32. Without `levels`, a code is its own level."""
    words, scales, zeros, zero_stride, groups, levels = codes
    EACH: tl.constexpr = 32 // BITS
    rows, is_real = block * (BLOCK // EACH) + tl.arange(0, BLOCK // EACH), columns < outputs
    packed = tl.load(words + rows[:, None] * outputs + columns[None, :], is_real[None, :], 0)
    values = (packed[:, None, :] >> (BITS * tl.arange(0, EACH))[None, :, None]) & ((1 << BITS) - 1)
    values = tl.reshape(values, (BLOCK, columns.shape[0]))
    if levels is not None:
        values = tl.load(levels + values)
    entries = tl.load(groups + block) * outputs + columns
    zero, scale = tl.load(zeros + entries * zero_stride, is_real, 0.0), tl.load(scales + entries, is_real, 0.0)
    return (values - zero[None, :]) * scale[None, :]


@triton.jit
def widen(
    words: tl.tensor, scales: tl.tensor, zeros: tl.tensor, zero_stride: int, groups: tl.tensor, levels: tl.tensor,
    order: tl.tensor, outputs: int, matrix: tl.tensor, BITS: tl.constexpr, BLOCK: tl.constexpr, OUTPUTS: tl.constexpr,
) -> None:  # fmt: skip
    """Writes [inputs, outputs]."""
    block, columns = tl.program_id(1), tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
    tile = _widened((words, scales, zeros, zero_stride, groups, levels), block, columns, outputs, BITS, BLOCK)
    inputs = tl.load(order + block * BLOCK + tl.arange(0, BLOCK))
    tl.store(matrix + inputs[:, None] * outputs + columns[None, :], tile, (columns < outputs)[None, :])


@triton.jit
def multiply_few(
    words: tl.tensor, scales: tl.tensor, zeros: tl.tensor, zero_stride: int, groups: tl.tensor, levels: tl.tensor,
    order: tl.tensor, outputs: int, x: tl.tensor, tokens: int, width: int, parts: tl.tensor, BITS: tl.constexpr,
    BLOCK: tl.constexpr, OUTPUTS: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Each part of the inputs gives a sum of its own, so that there are programs enough, and no atomics."""
    part, columns, rows = tl.program_id(1), tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS), tl.arange(0, ROWS)
    sums, is_row = tl.zeros((ROWS, OUTPUTS), tl.float32), (rows < tokens)[:, None]
    for block in range(part, width // BLOCK, tl.num_programs(1)):
        tile = _widened((words, scales, zeros, zero_stride, groups, levels), block, columns, outputs, BITS, BLOCK)
        inputs = tl.load(order + block * BLOCK + tl.arange(0, BLOCK))
        own = tl.load(x + rows[:, None] * width + inputs[None, :], is_row, 0.0)
        sums = tl.dot(own, tile.to(own.dtype), sums, input_precision="ieee")
    places = (part * tokens + rows)[:, None] * outputs + columns[None, :]
    tl.store(parts + places, sums, is_row & (columns < outputs)[None, :])


@opaque(lambda x, words, order, back, *_: x.new_empty(x.shape[0], order.shape[0] if back else words.shape[1]))
def multiply_by_codes(
    x: Tensor, words: Tensor, order: Tensor, back: bool, scales: Tensor, zeros: Tensor, groups: Tensor,
    levels: Tensor | None,
) -> Tensor:  # fmt: skip
    inputs, outputs, tiles = len(order), words.shape[1], triton.cdiv(words.shape[1], OUTPUTS)
    codes = words, scales, zeros, int(zeros.numel() > 1), groups, levels, order, outputs
    sizes = {"BITS": 32 * len(words) // inputs, "BLOCK": BLOCK, "OUTPUTS": OUTPUTS}
    if back or not 0 < len(x) <= FEW_ROWS:
        widen[tiles, inputs // BLOCK](*codes, matrix := x.new_empty(inputs, outputs), **sizes)
        return x @ (matrix.T if back else matrix)
    count = min(triton.cdiv(BUSY_PROGRAMS, tiles), inputs // BLOCK)
    parts = x.new_empty(count, len(x), outputs, dtype=torch.float32)
    multiply_few[tiles, count](*codes, x.contiguous(), len(x), inputs, parts, ROWS=FEW_ROWS, **sizes)
    return parts.sum(dim=0).to(x.dtype)


class CodedWeight(Weight):
    """Its tensors are those of a `Coded` in blocks. `groups` has one for each block, and `zeros` may be one for all."""

    def __init__(
        self, words: Tensor, scales: Tensor, zeros: Tensor, groups: Tensor, levels: Tensor | None, order: Tensor
    ) -> None:
        super().__init__((words.shape[1], len(order)))
        self.words, self.scales, self.zeros = words, scales, zeros
        self.groups, self.levels, self.order = groups, levels, order

    def multiplying_in(self, precision: str, calibration: Calibration | None, backward: bool) -> Weight:
        """It shares these codes."""
        other = copy.copy(self)
        other.product_type = FLOAT_TYPES[precision]
        return other

    def multiply(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        return self._product(x, back=False)

    def backward(self, dy: Tensor, out: Tensor | None = None) -> Tensor:
        return self._product(dy, back=True)

    def _product(self, x: Tensor, back: bool) -> Tensor:
        grid = self.scales, self.zeros, self.groups, self.levels
        return multiply_by_codes(x.to(self.product_type), self.words, self.order, back, *grid).float()

    def move(self, move: Move) -> None:
        self.words, self.scales, self.zeros = move(self.words), move(self.scales), move(self.zeros)
