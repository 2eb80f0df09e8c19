"""The forms of export, and the comparison of each with the tuned model."""

from pathlib import Path
from typing import Any

from homespun.callbacks import QUIET, Callbacks
from homespun.errors import SettingsError
from homespun.exporting.destination import require_free, workshop_for
from homespun.exporting.gguf import read_back, require_writable, write_gguf
from homespun.exporting.gguf_weights import context_length
from homespun.exporting.modelfile import modelfile
from homespun.exporting.trial import Trial, model_folder, require_plain_attention
from homespun.formats import soft_prompts
from homespun.formats.files import replacing, write_bytes
from homespun.loading.blueprint import find_model
from homespun.loading.model import Model
from homespun.settings import ExportForm, ExportSettings


def export(
    model: str | Path, to: ExportForm, out: str | Path, settings: ExportSettings | None = None,
    *, callbacks: Callbacks = QUIET, **options: Any,
) -> Path:  # fmt: skip
    """`options` are those of `ExportSettings`."""
    settings, out = ExportSettings.of(settings, options, {"to": to}), Path(out).expanduser()
    settings = ExportSettings.of(settings, {"device": "cpu"})  # it only reads, adds and writes
    require_free(out, may_be_empty=to == "merged")
    if to == "gguf" and set(out.name) & set('"\r\n'):
        raise SettingsError("A Modelfile cannot name a file with a quote or a line break in it. Choose another --out.")
    blueprint = find_model(model, settings, callbacks)
    require_plain_attention(blueprint)
    if (is_whole := to in ("merged", "gguf")) == bool(blueprint.soft_length):
        needs = "a LoRA or a whole model; a soft prompt exports to kobold and mkultra" if is_whole else "a soft prompt"
        raise SettingsError(f"--to {to} needs {needs}.")
    if to == "gguf":
        require_writable(blueprint)
    opened = Model(blueprint, settings, callbacks)
    if to == "merged":
        _write_merged(opened, out, settings, callbacks)
    elif to == "gguf":
        _write_gguf(opened, out, settings, callbacks)
    else:
        _write_soft_prompt(opened, out, settings)
    return out


def _write_merged(model: Model, out: Path, settings: ExportSettings, callbacks: Callbacks) -> None:
    with model_folder(model, out, settings.dtype, "--dtype fp32 keeps it all.", callbacks) as folder:
        model.save(folder, settings.dtype)


def _write_gguf(model: Model, out: Path, settings: ExportSettings, callbacks: Callbacks) -> None:
    assert model.blueprint.family
    if (length := context_length(model.blueprint.family.spec())) < model.context_length:
        callbacks.on_warning(
            f"llama.cpp has no sliding window for this model, so its context there is {length:,} tokens."
        )
    beside, for_ollama = out.with_name(f"{out.name}.Modelfile"), modelfile(out.name, model.prompting, model.stop_tokens)
    if not (beside.is_file() and beside.read_bytes() == for_ollama.encode()):  # a killed export may have left it
        require_free(beside)
    trial = Trial(model, length)
    model.merge()
    with workshop_for(out) as path, replacing(path) as aside:
        write_gguf(model, aside, out.stem, settings.type, callbacks)
        mend = "--to merged keeps it all." if settings.type == "f16" else "--type f16 keeps more of it."
        with read_back(model, aside):
            trial.compare(model, settings.type, mend, callbacks)
        write_bytes(beside, for_ollama.encode())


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
    with workshop_for(out) as path:
        if settings.to == "kobold":
            supported = list(settings.supported) or [Path(model.blueprint.base.name).name]
            rows = rows / network.embedding_scale
            soft_prompts.write_kobold(path, rows, name, settings.author, supported, settings.description)
        else:
            result = record and record.result
            progress = {"step": result["steps"], "loss": result["train_loss"]} if result else {}
            soft_prompts.write_mkultra(path, rows, name, settings.description, **progress)
