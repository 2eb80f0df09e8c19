"""What a run would need on this machine, worked out without the model's weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from homespun.callbacks import QUIET, Callbacks
from homespun.data.examples import INDEX, Examples
from homespun.data.sources import Data, Tokenize
from homespun.errors import SettingsError
from homespun.loading.placement import Place, places
from homespun.machine import MB
from homespun.model.weights import Arithmetic
from homespun.settings import TrainSettings
from homespun.training import setup
from homespun.training.memory import USUAL_LENGTH, Fitting
from homespun.training.precision import candidates
from homespun.training.rehearsal import rehearse
from homespun.training.schedule import count_steps
from homespun.training.train import find_base, read_data

ASSUMED_EXAMPLES = 1000


@dataclass(frozen=True)
class Plan:
    """`seconds` are those spent on steps, as in `Training`. They are not estimated for a run that does not fit."""

    fits: bool
    peak_memory_mb: float
    seconds: float | None
    steps: int
    tokens: int
    precision: str
    micro_batch: int
    recomputed_share: float  # of the layers, in a usual pass
    placement: list[Place]
    advice: str | None


def plan(
    model: str | Path, data: Data | None = None, settings: TrainSettings | None = None,
    *, callbacks: Callbacks = QUIET, tokenize: Tokenize | None = None, **options: Any,
) -> Plan:  # fmt: skip
    """`options` are those of `TrainSettings`."""
    blueprint, settings = find_base(
        model, setup.with_deepspeed(TrainSettings.of(settings, options), callbacks), callbacks
    )
    if not blueprint.family:
        raise SettingsError(f"plan needs our own decoder. {blueprint.why_foreign}")
    setup.add_tokens(blueprint, settings.add_tokens, settings.chat_template)
    settings = setup.settle_landmarks(blueprint, settings)
    soft_length = setup.soft_length(blueprint, settings)
    if data is None:
        length = min(settings.max_length or USUAL_LENGTH, blueprint.context_length - soft_length)
        examples = _assumed(settings.limit or ASSUMED_EXAMPLES, length)
        callbacks.on_message(f"With no data given, this assumes {len(examples):,} examples of {length:,} tokens.")
    else:
        examples = read_data(blueprint, data, settings, tokenize, callbacks)[0]

    settings = TrainSettings.of(settings, setup.spreading(blueprint, examples, settings))
    fitting = Fitting.of(blueprint, examples, soft_length, settings)
    arithmetic = Arithmetic(candidates(fitting, examples)[0])
    fit, advice, steps = fitting.fit(arithmetic), fitting.problem(arithmetic), count_steps(settings, len(examples))
    tokens = round(examples.lengths.sum() * steps / -(-len(examples) // settings.batch_size))
    seconds = None
    if not advice:
        for_token, for_update = rehearse(blueprint, examples, soft_length, settings, arithmetic.precision, fit)
        at_once = 1 if fitting.footprint.device.is_host else settings.devices or 1
        seconds = tokens * for_token / at_once + steps * for_update
    share = fit.room.share_to_recompute(max(fit.micro_batch, fitting.passes.usual))
    return Plan(
        fits=not advice,
        peak_memory_mb=fit.peak / MB,
        seconds=seconds,
        steps=steps,
        tokens=tokens,
        precision=arithmetic.precision,
        micro_batch=fit.micro_batch,
        recomputed_share=share if settings.recompute is None else float(settings.recompute),
        placement=places(fitting.footprint, arithmetic, fit.shelving),
        advice=advice,
    )


def _assumed(count: int, length: int) -> Examples:
    """Running text."""
    tokens = np.arange(length, dtype=np.int32)
    tokens[0] = ~0
    return Examples(tokens, np.full(count, np.array((0, length, length - 1, 1, 0), INDEX)))
