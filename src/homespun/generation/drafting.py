"""A small model as the source of guesses. It runs on an engine of its own."""

from pathlib import Path

from homespun.callbacks import Callbacks
from homespun.errors import SettingsError
from homespun.generation.continuation import Continuation
from homespun.generation.engine import Engine
from homespun.generation.speculation import Draft
from homespun.loading.model import Model, load
from homespun.model.native import NativeNetwork
from homespun.settings import HubSettings, ModelSettings, Sampling


def open_draft(
    model: Model, draft: Model | str | Path | None, settings: ModelSettings, callbacks: Callbacks
) -> Draft | None:
    if draft is None:
        return None
    hub = HubSettings.of(settings, {"revision": None})
    own = ModelSettings.of(hub, {"device": "cpu" if model.settings.device == "tpu" else model.settings.device})
    small = draft if isinstance(draft, Model) else load(draft, own, callbacks=callbacks)
    if not (isinstance(model.module, NativeNetwork) and isinstance(small.module, NativeNetwork)):
        raise SettingsError("--draft needs our own decoder, and one of the two models runs through Transformers.")
    vocabulary = min(len(model.tokenizer), len(small.tokenizer))
    if any(model.tokenizer.spelling(token) != small.tokenizer.spelling(token) for token in range(0, vocabulary, 97)):
        raise SettingsError(f"The draft model {small.blueprint.base.name} has another tokenizer than the model.")
    engine, unknown = Engine(small), {"ban_tokens": range(vocabulary, len(small.tokenizer))}

    def guess(context: list[int], count: int) -> list[int]:
        if len(context) > small.context_length or max(context) >= vocabulary:
            return []
        answer = Continuation(small, context, Sampling.of({"max_tokens": count, "speculate": False}, unknown))
        engine.finish([answer])
        return answer.output().token_ids

    sizes = [sum(network.weights.sizes.values()) for network in (small.module, model.module)]
    return Draft(guess, sizes[0] / sizes[1])
