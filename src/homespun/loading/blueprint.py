"""All that is known of a model short of its weights, so that mistakes show before those are fetched."""

import itertools
import re
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from homespun.callbacks import Callbacks
from homespun.errors import ModelError, SettingsError
from homespun.formats import peft
from homespun.formats.adapter import Adapter
from homespun.formats.coded import NF4_GRID, Grid
from homespun.formats.files import parse, read_json
from homespun.formats.hub import Source
from homespun.formats.landmarks import AUTHORS_TYPE, Landmarks
from homespun.formats.quantized import scheme_of
from homespun.formats.record import Record
from homespun.formats.soft_prompts import read_soft_prompt
from homespun.loading.landmarks import require_suitable, retrieval_for
from homespun.model.devices import Device
from homespun.model.families import FAMILIES
from homespun.model.families.base import Family
from homespun.model.footprint import Footprint
from homespun.model.network import UNLIMITED
from homespun.settings import HubSettings, ModelSettings, flag
from homespun.text.prompting import Prompting
from homespun.text.template import ChatTemplate
from homespun.text.tokenizer import Tokenizer

_LENGTH_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "context_length")
_MOST = {"layers?|heads?|head_kv": 10_000, "(hidden|intermediate|vocab)_size|_dim|n_embd|n_inner|d_model": 2**24}
_OWN_DECODER_ONLY = ("memory", "layers", "recompute", "shards", "fsdp")


@dataclass
class Blueprint:
    base: Source
    config: dict[str, Any]
    overrides: dict[str, Any]
    prompting: Prompting
    adapter: Adapter | None = None
    record: Record | None = None  # of the run that the model or its adapter came from
    own_base: bool = False  # the adapter named the base itself
    scratch: tempfile.TemporaryDirectory[str] | None = None  # holds a new model's weights
    rounded: bool = False  # to NF4, as it is loaded
    landmarks: Landmarks | None = None
    base_landmarks: Landmarks | None = None  # those that it has without its adapter, and before training
    family: Family | None = field(init=False, default=None)
    why_foreign: str = field(init=False, default="")

    def __post_init__(self) -> None:
        _check_sizes(self.config)
        kind = str(self.config.get("model_type"))
        self.why_foreign = f"There is no spec for {kind}."
        if kind in FAMILIES:
            try:
                family = parse(FAMILIES[kind], self.config, "its config")
                family.spec()
                self.family = family
            except (ModelError, IndexError, RuntimeError, ZeroDivisionError) as error:
                self.why_foreign = f"The {kind} spec does not cover this model. {error}"
        if self.grid and not self.family:
            raise ModelError(f"Quantised weights need our own decoder. {self.why_foreign}")

    @property
    def grid(self) -> Grid | None:
        scheme = scheme_of(self.config, self.base.folder)
        return scheme.grid if scheme else NF4_GRID if self.rounded else None

    def footprint(self, device: Device, backward: bool, mastered: bool = False) -> Footprint:
        assert self.family
        is_narrow = (self.config.get("dtype") or self.config.get("torch_dtype")) in ("float16", "bfloat16")
        spec = replace(self.family.spec(), vocabulary=self.vocabulary)
        return Footprint(spec, device, None if mastered else self.grid, 2 if is_narrow else 4, backward, mastered)

    @property
    def context_length(self) -> int:
        if self.family:
            return UNLIMITED if self.landmarks else self.family.spec().context_length
        config = self.config.get("text_config") or self.config
        return next(
            (config[key] for key in _LENGTH_KEYS if isinstance(config.get(key), int) and config[key] > 0),
            UNLIMITED,
        )

    @property
    def stored_vocabulary(self) -> int:
        return (self.config.get("text_config") or self.config).get("vocab_size", 0)

    @property
    def vocabulary(self) -> int:
        """With room for every token that the tokenizer has, and the landmark."""
        landmark = self.landmarks.token + 1 if self.landmarks else 0
        return max(self.stored_vocabulary, len(self.prompting.tokenizer), landmark)

    @property
    def soft_length(self) -> int:
        return 0 if self.adapter is None or self.adapter.soft_prompt is None else len(self.adapter.soft_prompt)


def _check_sizes(config: dict[str, Any]) -> None:
    """A spec is built from these, and would take all memory before any weight could show them to be wrong."""
    for (key, value), (ending, most) in itertools.product(config.items(), _MOST.items()):
        if isinstance(value, int | float) and value > most and re.search(f"({ending})$", key):
            raise ModelError(f"The config's {key} is {value:,}, and the limit is {most:,}.")


def find_model(name: str | Path, settings: ModelSettings, callbacks: Callbacks) -> Blueprint:
    return blueprint_of(Source.find(name, HubSettings.of(settings)), settings)


def blueprint_of(base: Source, settings: ModelSettings) -> Blueprint:
    name, hub = base.name, base.hub
    folders, adapter = [base.folder], None  # the last that has a tokenizer or a record counts
    if own_base := (base.folder / peft.CONFIG).exists():
        if settings.adapter:
            raise SettingsError(f"{name} is an adapter already, and a model takes only one. Export it merged first.")
        adapter = _read_adapter(base)
        if not adapter.base:
            raise ModelError(f"{name} does not name its base. Give the base as the model, and this as --adapter.")
        try:
            base = Source.find(adapter.base, HubSettings.of(hub, {"revision": adapter.revision}))
        except ModelError as error:
            raise ModelError(
                f"{name} needs its base. {error} If it has moved, give it as the model, and this as --adapter."
            ) from error
        folders.insert(0, base.folder)
    elif settings.adapter and (path := Path(settings.adapter).expanduser()).is_file():
        adapter = read_soft_prompt(path)
    elif settings.adapter:
        source = Source.find(settings.adapter, HubSettings.of(hub, {"revision": None}))
        adapter = _read_adapter(source)
        folders.append(source.folder)

    record = Record.read(folders[-1])
    overrides = (record.base.overrides if record and adapter and len(folders) > 1 else {}) | settings.override
    config = override(_read_config(base.folder, record), overrides)
    folder = next((folder for folder in folders[:0:-1] if (folder / "tokenizer_config.json").exists()), base.folder)
    prompting = find_prompting(folder, config, settings)
    if record:
        system = record.system if settings.system is None else settings.system
        prompting = replace(prompting, system=system, wraps=record.wraps or settings.chat_template is not None)
    bits = settings.bits or (record.settings.get("bits") if record and adapter and len(folders) > 1 else None)
    is_float = not scheme_of(config, base.folder)
    if settings.bits and not is_float:
        raise SettingsError(f"--bits has no effect on {base.name}, which is quantised already.")
    blueprint = Blueprint(base, config, overrides, prompting, adapter, record, own_base, rounded=is_float and bits == 4)
    if not blueprint.family and (asked := [name for name in _OWN_DECODER_ONLY if getattr(settings, name, None)]):
        raise SettingsError(f"{flag(asked[0])} needs our own decoder, and this model runs through Transformers.")
    blueprint.base_landmarks = Landmarks.read(base.folder, config)
    blueprint.landmarks = landmarks = Landmarks.read(folders[-1], {}) or blueprint.base_landmarks
    if landmarks:
        require_suitable(blueprint.family, landmarks)
        if landmarks.token > max(blueprint.stored_vocabulary, len(prompting.tokenizer)):
            raise ModelError(f"The landmark token of {name}, {landmarks.token}, is beyond its vocabulary.")
    if not getattr(settings, "landmarks", None):
        retrieval_for(blueprint.landmarks, settings)
    return blueprint


def design_model(name: str | Path, settings: ModelSettings, seed: int) -> Blueprint:
    """A new model, after the config of another, a config file or a model type."""
    from homespun.model.foreign import default_config, write_new_model

    folder, hub = None, HubSettings.of(settings)
    if Path(name).is_file():
        config = read_json(Path(name))
    elif Path(name).exists() or not (config := default_config(str(name)) or {}):
        folder = Source.find(name, hub).folder
        config = _read_config(folder, None)
    config = {key: value for key, value in config.items() if key not in ("quantization_config", "mem_freq")}
    if folder is None and not settings.tokenizer:
        raise SettingsError(f"{name} comes with no tokenizer. Name one, as in --tokenizer openai-community/gpt2.")
    prompting = find_prompting(folder or Path(), config, settings)
    if settings.tokenizer:
        tokenizer = prompting.tokenizer
        opening = tokenizer.opening[0] if tokenizer.opening else tokenizer.end
        config |= {
            "vocab_size": len(tokenizer),
            "bos_token_id": opening,
            "eos_token_id": tokenizer.end,
            "pad_token_id": None,
        }
    scratch = tempfile.TemporaryDirectory(prefix="homespun-", ignore_cleanup_errors=True)
    write_new_model(override(config, settings.override), Path(scratch.name), seed)
    base = Source(str(name), Path(scratch.name), None, hub)
    return Blueprint(base, _read_config(base.folder, None), settings.override, prompting, scratch=scratch)


def find_prompting(folder: Path, config: dict[str, Any], settings: ModelSettings) -> Prompting:
    if settings.tokenizer:
        folder = Source.find(settings.tokenizer, HubSettings.of(settings, {"revision": None})).folder
    tokenizer = Tokenizer.read(folder, settings.trust_remote_code)
    if settings.newlines:
        tokenizer.config["newlinemode"] = "s" if settings.newlines == "end-token" else "n"
    elif config.get("newlinemode", "s" if config.get("model_type") == "xglm" else "n") == "s":  # KoboldAI's key
        tokenizer.config.setdefault("newlinemode", "s")
    if settings.chat_template is not None:
        return Prompting(tokenizer, ChatTemplate.choose(settings.chat_template, tokenizer), settings.system)
    return Prompting(
        tokenizer,
        ChatTemplate(tokenizer.template, tokenizer) if tokenizer.template else None,
        settings.system,
    )


def override(config: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    family = FAMILIES.get(str(config.get("model_type")))
    if unknown := changes.keys() - config.keys() - (family.model_fields.keys() if family else set()):
        raise SettingsError(
            f"--override {min(unknown)}: the config has no such key. It has {', '.join(sorted(config))}."
        )
    return config | changes


def _read_config(folder: Path, record: Record | None) -> dict[str, Any]:
    if not (folder / "config.json").exists():
        reason = "its training has not saved any weights yet" if record else "it has no config.json"
        raise ModelError(f"{folder} is not a model: {reason}.")
    config = read_json(folder / "config.json")
    return config | {"model_type": "llama"} if config.get("model_type") == AUTHORS_TYPE else config


def _read_adapter(source: Source) -> Adapter:
    if not (source.folder / peft.CONFIG).exists():
        raise ModelError(f"{source.name} is not an adapter: it has no {peft.CONFIG}.")
    source.fetch_weights()
    return replace(peft.read_peft(source.folder), origin=source.name)
