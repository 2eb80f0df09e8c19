"""Frozen weights that multiply in int8, forward and backward."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from homespun.ops.cpu.byte_tiles import RUN, WEIGHT_OFFSET
from homespun.ops.cpu.extras import Extras
from homespun.ops.cpu.int8_product import Packed, multiply
from homespun.ops.cpu.memory import NO_VECTOR, as_array, empty, pages
from homespun.ops.cpu.processor import PANEL
from homespun.ops.cpu.quantize import Conditioning, Quantized
from homespun.ops.cpu.sweep import sweep
from homespun.ops.layers import Weight

QUANTIZED_AT_ONCE = 384  # weight rows; a multiple of ROWS and of PANEL


class Calibration(NamedTuple):
    """What a matrix's inputs look like, channel by channel."""

    centre: Tensor  # the median row
    sink: Tensor  # the direction, of length 1, in which sequences' first tokens lie from it
    spread: Tensor  # the root mean square of what remains, each row having been scaled to length 1

    @classmethod
    def measure(cls, x: Tensor, first: Tensor) -> "Calibration":
        """From inputs [tokens, channels], and booleans that mark the first tokens."""
        centre = x.median(dim=0).values
        sink = F.normalize((x[first] - centre).sum(dim=0), dim=0)
        rest = x - centre
        rest -= torch.outer(rest @ sink, sink)
        return cls(centre, sink, F.normalize(rest, dim=1).square().mean(dim=0).sqrt())


class Int8Matrix(NamedTuple):
    """One direction of a weight: `rows` times this gives `rows matrix'`. Both sizes come in sixteens."""

    conditioning: Conditioning
    packed: Packed

    @property
    def outputs(self) -> int:
        return len(self.packed.at_centre)

    @classmethod
    def of(cls, matrix: Tensor, calibration: Calibration | None = None, less: Tensor | None = None) -> "Int8Matrix":
        """`less` is subtracted from the matrix, to which it broadcasts. No whole float copy is ever made."""
        outputs, channels = matrix.shape
        whole_less = None if less is None else less.expand(matrix.shape)

        def widened(start: int) -> Tensor:
            rows = slice(start, start + QUANTIZED_AT_ONCE)
            block = torch.empty(matrix[rows].shape).copy_(matrix[rows])
            return block if whole_less is None else block.sub_(whole_less[rows])

        starts = range(0, outputs, QUANTIZED_AT_ONCE)
        # Random signs keep the rotation from piling a row of like values into one channel.
        gains = torch.randint(2, (channels,), generator=torch.Generator().manual_seed(0)) * 2.0 - 1
        anchors = torch.empty(2, 0)
        if calibration is not None:
            sizes = sum(widened(start).square_().sum(dim=0) for start in starts) ** 0.5
            gains *= (_floored(torch.as_tensor(sizes)) / _floored(calibration.spread)).sqrt()
            anchors = torch.stack([calibration.centre, calibration.sink])

        inverse = Conditioning((1 / gains).numpy(), NO_VECTOR, NO_VECTOR)
        slabs, _, runs, _ = Quantized.empty(0, channels).starts.shape
        panels = -(-outputs // PANEL)
        values = torch.frombuffer(pages(slabs * panels * runs * RUN * PANEL), dtype=torch.int8)
        values = values.view(slabs, panels, runs, RUN // 4, PANEL, 4)
        scales, at_anchors = torch.zeros(slabs, panels * PANEL), torch.zeros(2, outputs)
        for start in starts:
            block = widened(start)
            stop = start + len(block)
            quantized = sweep(block.numpy(), how=inverse)
            values[:, start // PANEL : -(-stop // PANEL)] = _as_panels(quantized, len(block))
            scales[:, start:stop] = torch.from_numpy(quantized.scales[:, : len(block)])
            if calibration is not None:
                at_anchors[:, start:stop] = anchors @ block.T
        at_centre, at_sink = at_anchors.numpy()
        packed = Packed(values.numpy(), scales.numpy(), at_centre, at_sink if calibration else NO_VECTOR)
        return cls(Conditioning(gains.numpy(), *anchors.numpy()), packed)

    def multiply(self, rows: Quantized, out: np.ndarray, extras: Extras) -> np.ndarray:
        multiply(rows, self.packed, extras, out)
        return out

    def __call__(self, x: Tensor) -> Tensor:
        rows = sweep(as_array(x), how=self.conditioning)
        return torch.from_numpy(self.multiply(rows, empty(len(x), self.outputs), Extras()))


class Int8Weight(Weight):
    """Each direction has its own copy, rotated along the axis that it sums over."""

    def __init__(self, ahead: Int8Matrix, back: Int8Matrix | None, centre: Tensor | None) -> None:
        super().__init__((ahead.outputs, len(ahead.conditioning.gains)))
        self.ahead, self.back, self.centre = ahead, back, centre

    @classmethod
    def of(cls, matrix: Tensor, calibration: Calibration, backward: bool = True, centred: bool = False) -> "Int8Weight":
        """Without `backward`, half the memory is saved. If `centred`, the mean row is taken out."""
        centre = None
        if centred:
            pieces = matrix.split(QUANTIZED_AT_ONCE)
            centre = torch.stack([piece.float().sum(dim=0) for piece in pieces]).sum(dim=0) / len(matrix)
        back = Int8Matrix.of(matrix.T, less=None if centre is None else centre[:, None]) if backward else None
        return cls(Int8Matrix.of(matrix, calibration, centre), back, centre)

    def multiply(self, x: Tensor) -> Tensor:
        return self.ahead(x)

    def backward(self, dy: Tensor) -> Tensor:
        assert self.back is not None
        return self.back(dy)


def _floored(sizes: Tensor) -> Tensor:
    """Relative sizes. A channel that was silent in the sample may speak later, so none counts as nothing."""
    return (sizes / sizes.mean().clamp(min=1e-30)).clamp(min=0.05)


def _as_panels(quantized: Quantized, count: int) -> Tensor:
    """The first `count` rows, moved from the layout of activations to that of weights."""
    groups = torch.from_numpy(quantized.values).view(torch.int32)  # [slabs, tiles, runs, ROWS, 16]
    rows = F.pad(groups.transpose(2, 3).flatten(1, 2)[:, :count], (0, 0, 0, 0, 0, -count % PANEL))
    panels = rows.unflatten(1, (-1, PANEL)).permute(0, 1, 3, 4, 2).contiguous()[..., None].view(torch.int8)
    return panels.bitwise_xor_(-WEIGHT_OFFSET)  # flipping the top bit adds 128
