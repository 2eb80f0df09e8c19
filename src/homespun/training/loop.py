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
from homespun.errors import RunError
from homespun.loading.precision import use
from homespun.machine import trim_heap_if_grown
from homespun.model.gathering import own_part
from homespun.model.network import Network
from homespun.settings import TrainSettings
from homespun.training.memory import Room
from homespun.training.precision import AutoPrecision
from homespun.training.schedule import examples_for, rate_share
from homespun.training.state import State
from homespun.training.team import Team

SAVE_SECONDS = 300
LEAST_SCALE, RESCALE_EVERY = 2**-10, 500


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
    team: Team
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
        stopping, interrupted, saved_at = self.finished, False, time.monotonic()
        with _noting_signals(self.interrupted):
            while not stopping:
                if step := self._step():
                    if len(self.held_out) and (step.step % self._eval_every == 0 or self.finished):
                        step = step._replace(eval_loss=self._evaluate())
                    self.log(step)
                    self.callbacks.on_step(step, self.steps)
                interrupted = self.interrupted.is_set()
                stopping = self.finished or interrupted or self.callbacks.should_stop()
                interrupted, stopping, saving = self.team.any(interrupted, stopping, self._save_is_due(saved_at))
                if stopping or saving:
                    self.save()
                    saved_at = time.monotonic()
        if interrupted or self.interrupted.is_set():
            raise KeyboardInterrupt

    def _step(self) -> Step | None:
        """One update, or none if it is interrupted first."""
        progress, started = self.state.progress, time.perf_counter()
        self._check_precision()
        examples = examples_for(progress.step, self.examples, self.settings)
        is_scaled = self.state.arithmetic.precision == "fp16"
        while True:
            gradients, scale = self.state.optimizer.cleared_gradients(), progress.loss_scale if is_scaled else 1.0
            if (loss := self._accumulate(examples, scale)) is None:
                return None
            if math.isfinite(loss + (norm := self.team.add_up(gradients) / (scale * examples.targets))):
                break
            if not (is_scaled and math.isfinite(loss) and scale > LEAST_SCALE):
                mend = "fp16 overflowed: use another --precision" if is_scaled else "Lower --lr"
                raise RunError(f"The loss or its gradient is not finite at step {progress.step + 1}. {mend}.")
            progress.loss_scale /= 4
        if is_scaled and progress.step % RESCALE_EVERY == RESCALE_EVERY - 1:
            progress.loss_scale *= 2
        shrink = min(1.0, self.settings.clip / (norm + 1e-6)) if self.settings.clip else 1.0
        torch._foreach_mul_(list(map(own_part, gradients)), shrink / (scale * examples.targets))

        rate = self.peak_rate * rate_share(progress.step, self.steps, progress.warmup, self.settings)
        progress.step += 1
        self.state.optimizer.update(progress.step, rate)
        self.network.refresh()
        progress.tokens += int(examples.lengths.sum())
        progress.seconds += time.perf_counter() - started
        return Step(progress.step, loss / examples.targets, rate, norm, progress.tokens, progress.seconds)

    def _accumulate(self, examples: Examples, scale: float) -> float | None:
        """Sums loss and gradients over all targets, so that it cannot matter how they are split into passes."""
        network, progress, asked, total = self.network, self.state.progress, self.settings.recompute, 0.0
        prompted = [example.after_soft_prompt(network.soft_length) for example in examples]
        longest = max(progress.micro_batch, *(len(example.ids) for example in prompted))
        with _with_dropout(network, self.settings.seed, progress.step + self.team.rank * 2**32):
            for batch, counts in self.team.passes(prompted, progress.micro_batch):
                if self.interrupted.is_set() and self.team.size == 1:
                    return None
                tokens = longest if self.team.in_step else len(batch.ids)  # all must redo the same layers
                loss = network.loss(batch, self.room.share_to_recompute(tokens) if asked is None else asked)
                trim_heap_if_grown()
                (loss * scale * counts).backward()
                total += loss.item() * counts
                trim_heap_if_grown()
        return self.team.sum(total)[0]

    def _check_precision(self) -> None:
        """The leader checks for all."""
        state, auto = self.state, self.auto_precision
        if not (auto and auto.is_due(state.progress)):
            return
        if self.team.leads:
            auto.check(state.progress)
        is_new = auto.weights.arithmetic is not state.arithmetic
        progress, arithmetic = self.team.share(lambda: (state.progress, auto.weights.arithmetic if is_new else None))
        vars(state.progress).update(vars(progress))
        state.arithmetic = arithmetic or state.arithmetic
        if arithmetic and not self.team.leads:
            use(self.network, arithmetic, True, self.callbacks)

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
        progress.eval_loss = loss = self.team.mean_loss(self.network, self.held_out, self.callbacks)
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
