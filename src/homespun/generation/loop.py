"""Continues many token sequences at once, with a key/value cache and the opening that they share computed once."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from homespun.data.packing import common_length
from homespun.errors import ModelError
from homespun.model.batch import Batch
from homespun.model.network import Network
from homespun.ops.layout import Layout, Segment

SEQUENCES_AT_ONCE, SLOTS_AT_ONCE, ROWS_AT_ONCE = 64, 8192, 512
FinishReason = Literal["stop", "length"]


@dataclass
class Continuation:
    prompt: Sequence[int]
    max_tokens: int
    temperature: float = 0.0
    generator: torch.Generator | None = None
    tokens: list[int] = field(default_factory=list)  # the new ones, short of any stop token
    finish_reason: FinishReason | None = None

    def choose(self, logits: Tensor) -> int:
        if not self.temperature:
            return int(logits.argmax())
        weights = ((logits - logits.max()).double() / self.temperature).softmax(dim=0)
        return int(torch.multinomial(weights, 1, generator=self.generator))


@dataclass
class _Lane:
    """One sequence's slots in the cache, and the tokens that have yet to go into them."""

    waiting: list[int]
    start: int
    stop: int
    shared: int
    job: Continuation | None = None  # the shared opening has none


def continue_all(
    network: Network, jobs: Sequence[Continuation], stops: Collection[int], vocabulary: int
) -> Iterator[Continuation]:
    """Yields a job each time that it gains a token or ends. Only tokens below `vocabulary` are chosen."""
    wave: list[Continuation] = []
    for job in jobs:
        job.max_tokens = min(job.max_tokens, network.context_length - network.soft_length - len(job.prompt) + 1)
        slots = sum(len(member.prompt) + member.max_tokens for member in [*wave, job])
        if wave and (len(wave) == SEQUENCES_AT_ONCE or slots > SLOTS_AT_ONCE):
            yield from _run_wave(network, wave, stops, vocabulary)
            wave = []
        wave.append(job)
    if wave:
        yield from _run_wave(network, wave, stops, vocabulary)


def _run_wave(
    network: Network, jobs: list[Continuation], stops: Collection[int], vocabulary: int
) -> Iterator[Continuation]:
    prompts = [[*range(-network.soft_length, 0), *job.prompt] for job in jobs]
    shared = common_length([np.array(prompt[:-1]) for prompt in prompts]) if len(jobs) > 1 else 0
    lanes, slots = [_Lane(prompts[0][:shared], 0, 0, 0)], shared
    for job, prompt in zip(jobs, prompts, strict=True):
        lanes.append(_Lane(prompt[shared:], slots, slots, shared, job))
        slots += len(prompt) - shared + job.max_tokens
    cache: Any = network.new_cache(slots)

    while lanes := [lane for lane in lanes if lane.waiting]:
        batch, ready = _next_batch(lanes)
        with torch.no_grad():
            logits, cache = network(batch, cache)
        if not logits.sum().isfinite():
            raise ModelError(
                "The model's logits are not finite. If it runs in fp16, that overflowed: use --precision fp32."
            )
        for (lane, job), row in zip(ready, logits[:, :vocabulary], strict=True):
            if (token := job.choose(row)) in stops:
                job.finish_reason = "stop"
            else:
                job.tokens.append(token)
                job.finish_reason = "length" if len(job.tokens) >= job.max_tokens else None
            lane.waiting = [] if job.finish_reason else [token]
            yield job


def _next_batch(lanes: list[_Lane]) -> tuple[Batch, list[tuple[_Lane, Continuation]]]:
    """Takes waiting tokens in the lanes' order, so the shared opening is whole before any other token looks at it."""
    ids: list[int] = []
    segments, scored, ready = [], [], []
    for lane in lanes:
        if not (count := min(len(lane.waiting), ROWS_AT_ONCE - len(ids))):
            break
        lane.stop += count
        segments.append(Segment(len(ids), len(ids) + count, lane.start, lane.stop, 0, lane.shared))
        ids += lane.waiting[:count]
        lane.waiting = lane.waiting[count:]
        if lane.job and not lane.waiting:
            scored.append(len(ids) - 1)
            ready.append((lane, lane.job))
    return Batch(torch.tensor(ids), Layout(tuple(segments)), torch.tensor(scored, dtype=torch.long)), ready
