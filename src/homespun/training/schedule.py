"""Which examples each step takes, and at what rate it learns. Both follow from the step's number alone."""

import math
from functools import lru_cache

import numpy as np

from homespun.data.examples import Examples
from homespun.settings import TrainSettings

WARMUP_SHARE, MOST_WARMUP = 0.05, 100
FLOOR = 0.1


def count_steps(settings: TrainSettings, examples: int) -> int:
    per_epoch = math.ceil(examples / settings.batch_size)
    return settings.steps or max(1, math.ceil(round((settings.epochs or 1) * per_epoch, 6)))


def default_warmup(steps: int) -> int:
    return min(MOST_WARMUP, math.ceil(WARMUP_SHARE * steps))


def rate_share(done: int, steps: int, warmup: int, settings: TrainSettings) -> float:
    """Of the peak rate, for the step after `done` others. It would reach its end just after the last step."""
    if done < warmup:
        return (done + 1) / warmup
    length = steps - warmup
    if settings.schedule == "cosine-restarts":
        length = settings.cycle_steps or math.ceil(length / 3)
    progress = (done - warmup) % length / length
    cosine = (1 + math.cos(math.pi * progress)) / 2
    shares = {"constant": 1.0, "linear": 1 - progress, "cosine-floor": FLOOR + (1 - FLOOR) * cosine}
    return shares.get(settings.schedule, cosine)


def examples_for(done: int, examples: Examples, settings: TrainSettings) -> Examples:
    """An epoch's last batch may be short. No batch reaches into the next epoch."""
    epoch, place = divmod(done, math.ceil(len(examples) / settings.batch_size))
    start = place * settings.batch_size
    return examples.select(_order(len(examples), settings.seed, epoch)[start : start + settings.batch_size])


@lru_cache(maxsize=1)
def _order(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)
