"""One direction of a frozen weight in int8: its layout, its product, and how it is made from floats."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from homespun.ops.calibration import Calibration, random_signs
from homespun.ops.cpu.byte_tiles import GROUPS, WEIGHT_OFFSET, Prefetching, add_byte_product, drain
from homespun.ops.cpu.elementwise import Stage
from homespun.ops.cpu.extras import Extras
from homespun.ops.cpu.memory import NO_VECTOR, empty, pages
from homespun.ops.cpu.processor import LANES, PANEL, ROWS
from homespun.ops.cpu.product import Place, add_runs, add_totals, multiply
from homespun.ops.cpu.quantize import Conditioning, Quantized
from homespun.ops.cpu.simd import Pointer, at, load
from homespun.ops.cpu.sweep import Thin, sweep
from homespun.ops.cpu.tiles import Tile, add_product, add_tile

QUANTIZED_AT_ONCE = 384  # weight rows; a multiple of ROWS and of PANEL


class Panels(NamedTuple):
    values: np.ndarray  # [slabs, panels, runs, 16, PANEL, 4]
    scales: np.ndarray  # [slabs, panels * PANEL]
    at_centre: np.ndarray  # [outputs]: the float product with the centre, or empty
    at_sink: np.ndarray  # and with the sink

    @staticmethod
    def shape(outputs: int, channels: int) -> tuple[int, ...]:
        slabs, _, runs, _ = Quantized.empty(0, channels).starts.shape
        return slabs, -(-outputs // PANEL), runs, GROUPS, PANEL, 4


@add_runs.register(Panels)
def _add_byte_runs(
    matrix: Panels, rows: Quantized, place: Place, height: int, first: int, count: int,
    totals: Pointer, ahead: Prefetching,
) -> None:  # fmt: skip
    slab, tile, panel = place
    x, starts = at(rows.values, slab, tile, first), at(rows.starts, slab, tile, first)
    add_byte_product(height, (totals, x, starts, at(matrix.values, slab, panel, first), count, ahead))


@add_totals.register(Panels)
def _add_scaled(matrix: Panels, rows: Quantized, place: Place, part: int, totals: Pointer, sums: Tile) -> Tile:
    slab, top, j = place[0], place[1] * ROWS, place[2] * PANEL + part * LANES
    if slab == 0 and len(matrix.at_sink):
        sums = add_tile(sums, at(matrix.at_centre, j), 0, ROWS)
        sums = add_product(sums, at(rows.amounts, top), 1, 0, ROWS, at(matrix.at_sink, j), 0, 1)
    return drain(sums, totals + part * LANES, at(rows.scales, slab, top), load(at(matrix.scales, slab, j)))


class Int8Matrix(NamedTuple):
    """Rows times this gives `rows matrix'`. Both of its sizes come in sixteens."""

    conditioning: Conditioning
    panels: Panels

    @classmethod
    def of(cls, matrix: Tensor, calibration: Calibration | None = None, less: Tensor | None = None) -> "Int8Matrix":
        """`less` is subtracted from the matrix, to which it broadcasts. No whole float copy is ever made."""

        def blocks() -> Iterator[Tensor]:
            for start in range(0, len(matrix), QUANTIZED_AT_ONCE):
                rows = slice(start, start + QUANTIZED_AT_ONCE)
                block = torch.from_numpy(empty(*matrix[rows].shape)).copy_(matrix[rows])
                yield block if less is None else block.sub_(less.expand(matrix.shape)[rows])

        conditioning, *at_anchors = balance(matrix.shape[1], blocks(), calibration)
        inverse, shape = Conditioning(1 / conditioning.gains, NO_VECTOR, NO_VECTOR), Panels.shape(*matrix.shape)
        values = torch.frombuffer(pages(int(np.prod(shape))), dtype=torch.int8).view(shape)
        scales, start = np.zeros((shape[0], shape[1] * PANEL), np.float32), 0
        for block in blocks():
            quantized, stop = sweep(block.numpy(), how=inverse), start + len(block)
            values[:, start // PANEL : -(-stop // PANEL)] = _as_panels(quantized, len(block))
            scales[:, start:stop], start = quantized.scales[:, : len(block)], stop
        return cls(conditioning, Panels(values.numpy(), scales, *at_anchors))

    def room_for(self, x: np.ndarray) -> Quantized:
        return Quantized.empty(*x.shape)

    def multiply(
        self, x: np.ndarray, stage: Stage, thin: Thin, extras: Extras, out: np.ndarray, room: Quantized
    ) -> None:
        multiply(sweep(x, stage, self.conditioning, thin, room), self.panels, extras, out)


def balance(
    channels: int, blocks: Iterable[Tensor], calibration: Calibration | None
) -> tuple[Conditioning, np.ndarray, np.ndarray]:
    """How to condition a matrix's inputs, and its products with their centre and sink. It uses up `blocks` of rows."""
    if calibration is None:
        return Conditioning(random_signs(channels).numpy(), NO_VECTOR, NO_VECTOR), NO_VECTOR, NO_VECTOR
    gains, (at_centre, at_sink) = calibration.balance(blocks)
    conditioning = Conditioning(*(part.numpy() for part in (gains, calibration.centre, calibration.sink)))
    return conditioning, at_centre.numpy(), at_sink.numpy()


def _as_panels(quantized: Quantized, count: int) -> Tensor:
    """The first `count` rows, moved from the layout of activations to that of weights."""
    groups = torch.from_numpy(quantized.values).view(torch.int32)  # [slabs, tiles, runs, ROWS, 16]
    rows = F.pad(groups.transpose(2, 3).flatten(1, 2)[:, :count], (0, 0, 0, 0, 0, -count % PANEL))
    panels = rows.unflatten(1, (-1, PANEL)).permute(0, 1, 3, 4, 2).contiguous()[..., None].view(torch.int8)
    return panels.bitwise_xor_(-WEIGHT_OFFSET)  # flipping the top bit adds 128
