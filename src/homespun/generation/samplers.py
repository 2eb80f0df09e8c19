"""From logits to a token: penalties, filters and temperature, in any order.

A filter sorts only the few tokens that can matter to it. Tail-free alone needs them all in order.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from homespun.settings import Sampling

_BLOCK = 256  # tokens whose probabilities are summed as one, to find the stretch that a draw falls in


class Candidates(NamedTuple):
    """The tokens that are left, ascending. One that is banned may stay, with a logit of minus infinity."""

    logits: np.ndarray
    ids: np.ndarray | None = None  # None while all are left

    def keep(self, places: np.ndarray) -> "Candidates":
        return Candidates(self.logits[places], places if self.ids is None else self.ids[places])

    def token(self, place: int | np.integer) -> int:
        return int(place if self.ids is None else self.ids[place])

    def weights(self) -> np.ndarray:
        return np.exp(self.logits - self.logits.max())

    def probabilities(self) -> np.ndarray:
        weights = self.weights()
        return weights / weights.sum()


Step = Callable[[Candidates], Candidates]


def top_k(k: int, left: Candidates) -> Candidates:
    if k >= len(left.logits):
        return left
    near = np.flatnonzero(left.logits >= np.partition(left.logits, -k)[-k])  # with ties, more than k
    return left.keep(np.sort(near[np.argsort(-left.logits[near], kind="stable")[:k]]))


def _until_sum(order: np.ndarray, probabilities: np.ndarray, wanted: float) -> np.ndarray:
    count = np.cumsum(probabilities[order], dtype=np.float64).searchsorted(wanted - 1e-7) + 1
    return np.sort(order[:count])


def _head(costs: np.ndarray, probabilities: np.ndarray, wanted: float) -> np.ndarray:
    """The places of the cheapest tokens, until their probabilities reach `wanted`. Costs are in nats."""
    least = costs.min()
    for reach in (3, 6, 9, 13, 20, np.inf):
        near = np.flatnonzero(costs < least + reach)
        if probabilities[near].sum(dtype=np.float64) >= wanted:
            break
    return _until_sum(near[np.argsort(costs[near])], probabilities, wanted)


def top_p(p: float, left: Candidates) -> Candidates:
    return left.keep(_head(-left.logits, left.probabilities(), p))


def typical(mass: float, left: Candidates) -> Candidates:
    probabilities = left.probabilities()
    surprises = left.logits.max() - left.logits - np.log(probabilities.max())
    entropy = (probabilities * np.minimum(surprises, 1e4)).sum()  # a banned token adds 0, not 0 times infinity
    return left.keep(_head(np.abs(surprises - entropy), probabilities, mass))


def min_p(share: float, left: Candidates) -> Candidates:
    return left.keep(np.flatnonzero(left.weights() >= min(share, 1)))


def top_a(a: float, left: Candidates) -> Candidates:
    return min_p(a / float(left.weights().sum()), left)


def tail_free(z: float, vocabulary: int, left: Candidates) -> Candidates:
    removed = np.zeros(min(2, vocabulary - len(left.logits)))  # more of them would add no curvature
    curvature = np.abs(np.diff(np.concatenate([np.sort(left.probabilities())[::-1], removed]), 2)).cumsum()
    if not curvature.any():
        return left
    return top_k(max(1, int(curvature.searchsorted(z * curvature[-1], side="right"))), left)


def temperature(heat: float, left: Candidates) -> Candidates:
    if heat < 1e-8:
        return left.keep(left.logits.argmax(0, keepdims=True))
    return Candidates(left.logits * np.float32(max(1 / heat, 1e-20)), left.ids)


def repetition_penalties(context: Sequence[int], settings: Sampling) -> tuple[np.ndarray, np.ndarray]:
    """The tokens in range, and each one's penalty by its newest place."""
    span, slope = settings.repetition_range, settings.repetition_slope
    tokens, ages = np.unique(np.array(context[-span:], np.int64)[::-1], return_index=True)
    if span < 2 or not slope:
        return tokens, np.full(len(tokens), settings.repetition_penalty)
    u = 1 - 2 * ages / (span - 1)
    v = slope * u / (1 - np.abs(u) + slope * np.abs(u))
    return tokens, 1 + (settings.repetition_penalty - 1) * (v + 1) / 2


def _change(left: Candidates, tokens: np.ndarray, scales: np.ndarray, shifts: np.ndarray) -> None:
    if left.ids is None:
        places, present = tokens, tokens < len(left.logits)
    else:
        places = left.ids.searchsorted(tokens).clip(max=len(left.ids) - 1)
        present = left.ids[places] == tokens
    logits, scales = left.logits[places[present]], scales[present]
    left.logits[places[present]] = np.where(logits > 0, logits / scales, logits * scales) - shifts[present]


def repetition(settings: Sampling, context: Sequence[int], answer: Sequence[int], left: Candidates) -> Candidates:
    if settings.repetition_penalty != 1:
        tokens, penalties = repetition_penalties(context, settings)
        _change(left, tokens, penalties, np.zeros(len(tokens)))
    if answer and (settings.presence_penalty or settings.frequency_penalty):
        tokens, counts = np.unique(answer, return_counts=True)
        _change(left, tokens, np.ones(len(tokens)), settings.presence_penalty + settings.frequency_penalty * counts)
    return left


def steps_of(settings: Sampling, vocabulary: int, context: Sequence[int], answer: Sequence[int]) -> list[Step]:
    """Those that are on, in order. They follow `context` and `answer` as these grow."""
    by_name: dict[str, list[tuple[bool, Step]]] = {
        "repetition": [(True, partial(repetition, settings, context, answer))],
        "top-k": [(settings.top_k > 0, partial(top_k, settings.top_k))],
        "top-a": [(settings.top_a > 0, partial(top_a, settings.top_a))],
        "top-p": [
            (settings.top_p < 1, partial(top_p, settings.top_p)),
            (settings.min_p > 0, partial(min_p, settings.min_p)),
        ],
        "tail-free": [(settings.tail_free < 1, partial(tail_free, settings.tail_free, vocabulary))],
        "typical": [(settings.typical < 1, partial(typical, settings.typical))],
        "temperature": [(settings.heat != 1, partial(temperature, settings.heat))],
    }
    return [step for name in settings.sampler_order for is_on, step in by_name[name] if is_on]


def narrow(logits: np.ndarray, steps: Sequence[Step]) -> Candidates:
    """It may change `logits`."""
    left = Candidates(logits)
    for step in steps:
        left = step(left)
    return left


def draw(left: Candidates, uniform: float) -> int:
    """The token at which the running sum of probabilities passes `uniform`."""
    if len(left.logits) == 1:
        return left.token(0)
    weights = left.weights()
    sums = np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)).cumsum(dtype=np.float64)
    block = int(sums.searchsorted(uniform * sums[-1], side="right"))
    before = sums[block - 1] if block else 0
    within = weights[block * _BLOCK : (block + 1) * _BLOCK].cumsum(dtype=np.float64)
    share = min((uniform * sums[-1] - before) / (sums[block] - before), 1 - 1e-12)
    return left.token(block * _BLOCK + within.searchsorted(share * within[-1], side="right"))
