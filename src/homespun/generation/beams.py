"""Beam search. Each step asks the engine for one token after each beam, and its cache does the rest."""

from typing import NamedTuple

import torch
from torch import Tensor

from homespun.generation.continuation import Continuation, FinishReason, Hook, Output, end_tokens
from homespun.generation.engine import Engine
from homespun.loading.model import Model
from homespun.settings import Sampling
from homespun.text.tokenizer import TextStream


class _Ended(NamedTuple):
    score: float
    tokens: list[int]
    reason: FinishReason


class _Reader(Hook):
    def on_logits(self, answer: Continuation, logits: Tensor) -> None:
        self.logprobs = logits.log_softmax(dim=0)
        answer.restrict(self.logprobs.numpy())
        answer.stop()


def search(engine: Engine, model: Model, prompt: list[int], settings: Sampling) -> list[Output]:
    """The `n` best answers, the best first. It ends when no beam is as good as the worst of those that have ended."""
    width, ends = settings.beams, end_tokens(model, settings)
    one_step = Sampling.of(settings, {"max_tokens": 1, "speculate": False})
    beams: list[tuple[float, list[int]]] = [(0.0, [])]
    ended: list[_Ended] = []
    longest = min(settings.max_tokens, model.context_length - len(prompt) + 1)
    for length in range(1, longest + 1):
        readers = [_Reader() for _ in beams]
        steps = [
            Continuation(model, prompt + tokens, one_step, hooks=[reader])
            for (_, tokens), reader in zip(beams, readers, strict=True)
        ]
        engine.finish(steps)
        for step in steps:
            step.output()  # raises its error, if it has one
        totals = torch.stack([total + reader.logprobs for (total, _), reader in zip(beams, readers, strict=True)])
        best, places = totals.flatten().topk(min(totals.numel(), (1 + len(ends)) * width))
        parents, beams, discount = beams, [], length**settings.length_penalty
        for rank, (total, place) in enumerate(zip(best[best.isfinite()].tolist(), places.tolist(), strict=False)):
            parent, token = divmod(place, totals.shape[1])
            tokens = parents[parent][1] + [token] * (token not in ends)
            if token not in ends and length < longest:
                beams.append((total, tokens))
            elif rank < width:
                ended.append(_Ended(total / discount, tokens, "stop" if token in ends else "length"))
        beams, ended = beams[:width], sorted(ended, reverse=True)[:width]
        if not beams or (len(ended) == width and beams[0][0] / discount <= ended[-1].score):
            break
    return [
        Output(TextStream(model.tokenizer, prompt).whole(tokens), tokens, reason)
        for _, tokens, reason in ended[: settings.n]
    ]
