"""Writes a tuned model in the forms that other tools open."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

from homespun.callbacks import QUIET, Callbacks
from homespun.errors import RunError, SettingsError
from homespun.formats import soft_prompts
from homespun.loading.blueprint import find_model
from homespun.loading.model import Model
from homespun.methods.adapting import without_adapter
from homespun.settings import ExportForm, ExportSettings, ModelSettings

_TRIAL = "A short text shows whether the export answers as the tuned model does: 1, 2, 3."
LEAST_EFFECT = 0.99  # of the tuning that must survive the export without a warning


def export(
    model: str | Path, to: ExportForm, out: str | Path, settings: ExportSettings | None = None,
    *, callbacks: Callbacks = QUIET, **options: Any,
) -> Path:  # fmt: skip
    """`options` are those of `ExportSettings`."""
    settings, out = ExportSettings.of(settings, options, {"to": to}), Path(out).expanduser()
    if out.exists() and (to != "merged" or not out.is_dir() or any(out.iterdir())):
        raise SettingsError(f"{out} exists already. Choose another --out, or remove it first.")
    blueprint = find_model(model, settings, callbacks)
    if (to == "merged") == bool(blueprint.soft_length):
        needs = (
            "a LoRA or a whole model; a soft prompt exports to kobold and mkultra"
            if to == "merged"
            else "a soft prompt"
        )
        raise SettingsError(f"--to {to} needs {needs}.")
    opened = Model(blueprint, settings, callbacks)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        if to == "merged":
            _write_merged(opened, out, settings, callbacks)
        else:
            _write_soft_prompt(opened, out, settings)
    except OSError as error:
        raise RunError(f"Cannot write {out}: {error.strerror or error}.") from error
    return out


def _write_merged(model: Model, out: Path, settings: ExportSettings, callbacks: Callbacks) -> None:
    trial = model.tokenizer.encode(_TRIAL)[: model.context_length]
    tuned = model.logits(trial).log_softmax(dim=1)
    with without_adapter(model.module):
        effect = (model.logits(trial).log_softmax(dim=1) - tuned).norm()
    model.merge()
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=f".{out.name}.") as aside:
        model.save(folder := Path(aside) / "model", settings.dtype)
        if record := model.blueprint.record:  # it says how to speak to the model; its result quotes the user's data
            record.model_copy(update={"result": None}).write(folder)
        plain = ModelSettings(trust_remote_code=settings.trust_remote_code)
        written = Model(find_model(folder, plain, QUIET), plain, QUIET)
        error = (written.logits(trial).log_softmax(dim=1) - tuned).norm()
        if effect and error > (1 - LEAST_EFFECT) * effect and settings.dtype != "fp32":
            callbacks.on_warning(
                f"Rounding to {settings.dtype} moves the logits by {error / effect:.0%} of what tuning did. "
                "--dtype fp32 keeps it all."
            )
        if out.exists():
            out.rmdir()
        shutil.move(folder, out)


def _write_soft_prompt(model: Model, out: Path, settings: ExportSettings) -> None:
    network, record = model.module, model.blueprint.record
    assert network.soft_prompt is not None
    if any(table.change is not None for table in network.tables):
        raise SettingsError(
            f"This run also trained the rows of some tokens, and a {settings.to} file has no place for those."
        )
    rows, name = network.soft_prompt.detach(), settings.name or out.stem
    if len(rows) > soft_prompts.MOST_ROWS:
        raise SettingsError(
            f"A {settings.to} soft prompt has at most {soft_prompts.MOST_ROWS} rows, and this has {len(rows)}."
        )
    if settings.to == "kobold":
        supported = list(settings.supported) or [Path(model.blueprint.base.name).name]
        soft_prompts.write_kobold(
            out, rows / network.embedding_scale, name, settings.author, supported, settings.description
        )
    else:
        progress = (
            {"step": record.result["steps"], "loss": record.result["train_loss"]} if record and record.result else {}
        )
        soft_prompts.write_mkultra(out, rows, name, settings.description, **progress)
