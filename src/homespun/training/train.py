"""From a model and data to a run folder."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from homespun.callbacks import QUIET, Callbacks
from homespun.data.examples import Examples
from homespun.data.sources import Data, Tokenize
from homespun.errors import ModelError, SettingsError
from homespun.formats.record import Base, Fingerprints, Record
from homespun.loading.blueprint import Blueprint, design_model, find_model
from homespun.loading.data import prepare_for
from homespun.loading.model import Model
from homespun.model.native import NativeNetwork
from homespun.model.weights import Arithmetic
from homespun.settings import TrainSettings
from homespun.training import fsdp, setup
from homespun.training.memory import Fitting
from homespun.training.precision import candidates
from homespun.training.run import Run, Training
from homespun.training.run_folder import RunFolder
from homespun.training.team import Team, in_a_team
from homespun.training.trackers import check_trackers


def train(
    model: str | Path, data: Data, out: str | Path, settings: TrainSettings | None = None,
    *, callbacks: Callbacks = QUIET, tokenize: Tokenize | None = None, **options: Any,
) -> Training:  # fmt: skip
    """Trains, or resumes the run in `out`. `options` are those of `TrainSettings`."""
    settings, out = setup.with_deepspeed(TrainSettings.of(settings, options), callbacks), Path(out).expanduser()
    check_trackers(settings)
    return in_a_team(
        partial(_train, model, data, out, callbacks, tokenize), partial(_train, model, (), out, _Mute(), None), settings
    )


class _Mute(Callbacks):
    def on_warning(self, text: str) -> None:
        """The leader has the same to say."""


def _train(
    model: str | Path, data: Data, out: Path, callbacks: Callbacks, tokenize: Tokenize | None,
    settings: TrainSettings, team: Team,
) -> Training:  # fmt: skip
    folder, callbacks = RunFolder(out, team), callbacks if team.leads else _Mute()
    if folder.stored and folder.stored.base.name == str(model) and not settings.revision:  # the hub may have moved on
        settings = TrainSettings.of(settings, {"revision": folder.stored.base.revision})
    blueprint, settings = find_base(model, settings, callbacks)
    known_tokens = setup.count_known_tokens(blueprint, settings)
    tokenizer = blueprint.prompting.tokenizer
    tokenizer.config["template_date"] = folder.stored.date if folder.stored else tokenizer.today
    setup.add_tokens(blueprint, settings.add_tokens, settings.chat_template)
    settings = setup.settle_landmarks(blueprint, settings)
    examples, held_out, fingerprints = team.share(lambda: read_data(blueprint, data, settings, tokenize, callbacks))
    settings = TrainSettings.of(settings, team.share(lambda: setup.spreading(blueprint, examples, settings)))
    team, fitting = replace(team, in_step=bool(settings.fsdp)), None
    if blueprint.family:
        fitting = Fitting.of(blueprint, examples, setup.soft_length(blueprint, settings), settings)
        if problem := fitting.problem(Arithmetic(candidates(fitting, examples)[0])):
            raise SettingsError(problem)

    opened = Model(blueprint, settings, callbacks)
    record = Record(
        base=Base(
            name=blueprint.base.name,
            revision=blueprint.base.revision,
            fingerprint=opened.fingerprint,
            overrides=blueprint.overrides,
        ),
        continues=blueprint.adapter.origin if blueprint.adapter else None,
        settings=settings.model_dump(mode="json", exclude={"eval"}),
        data=fingerprints,
        date=tokenizer.today,
        wraps=blueprint.prompting.wraps,
        system=blueprint.prompting.system,
    )
    if team.share(lambda: opened.fingerprint) != opened.fingerprint:
        raise ModelError(f"{blueprint.base.name} is not the same model on all machines.")
    setup.make_trainable(opened, examples, known_tokens, settings, callbacks)
    if settings.fsdp:
        assert fitting and isinstance(opened.module, NativeNetwork)
        [precision] = candidates(fitting, examples)
        fsdp.spread(opened.module, precision, settings.method == "full", settings.offload, team, callbacks)
    with folder.claim(record):
        return Run(opened, examples, held_out, settings, fitting, folder, record, team, callbacks).run()


def find_base(model: str | Path, settings: TrainSettings, callbacks: Callbacks) -> tuple[Blueprint, TrainSettings]:
    """And the settings, with what follows from it."""
    if settings.from_scratch:
        blueprint = design_model(model, settings, settings.seed)
    else:
        blueprint = find_model(model, settings, callbacks)
    return blueprint, setup.settle_method(blueprint, settings)


def read_data(
    blueprint: Blueprint, data: Data, settings: TrainSettings, tokenize: Tokenize | None, callbacks: Callbacks
) -> tuple[Examples, Examples, Fingerprints]:
    """Also settles how the blueprint's model is spoken to."""
    soft_length = setup.soft_length(blueprint, settings)
    prepared = prepare_for(blueprint, data, settings, callbacks, tokenize, soft_length, for_training=True)
    blueprint.prompting = prepared.prompting
    fingerprints = Fingerprints(train=prepared.summary.fingerprint)
    if settings.eval:
        whole = TrainSettings.of(settings, {"limit": None})
        given = prepare_for(blueprint, settings.eval, whole, callbacks, tokenize, soft_length, for_training=True)
        examples, held_out, fingerprints.eval = prepared.examples, given.examples, given.summary.fingerprint
        if shared := held_out.count_shared_with(examples):
            callbacks.on_warning(f"{shared:,} of the {len(held_out):,} --eval examples are in the training data too.")
    else:
        examples, held_out = prepared.examples.hold_out(settings.held_out)
    if not len(held_out) and (settings.keep_best or settings.eval_every):
        raise SettingsError(
            "--eval-every, --keep-best and --patience need held-out data. Give --eval, or a larger --held-out."
        )
    callbacks.on_message(
        f"Data: {len(examples):,} examples, {examples.lengths.sum():,} tokens; {len(held_out):,} more held out."
    )
    return examples, held_out, fingerprints
