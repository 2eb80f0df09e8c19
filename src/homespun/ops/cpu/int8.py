"""Frozen weights that multiply in int8, forward and backward."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from homespun.ops.cpu.byte_tiles import LINE, RUN, WEIGHT_OFFSET, add_byte_product, drain
from homespun.ops.cpu.jit import claim, kernel, routine, share
from homespun.ops.cpu.memory import NO_MATRIX, NO_VECTOR, as_array, empty, pages
from homespun.ops.cpu.processor import LANES, PANEL, ROWS
from homespun.ops.cpu.quantize import Conditioning, Quantized
from homespun.ops.cpu.simd import Pointer, at, int_pointer, load, prefetch, stack_room
from homespun.ops.cpu.sweep import NO_THIN, sweep
from homespun.ops.cpu.tiles import add_product, add_tile, repeat, store_tile
from homespun.ops.layers import Weight

STRIP_BYTES = 150_000  # of weights that stay in the level 2 cache while the activations pass by
LEAST_BAND = 7  # tiles of rows; with fewer, reading all weights in each thread costs more than it saves
STREAM_AHEAD = 2048  # bytes between what a few rows are multiplied by and what is prefetched
JOBS_PER_THREAD = 16  # at least, so that threads end together
QUANTIZED_AT_ONCE = 384  # weight rows; a multiple of ROWS and of PANEL
_totals_room = stack_room(int_pointer, ROWS * PANEL)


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
    blocks: np.ndarray = NO_THIN.blocks  # as in `Thin`: each block of outputs gains its thin columns times `factor`
    thin: np.ndarray = NO_MATRIX
    factor: np.ndarray = np.empty((0, 0, LANES), np.float32)  # [outputs / 16, depth, 16]


class Packed(NamedTuple):
    values: np.ndarray  # [slabs, panels, runs, 16, PANEL, 4]
    scales: np.ndarray  # [slabs, panels * PANEL]
    at_centre: np.ndarray  # [outputs]: the float product with the centre
    at_sink: np.ndarray  # and with the sink, or empty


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
        """`rows` come straight from a sweep."""
        _multiply(rows, self.packed, extras, out)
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


@routine
def _multiply_strip(
    rows: Quantized, matrix: Packed, extras: Extras, out: np.ndarray,
    slab: int, tile: int, left: int, right: int, upcoming: Pointer, lines: int,
) -> None:  # fmt: skip
    """One tile of rows times panels left:right. Each sum is scaled, given its float terms and stored at once."""
    top, runs, stride, depth = tile * ROWS, rows.starts.shape[2], out.shape[1], extras.factor.shape[1]
    height, results, totals = len(out) - top, at(out, top), _totals_room()
    onto = results if slab else at(extras.onto, top)
    adding = slab > 0 or len(extras.onto) > 0
    for index in range(ROWS * PANEL):
        totals[index] = 0

    for panel in range(left, right):
        for j in range(panel * PANEL, (panel + 1) * PANEL, LANES):
            for row in range(min(ROWS, height)):
                prefetch(results + (row * stride + j))
                if adding:
                    prefetch(onto + (row * stride + j))
        values, starts = at(rows.values, slab, tile), at(rows.starts, slab, tile)
        later = upcoming + (panel - left) * runs * RUN * PANEL
        add_byte_product(height, totals, values, starts, at(matrix.values, slab, panel), runs, later, lines)

        for part in range(PANEL // LANES):
            j = panel * PANEL + part * LANES
            if j >= stride:
                return
            sums = repeat(0)
            if slab == 0:
                base = load(at(matrix.at_centre, j))
                sums = repeat(base + load(at(extras.bias, j)) if len(extras.bias) else base)
                if len(matrix.at_sink):
                    sums = add_product(sums, at(rows.amounts, top), 1, 0, ROWS, at(matrix.at_sink, j), 0, 1)
                for block in range(len(extras.blocks)):
                    span = at(extras.blocks, block)
                    if span[0] <= j < span[1]:
                        thin, factor = at(extras.thin, top, span[2]), at(extras.factor) + j * depth
                        sums = add_product(sums, thin, extras.thin.shape[1], 1, height, factor, LANES, depth)
            sums = drain(sums, totals + part * LANES, at(rows.scales, slab, top), load(at(matrix.scales, slab, j)))
            if adding:
                sums = add_tile(sums, onto + j, stride, height)
            store_tile(results + j, stride, height, sums)


@kernel
def _multiply(thread: int, threads: int, rows: Quantized, matrix: Packed, extras: Extras, out: np.ndarray) -> None:
    if rows.starts.shape[1] < LEAST_BAND:
        _multiply_few(thread, threads, rows, matrix, extras, out)
    else:
        _multiply_many(thread, threads, rows, matrix, extras, out)


@routine
def _multiply_few(thread: int, threads: int, rows: Quantized, matrix: Packed, extras: Extras, out: np.ndarray) -> None:
    """Memory sets the pace, so each thread reads one unbroken stretch of the weights, and all tiles prefetch it."""
    slabs, tiles, runs, _ = rows.starts.shape
    mine, lines = share(matrix.values.shape[1], thread, threads), 2 * -(-PANEL * RUN // (2 * LINE * tiles))
    for slab in range(slabs):
        if tiles == 1:
            ahead = at(matrix.values, slab, mine.start) + STREAM_AHEAD
            _multiply_strip(rows, matrix, extras, out, slab, 0, mine.start, mine.stop, ahead, lines)
            continue
        for panel in mine:
            for tile in range(tiles):
                ahead = at(matrix.values, slab, panel + 1) + tile * runs * lines * LINE
                _multiply_strip(rows, matrix, extras, out, slab, tile, panel, panel + 1, ahead, lines)


@routine
def _multiply_many(thread: int, threads: int, rows: Quantized, matrix: Packed, extras: Extras, out: np.ndarray) -> None:
    """A job is a strip of the weights times a block of the rows.

    Given enough rows, each thread has a band of them: those that it swept, and will sweep next, and that are
    therefore in its own cache. When its band is done it helps with the others.
    """
    slabs, tiles, runs, _ = rows.starts.shape
    panels, panel_bytes = matrix.values.shape[1], runs * RUN * PANEL
    bands = max(1, min(threads, tiles // LEAST_BAND))
    crew = -(-threads // bands)  # threads to a band
    strips = -(-panels // max(1, min(STRIP_BYTES // panel_bytes, panels // (2 * crew))))
    blocks = min(tiles // bands, -(-JOBS_PER_THREAD * crew // strips))
    for turn in range(bands):
        band = (thread * bands // threads + turn) % bands
        for _ in range(strips * blocks):
            job = claim(at(rows.jobs, band))
            if job >= strips * blocks:
                break
            strip, block = job // blocks, band * blocks + job % blocks
            left, right = panels * strip // strips, panels * (strip + 1) // strips
            top, bottom = tiles * block // (bands * blocks), tiles * (block + 1) // (bands * blocks)
            likely_next = at(matrix.values, 0, panels * ((job + crew) // blocks) // strips)
            for slab in range(slabs):
                following = at(matrix.values, slab + 1, left) if slab + 1 < slabs else likely_next
                for tile in range(top, bottom):
                    # Each tile prefetches another part of the weights that come next.
                    upcoming = following + (tile - top) * runs * 2 * LINE % panel_bytes
                    _multiply_strip(rows, matrix, extras, out, slab, tile, left, right, upcoming, 2)
