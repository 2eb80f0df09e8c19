"""Frozen weights that multiply in int8, forward and backward."""

from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from homespun.ops.calibration import Calibration
from homespun.ops.cpu.elementwise import Stage
from homespun.ops.cpu.extras import Extras
from homespun.ops.cpu.int8_matrix import QUANTIZED_AT_ONCE, Int8Matrix
from homespun.ops.cpu.memory import as_array, empty
from homespun.ops.cpu.sweep import NO_STAGE, NO_THIN, Thin
from homespun.ops.layers import Move, Weight


class Multiplier(Protocol):
    """One direction of a weight."""

    def room_for(self, x: np.ndarray) -> Any:
        """For rows of that shape, once they are quantised."""

    def multiply(self, x: np.ndarray, stage: Stage, thin: Thin, extras: Extras, out: np.ndarray, room: Any) -> None:
        """Sweeps x, and writes its product to `out`."""


class Int8Weight(Weight):
    def __init__(self, shape: tuple[int, int], ahead: Multiplier, back: Multiplier | None) -> None:
        super().__init__(shape)
        self.ahead, self.back = ahead, back
        self.decoding: Multiplier | None = ahead  # for recorded passes

    @classmethod
    def of(cls, matrix: Tensor, calibration: Calibration, backward: bool = True, centred: bool = False) -> "Int8Weight":
        """Each direction has its own copy, rotated along the axis that it sums over.

        Without `backward`, half the memory is saved. If `centred`, the mean row is taken out.
        """
        centre = None
        if centred:
            pieces = matrix.split(QUANTIZED_AT_ONCE)
            centre = torch.stack([piece.float().sum(dim=0) for piece in pieces]).sum(dim=0) / len(matrix)
        back = Int8Matrix.of(matrix.T, less=None if centre is None else centre[:, None]) if backward else None
        weight = cls((matrix.shape[0], matrix.shape[1]), Int8Matrix.of(matrix, calibration, centre), back)
        weight.centre = centre
        return weight

    def product(self, back: bool, x: np.ndarray, stage: Stage, thin: Thin, extras: Extras) -> np.ndarray:
        matrix, out = self.back if back else self.ahead, empty(len(x), self.shape[back])
        assert matrix is not None
        matrix.multiply(x, stage, thin, extras, out, matrix.room_for(x))
        return out

    def multiply(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        return torch.from_numpy(self.product(False, as_array(x), NO_STAGE, NO_THIN, Extras()))

    def backward(self, dy: Tensor, out: Tensor | None = None) -> Tensor:
        return torch.from_numpy(self.product(True, as_array(dy), NO_STAGE, NO_THIN, Extras()))

    def move(self, move: Move) -> None:
        def moved(matrix: Any) -> Int8Matrix:
            values = move(torch.from_numpy(matrix.panels.values)).numpy()
            return matrix._replace(panels=matrix.panels._replace(values=values))

        self.ahead = self.decoding = moved(self.ahead)
        self.back = self.back and moved(self.back)
