"""One answer as it is being written, and the hooks that can steer it."""

import copy
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from homespun.errors import ModelError, SettingsError
from homespun.generation.constraints import constraints_of
from homespun.generation.samplers import Candidates, draw, narrow, steps_of, top_k
from homespun.generation.speculation import Draft, Speculator
from homespun.loading.model import Model
from homespun.settings import Sampling, flag
from homespun.text.prompting import Prompt
from homespun.text.stops import StopFinder
from homespun.text.tokenizer import TextStream

FinishReason = Literal["stop", "length"]
_FIXED = ("n", "seed", "raw", "beams", "logprobs")  # once an answer has begun


@dataclass(frozen=True)
class Logprob:
    """By the model itself, before any sampler, bias or ban."""

    token_id: int
    token: str
    logprob: float
    top: list["Logprob"]


@dataclass(frozen=True)
class Output:
    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    logprobs: list[Logprob] | None = None


class Hook:
    """Override either method. Both can call the answer's `change`, `stop` and `replace_context`."""

    def on_logits(self, answer: "Continuation", logits: Tensor) -> None:
        """Before each token is chosen. Change `logits` in place."""

    def on_token(self, answer: "Continuation") -> None:
        """After each token, unless it ended the answer."""


class Continuation:
    def __init__(
        self, model: Model, prompt: Sequence[int], settings: Sampling,
        seed: Sequence[int] | None = None, hooks: Sequence[Hook] = (), draft: Draft | None = None,
    ) -> None:  # fmt: skip
        self.model, self.prompt_tokens = model, len(prompt)
        self.context = list(prompt)  # all that the model sees
        self.token_ids: list[int] = []  # the new ones, short of any end token
        self.pieces: list[str] = []  # of the text, as they became certain
        self.logprobs: list[Logprob] = []
        self.finish_reason: FinishReason | None = None
        self.error: Exception | None = None
        self._hooks, self._draft, self._random = hooks, draft, np.random.default_rng(seed)
        self._text, self._stop_finder = TextStream(model.tokenizer, prompt), StopFinder(())
        self._vocabulary = len(model.tokenizer)  # a model can have rows for more
        self._times = [time.perf_counter()]  # and then those of the first logits and of the end
        self._use(settings)

    @property
    def text(self) -> str:
        """Short of an ending that may be the start of a stop string."""
        return "".join(self.pieces)

    @property
    def stop_string(self) -> str | None:
        """The one that ended the answer, if one did."""
        return self._stop_finder.found

    @property
    def seconds(self) -> tuple[float, float]:
        """Once it has ended: how long it took to reach its first token, and from there to the end."""
        return self._times[1] - self._times[0], self._times[-1] - self._times[1]

    @property
    def room(self) -> int:
        """How many more tokens it may gain. The last one needs no position."""
        return min(self.settings.max_tokens - len(self.token_ids), self.model.context_length - len(self.context) + 1)

    @property
    def is_steered(self) -> bool:
        """By more than its samplers."""
        return bool(self._hooks or self._constraints)

    def coming_draws(self, count: int) -> np.ndarray:
        return copy.deepcopy(self._random).random(count)

    def change(self, **options: Any) -> None:
        """Other settings, from the next token that is chosen."""
        if fixed := options.keys() & set(_FIXED):
            raise SettingsError(f"{flag(min(fixed))} cannot change while an answer is written.")
        self._use(Sampling.of(self.settings, options))

    def stop(self, reason: FinishReason = "stop") -> None:
        if not self.finish_reason:
            if rest := self._stop_finder.add(self._text.rest()) + self._stop_finder.flush():
                self.pieces.append(rest)
            self._times.append(time.perf_counter())
            self.finish_reason = "stop" if self.stop_string else reason

    def replace_context(self, prompt: Prompt, raw: bool = True) -> None:
        """The model goes on from this alone. What has been written stays in the answer."""
        self.context = self.model.encode(prompt, raw)
        self._use(self.settings)

    def fail(self, error: Exception) -> None:
        self.error = error
        self.stop()

    def output(self) -> Output:
        if self.error:
            raise self.error
        assert self.finish_reason
        logprobs = None if self.settings.logprobs is None else self.logprobs
        return Output(self.text, self.token_ids, self.finish_reason, logprobs)

    def advance(self, logits: np.ndarray) -> None:
        """Takes the logits that follow the context, and may change them."""
        if len(self._times) == 1:
            self._times.append(time.perf_counter())
        logits, context = logits[: self._vocabulary], self.context
        if not np.isfinite(logits.max()):
            raise ModelError(
                "The model's logits are not finite. If it runs in fp16, that overflowed: use --precision fp32."
            )
        own = None if self.settings.logprobs is None else torch.from_numpy(logits).log_softmax(dim=0).numpy()
        for hook in self._hooks:
            logits = logits.copy()  # the engine will reuse its own, and the hook may keep these
            hook.on_logits(self, torch.from_numpy(logits))
        if self.finish_reason or self.context is not context:
            return
        self.restrict(logits)
        token = draw(narrow(logits, self._steps), self._random.random())
        if token in self._ends:
            self.stop()
            return
        if own is not None:
            self.logprobs.append(self._logprob(token, own))
        self._append(token)
        for hook in self._hooks:
            if not self.finish_reason:
                hook.on_token(self)
        if self.room <= 0:
            self.stop("length")

    def restrict(self, logits: np.ndarray) -> None:
        """Applies biases, bans and constraints."""
        if not (len(self._biased) or self._constraints or self._hooks):
            return
        logits[self._biased] += self._biases
        for constraint in self._constraints:
            constraint.restrict(logits)
        if not np.isfinite(logits.max()):
            raise SettingsError("No token is left to choose from. The bans, constraints or hooks rule out one another.")

    def _append(self, token: int) -> None:
        self.context.append(token)
        self.token_ids.append(token)
        if piece := self._stop_finder.add(self._text.add(token)):
            self.pieces.append(piece)
        if self.stop_string or any([constraint.accept(token) for constraint in self._constraints]):  # noqa: C419
            self.stop()

    def _logprob(self, token: int, logprobs: np.ndarray) -> Logprob:
        def entry(index: int, top: list[Logprob]) -> Logprob:
            return Logprob(index, self._text.spelling(index), float(logprobs[index]), top)

        left = top_k(max(1, self.settings.logprobs or 0), Candidates(logprobs))
        likeliest = np.argsort(-left.logits, kind="stable")[: self.settings.logprobs]
        return entry(token, [entry(left.token(place), []) for place in likeliest])

    def _use(self, settings: Sampling) -> None:
        biases = settings.logit_bias | dict.fromkeys(settings.ban_tokens, -np.inf)
        if biases and max(biases) >= self._vocabulary:
            raise SettingsError(f"There is no token {max(biases)} to ban or bias. The last is {self._vocabulary - 1}.")
        self._biased, self._biases = np.array(list(biases), np.int64), np.array(list(biases.values()), np.float32)
        self.settings, self._ends = settings, end_tokens(self.model, settings)
        self._steps = steps_of(settings, self._vocabulary, self.context, self.token_ids)
        self._constraints = constraints_of(settings, self.model.tokenizer, self._ends, self.token_ids)
        self._stop_finder.stops = settings.stop
        self.speculator = Speculator(self.context, self._draft) if settings.speculate else None


def end_tokens(model: Model, settings: Sampling) -> set[int]:
    ends = model.stop_tokens
    if settings.has_form:
        return ends
    if model.tokenizer.ends_lines and (settings.raw or not model.prompting.is_chat):
        ends.discard(model.tokenizer.end)
    return set() if settings.ignore_end else ends
