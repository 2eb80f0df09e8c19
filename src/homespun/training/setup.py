"""Makes a model ready for a method: its new tokens, its trainable parameters and its learning rate."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from homespun.callbacks import Callbacks
from homespun.data.examples import Examples
from homespun.errors import ModelError, SettingsError
from homespun.loading.blueprint import Blueprint
from homespun.loading.landmarks import new_landmarks, require_suitable, retrieval_for
from homespun.loading.model import Model
from homespun.methods.adapting import attach
from homespun.methods.lora import new_lora
from homespun.methods.soft_prompt import embedding_size, new_soft_prompt, starting_tokens
from homespun.methods.tokens import add_rows, find_untrained, train_rows
from homespun.model.weights import Arithmetic
from homespun.settings import TrainSettings, flag
from homespun.settings.deepspeed import read_deepspeed
from homespun.text.template import ChatTemplate
from homespun.text.tokenizer import Tokenizer
from homespun.training.memory import Fitting
from homespun.training.precision import candidates
from homespun.training.team import count_processes

LORA_RATE, FULL_RATE, SCRATCH_RATE = 5e-4, 5e-5, 1e-3
SOFT_RATE = 0.08  # times the size of an embedding's entries; at 0.3, SmolLM2's loss jumps about
_SHAPE_SETTINGS = ("rank", "alpha", "targets", "soft_tokens", "soft_text", "soft_ids", "soft_init")


def with_deepspeed(settings: TrainSettings, callbacks: Callbacks) -> TrainSettings:
    if not settings.deepspeed:
        return settings
    theirs, idle = read_deepspeed(settings.deepspeed)
    if idle:
        callbacks.on_warning(f"These keys of {settings.deepspeed} have no effect here: {', '.join(idle)}.")
    return TrainSettings.of(theirs, settings)


def spreading(blueprint: Blueprint, examples: Examples, settings: TrainSettings) -> dict[str, object]:
    """The settings that follow from whether the weights are spread over the devices."""
    obstacles = {
        "a model that runs through Transformers": not blueprint.family,
        "a quantised base": blueprint.grid and settings.method != "full",
        "--precision int8": settings.precision == "int8",
        "--layers": settings.layers,
        "--samples": settings.samples and "samples" in settings.model_fields_set,
    }
    obstacle = next((name for name, applies in obstacles.items() if applies), None)
    if settings.fsdp and obstacle:
        raise SettingsError(f"--fsdp cannot be combined with {obstacle}.")
    wanted = settings.fsdp
    if wanted is None and not obstacle and count_processes(settings)[0] > 1:
        fitting = Fitting.of(blueprint, examples, soft_length(blueprint, settings), settings)
        wanted = (
            settings.method == "full" or fitting.fit(Arithmetic(candidates(fitting, examples)[0])).shelving.layers > 0
        )
    return {"fsdp": True, "samples": 0} if wanted else {}


def settle_method(blueprint: Blueprint, settings: TrainSettings) -> TrainSettings:
    """An adapter that is trained further keeps its method and its shape."""
    settings = TrainSettings.of(settings, {"keep_best": True} if settings.patience else None)
    if not (adapter := blueprint.adapter):
        return settings
    if given := [name for name in _SHAPE_SETTINGS if name in settings.model_fields_set]:
        raise SettingsError(
            f"{adapter.origin} keeps its own shape when it is trained further. Leave out {flag(given[0])}."
        )
    allowed = [adapter.method, "full"] if adapter.method == "lora" else [adapter.method]
    if "method" in settings.model_fields_set and settings.method not in allowed:
        raise SettingsError(
            f"{adapter.origin} can be trained further with --method {' or '.join(allowed)}, but not {settings.method}."
        )
    if "dropout" in settings.model_fields_set:
        adapter.dropout = settings.dropout
    rounded = {"bits": 4} if blueprint.rounded and settings.method != "full" else None
    return TrainSettings.of({"method": adapter.method}, rounded, settings)


def settle_landmarks(blueprint: Blueprint, settings: TrainSettings) -> TrainSettings:
    """Call it once the tokenizer is complete. The landmark's row comes after all of its tokens, so no text has it."""
    if earlier := blueprint.landmarks:
        if settings.landmarks not in (None, earlier.block) or settings.add_tokens or settings.method == "soft-prompt":
            raise SettingsError(
                f"This model has a landmark after every {earlier.block} tokens. "
                "It cannot take another --landmarks, --add-tokens or a soft prompt."
            )
    elif not settings.landmarks:
        return settings
    spec, block = require_suitable(blueprint.family), settings.landmarks or 0
    if not earlier:
        blueprint.landmarks = new_landmarks(block, settings.max_length, len(blueprint.prompting.tokenizer), spec)
    elif settings.max_length:
        blocks = new_landmarks(earlier.block, settings.max_length, earlier.token, spec).blocks
        blueprint.landmarks = earlier.model_copy(update={"blocks": blocks})
    require_suitable(blueprint.family, blueprint.landmarks)
    retrieval_for(blueprint.landmarks, settings)
    return TrainSettings.of({"schedule": "cosine-floor"}, settings)


def soft_length(blueprint: Blueprint, settings: TrainSettings) -> int:
    if settings.method == "soft-prompt" and not blueprint.adapter:
        return len(starting_tokens(settings, blueprint.prompting.tokenizer))
    return blueprint.soft_length


def count_known_tokens(blueprint: Blueprint, settings: TrainSettings) -> int:
    """How many tokens the model, with any adapter, has been trained with."""
    if settings.tokenizer and not (blueprint.adapter or settings.from_scratch):
        with suppress(ModelError):  # a lack of one may be why another was named
            return len(Tokenizer.read(blueprint.base.folder, settings.trust_remote_code))
    count = len(blueprint.prompting.tokenizer)
    return count if blueprint.adapter else min(count, blueprint.stored_vocabulary or count)


def add_tokens(blueprint: Blueprint, wanted: tuple[str, ...], chat_template: str | None) -> None:
    """The user's, and the special ones that the tokenizer lacks: an end token, and ChatML's markers."""
    prompting = blueprint.prompting
    tokenizer, known = prompting.tokenizer, len(prompting.tokenizer)
    if "eos_token" not in tokenizer.special:
        tokenizer.config["eos_token"] = "<|endoftext|>"
    special = [
        tokenizer.special["eos_token"],
        *(("<|im_start|>", "<|im_end|>") if chat_template == "chatml" else ()),
    ]
    tokenizer.add([token for token in special if tokenizer.backend.token_to_id(token) is None], special=True)
    tokenizer.add(wanted)
    if len(tokenizer) > known and prompting.template:
        blueprint.prompting = replace(prompting, template=ChatTemplate(prompting.template.source, tokenizer))


def make_trainable(
    model: Model, examples: Examples, known_tokens: int, settings: TrainSettings, callbacks: Callbacks
) -> None:
    """`known_tokens` is how many the model was trained with. The rows of any others are trained too."""
    network, tokenizer = model.module, model.tokenizer
    has_row = model.blueprint.base_landmarks or len(tokenizer) in network.tables[0].changed
    add_rows(network, known_tokens, len(tokenizer) + bool(network.landmarks and not has_row))
    if settings.method == "full":
        model.merge()
        if not settings.fsdp:  # or that does it, a layer at a time
            network.unfreeze()
        return
    if not model.blueprint.adapter and settings.method == "lora":
        attach(
            network,
            replace(
                new_lora(network, settings.targets, settings.rank, settings.alpha, settings.seed),
                dropout=settings.dropout,
            ),
        )
    elif not model.blueprint.adapter:
        attach(network, new_soft_prompt(network, tokenizer, settings))

    some = examples.spread(200)
    used = set(np.unique(np.concatenate([example.ids for example in some])).tolist())
    markers = {
        token for token in tokenizer.backend.get_added_tokens_decoder() if token in used and token < known_tokens
    }
    if untrained := find_untrained(network, markers - set(network.tables[0].changed.cpu().tolist())):
        names = ", ".join(map(tokenizer.spelling, untrained))
        callbacks.on_message(f"The base has never learnt {names}, so the rows for that are trained too.")
        train_rows(network, untrained)


def peak_rate(model: Model, settings: TrainSettings) -> float:
    if settings.method == "soft-prompt":
        return settings.lr or float(f"{SOFT_RATE * embedding_size(model.module):.1g}")
    return settings.lr or (
        SCRATCH_RATE if settings.from_scratch else FULL_RATE if settings.method == "full" else LORA_RATE
    )
