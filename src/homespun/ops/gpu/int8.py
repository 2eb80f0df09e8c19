"""Frozen weights that multiply in int8 on tensor cores. It is plain PyTorch, which the compiler fuses."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from homespun.ops.calibration import Calibration, random_signs
from homespun.ops.layers import Move, Weight

ROTATED = 64  # channels that are mixed with one another
LEAST_ROWS = 32  # cuBLAS takes no product of 16 rows or fewer


def fits(*sizes: int) -> bool:
    return all(size % ROTATED == 0 for size in sizes)


class _Direction(nn.Module):
    """Rows times this gives `rows matrix'`. Both operands are rotated along the axis that is summed."""

    def __init__(self, matrix: Tensor, gains: Tensor) -> None:
        super().__init__()
        hadamard = functools.reduce(torch.kron, [torch.tensor([[1.0, 1.0], [1.0, -1.0]])] * 6) / ROTATED**0.5
        self.gains, self.rotation = gains, hadamard.to(matrix.device, torch.bfloat16)  # an eighth is exact
        self.values, self.scales = self._rounded(matrix / gains)

    def forward(self, x: Tensor) -> Tensor:
        values, scales = self._rounded((x * self.gains).bfloat16())
        if len(x) < LEAST_ROWS:
            values = F.pad(values, (0, 0, 0, LEAST_ROWS))
        return torch._int_mm(values, self.values.T)[: len(x)] * scales * self.scales.T

    def _rounded(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        rotated = (rows.reshape(-1, ROTATED) @ self.rotation.to(rows.dtype)).view(rows.shape).float()
        scales = rotated.abs().amax(dim=1, keepdim=True).clamp(min=1e-30) / 127
        return (rotated / scales).round().to(torch.int8), scales


class TensorCoreWeight(Weight):
    product_type = torch.bfloat16

    def __init__(self, matrix: Tensor, calibration: Calibration, backward: bool) -> None:
        super().__init__((matrix.shape[0], matrix.shape[1]))
        matrix, calibration = matrix.float(), Calibration(*(part.to(matrix.device) for part in calibration))
        gains, self.at_anchors = calibration.balance([matrix.clone()])
        self.median, self.sink = calibration.centre, calibration.sink
        self.ahead = _Direction(matrix, gains)
        self.back = _Direction(matrix.T, random_signs(len(matrix)).to(matrix.device)) if backward else None

    def multiply(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        amounts = ((x - self.median) * self.sink).sum(dim=1, keepdim=True)
        return self.ahead(x - self.median - amounts * self.sink) + self.at_anchors[0] + amounts * self.at_anchors[1]

    def backward(self, dy: Tensor, out: Tensor | None = None) -> Tensor:
        assert self.back is not None
        return self.back(dy)

    def move(self, move: Move) -> None:
        for direction in filter(None, (self.ahead, self.back)):
            direction.values = move(direction.values)
