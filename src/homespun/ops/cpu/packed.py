"""Frozen weights that stay in the few bits that their checkpoint has."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from homespun.ops.calibration import Calibration
from homespun.ops.cpu.codes import Codes, widen_to_floats
from homespun.ops.cpu.int8 import Int8Weight
from homespun.ops.cpu.int8_matrix import balance
from homespun.ops.cpu.memory import empty
from homespun.ops.cpu.nibble_product import Nibbles
from homespun.ops.cpu.widening import Widening
from homespun.ops.layers import Move, PiecewiseWeight, Weight


class PackedWeight(PiecewiseWeight):
    """Multiplies in fp32. Its int8 forms share its codes."""

    def __init__(self, codes: Codes) -> None:
        super().__init__(codes.shape)
        self.codes = codes

    @property
    def has_nibbles(self) -> bool:
        return self.codes.values.shape[3] == 8

    def pieces(self) -> Iterator[Tensor]:
        outputs, inputs = self.shape
        room = empty(min(self.ROWS_AT_ONCE, outputs), inputs).reshape(-1)
        for first in range(0, outputs, self.ROWS_AT_ONCE):
            piece = room[: inputs * (outputs - first)].reshape(inputs, -1)
            widen_to_floats(self.codes, first, piece)
            yield torch.from_numpy(piece).T

    def multiplying_in(self, precision: str, calibration: Calibration | None, backward: bool) -> Weight:
        if precision != "int8":
            return self
        assert calibration
        return self.for_training(calibration) if backward else self.for_inference(calibration)

    def for_training(self, calibration: Calibration) -> Int8Weight:
        ahead = Widening.of(self.codes, False, *balance(self.shape[1], self.pieces(), calibration))
        weight = Int8Weight(self.shape, ahead, Widening.of(self.codes, True, *balance(self.shape[0], (), None)))
        weight.decoding = Nibbles.of(self.codes) if self.has_nibbles else None
        return weight

    def for_inference(self, calibration: Calibration) -> Int8Weight:
        if not self.has_nibbles:
            return self.for_training(calibration)
        return Int8Weight(self.shape, Nibbles.of(self.codes), None)

    def move(self, move: Move) -> None:
        def moved(array: np.ndarray) -> np.ndarray:
            return move(torch.from_numpy(array)).numpy() if array.size else array

        values, scales, zeros = map(moved, self.codes[:3])
        self.codes = self.codes._replace(values=values, scales=scales, zeros=zeros)
