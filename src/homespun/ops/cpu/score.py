"""Cross-entropy and its gradient in one visit to each tile of logits.

The target and the few likeliest tokens decide most of the loss and nearly all of the gradient. They are
worked out again in fp32 from the head's own rows, and only the long tail relies on the fast product.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from homespun.ops.cpu.jit import inline, kernel, share
from homespun.ops.cpu.matrix_gradient import add_matrix_gradient
from homespun.ops.cpu.memory import empty
from homespun.ops.cpu.processor import LANES
from homespun.ops.cpu.simd import Pointer, any_less, at, exp, fill, load, store, total
from homespun.ops.layers import Head

LIKELIEST = 8
TILE_BYTES = 19_000_000  # of logits at one time
_TAKEN = -1e30


class Score(torch.autograd.Function):
    """`matrix`, `change` and `bias` are the head's. They are arguments so that they get gradients."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, matrix: Tensor | None, change: Tensor | None, bias: Tensor | None,
        head: Head, targets: Tensor, with_gradients: bool,
    ) -> Tensor:  # fmt: skip
        parts = zip((hidden, matrix, change, bias), ctx.needs_input_grad, strict=False)
        ctx.slopes = [
            torch.from_numpy(empty(*part.shape)).zero_() if part is not None and wanted and with_gradients else None
            for part, wanted in parts
        ]
        d_hidden, d_matrix, d_change, d_bias = ctx.slopes
        loss, changed = torch.zeros(()), head.table.changed
        floats = max(head.weight.shape[0], 3 * (1 + LIKELIEST) * hidden.shape[1])  # for a row: logits, or exact vectors
        most = TILE_BYTES if d_matrix is None else max(TILE_BYTES, d_matrix.nbytes // 2)  # each tile passes over that
        tiles = -(-len(hidden) // max(48, most // (4 * floats)))
        for tile in torch.arange(len(hidden)).tensor_split(tiles):
            rows = hidden[tile]
            tail = head.centred_logits(rows)
            chosen, (tail_peak, tail_total) = (
                targets[tile, None].repeat(1, 1 + LIKELIEST),
                torch.empty(2, len(rows)),
            )
            _split_off_tail(tail.numpy(), head.vocabulary, chosen.numpy(), tail_peak.numpy(), tail_total.numpy())

            vectors = head.centred_rows(chosen)
            exact = (vectors @ rows[:, :, None]).squeeze(2) + (0 if bias is None else bias[chosen])
            log_total = torch.logaddexp(exact.logsumexp(dim=1), tail_peak + tail_total.log())
            loss += (log_total - exact[:, 0]).sum()

            errors, tail_share = (exact - log_total[:, None]).exp(), (tail_peak - log_total).exp()[:, None]
            errors[:, 0] -= 1
            if d_hidden is not None:
                from_tail = head.weight.backward(tail) + (0 if change is None else tail[:, changed] @ change)
                d_hidden[tile] = from_tail * tail_share + (errors[:, None] @ vectors).squeeze(1)
            if any(slope is not None for slope in ctx.slopes[1:]):
                tail.mul_(tail_share).scatter_(1, chosen, errors)  # now the gradient at the logits
            if d_matrix is not None:
                add_matrix_gradient(d_matrix, tail, rows, head.weight)
            if d_change is not None:
                d_change.addmm_(tail[:, changed].T, rows)
            if d_bias is not None:
                d_bias += tail.sum(dim=0)
            del tail  # before the next one is made
        return loss

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        slopes = ctx.slopes
        del ctx.slopes  # autograd can then take them over without a copy
        return *(None if slope is None else slope.mul_(d_loss) for slope in slopes), None, None, None


@inline
def find_largest(logits: Pointer, width: int, found: Pointer, wanted: int) -> np.float32:
    """Fills `found` with the best tokens, in order. Returns the last one's logit, which no other exceeds."""
    floor, count = np.float32(_TAKEN), 0
    for start in range(0, width, LANES):
        if any_less(floor, load(logits + start)):
            for token in range(start, start + LANES):
                if logits[token] > floor:
                    place, count = min(count, wanted - 1), count + 1
                    while place and logits[found[place - 1]] < logits[token]:
                        found[place] = found[place - 1]
                        place -= 1
                    found[place] = token
                    if count >= wanted:
                        floor = logits[found[wanted - 1]]
    for place in range(count, wanted):  # only if the logits are not numbers
        found[place] = 0
    return floor


@kernel
def _split_off_tail(
    thread: int,
    threads: int,
    tile: np.ndarray,
    vocabulary: int,
    chosen: np.ndarray,
    peaks: np.ndarray,
    totals: np.ndarray,
) -> None:
    """Adds the likeliest tokens to each row's target in `chosen`. Other logits become exp(logit - peak)."""
    width = tile.shape[1]
    for row in share(len(tile), thread, threads):
        logits, tokens = at(tile, row), at(chosen, row)
        for token in range(vocabulary, width):
            logits[token] = _TAKEN
        logits[tokens[0]] = _TAKEN
        peak = find_largest(logits, width, tokens + 1, LIKELIEST)
        for place in range(1, 1 + LIKELIEST):
            logits[tokens[place]] = _TAKEN
        sums = fill(0)
        for k in range(0, width, LANES):
            weights = exp(load(logits + k) - peak)
            store(logits + k, weights)
            sums += weights
        peaks[row], totals[row] = peak, total(sums)
