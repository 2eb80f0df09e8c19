"""The mean loss over target tokens."""

import math
from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from homespun.callbacks import Callbacks
from homespun.data.examples import Examples
from homespun.data.packing import micro_batches
from homespun.data.samples import Example
from homespun.errors import ModelError
from homespun.model.batch import Batch
from homespun.model.network import Network
from homespun.ops.layout import Layout, Segment

EXAMPLES_AT_ONCE, TOKENS_AT_ONCE = 128, 512
SCORED_AT_ONCE = 252


@torch.no_grad()
def mean_loss(network: Network, examples: Examples, callbacks: Callbacks) -> float:
    total, done = 0.0, 0
    for start in range(0, len(examples), EXAMPLES_AT_ONCE):
        group = [
            example.after_soft_prompt(network.soft_length)
            for example in examples.select(slice(start, start + EXAMPLES_AT_ONCE))
        ]
        for loss, targets in _losses(network, group):
            total += loss.item()
            callbacks.on_progress("Scoring", done := done + targets, examples.targets)
            if not math.isfinite(total):
                raise ModelError(
                    "The model's loss is not finite. If it runs in fp16, that overflowed: use --precision fp32."
                )
    return total / examples.targets


def _losses(network: Network, examples: list[Example]) -> Iterator[tuple[Tensor, int]]:
    """Sums, and their numbers of targets. What is longer than the window of landmarks is read as generation would."""
    window = network.landmarks.window if network.landmarks else 0 if network.scores_through_cache else math.inf
    if short := [example for example in examples if len(example.ids) <= window]:
        for batch in micro_batches(short, TOKENS_AT_ONCE, for_each_shared=4):
            yield network.loss(batch), len(batch.scored)
    for example in examples:
        if len(example.ids) > window:
            yield from _losses_through_cache(network, example)


def _losses_through_cache(network: Network, example: Example) -> Iterator[tuple[Tensor, int]]:
    ids, cache = torch.from_numpy(example.ids).long(), network.new_cache()
    cache.resize(cache.whole(len(ids)), 0)
    step = -(-SCORED_AT_ONCE // cache.stride) * cache.stride
    for start in range(0, len(ids) - 1, step):
        stop = min(start + step, len(ids) - 1)
        scored = torch.from_numpy(np.flatnonzero(example.trained[start + 1 : stop + 1]))
        logits, _ = network(Batch(ids[start:stop], Layout((Segment(0, stop - start, 0, stop),)), scored), cache)
        yield F.cross_entropy(logits.cpu(), ids[start + 1 + scored], reduction="sum"), len(scored)
