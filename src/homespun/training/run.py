"""One start of a run: it resumes or sets up, lets the loop go, and sums up."""

from collections import deque
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from statistics import fmean
from typing import cast

from pydantic import BaseModel

from homespun.callbacks import Callbacks, Step
from homespun.data.examples import Examples
from homespun.errors import RunError, SettingsError
from homespun.formats.files import parse
from homespun.formats.record import RECORD, Record
from homespun.loading.model import Model
from homespun.loading.placement import scratch_folder, show_placement
from homespun.loading.precision import arithmetic_for, use
from homespun.machine import peak_memory_mb
from homespun.methods.adapting import without_adapter
from homespun.model.native import NativeNetwork
from homespun.model.weights import Arithmetic
from homespun.ops.cpu import memory
from homespun.ops.layers import FLOAT_TYPES
from homespun.settings import TrainSettings
from homespun.training import samples, setup
from homespun.training.loop import Loop
from homespun.training.memory import Fitting, Room
from homespun.training.optimizers import OPTIMIZERS
from homespun.training.precision import CALIBRATION_TOKENS, RETRIES, AutoPrecision, describe, sample_crops, take
from homespun.training.report import write_report
from homespun.training.run_folder import RunFolder
from homespun.training.schedule import count_steps, default_warmup
from homespun.training.state import Sample, State
from homespun.training.team import Team
from homespun.training.trackers import tracking

LAST_STEPS = 20  # that `train_loss` is the mean of, at most; a tenth of a shorter run


class Training(BaseModel):
    """How a run went. `seconds` are those spent on steps, without loading, scoring and saving."""

    finished: bool
    steps: int
    tokens: int
    seconds: float
    tokens_per_second: float
    peak_memory_mb: float
    peak_device_memory_mb: float | None = None  # of a GPU
    precision: str
    gradient_cosine: float | None
    trained_parameters: int
    train_loss: float | None
    eval_loss_before: float | None
    eval_loss: float | None  # of the weights that were kept
    best_step: int | None
    samples: list[Sample]


class Run:
    def __init__(
        self, model: Model, examples: Examples, held_out: Examples, settings: TrainSettings, fitting: Fitting | None,
        folder: RunFolder, record: Record, team: Team, callbacks: Callbacks,
    ) -> None:  # fmt: skip
        self.model, self.network, self.examples, self.held_out = model, model.module, examples, held_out
        self.settings, self.folder, self.record, self.callbacks = settings, folder, record, callbacks
        self.team = team
        self.steps = count_steps(settings, len(examples))
        self.state = State(OPTIMIZERS[settings.optimizer](self.network.trainable(), settings))
        asked = held_out if len(held_out) else examples
        self.questions = samples.choose_questions(model, asked, settings.samples) if team.leads else []
        self.history: list[Step] = []
        self._published = 0
        self.auto, self.fitting = None, fitting
        if fitting and isinstance(network := self.network, NativeNetwork):
            self.fitting = known = replace(fitting, footprint=replace(fitting.footprint, grid=network.weights.grid))
            network.weights.place_by(lambda chosen: known.fit(chosen).shelving, scratch_folder(settings))
            if settings.precision == "auto" and not settings.fsdp:
                self.auto = AutoPrecision(network, examples, known, self.state.optimizer, callbacks)

    def run(self) -> Training:
        settings, state, stored = self.settings, self.state, self.folder.stored
        resumed = self.folder.resume(state, self.callbacks)
        progress = state.progress
        earlier = (
            parse(Training, stored.result, self.folder.path / RECORD, RunError) if stored and stored.result else None
        )
        if progress.step > self.steps:
            raise RunError(
                f"{self.folder.path} is at step {progress.step:,} already, and these settings end at {self.steps:,}."
            )
        if earlier and earlier.finished and progress.step == self.steps == earlier.steps:
            self.callbacks.on_message(f"{self.folder.path} is finished. Ask for more epochs or steps to go on.")
            return earlier
        if progress.step:
            self.callbacks.on_message(f"Resuming from step {progress.step:,} of {self.steps:,}.")
        else:
            progress.warmup = default_warmup(self.steps) if settings.warmup is None else settings.warmup

        is_moved = progress.device != self.network.device.place.type
        self._set_precision(resumed and not is_moved)
        room = self._fit_to_memory(resumed and not is_moved)
        how = f", with {'weights spread over' if settings.fsdp else 'copies on'} {self.team.size} devices"
        self.callbacks.on_message(
            f"Training {self._count_parameters():,} parameters for {self.steps:,} steps{how * (self.team.size > 1)}."
        )
        if not resumed:
            self._look_before()
            self.folder.save(state, settings.keep)
        if self.team.leads:
            self.history = self.folder.read_history(progress.step)
            self.record.write(self.folder.path)
        memory.release()

        with tracking(settings, self.folder.path, progress.step) if self.team.leads else nullcontext() as send:
            loop = Loop(
                network=self.network,
                examples=self.examples,
                held_out=self.held_out,
                settings=settings,
                state=state,
                steps=self.steps,
                peak_rate=setup.peak_rate(self.model, settings),
                room=room,
                auto_precision=self.auto,
                team=self.team,
                callbacks=self.callbacks,
                log=lambda step: self._log(step, send) if send else None,
                save=self._save,
            )
            loop.run()
        return self._conclude(loop.finished)

    def _set_precision(self, as_stored: bool) -> None:
        """The leader chooses for all. Spread weights have theirs already."""
        network, state, progress = self.network, self.state, self.state.progress
        progress.device, in_use = network.device.place.type, self._arithmetic_in_use
        if self.settings.fsdp:
            state.arithmetic, progress.gradient_cosine = cast(Arithmetic, in_use), None
        elif not as_stored:
            state.arithmetic, progress.gradient_cosine, progress.retries = self.team.share(self._choose_precision)
        if not self.settings.fsdp and (not self.team.leads or self._arithmetic_in_use is in_use):
            use(network, state.arithmetic, True, self.callbacks)
        self.callbacks.on_message(describe(network, state.arithmetic, progress.gradient_cosine))

    def _choose_precision(self) -> tuple[Arithmetic, float | None, int]:
        """And the gradient's cosine in it, and how often a faster one is to be tried again."""
        network, step, asked = self.network, self.state.progress.step, self.settings.precision
        if self.auto:
            cosine, is_rough = self.auto.choose(step), network.landmarks != network.base_landmarks
            return cast(Arithmetic, self._arithmetic_in_use), cosine, RETRIES * (is_rough and self.auto.falls_short)
        sample = take(sample_crops(self.examples, network.soft_length, [self.settings.seed, 0]), CALIBRATION_TOKENS)
        precision = network.device.half if asked == "auto" else asked
        return arithmetic_for(network, precision, sample, True, self.callbacks), None, 0

    @property
    def _arithmetic_in_use(self) -> Arithmetic | None:
        return self.network.weights.arithmetic if isinstance(self.network, NativeNetwork) else None

    def _fit_to_memory(self, resumed: bool) -> Room:
        """The micro-batch decides the order of sums, so a resumed run keeps it unless it is told otherwise."""
        memory.release()
        progress, stored, fitting = self.state.progress, self.folder.stored, self.fitting
        if not (fitting and isinstance(self.network, NativeNetwork)):
            progress.micro_batch = 1  # Transformers is given one example at a time in any case
            return Room()
        if problem := fitting.problem(self.state.arithmetic):
            raise SettingsError(problem)
        fit = fitting.fit(self.state.arithmetic)
        told = stored and any(stored.settings[name] != self.record.settings[name] for name in ("memory", "micro_batch"))
        fit = self.team.share(lambda: fit)
        if told or not resumed:
            progress.micro_batch = fit.micro_batch
        show_placement(fitting.footprint, self.network.weights, self.callbacks)
        return fit.room

    def _look_before(self) -> None:
        """At the model as it was given, which a new soft prompt or new landmarks are no part of."""
        progress = self.state.progress
        with nullcontext() if self.model.blueprint.adapter else without_adapter(self.network):
            if len(self.held_out):
                progress.eval_loss_before = self.team.mean_loss(self.network, self.held_out, self.callbacks)
                self.callbacks.on_message(f"Held-out loss before training: {progress.eval_loss_before:.4f}")
            answers = samples.answer(self.model, self.questions, self.callbacks)
        progress.samples = [
            Sample(**samples.shown(self.model, question), before=answer)
            for question, answer in zip(self.questions, answers, strict=True)
        ]

    def _log(self, step: Step, send: Callable[[Step], None]) -> None:
        self.history.append(step)
        self.folder.log(step)
        send(step)

    def _save(self) -> None:
        """The checkpoint comes first: the weights beside it can be made again from it, but not the other way."""
        memory.release()
        checkpoint = self.folder.save(self.state, self.settings.keep)
        self._publish()
        self.callbacks.on_save(checkpoint)

    def _publish(self) -> None:
        if self.state.progress.step and self._published != self.state.progress.step:
            with self.state.at_best():
                if self.team.leads:
                    self.model.save(self.folder.path, self.settings.dtype)
                elif self.settings.fsdp and self.settings.method == "full":  # the leader gathers what it writes
                    deque(cast(NativeNetwork, self.network).stored(FLOAT_TYPES[self.settings.dtype]), maxlen=0)
            self._published = self.state.progress.step

    def _conclude(self, finished: bool) -> Training:
        progress = self.state.progress
        self._publish()
        memory.release()
        with self.state.at_best():
            self.network.refresh()
            answers = samples.answer(self.model, self.questions[: len(progress.samples)], self.callbacks)
        last = self.history[-min(LAST_STEPS, max(1, len(self.history) // 10)) :]
        result = Training(
            finished=finished,
            steps=progress.step,
            tokens=progress.tokens,
            seconds=progress.seconds,
            tokens_per_second=progress.tokens / progress.seconds,
            peak_memory_mb=peak_memory_mb(),
            peak_device_memory_mb=self.network.device.peak_memory_mb(),
            precision=self.state.arithmetic.precision,
            gradient_cosine=progress.gradient_cosine,
            trained_parameters=self._count_parameters(),
            train_loss=fmean(step.loss for step in last) if last else None,
            eval_loss_before=progress.eval_loss_before,
            eval_loss=progress.best_loss if self.state.best else last[-1].eval_loss if last else progress.eval_loss,
            best_step=progress.best_step,
            samples=[
                sample.model_copy(update={"after": text})
                for sample, text in zip(progress.samples, answers, strict=False)
            ],
        )
        if self.team.leads:
            self.record.result = result.model_dump()
            write_report(self.folder.path, self.record, self.history)
            self.record.write(self.folder.path)
        return self.team.share(lambda: result)

    def _count_parameters(self) -> int:
        loras = [site.holder.lora for site in self.network.sites() if site.holder.lora]
        unused = sum(lora.rank * (len(lora.up) - sum(stop - start for start, stop in lora.spans)) for lora in loras)
        return sum(parameter.numel() for parameter in self.state.optimizer.parameters.values()) - unused
