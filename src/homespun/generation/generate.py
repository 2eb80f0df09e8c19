"""From a prompt to text."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from homespun.callbacks import QUIET, Callbacks
from homespun.errors import SettingsError
from homespun.generation.loop import Continuation, FinishReason, continue_all
from homespun.loading.model import Model, loaded
from homespun.settings import GenerateSettings
from homespun.text.prompting import Prompt
from homespun.text.tokenizer import TextStream


@dataclass(frozen=True)
class Output:
    text: str
    token_ids: list[int]
    finish_reason: FinishReason


@dataclass(frozen=True)
class Generation:
    prompt_tokens: int
    outputs: list[Output]

    @property
    def text(self) -> str:
        return self.outputs[0].text


def generate(
    model: Model | str | Path, prompt: Prompt, settings: GenerateSettings | None = None,
    *, callbacks: Callbacks = QUIET, **options: Any,
) -> Generation:  # fmt: skip
    """Answers a text, a list of messages or a list of token ids. `options` are those of `GenerateSettings`."""
    settings = GenerateSettings.of(settings, options)
    model = loaded(model, settings, callbacks)
    jobs = _jobs(model, prompt, settings)
    for _ in _run(model, jobs, settings.raw):
        pass
    return Generation(len(jobs[0].prompt), [_output(model, job) for job in jobs])


def stream(
    model: Model | str | Path, prompt: Prompt, settings: GenerateSettings | None = None,
    *, callbacks: Callbacks = QUIET, **options: Any,
) -> Iterator[str]:  # fmt: skip
    """Like `generate`, for one answer, in pieces as they come."""
    settings = GenerateSettings.of(settings, options)
    if settings.n > 1:
        raise SettingsError("Only one answer can be streamed. Use generate for several.")
    model = loaded(model, settings, callbacks)
    [job] = _jobs(model, prompt, settings)
    text = TextStream(model.tokenizer, job.prompt)
    for _ in _run(model, [job], settings.raw):
        if job.finish_reason != "stop" and (piece := text.add(job.tokens[-1])):
            yield piece
    if piece := text.rest():
        yield piece


def answer_all(model: Model, prompts: Sequence[Sequence[int]], max_tokens: int, callbacks: Callbacks) -> list[str]:
    """Greedily, many at a time."""
    jobs, done = [Continuation(prompt, max_tokens) for prompt in prompts], 0
    for job in _run(model, jobs, raw=False):
        if job.finish_reason:
            callbacks.on_progress("Answering", done := done + 1, len(jobs))
    return [_output(model, job).text for job in jobs]


def _jobs(model: Model, prompt: Prompt, settings: GenerateSettings) -> list[Continuation]:
    ids, seeds = (
        model.encode(prompt, settings.raw),
        np.random.SeedSequence(settings.seed).generate_state(settings.n),
    )
    generators = (torch.Generator().manual_seed(int(seed)) for seed in seeds)
    return [Continuation(ids, settings.max_tokens, settings.temperature, generator) for generator in generators]


def _run(model: Model, jobs: list[Continuation], raw: bool) -> Iterator[Continuation]:
    stops, prompting = model.stop_tokens, model.prompting
    if model.tokenizer.ends_lines and (raw or not (prompting.wraps and prompting.template)):
        stops.discard(model.tokenizer.end)
    return continue_all(model.module, jobs, stops, len(model.tokenizer))


def _output(model: Model, job: Continuation) -> Output:
    assert job.finish_reason
    return Output(TextStream(model.tokenizer, job.prompt).whole(job.tokens), job.tokens, job.finish_reason)
