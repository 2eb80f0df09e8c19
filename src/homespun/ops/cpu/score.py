"""Cross-entropy and its gradient in one visit to each tile of logits.

The target and the few likeliest tokens decide most of the loss and nearly all of the gradient. They are
worked out again in fp32 from the head's own rows, and only the long tail relies on the fast product.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from homespun.ops.cpu.jit import inline, kernel, share
from homespun.ops.cpu.processor import LANES
from homespun.ops.cpu.simd import Pointer, any_less, at, exp, fill, load, store, total
from homespun.ops.layers import Head

LIKELIEST = 8
TILE_BYTES = 26_000_000  # of logits at one time
_TAKEN = -1e30


class Score(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Head, targets: Tensor, with_gradient: bool) -> Tensor:
        losses, slopes = torch.empty(len(hidden)), torch.empty_like(hidden)
        tiles = -(-len(hidden) // max(48, TILE_BYTES // (4 * len(head.matrix))))
        parts = (part.tensor_split(tiles) for part in (hidden, targets, losses, slopes))
        for rows, wanted, loss, slope in zip(*parts, strict=True):
            tail = head.weight(rows)
            chosen, (tail_peak, tail_total) = wanted[:, None].repeat(1, 1 + LIKELIEST), torch.empty(2, len(rows))
            _split_off_tail(tail.numpy(), head.vocabulary, chosen.numpy(), tail_peak.numpy(), tail_total.numpy())

            vectors = head.centred_rows(chosen)
            exact = (vectors @ rows[:, :, None]).squeeze(2)
            log_total = torch.logaddexp(exact.logsumexp(dim=1), tail_peak + tail_total.log())
            loss.copy_(log_total - exact[:, 0])
            if with_gradient:
                errors = (exact - log_total[:, None]).exp()
                errors[:, 0] -= 1
                from_tail = head.weight.backward(tail) * (tail_peak - log_total).exp()[:, None]
                slope.copy_(from_tail + (errors[:, None] @ vectors).squeeze(1))
            del tail  # before the next one is made
        ctx.save_for_backward(slopes)
        return losses

    @staticmethod
    def backward(ctx: Any, d_losses: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.saved_tensors[0] * d_losses[:, None], None, None, None


@inline
def _find_likeliest(logits: Pointer, width: int, found: Pointer) -> float:
    """Fills `found` with the best tokens, in order. Returns the last one's logit, which no other exceeds."""
    floor, count = np.float32(_TAKEN), 0
    for start in range(0, width, LANES):
        if any_less(floor, load(logits + start)):
            for token in range(start, start + LANES):
                if logits[token] > floor:
                    place, count = min(count, LIKELIEST - 1), count + 1
                    while place and logits[found[place - 1]] < logits[token]:
                        found[place] = found[place - 1]
                        place -= 1
                    found[place] = token
                    if count >= LIKELIEST:
                        floor = logits[found[LIKELIEST - 1]]
    for place in range(count, LIKELIEST):  # only if the logits are not numbers
        found[place] = 0
    return floor


@kernel
def _split_off_tail(
    thread: int, threads: int, tile: np.ndarray, vocabulary: int, chosen: np.ndarray, peaks: np.ndarray, totals: np.ndarray
) -> None:
    """Adds the likeliest tokens to each row's target in `chosen`. Other logits become exp(logit - peak)."""
    width = tile.shape[1]
    for row in share(len(tile), thread, threads):
        logits, tokens = at(tile, row), at(chosen, row)
        for token in range(vocabulary, width):
            logits[token] = _TAKEN
        logits[tokens[0]] = _TAKEN
        peak = _find_likeliest(logits, width, tokens + 1)
        for place in range(1, 1 + LIKELIEST):
            logits[tokens[place]] = _TAKEN
        sums = fill(0)
        for k in range(0, width, LANES):
            weights = exp(load(logits + k) - peak)
            store(logits + k, weights)
            sums += weights
        peaks[row], totals[row] = peak, total(sums)
