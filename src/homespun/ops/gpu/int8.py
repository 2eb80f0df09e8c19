"""Frozen weights that multiply in int8 on tensor cores."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor, nn
from triton.tools.tensor_descriptor import TensorDescriptor

from homespun.ops.calibration import Calibration, random_signs
from homespun.ops.gpu.opaque import opaque
from homespun.ops.layers import Move, Weight

ROTATED = tl.constexpr(64)  # channels that are mixed with one another
THIN = tl.constexpr(16)  # a thin factor has a multiple of so many columns
ROUNDING = {"GROUPS": 64, "num_warps": 4}
TILE = {"ROWS": 128, "COLUMNS": 128, "DEPTH": 128, "num_warps": 4, "num_stages": 3}


def fits(*sizes: int) -> bool:
    return all(size % ROTATED.value == 0 for size in sizes)


@triton.jit
def _rotated(row: tl.tensor, gains: tl.tensor, channels: tl.tensor, width: int, hadamard: tl.tensor) -> tl.tensor:
    x = tl.load(row + channels, channels < width, 0.0) * tl.load(gains + channels, channels < width, 0.0)
    return tl.dot(x.to(hadamard.dtype), hadamard)


@triton.jit
def round_rows(
    x: tl.tensor, gains: tl.tensor, width: int, values: tl.tensor, scales: tl.tensor, GROUPS: tl.constexpr,
    NARROW: tl.constexpr,
) -> None:  # fmt: skip
    """A row may not fit in registers, so all but its last stretch is rotated twice: for the scale, and to round it."""
    bits = tl.arange(0, ROTATED)[:, None] & tl.arange(0, ROTATED)[None, :]
    bits ^= bits >> 3  # Hadamard's entry is negative where its row and column share an odd number of bits
    hadamard = tl.where((bits ^ bits >> 1 ^ bits >> 2) & 1 == 1, -0.125, 0.125).to(NARROW)
    channels = tl.arange(0, GROUPS)[:, None] * ROTATED + tl.arange(0, ROTATED)[None, :]
    start, last = tl.program_id(0).to(tl.int64) * width, (width - 1) // channels.numel * channels.numel
    kept = _rotated(x + start, gains, last + channels, width, hadamard)
    peaks = tl.max(tl.abs(kept), 1)
    for left in range(0, last, channels.numel):
        peaks = tl.maximum(peaks, tl.max(tl.abs(_rotated(x + start, gains, left + channels, width, hadamard)), 1))
    peak = tl.maximum(tl.max(peaks), 1e-30)
    tl.store(scales + tl.program_id(0), peak / 127)
    tl.store(values + start + last + channels, _nearest(kept * (127 / peak)), last + channels < width)
    for left in range(0, last, channels.numel):
        rotated = _rotated(x + start, gains, left + channels, width, hadamard)
        tl.store(values + start + left + channels, _nearest(rotated * (127 / peak)))


@triton.jit
def _nearest(x: tl.tensor) -> tl.tensor:
    """Beside so large a number, the nearest whole one is left in the lowest bits."""
    return (x + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def multiply_tiles(
    x: tl.tensor, matrix: tl.tensor, x_scales: tl.tensor, matrix_scales: tl.tensor, thin: tl.tensor, wide: tl.tensor,
    y: tl.tensor, tokens: int, outputs: int, width: int, RANK: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    top, left, sums = tl.program_id(0) * ROWS, tl.program_id(1) * COLUMNS, tl.zeros((ROWS, COLUMNS), tl.int32)
    for start in range(0, width, DEPTH):
        sums = tl.dot(x.load([top, start]), matrix.load([left, start]).T, sums, out_dtype=tl.int32)
    rows, columns = (top + tl.arange(0, ROWS))[:, None], (left + tl.arange(0, COLUMNS))[None, :]
    is_row, is_column = rows < tokens, columns < outputs
    tile = sums.to(tl.float32) * tl.load(x_scales + rows, is_row) * tl.load(matrix_scales + columns, is_column)
    for start in tl.range(0, RANK, THIN, num_stages=1):
        ranks = start + tl.arange(0, THIN)
        own = tl.load(thin + rows * RANK + ranks[None, :], is_row, 0.0).to(tl.float32)
        tile = tl.dot(own, tl.load(wide + columns * RANK + ranks[:, None], is_column, 0.0).to(tl.float32), tile)
    tl.store(y + rows.to(tl.int64) * outputs + columns, tile, is_row & is_column)


def _rounded(x: Tensor, gains: Tensor) -> tuple[Tensor, Tensor]:
    values, scales = x.new_empty(x.shape, dtype=torch.int8), x.new_empty(len(x), dtype=torch.float32)
    narrow = tl.bfloat16 if x.is_cuda and x.dtype == torch.bfloat16 else tl.float32  # the interpreter has no bf16
    round_rows[(len(x),)](x.contiguous(), gains, x.shape[1], values, scales, NARROW=narrow, **ROUNDING)
    return values, scales


@opaque(lambda x, gains, values, *_: x.new_empty(x.shape[0], values.shape[0]))
def multiply_in_int8(x: Tensor, gains: Tensor, values: Tensor, scales: Tensor, thin: Tensor, wide: Tensor) -> Tensor:
    if not len(y := x.new_empty(len(x), len(values))):
        return y
    (own, own_scales), rows, columns, depth = _rounded(x, gains), TILE["ROWS"], TILE["COLUMNS"], TILE["DEPTH"]
    multiply_tiles[-(-len(x) // rows), -(-len(values) // columns)](
        TensorDescriptor.from_tensor(own, [rows, depth]), TensorDescriptor.from_tensor(values, [columns, depth]),
        own_scales, scales, thin.contiguous(), wide.contiguous(), y, *y.shape, x.shape[1], thin.shape[1], **TILE,
    )  # fmt: skip
    return y


class _Direction(nn.Module):
    """Gives `x matrix' + thin wide'`. `x` and the matrix are rotated along the axis that is summed."""

    def __init__(self, matrix: Tensor, gains: Tensor) -> None:
        super().__init__()
        self.gains, (self.values, self.scales) = gains, _rounded(matrix, 1 / gains)

    def forward(self, x: Tensor, thin: Tensor, wide: Tensor) -> Tensor:
        thin, wide = (F.pad(factor, (0, -factor.shape[1] % THIN.value)).bfloat16() for factor in (thin, wide))
        return multiply_in_int8(x.bfloat16(), self.gains, self.values, self.scales, thin, wide).float()


class TensorCoreWeight(Weight):
    product_type = torch.bfloat16

    def __init__(self, matrix: Tensor, calibration: Calibration, backward: bool) -> None:
        super().__init__((matrix.shape[0], matrix.shape[1]))
        calibration = Calibration(*(part.to(matrix.device) for part in calibration))
        gains, self.at_anchors = calibration.balance([matrix.to(torch.float32, copy=True)])
        self.median, self.sink = calibration.centre, calibration.sink
        self.ahead = _Direction(matrix, gains)
        self.back = _Direction(matrix.T, random_signs(len(matrix)).to(matrix.device)) if backward else None

    def multiply(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        return self.multiply_plus(x, x.new_empty(len(x), 0), x.new_empty(self.shape[0], 0))

    def multiply_plus(self, x: Tensor, thin: Tensor, wide: Tensor) -> Tensor:
        """Adds `thin wide'`. What is taken off `x` comes back as two more columns of those."""
        amounts = ((x - self.median) * self.sink).sum(dim=1, keepdim=True)
        thin = torch.cat([thin.float(), torch.ones_like(amounts), amounts], dim=1)
        wide = torch.cat([wide.float(), self.at_anchors.T], dim=1)
        return self.ahead(x - self.median - amounts * self.sink, thin, wide)

    def backward(self, dy: Tensor, out: Tensor | None = None) -> Tensor:
        assert self.back is not None
        return self.back(dy, dy.new_empty(len(dy), 0), dy.new_empty(self.shape[1], 0))

    def move(self, move: Move) -> None:
        for direction in filter(None, (self.ahead, self.back)):
            direction.values = move(direction.values)
