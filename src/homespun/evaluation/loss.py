"""The mean loss over target tokens."""

import math

import torch

from homespun.callbacks import Callbacks
from homespun.data.examples import Examples
from homespun.data.packing import micro_batches
from homespun.errors import ModelError
from homespun.model.network import Network

EXAMPLES_AT_ONCE, TOKENS_AT_ONCE = 128, 512


@torch.no_grad()
def mean_loss(network: Network, examples: Examples, callbacks: Callbacks) -> float:
    total, done = 0.0, 0
    for start in range(0, len(examples), EXAMPLES_AT_ONCE):
        group = [
            example.after_soft_prompt(network.soft_length)
            for example in examples.select(slice(start, start + EXAMPLES_AT_ONCE))
        ]
        for batch in micro_batches(group, TOKENS_AT_ONCE, for_each_shared=4):
            total += network.loss(batch).item()
            callbacks.on_progress("Scoring", done := done + len(batch.scored), examples.targets)
            if not math.isfinite(total):
                raise ModelError(
                    "The model's loss is not finite. If it runs in fp16, that overflowed: use --precision fp32."
                )
    return total / examples.targets
