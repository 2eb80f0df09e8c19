"""Mends an int8 head's logits where it matters: those of the likely tokens are worked out again in float."""

import math

import numpy as np

from homespun.ops.cpu.jit import kernel, share
from homespun.ops.cpu.processor import LANES
from homespun.ops.cpu.simd import any_less, at, exp, fill, largest, load, load_any, maximum, store, total

LIKELY = 1 / 2000  # a probability, so no more than 2,000 tokens have it


@kernel
def rescore(
    thread: int, threads: int, logits: np.ndarray, hidden: np.ndarray,
    table: np.ndarray, centre: np.ndarray, bias: np.ndarray, vocabulary: int,
) -> None:  # fmt: skip
    """The logits are by the table's rows less their `centre`, which is added back."""
    width, padded = hidden.shape[1], logits.shape[1]
    for row in share(len(logits), thread, threads):
        own, h = at(logits, row), at(hidden, row)
        for token in range(vocabulary, padded):
            own[token] = -1e30
        along, peaks, sums = fill(0), load(own), fill(0)
        for k in range(0, width, LANES):
            along += load(h + k) * load(at(centre, k))
        for j in range(0, padded, LANES):
            peaks = maximum(peaks, load(own + j))
        shift, peak = total(along), largest(peaks)
        for j in range(0, padded, LANES):
            if any_less(peak - 12, load(own + j)):  # the rest adds little, and leaving it out only lowers the floor
                sums += exp(load(own + j) - peak)
        floor = shift + peak + math.log(LIKELY * total(sums))
        for j in range(0, padded, LANES):
            store(own + j, load(own + j) + shift)
            for token in range(j, j + LANES if any_less(floor, load(own + j)) else j):
                if own[token] > floor:
                    exact = fill(0)
                    for k in range(0, width, LANES):
                        exact += load(h + k) * load_any(at(table, token, k))
                    own[token] = total(exact) + (at(bias, token)[0] if len(bias) else np.float32(0))
