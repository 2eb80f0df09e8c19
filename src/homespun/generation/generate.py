"""From prompts to text."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from homespun.callbacks import QUIET, Callbacks
from homespun.errors import SettingsError
from homespun.generation import beams
from homespun.generation.continuation import Continuation, Hook, Output
from homespun.generation.drafting import open_draft
from homespun.generation.engine import ANSWERS_AT_ONCE, Engine
from homespun.generation.speculation import Draft
from homespun.generation.story import Scanner, Story
from homespun.loading.model import Model, loaded
from homespun.settings import GenerateSettings, Sampling
from homespun.text.prompting import Prompt

LOOKAHEAD = 4096  # prompts that may be answered while an earlier one is still under way


@dataclass(frozen=True)
class Generation:
    prompt_tokens: int
    outputs: list[Output]

    @property
    def text(self) -> str:
        return self.outputs[0].text


@dataclass(frozen=True)
class Request:
    """A prompt for `generate_all` with something of its own."""

    prompt: Prompt | Story
    settings: Sampling | Mapping[str, Any] = field(default_factory=dict)  # over those of the call
    model: Model | None = None  # from `with_adapter`
    hooks: Sequence[Hook] = ()


def generate(
    model: Model | str | Path, prompt: Prompt | Story, settings: GenerateSettings | None = None, *,
    hooks: Sequence[Hook] = (), draft: Model | str | Path | None = None, callbacks: Callbacks = QUIET, **options: Any,
) -> Generation:  # fmt: skip
    """Answers a text, messages, token ids or a `Story`. `options` are those of `GenerateSettings`."""
    request = Request(prompt, Sampling.of(GenerateSettings.of(settings, options)), hooks=hooks)
    [result] = generate_all(model, [request], settings, draft=draft, callbacks=callbacks, **options)
    return result


def generate_all(
    model: Model | str | Path, prompts: Iterable[Prompt | Story | Request], settings: GenerateSettings | None = None,
    *, draft: Model | str | Path | None = None, callbacks: Callbacks = QUIET, **options: Any,
) -> Iterator[Generation]:  # fmt: skip
    """Answers many prompts at a time, and gives the results in order."""
    if isinstance(prompts, str):
        raise SettingsError("generate_all takes a list of prompts. Use generate for one.")
    settings = GenerateSettings.of(settings, options)
    model = loaded(model, settings, callbacks)
    drafter = open_draft(model, draft or settings.draft, settings, callbacks)
    requests = (prompt if isinstance(prompt, Request) else Request(prompt) for prompt in prompts)
    return _in_order(Engine.of(model), model, requests, Sampling.of(settings), drafter)


def stream(
    model: Model | str | Path, prompt: Prompt | Story, settings: GenerateSettings | None = None, *,
    hooks: Sequence[Hook] = (), draft: Model | str | Path | None = None, callbacks: Callbacks = QUIET, **options: Any,
) -> Iterator[str]:  # fmt: skip
    """Like `generate`, for one answer, in pieces as they come."""
    settings = GenerateSettings.of(settings, options)
    sampling = streamable(Sampling.of(settings))
    model = loaded(model, settings, callbacks)
    drafter = open_draft(model, draft or settings.draft, settings, callbacks)
    [answer] = begin(model, prompt, sampling, hooks, drafter)
    yield from pieces_of(answer)


def streamable(settings: Sampling) -> Sampling:
    if settings.n > 1 or settings.beams > 1:
        raise SettingsError("Only one answer can be streamed, and no beam search. Use generate for those.")
    return settings


def pieces_of(answer: Continuation) -> Iterator[str]:
    given = 0
    with closing(Engine.of(answer.model).run([answer])) as steps:
        for _ in steps:
            fresh = answer.pieces[given:]
            given += len(fresh)
            yield from fresh
    yield from answer.pieces[given:]  # another thread may have made the last step
    answer.output()


def answer_all(model: Model, prompts: Sequence[Sequence[int]], max_tokens: int, callbacks: Callbacks) -> list[str]:
    """Greedily, and with a cache of its own, since training may change the weights between calls."""
    texts = []
    for result in _in_order(Engine(model), model, map(Request, prompts), Sampling(max_tokens=max_tokens), None):
        texts.append(result.text)
        callbacks.on_progress("Answering", len(texts), len(prompts))
    return texts


def begin(
    model: Model, prompt: Prompt | Story, settings: Sampling, hooks: Sequence[Hook] = (), draft: Draft | None = None
) -> list[Continuation]:
    """The `n` answers to a prompt, ready to be submitted."""
    if isinstance(prompt, Story):
        settings = Sampling.of(settings, {"raw": True})
    ids, answers = _encode(model, prompt, settings), []
    for index in range(settings.n):
        scanners = [Scanner(prompt)] if isinstance(prompt, Story) and prompt.dynamic and prompt.world_info else []
        seed = None if settings.seed is None else [settings.seed, index]
        answers.append(Continuation(model, ids, settings, seed, [*scanners, *hooks], draft))
    return answers


def seed_for(seed: int | None, index: int) -> int | None:
    """Of one prompt among many, so that equal prompts get different answers."""
    return (
        None if seed is None else int(np.random.SeedSequence(seed, spawn_key=[index]).generate_state(1, np.uint64)[0])
    )


def _encode(model: Model, prompt: Prompt | Story, settings: Sampling) -> list[int]:
    if isinstance(prompt, Story):
        return prompt.encode(model, settings.max_tokens)
    return model.encode(prompt, settings.raw)


def _in_order(
    engine: Engine, model: Model, requests: Iterable[Request], common: Sampling, draft: Draft | None
) -> Iterator[Generation]:
    queue: deque[list[Continuation] | Generation] = deque()
    unfinished: list[Continuation] = []
    numbered = enumerate(requests)
    try:
        while True:
            while len(unfinished) < 2 * ANSWERS_AT_ONCE and len(queue) < LOOKAHEAD and (item := next(numbered, None)):
                queue.append(started := _start(engine, model, *item, common, draft))
                unfinished += started if isinstance(started, list) else []
                if isinstance(started, Generation):
                    break
            if not queue:
                return
            if isinstance(first := queue[0], Generation):
                yield first
                queue.popleft()
            elif all(answer.finish_reason for answer in first):
                queue.popleft()
                yield Generation(first[0].prompt_tokens, [answer.output() for answer in first])
            else:
                engine.step()
            unfinished = [answer for answer in unfinished if not answer.finish_reason]
    finally:
        for answer in unfinished:
            answer.stop()


def _start(
    engine: Engine, model: Model, index: int, request: Request, common: Sampling, draft: Draft | None
) -> list[Continuation] | Generation:
    if request.model and request.model.shared is not model.shared:
        raise SettingsError("A request's model must share the weights of the call's. Make it with with_adapter.")
    own = request.settings if isinstance(request.settings, Sampling) else dict(request.settings)
    model, settings = request.model or model, Sampling.of(common, {"seed": seed_for(common.seed, index)}, own)
    if settings.beams == 1:
        engine.submit(answers := begin(model, request.prompt, settings, request.hooks, draft))
        return answers
    if request.hooks:
        raise SettingsError("Hooks cannot be combined with --beams.")
    ids = _encode(model, request.prompt, settings)
    return Generation(len(ids), beams.search(engine, model, ids, settings))
