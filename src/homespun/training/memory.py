"""Fits a run to the memory that there is, from the model's shape alone. `plan` shows it, and `train` obeys."""

import re
import sys
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from homespun.data.examples import Examples
from homespun.data.packing import shared_length
from homespun.formats.peft import ending_in
from homespun.loading import placement
from homespun.loading.blueprint import Blueprint
from homespun.loading.placement import Budget, shelving_of, stated_shelving
from homespun.model.devices import find_device
from homespun.model.footprint import Footprint
from homespun.model.shelf import Shelving
from homespun.model.weights import Arithmetic
from homespun.settings import TrainSettings
from homespun.training.team import count_processes

USUAL_LENGTH = 512
OWN_FOR_EACH_SHARED = 10  # so that repeating a shared opening in each pass costs a tenth at most
USUAL_SHARE = 0.9  # of all tokens lie in examples of a usual length
LARGE = 2 * 10**9  # bytes of quantised layers


class Room(NamedTuple):
    """How many tokens a pass can have."""

    keeping: int = sys.maxsize  # with every layer's activations kept
    recomputing: int = sys.maxsize  # with every layer redone in the backward pass

    def share_to_recompute(self, tokens: int) -> float:
        if tokens <= self.keeping:
            return 0.0
        if tokens >= self.recomputing:
            return 1.0
        return (1 - self.keeping / tokens) / (1 - self.keeping / self.recomputing)

    def within(self, keeping: int) -> "Room":
        return self if keeping >= self.keeping else Room(keeping, self.recomputing * keeping // self.keeping)


class Fit(NamedTuple):
    shelving: Shelving
    micro_batch: int
    room: Room
    peak: float  # bytes
    least: float  # that would do


class Passes(NamedTuple):
    """In tokens, as the data decide them."""

    wanted: int
    usual: int  # the longest example, but for a few
    longest: int
    step: int  # in a large step

    @classmethod
    def of(cls, examples: Examples, soft_length: int, settings: TrainSettings) -> "Passes":
        some, lengths = list(examples.spread(64)), np.sort(examples.lengths)
        shared = soft_length + (shared_length(some) if len(some) > 1 else 0)
        usual = lengths[lengths.cumsum().searchsorted(USUAL_SHARE * lengths.sum())]
        wanted = settings.micro_batch or max(
            find_device(settings.device).micro_batch, (1 + OWN_FOR_EACH_SHARED) * shared
        )
        own = -(-settings.batch_size // count_processes(settings)[0])
        step = own * (lengths.mean() + soft_length - shared)
        step += 2 * lengths.std() * own**0.5
        return cls(wanted, int(usual) + soft_length, int(lengths[-1]) + soft_length, int(step) + shared)


@dataclass(frozen=True)
class Fitting:
    footprint: Footprint
    budget: Budget
    passes: Passes
    trained: int  # parameters
    settings: TrainSettings

    @classmethod
    def of(cls, blueprint: Blueprint, examples: Examples, soft_length: int, settings: TrainSettings) -> "Fitting":
        """Call it before the model is opened."""
        device, (size, neighbours) = find_device(settings.device), count_processes(settings)
        footprint = blueprint.footprint(device, backward=True, mastered=settings.method == "full")
        if settings.fsdp:
            footprint = replace(footprint, share=0 if settings.offload and not device.is_host else 1 / size)
        trained = footprint.trained_here if footprint.mastered else _lora_entries(blueprint, footprint, settings)
        passes = Passes.of(examples, soft_length, settings)
        budget = Budget.measure(settings, neighbours)
        return cls(footprint, budget, passes, trained + soft_length * footprint.spec.width, settings)

    def fit(self, arithmetic: Arithmetic) -> Fit:
        settings, passes, (kept, redone) = self.settings, self.passes, self._token_bytes(arithmetic)
        shelving = stated_shelving(settings, self.footprint)
        if shelving is None:
            shelving = shelving_of(self._count_shelved(arithmetic), self.footprint, arithmetic, self.budget.host)
        fixed = self._others + self.footprint.in_memory(arithmetic, shelving.layers)
        room = Room(*(max(0, int((self.budget.aim - fixed) / each)) for each in (kept, redone)))
        # Each pass reads the disk, so with layers there it is better to recompute than to shrink.
        redoes = settings.recompute or (shelving.layers and settings.recompute is None)
        most = room.recomputing if redoes else room.keeping
        micro_batch = settings.micro_batch or max(1, min(passes.wanted, most))
        room = room.within(max(micro_batch, passes.usual))  # a few long examples cost a little time, not much memory

        tokens = max(min(micro_batch, passes.step), passes.longest)
        share = room.share_to_recompute(tokens) if settings.recompute is None else settings.recompute
        least = max(settings.micro_batch or 0, passes.longest) * (kept if settings.recompute is False else redone)
        return Fit(shelving, micro_batch, room, fixed + tokens * (kept + share * (redone - kept)), fixed + least)

    def problem(self, arithmetic: Arithmetic) -> str | None:
        """Why it does not fit, and what would help."""
        if (needed := self.fit(arithmetic).least) <= self.budget.limit:
            return None
        mends = [mend for mend, other in self._alternatives() if other.fit(arithmetic).least <= other.budget.limit]
        advice = f"It would fit with {', or with '.join(mends)}." if mends else "Choose a smaller model."
        return f"{self.budget.shortfall('Training', needed)} {advice}"

    def _alternatives(self) -> list[tuple[str, "Fitting"]]:
        def changed(**changes: object) -> Fitting:
            return replace(self, settings=self.settings.model_copy(update=changes))

        footprint, settings = self.footprint, self.settings
        found = [("--optimizer adafactor", changed(optimizer="adafactor"))]
        found += [("--layers left out", changed(layers={})), ("--recompute", changed(recompute=True))]
        found += [("--micro-batch left out", changed(micro_batch=None))]
        if footprint.mastered and not (settings.offload or footprint.device.is_host):
            found.append(("--offload", replace(self, footprint=replace(footprint, share=0), trained=0)))
        if footprint.mastered:
            frozen = replace(footprint, mastered=False)
            found.append(("--method lora", replace(self, footprint=frozen, trained=self.trained // 50)))
        elif settings.method == "lora" and (rank := settings.rank // 4):
            found.append((f"--rank {rank}", replace(self, trained=self.trained * rank // settings.rank)))
        if (length := min(USUAL_LENGTH, self.passes.longest // 2)) >= 64:
            found.append((f"--max-length {length}", replace(self, passes=Passes(*[length] * 4))))
        if self.budget.stated:
            found.append(("a larger --memory", replace(self, budget=Budget.measure(changed(memory=None).settings))))
        return found

    def _count_shelved(self, arithmetic: Arithmetic) -> int:
        footprint, settings, passes = self.footprint, self.settings, self.passes
        if footprint.mastered or settings.fsdp:
            return 0
        (kept, redone), room = self._token_bytes(arithmetic), self.budget.aim - self._others
        least = passes.longest * (kept if settings.recompute is False else redone)
        whole = footprint.in_memory(arithmetic, 0)
        reads_fast = footprint.grid and footprint.device.is_host
        if not reads_fast and whole + least <= room:
            return 0
        # Quantised layers are read in a small part of the time that recomputing them would take.
        keeps = settings.recompute is False or (reads_fast and not settings.recompute)
        if reads_fast and keeps and not settings.memory and sum(footprint.layers(arithmetic)) > LARGE:
            room = min(room, whole)
        activations = max(min(passes.wanted, passes.step), passes.usual) * (kept if keeps else redone)
        return footprint.layers_beyond(arithmetic, room - max(least, activations))

    @property
    def _others(self) -> float:
        """All but frozen weights and activations."""
        settings = self.settings
        state = 2 if settings.optimizer == "adamw" else bool(settings.momentum)
        copies = 2 + state + 2 * settings.keep_best
        summands = 3 * self.footprint.table_entries * self.footprint.mastered  # of the tables' gradients
        process = self.budget.used + placement.overhead(self.footprint.device)
        return process + 4 * (copies * self.trained + summands)

    def _token_bytes(self, arithmetic: Arithmetic) -> tuple[float, float]:
        """What a token takes if all layers are kept, and if all are redone."""
        spec = self.footprint.spec
        qkv, up = (sum(spec.output_widths(0, name)) for name in ("qkv", "up"))
        norms = 2 * spec.width * (1 + 2 * spec.output_norms) + 3 * qkv * spec.head_norms
        thin = 7 * self.settings.rank * (self.settings.method == "lora")
        attention = qkv + spec.input_width(0, "out") + thin
        layer = 4 * attention + (2 if arithmetic.precision == "int8" else 4) * (norms + up)
        if not self.footprint.device.is_host:
            layer = self.footprint.device.kept_bytes(arithmetic.precision, norms, attention + up)
        working = 4 * (3 * qkv + 3 * up + 4 * spec.width)
        return layer * spec.layers + working, min(layer * spec.layers, 4 * spec.width * spec.layers + layer) + working


def _lora_entries(blueprint: Blueprint, footprint: Footprint, settings: TrainSettings) -> int:
    assert blueprint.family
    if blueprint.adapter or settings.method != "lora":
        factors = blueprint.adapter.lora.values() if blueprint.adapter else ()
        return sum(down.numel() + up.numel() for down, up in factors)
    spec, names, total = footprint.spec, blueprint.family.names(), 0
    pattern = ".*" if "all-linear" in settings.targets else ending_in(list(settings.targets))
    for layer in range(spec.layers):
        for name, (outputs, inputs) in footprint.shapes(layer):
            if spans := sum(bool(re.fullmatch(pattern, part.module)) for part in names.parts(spec, layer, name)):
                total += settings.rank * (spans * inputs + outputs)
    return total
