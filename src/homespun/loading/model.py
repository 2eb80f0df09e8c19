"""A model with its tokenizer and adapter."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from homespun.callbacks import QUIET, Callbacks
from homespun.data.packing import pack
from homespun.data.samples import Example
from homespun.errors import DataError, ModelError, SettingsError
from homespun.formats.files import read_json, write_json
from homespun.formats.peft import write_peft
from homespun.loading.blueprint import Blueprint, find_model
from homespun.loading.precision import use_for_inference
from homespun.methods.adapting import attach, extract, is_adapted
from homespun.model.native import NativeNetwork
from homespun.model.network import Network
from homespun.model.weights import FLOAT_TYPES
from homespun.ops.cpu.ops import CpuOps
from homespun.settings import FloatType, ModelSettings
from homespun.text.prompting import Prompt
from homespun.text.tokenizer import Tokenizer


class Model:
    """Made by `homespun.load`. `module` is the underlying `torch.nn.Module`."""

    def __init__(self, blueprint: Blueprint, settings: ModelSettings, callbacks: Callbacks) -> None:
        """Our own decoder's matrices are left on disk, until a precision is chosen for them."""
        self.blueprint, self.prompting = blueprint, blueprint.prompting
        self.module = _open_network(blueprint, settings, callbacks)
        self.fingerprint = self.module.fingerprint()
        self._check_base(callbacks)
        if len(self.tokenizer) > self.module.vocabulary:
            self.module.grow(len(self.tokenizer))
        if blueprint.adapter:
            attach(self.module, blueprint.adapter)

    @property
    def tokenizer(self) -> Tokenizer:
        return self.prompting.tokenizer

    @property
    def context_length(self) -> int:
        """The most tokens in a prompt and its answer together. A soft prompt has already taken its share."""
        return self.module.context_length - self.module.soft_length

    def encode(self, prompt: Prompt, raw: bool = False) -> list[int]:
        """The tokens that `generate` would be given: in the chat template, unless `raw`."""
        ids = self.prompting.encode(prompt, raw)
        if not ids or min(ids) < 0 or max(ids) >= self.module.vocabulary:
            raise DataError(f"A prompt needs at least one token, each from 0 to {self.module.vocabulary - 1:,}.")
        if len(ids) > self.context_length:
            raise DataError(f"The prompt has {len(ids):,} tokens, and the model has room for {self.context_length:,}.")
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids)

    @torch.no_grad()
    def logits(self, prompt: Prompt, raw: bool = False) -> Tensor:
        """For the token after each of the prompt's, [tokens, vocabulary]."""
        ids = np.array([*self.encode(prompt, raw), 0])
        return self.module(pack([Example(ids, np.arange(len(ids)) > 0).after_soft_prompt(self.module.soft_length)]))[0]

    def merge(self) -> None:
        """Moves the adapter into the weights."""
        if self.module.soft_length:
            raise SettingsError("A soft prompt cannot be merged into weights. It exports to kobold and mkultra.")
        self.module.merge()

    def save(self, folder: str | Path, dtype: FloatType = "fp32") -> None:
        """With tokenizer and template: the adapter for PEFT if there is one, and else the model for Transformers."""
        (folder := Path(folder)).mkdir(parents=True, exist_ok=True)
        self.tokenizer.save(folder, self.prompting.template.source if self.prompting.template else None)
        if is_adapted(self.module):
            adapter = extract(self.module)
            adapter.base, adapter.revision = self.blueprint.base.name, self.blueprint.base.revision
            write_peft(adapter, folder)
        else:
            self.module.save(folder, FLOAT_TYPES[dtype])
            write_json(folder / "generation_config.json", {"eos_token_id": sorted(self.stop_tokens)})

    @property
    def stop_tokens(self) -> set[int]:
        template, stops = self.prompting.template, {self.tokenizer.end, *self._stated_ends}
        if template and template.end_of_turn:
            stops.update(self.tokenizer.encode(template.end_of_turn, opening=False)[-1:])
        return stops

    @cached_property
    def _stated_ends(self) -> list[int]:
        """Ids in a config mean nothing to another tokenizer, which is told by their not being special to it."""
        path = self.blueprint.base.folder / "generation_config.json"
        configs = [self.blueprint.config, read_json(path) if path.exists() else {}]
        added = self.tokenizer.backend.get_added_tokens_decoder()
        return [
            token for config in configs for token in np.ravel(config.get("eos_token_id", [])).tolist() if token in added
        ]

    def _check_base(self, callbacks: Callbacks) -> None:
        adapter, record, base = self.blueprint.adapter, self.blueprint.record, self.blueprint.base
        if not (adapter and adapter.base):
            return
        if record and record.base.fingerprint != self.fingerprint and self.blueprint.own_base:
            raise ModelError(
                f"{base.name} has changed since {adapter.origin} was trained on it. "
                "Give the original as the model, and the run as --adapter."
            )
        if record.base.fingerprint != self.fingerprint if record else Path(adapter.base).name != Path(base.name).name:
            callbacks.on_warning(
                f"{adapter.origin} was trained on {adapter.base}, and is being put on another model, {base.name}."
            )


def load(
    model: str | Path, settings: ModelSettings | None = None, *, callbacks: Callbacks = QUIET, **options: Any
) -> Model:
    """Opens a hub name, a model folder or a run folder. `options` are those of `ModelSettings`."""
    settings = ModelSettings.of(settings, options)
    return open_model(find_model(model, settings, callbacks), settings, callbacks)


def open_model(blueprint: Blueprint, settings: ModelSettings, callbacks: Callbacks) -> Model:
    model = Model(blueprint, settings, callbacks)
    use_for_inference(model.module, model.tokenizer, settings.precision, callbacks)
    return model


def loaded(model: Model | str | Path, settings: ModelSettings, callbacks: Callbacks) -> Model:
    if not isinstance(model, Model):
        return load(model, settings, callbacks=callbacks)
    if given := settings.model_fields_set & ModelSettings.model_fields.keys():
        raise SettingsError(f"{min(given)} is chosen when a model is loaded. Pass it to homespun.load.")
    return model


def _open_network(blueprint: Blueprint, settings: ModelSettings, callbacks: Callbacks) -> Network:
    blueprint.base.fetch_weights(code=settings.trust_remote_code)
    if blueprint.family:
        return NativeNetwork(blueprint.family, blueprint.config, blueprint.base.folder, CpuOps())
    from homespun.model.foreign import ForeignNetwork

    network = ForeignNetwork(
        blueprint.config, blueprint.base.folder, blueprint.context_length, settings.trust_remote_code
    )
    callbacks.on_message(f"{blueprint.why_foreign} It runs through Transformers, which is slower.")
    return network
