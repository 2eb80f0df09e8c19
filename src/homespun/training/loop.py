"""The one training loop."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch

from homespun.callbacks import Callbacks, Step
from homespun.data.examples import Examples
from homespun.data.packing import micro_batches
from homespun.errors import RunError
from homespun.evaluation.loss import mean_loss
from homespun.machine import trim_heap
from homespun.model.network import Network
from homespun.settings import TrainSettings
from homespun.training.memory import Room
from homespun.training.precision import CHECK_EVERY, AutoPrecision
from homespun.training.schedule import examples_for, rate_share
from homespun.training.state import State

SAVE_SECONDS = 300


@dataclass
class Loop:
    network: Network
    examples: Examples
    held_out: Examples
    settings: TrainSettings
    state: State
    steps: int
    peak_rate: float
    room: Room
    auto_precision: AutoPrecision | None
    callbacks: Callbacks
    log: Callable[[Step], None]
    save: Callable[[], None]
    interrupted: threading.Event = field(default_factory=threading.Event)

    @property
    def finished(self) -> bool:
        progress = self.state.progress
        return progress.step >= self.steps or progress.evals_since_best >= (self.settings.patience or math.inf)

    def run(self) -> None:
        """Until it is finished or asked to stop. Ctrl-C saves, and is then passed on."""
        stopping, saved_at = self.finished, time.monotonic()
        with _noting_signals(self.interrupted):
            while not stopping:
                if step := self._step():
                    if len(self.held_out) and (step.step % self._eval_every == 0 or self.finished):
                        step = step._replace(eval_loss=self._evaluate())
                    self.log(step)
                    self.callbacks.on_step(step, self.steps)
                stopping = self.finished or self.interrupted.is_set() or self.callbacks.should_stop()
                if stopping or self._save_is_due(saved_at):
                    self.save()
                    saved_at = time.monotonic()
        if self.interrupted.is_set():
            raise KeyboardInterrupt

    def _step(self) -> Step | None:
        """One update, or none if it is interrupted first."""
        progress, started = self.state.progress, time.perf_counter()
        self._check_precision()
        examples = examples_for(progress.step, self.examples, self.settings)
        gradients = self.state.optimizer.cleared_gradients()
        if (loss := self._accumulate(examples)) is None:
            return None
        norm = torch.nn.utils.get_total_norm(gradients).item() / examples.targets
        if not math.isfinite(loss + norm):
            overflowed = self.state.arithmetic.precision == "fp16"
            mend = "fp16 overflowed: use another --precision" if overflowed else "Lower --lr"
            raise RunError(f"The loss or its gradient is not finite at step {progress.step + 1}. {mend}.")
        shrink = min(1.0, self.settings.clip / (norm + 1e-6)) if self.settings.clip else 1.0
        for gradient in gradients:
            gradient *= shrink / examples.targets

        rate = self.peak_rate * rate_share(progress.step, self.steps, progress.warmup, self.settings)
        progress.step += 1
        self.state.optimizer.update(progress.step, rate)
        self.network.refresh()
        progress.tokens += int(examples.lengths.sum())
        progress.seconds += time.perf_counter() - started
        return Step(progress.step, loss / examples.targets, rate, norm, progress.tokens, progress.seconds)

    def _accumulate(self, examples: Examples) -> float | None:
        """Sums loss and gradients over all targets, so that it cannot matter how they are split into passes."""
        network, progress, asked, total = self.network, self.state.progress, self.settings.recompute, 0.0
        prompted = [example.after_soft_prompt(network.soft_length) for example in examples]
        with _with_dropout(network, self.settings.seed, progress.step):
            for batch in micro_batches(prompted, progress.micro_batch):
                if self.interrupted.is_set():
                    return None
                loss = network.loss(batch, self.room.share_to_recompute(len(batch.ids)) if asked is None else asked)
                trim_heap()
                loss.backward()
                total += loss.item()
                trim_heap()
        return total

    def _check_precision(self) -> None:
        progress, auto = self.state.progress, self.auto_precision
        if auto and progress.gradient_cosine and progress.tokens - progress.checked_at >= CHECK_EVERY:
            progress.gradient_cosine = auto.check_again(progress.step)
            progress.checked_at = progress.tokens
            self.state.arithmetic = auto.weights.arithmetic or self.state.arithmetic

    def _save_is_due(self, saved_at: float) -> bool:
        if self.settings.save_every:
            return self.state.progress.step % self.settings.save_every == 0
        return time.monotonic() - saved_at > SAVE_SECONDS

    @property
    def _eval_every(self) -> int:
        """Scoring a token takes about 0.4 of the time of training on it, so this costs a tenth at most."""
        affordable = math.ceil(4 * len(self.held_out) / self.settings.batch_size)
        return self.settings.eval_every or max(math.ceil(self.steps / 4), affordable)

    def _evaluate(self) -> float:
        progress = self.state.progress
        progress.eval_loss = loss = mean_loss(self.network, self.held_out, self.callbacks)
        progress.evals_since_best += 1
        if progress.best_loss is None or loss < progress.best_loss:
            progress.best_loss, progress.best_step, progress.evals_since_best = loss, progress.step, 0
            if self.settings.keep_best:
                self.state.remember_as_best()
        return loss


@contextmanager
def _with_dropout(network: Network, seed: int, step: int) -> Iterator[None]:
    """Seeded by the step, so that no random state has to be saved, and the caller's is left alone."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(np.random.SeedSequence([seed, step]).generate_state(1)[0]))
        try:
            network.train()
            yield
        finally:
            network.eval()


@contextmanager
def _noting_signals(interrupted: threading.Event) -> Iterator[None]:
    """The first Ctrl-C or request to terminate only sets the event. A second takes effect at once."""

    def note(*_: object) -> None:
        if interrupted.is_set():
            raise KeyboardInterrupt
        interrupted.set()

    signals = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, note) for number in signals}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
