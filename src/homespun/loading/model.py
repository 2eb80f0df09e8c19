"""A model with its tokenizer and adapter."""

import copy
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

from torch import Tensor

from homespun.callbacks import QUIET, Callbacks
from homespun.errors import DataError, ModelError, SettingsError, TooLongError
from homespun.formats.files import read_json, write_json
from homespun.formats.peft import write_peft
from homespun.formats.quantized import scheme_of
from homespun.loading.blueprint import Blueprint, blueprint_of, find_model
from homespun.loading.landmarks import NO_RETRIEVAL, retrieval_for
from homespun.loading.placement import Budget, scratch_folder, shelving_for_inference, show_placement
from homespun.loading.precision import use_for_inference
from homespun.loading.splitting import open_split
from homespun.methods.adapting import Outfit, attach, extract, is_adapted, wearing, without_adapter
from homespun.model.block_cache import Keeping
from homespun.model.build import Reader
from homespun.model.devices import find_device
from homespun.model.native import NativeNetwork
from homespun.model.network import Network
from homespun.model.split import SplitNetwork
from homespun.model.weights import Arithmetic
from homespun.ops.landmarks import Retrieval
from homespun.ops.layers import FLOAT_TYPES
from homespun.settings import FloatType, ModelSettings
from homespun.text.prompting import Prompt
from homespun.text.template import Tools
from homespun.text.tokenizer import Tokenizer


@dataclass
class Shared:
    """What the models that run on the same weights have in common."""

    lock: threading.RLock = field(default_factory=threading.RLock)  # held while the weights are in use
    guests: "weakref.WeakSet[Model]" = field(default_factory=weakref.WeakSet)
    engine: Any = None  # generation keeps its cache here between calls


class Model:
    """Made by `homespun.load`. `module` is the underlying `torch.nn.Module`."""

    def __init__(self, blueprint: Blueprint, settings: ModelSettings, callbacks: Callbacks) -> None:
        """Our own decoder's matrices are left on disk, until a precision is chosen for them."""
        self.module = _open_network(blueprint, settings, callbacks)
        self.settings, self.shared, self.fingerprint = settings, Shared(), self.module.fingerprint()
        self.module.budget = settings.memory
        if blueprint.rounded and isinstance(self.module, NativeNetwork) and not self.module.weights.grid:
            self.module.weights.round_to_nf4()  # after the fingerprint, since it is the same base
        if blueprint.landmarks and isinstance(self.module, NativeNetwork):
            retrieval = cast(Retrieval, retrieval_for(blueprint.landmarks, settings))
            keeping = Keeping(settings.blocks_on_disk, scratch_folder(settings), settings.memory)
            self.module.use_landmarks(blueprint.landmarks, retrieval, keeping)
            self.module.base_landmarks = blueprint.base_landmarks
        self.outfit: Outfit | None = None  # of a guest; the first model's adapter stays on the network
        self._soft_length: int | None = None  # known from the time that guests may have another prompt on
        self._adapt(blueprint, callbacks)

    def _adapt(self, blueprint: Blueprint, callbacks: Callbacks) -> None:
        self.blueprint, self.prompting = blueprint, blueprint.prompting
        self._check_base(callbacks)
        self._stated_ends = self._read_ends()
        if blueprint.vocabulary > self.module.vocabulary:
            self.module.grow(blueprint.vocabulary)
        if blueprint.adapter:
            attach(self.module, blueprint.adapter)

    def with_adapter(self, adapter: str | Path | None, *, callbacks: Callbacks = QUIET) -> "Model":
        """Another model on the same weights, with this adapter, or none, in place of this one's."""
        own = {"adapter": adapter, "override": self.blueprint.overrides} | NO_RETRIEVAL
        blueprint = blueprint_of(self.blueprint.base, ModelSettings.of(self.settings, own))
        if blueprint.config != self.blueprint.config:
            raise ModelError(f"{adapter} was trained with --override, so it cannot share this model's weights.")
        if blueprint.landmarks != self.blueprint.landmarks:
            raise ModelError(f"{adapter or 'The base'} has other landmarks, or none, so it must be loaded by itself.")
        guest = self.bare()
        with guest.active():
            guest._adapt(blueprint, callbacks)
            guest.outfit, guest._soft_length = Outfit.of(self.module), self.module.soft_length
            self.shared.engine = None  # the head may have grown
        return guest

    def bare(self) -> "Model":
        """Without the adapter, but spoken to in the same way."""
        self._soft_length = self.soft_length
        guest = copy.copy(self)
        guest.outfit, guest._soft_length = Outfit.bare(self.module), 0
        self.shared.guests.add(guest)
        return guest

    @contextmanager
    def active(self) -> Iterator[None]:
        """Meanwhile `module` is this model, and no other thread uses it."""
        with self.shared.lock, wearing(self.module, self.outfit) if self.outfit else nullcontext():
            self.module.device.select()
            yield

    @property
    def tokenizer(self) -> Tokenizer:
        return self.prompting.tokenizer

    @property
    def soft_length(self) -> int:
        return self.module.soft_length if self._soft_length is None else self._soft_length

    @property
    def context_length(self) -> int:
        """The most tokens in a prompt and its answer together. A soft prompt has already taken its share."""
        return self.module.context_length - self.soft_length

    def prompt_room(self, max_tokens: int) -> int:
        """For a prompt that can be cut. It leaves room for `max_tokens`, or for half the context if that is less."""
        return self.context_length - min(max_tokens, self.context_length // 2)

    def encode(self, prompt: Prompt, raw: bool = False, tools: Tools = None) -> list[int]:
        """The tokens that `generate` would be given: in the chat template, unless `raw`."""
        ids = self.prompting.encode(prompt, raw, tools, self.context_length)
        if not ids or min(ids) < 0 or max(ids) >= self.module.vocabulary:
            raise DataError(f"A prompt needs at least one token, each from 0 to {self.module.vocabulary - 1:,}.")
        if len(ids) > self.context_length:
            raise TooLongError(
                f"The prompt has {len(ids):,} tokens, and the model has room for {self.context_length:,}."
            )
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids)

    def logits(self, prompt: Prompt, raw: bool = False) -> Tensor:
        """For the token after each of the prompt's, [tokens, vocabulary]."""
        with self.active():
            return self.module.logits(self.encode(prompt, raw))

    def merge(self) -> None:
        """Moves the adapter into the weights."""
        if self.soft_length:
            raise SettingsError("A soft prompt cannot be merged into weights. It exports to kobold and mkultra.")
        if self.settings.is_split:
            raise SettingsError("A model that is split over devices cannot be merged. Export it merged, and load that.")
        if self.shared.guests:
            raise SettingsError("These weights also serve models from with_adapter. Load the adapter anew to merge it.")
        with self.active():
            self.module.merge()
            self.shared.engine = None

    def save(self, folder: str | Path, dtype: FloatType = "fp32") -> None:
        """With tokenizer and template: the adapter for PEFT if there is one, and else the model for Transformers."""
        (folder := Path(folder)).mkdir(parents=True, exist_ok=True)
        with self.active():
            self.save_tokenizer(folder, with_stops=not is_adapted(self.module))
            if self.module.landmarks:
                self.module.landmarks.write(folder)
            if is_adapted(self.module):
                adapter = extract(self.module)
                adapter.base, adapter.revision = self.blueprint.base.name, self.blueprint.base.revision
                write_peft(adapter, folder)
            else:
                self.module.save(folder, FLOAT_TYPES[dtype])

    def save_tokenizer(self, folder: Path, with_stops: bool) -> None:
        self.tokenizer.save(folder, self.prompting.template.source if self.prompting.template else None)
        if with_stops:
            write_json(folder / "generation_config.json", {"eos_token_id": sorted(self.stop_tokens)})

    @property
    def stop_tokens(self) -> set[int]:
        template, stops = self.prompting.template, {self.tokenizer.end, *self._stated_ends}
        if template and template.end_of_turn:
            stops.update(self.tokenizer.encode(template.end_of_turn, opening=False)[-1:])
        return stops

    def _read_ends(self) -> list[int]:
        """Ids in a config mean nothing to another tokenizer, which is told by their not being special to it."""
        path = self.blueprint.base.folder / "generation_config.json"
        configs = [self.blueprint.config, read_json(path) if path.exists() else {}]
        added = self.tokenizer.backend.get_added_tokens_decoder()
        stated = [config.get("eos_token_id") for config in configs]
        tokens = [token for ids in stated for token in (ids if isinstance(ids, list) else [ids])]
        return [token for token in tokens if isinstance(token, int) and token in added]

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
    if settings.is_split:
        model = Model(blueprint, settings, callbacks)
        callbacks.on_message(cast(SplitNetwork, model.module).start())
        return model
    budget, device = Budget.measure(settings), find_device(settings.device)
    footprint = blueprint.family and blueprint.footprint(device, backward=False)
    if footprint:  # what cannot fit is refused before it is downloaded
        likely = "int8" if device.is_host else device.half
        shelving_for_inference(
            footprint, budget, settings, Arithmetic(likely if settings.precision == "auto" else settings.precision)
        )
    model = Model(blueprint, settings, callbacks)
    weights = model.module.weights if isinstance(model.module, NativeNetwork) else None
    if footprint and weights:
        weights.place_by(
            lambda chosen: shelving_for_inference(replace(footprint, grid=weights.grid), budget, settings, chosen),
            scratch_folder(settings),
        )
    with without_adapter(model.module):  # so that all adapters find the same weights, in memory and on disk
        use_for_inference(model.module, blueprint, model.fingerprint, settings.precision, callbacks)
    if footprint and weights:
        show_placement(footprint, weights, callbacks)
    return model


def blueprint_for(model: Model | str | Path, settings: ModelSettings, callbacks: Callbacks) -> Blueprint:
    return model.blueprint if isinstance(model, Model) else find_model(model, settings, callbacks)


def loaded(
    model: Model | str | Path, settings: ModelSettings, callbacks: Callbacks, found: Blueprint | None = None
) -> Model:
    """`found` is what `blueprint_for` gave, if it was asked."""
    if not isinstance(model, Model):
        return open_model(found or find_model(model, settings, callbacks), settings, callbacks)
    if given := settings.model_fields_set & ModelSettings.model_fields.keys():
        raise SettingsError(f"{min(given)} is chosen when a model is loaded. Pass it to homespun.load.")
    return model


def base_of(model: Model, settings: ModelSettings, callbacks: Callbacks) -> Model | None:
    """The model as it was before it was tuned, if it was."""
    blueprint, record = model.blueprint, model.blueprint.record
    with model.active():
        is_adapter = is_adapted(model.module)
    if is_adapter and blueprint.landmarks == blueprint.base_landmarks:
        return model.bare()
    if not record or record.settings.get("from_scratch") or not (is_adapter or record.settings.get("method") == "full"):
        return None
    own: dict[str, Any] = {"revision": record.base.revision, "override": record.base.overrides, "adapter": None}
    own["tokenizer"] = blueprint.adapter.origin if blueprint.adapter else blueprint.base.name
    own["bits"] = 4 if blueprint.rounded else None
    try:
        return load(record.base.name, ModelSettings.of(settings, own, NO_RETRIEVAL), callbacks=callbacks)
    except ModelError as error:
        callbacks.on_warning(f"The base is left out. {error}")
        return None


def _open_network(blueprint: Blueprint, settings: ModelSettings, callbacks: Callbacks) -> Network:
    if settings.is_split:
        return open_split(blueprint, settings)
    (device := find_device(settings.device)).select()
    blueprint.base.fetch_weights(code=settings.trust_remote_code)
    if blueprint.family:
        scheme = scheme_of(blueprint.config, blueprint.base.folder)
        return NativeNetwork(Reader(blueprint.family, blueprint.base.folder, scheme), blueprint.config, device)
    from homespun.model.foreign import ForeignNetwork

    network = ForeignNetwork(
        blueprint.config, blueprint.base.folder, blueprint.context_length, settings.trust_remote_code, device
    )
    callbacks.on_message(f"{blueprint.why_foreign} It runs through Transformers, which is slower.")
    return network
