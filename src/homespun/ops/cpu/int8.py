"""Frozen weights that multiply in int8, forward and backward."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from homespun.ops.cpu.byte_tiles import RUN, WEIGHT_OFFSET, add_byte_product, drain
from homespun.ops.cpu.jit import inline, kernel
from homespun.ops.cpu.processor import LANES, PANEL, ROWS
from homespun.ops.cpu.quantize import Conditioning, Quantized
from homespun.ops.cpu.simd import Pointer, at, claim, load, prefetch
from homespun.ops.cpu.sweep import NO_MATRIX, NO_VECTOR, Thin, sweep
from homespun.ops.cpu.tiles import add_product, add_tile, repeat, store_tile
from homespun.ops.layers import FrozenWeight

BLOCK_BYTES = 200_000  # of activations that stay in the level 2 cache while the weights pass by
MOST_TILES = 132 // ROWS  # in such a block; each row of it writes to another page of memory
STRIP = 192 // PANEL  # panels that a thread takes at a time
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


class Extras(NamedTuple):
    """What is added to a product while its tile is still in registers."""

    bias: np.ndarray = NO_VECTOR
    onto: np.ndarray = NO_MATRIX
    # For each block (start, stop, first), outputs start:stop gain thin[:, first:first + depth] factor[:, start:stop].
    blocks: np.ndarray = Thin().blocks
    thin: np.ndarray = NO_MATRIX
    factor: np.ndarray = NO_MATRIX


class _Packed(NamedTuple):
    values: np.ndarray  # [slabs, panels, runs, 16, PANEL, 4]
    scales: np.ndarray  # [slabs, panels * PANEL]
    at_centre: np.ndarray  # [outputs]: the float product with the centre
    at_sink: np.ndarray  # and with the sink, or empty


class Int8Matrix:
    """One direction of a weight: `rows` times this gives `rows matrix'`. Both sizes come in sixteens."""

    def __init__(self, matrix: Tensor, calibration: Calibration | None = None, less: Tensor | None = None) -> None:
        """`less` is subtracted from the matrix, to which it broadcasts. No whole float copy is ever made."""
        self.outputs, channels = matrix.shape
        whole_less = None if less is None else less.expand(matrix.shape)

        def widened(start: int) -> Tensor:
            rows = slice(start, start + QUANTIZED_AT_ONCE)
            block = torch.empty(matrix[rows].shape).copy_(matrix[rows])
            return block if whole_less is None else block.sub_(whole_less[rows])

        starts = range(0, self.outputs, QUANTIZED_AT_ONCE)
        # Random signs keep the rotation from piling a row of like values into one channel.
        gains = torch.randint(2, (channels,), generator=torch.Generator().manual_seed(0)) * 2.0 - 1
        anchors = torch.empty(2, 0)
        if calibration is not None:
            sizes = sum(widened(start).square_().sum(dim=0) for start in starts) ** 0.5
            gains *= (_floored(torch.as_tensor(sizes)) / _floored(calibration.spread)).sqrt()
            anchors = torch.stack([calibration.centre, calibration.sink])
        self.conditioning = Conditioning(gains.numpy(), *anchors.numpy())

        inverse = Conditioning((1 / gains).numpy(), NO_VECTOR, NO_VECTOR)
        slabs, _, runs, _ = Quantized.empty(0, channels).starts.shape
        panels = -(-self.outputs // PANEL)
        values = torch.empty(slabs, panels, runs, RUN // 4, PANEL, 4, dtype=torch.int8)
        scales, at_anchors = torch.zeros(slabs, panels * PANEL), torch.zeros(2, self.outputs)
        for start in starts:
            block = widened(start)
            stop = start + len(block)
            quantized = sweep(block, inverse)
            values[:, start // PANEL : -(-stop // PANEL)] = _as_panels(quantized, len(block))
            scales[:, start:stop] = torch.from_numpy(quantized.scales[:, : len(block)])
            if calibration is not None:
                at_anchors[:, start:stop] = anchors @ block.T
        at_centre, at_sink = at_anchors.numpy()
        self._packed = _Packed(values.numpy(), scales.numpy(), at_centre, at_sink if calibration else NO_VECTOR)

    def multiply(self, rows: Quantized, tokens: int, extras: Extras) -> Tensor:
        out = torch.empty(tokens, self.outputs)
        totals = torch.zeros(torch.get_num_threads(), ROWS * PANEL, dtype=torch.int32)
        _multiply(rows, self._packed, extras, out, totals, np.zeros(1, np.int64))
        return out

    def __call__(self, x: Tensor) -> Tensor:
        return self.multiply(sweep(x.contiguous(), self.conditioning), len(x), Extras())


class Int8Weight(FrozenWeight):
    """Each direction has its own copy, rotated along the axis that it sums over."""

    def __init__(
        self, matrix: Tensor, calibration: Calibration, backward: bool = True, centre: Tensor | None = None
    ) -> None:
        """`centre` is a row that is subtracted from every row. Without `backward`, half the memory is saved."""
        super().__init__((matrix.shape[0], matrix.shape[1]))
        self.ahead = Int8Matrix(matrix, calibration, centre)
        self.back = Int8Matrix(matrix.T, less=None if centre is None else centre[:, None]) if backward else None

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


@inline
def _finish_tile(
    totals: Pointer, rows: Quantized, matrix: _Packed, extras: Extras, out: np.ndarray, slab: int, i: int, j: int
) -> None:
    """Scales the int8 sums for rows from i and 16 outputs from j, adds the float terms, and stores them."""
    height, stride = len(out) - i, out.shape[1]
    if slab:
        sums = add_tile(repeat(0), at(out, i, j), stride, height)
    else:
        base = load(at(matrix.at_centre, j))
        sums = repeat(base + load(at(extras.bias, j)) if len(extras.bias) else base)
        if len(extras.onto):
            sums = add_tile(sums, at(extras.onto, i, j), stride, height)
        if len(matrix.at_sink):
            sums = add_product(sums, at(rows.amounts, i), 1, 0, ROWS, at(matrix.at_sink, j), 0, 1)
        for block in range(len(extras.blocks)):
            span = at(extras.blocks, block)
            if span[0] <= j < span[1]:
                thin, factor = at(extras.thin, i, span[2]), at(extras.factor, 0, j)
                sums = add_product(sums, thin, extras.thin.shape[1], 1, height, factor, stride, len(extras.factor))
    sums = drain(sums, totals, at(rows.scales, slab, i), load(at(matrix.scales, slab, j)))
    store_tile(at(out, i, j), stride, height, sums)


@kernel
def _multiply(
    thread: int, threads: int, rows: Quantized, matrix: _Packed, extras: Extras, out: np.ndarray,
    all_totals: np.ndarray, counter: np.ndarray,
) -> None:  # fmt: skip
    slabs, tiles, runs, _ = rows.starts.shape
    panels = matrix.values.shape[1]
    blocks = -(-tiles // max(1, min(MOST_TILES, BLOCK_BYTES // (ROWS * runs * RUN))))
    strip = max(1, min(STRIP, panels * blocks // (4 * threads)))
    strips = -(-panels // strip)
    totals = at(all_totals, thread)

    while True:
        job = claim(at(counter))
        if job >= blocks * strips:
            return
        block, left = job // strips, job % strips * strip
        top, bottom = tiles * block // blocks, tiles * (block + 1) // blocks
        for slab in range(slabs):
            for panel in range(left, min(left + strip, panels)):
                weights = at(matrix.values, slab, panel)
                for tile in range(top, bottom):
                    for row in range(tile * ROWS, (tile + 1) * ROWS):
                        for j in range(0, PANEL, LANES):
                            prefetch(at(out, row, panel * PANEL + j))
                            if len(extras.onto):
                                prefetch(at(extras.onto, row, panel * PANEL + j))
                    upcoming = weights + runs * (RUN * PANEL + 128 * (tile - top))  # a part of the next panel
                    values, starts = at(rows.values, slab, tile), at(rows.starts, slab, tile)
                    add_byte_product(totals, values, starts, weights, runs, upcoming)
                    for j in range(0, min(PANEL, out.shape[1] - panel * PANEL), LANES):
                        _finish_tile(totals + j, rows, matrix, extras, out, slab, tile * ROWS, panel * PANEL + j)
                    if (panel + 1) * PANEL > out.shape[1]:  # its spare columns were not drained
                        for index in range(ROWS * PANEL):
                            totals[index] = 0
