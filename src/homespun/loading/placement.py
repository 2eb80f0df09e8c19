"""Decides how many layers stay on disk: as few as the memory allows, unless the user has said."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import platformdirs
import psutil

from homespun import machine
from homespun.callbacks import Callbacks
from homespun.errors import SettingsError
from homespun.machine import MB
from homespun.model.footprint import Footprint
from homespun.model.shelf import spread
from homespun.model.weights import Arithmetic, Weights
from homespun.settings import ModelSettings

KERNEL_BYTES = 80 * MB  # the compiler and what it has made
WORKING_BYTES = 60 * MB  # logits and other short-lived arrays
CACHED_TOKENS = 1024  # that there is room for, beside the weights


class Budget(NamedTuple):
    """In bytes, for the whole process."""

    used: int  # before the model is opened
    aim: float
    limit: int  # what needs more is refused, since the system would kill it with no word of why
    stated: bool

    @classmethod
    def measure(cls, settings: ModelSettings) -> "Budget":
        used, free = machine.used_memory(), machine.free_memory()
        aim, limit = used + 0.9 * free, used + free + psutil.swap_memory().free
        if settings.memory:
            return cls(used, min(aim, 0.96 * settings.memory), min(limit, settings.memory), settings.memory < limit)
        return cls(used, aim, limit, stated=False)

    def shortfall(self, subject: str, needed: float) -> str:
        there = f"--memory allows {self.limit / MB:,.0f} MB" if self.stated else f"there are {self.limit / MB:,.0f} MB"
        return f"{subject} needs about {needed / MB:,.0f} MB of memory, and {there}."


@dataclass(frozen=True)
class Place:
    device: str
    layers: int
    weights_mb: float


def scratch_folder(settings: ModelSettings) -> Path:
    """Not the temporary folder, which often lies in memory."""
    return settings.scratch.expanduser() if settings.scratch else platformdirs.user_cache_path("homespun")


def stated_on_disk(settings: ModelSettings, layers: int) -> int | None:
    if not (counts := settings.layers):
        return None
    on_disk = counts.get("disk", layers - counts.get("cpu", 0))
    if not 0 <= on_disk <= layers or on_disk + counts.get("cpu", layers - on_disk) != layers:
        raise SettingsError(f"--layers comes to {sum(counts.values())}, and the model has {layers}.")
    return on_disk


def on_disk_for_inference(footprint: Footprint, budget: Budget, settings: ModelSettings, arithmetic: Arithmetic) -> int:
    spec = footprint.spec
    token = sum(shape.kv_heads * shape.head_size for shape in spec.attention) * (
        4 if arithmetic.precision == "int8" else 8
    )
    others = budget.used + KERNEL_BYTES + WORKING_BYTES + token * min(CACHED_TOKENS, spec.context_length)
    if (on_disk := stated_on_disk(settings, spec.layers)) is None:
        on_disk = footprint.layers_beyond(arithmetic, budget.aim - others)
    if (needed := others + footprint.in_memory(arithmetic, on_disk)) > budget.limit:
        mends = ["more --layers on disk"] * (on_disk < spec.layers) + ["--bits 4"] * (not footprint.grid)
        mends += ["--precision int8"] * (arithmetic.precision != "int8")
        problem = budget.shortfall(f"In {arithmetic.precision}, with {on_disk} layers on disk, the model", needed)
        raise SettingsError(f"{problem} Try {', or '.join([*mends, 'a smaller model'])}.")
    return on_disk


def places(footprint: Footprint, arithmetic: Arithmetic, on_disk: int) -> list[Place]:
    sizes = footprint.layers(arithmetic)
    shelved = sum(sizes[layer] for layer in spread(on_disk, len(sizes)))
    in_memory = footprint.in_memory(arithmetic, on_disk) + 4 * footprint.entries * footprint.mastered
    return [Place("cpu", len(sizes) - on_disk, in_memory / MB), Place("disk", on_disk, shelved / MB)]


def show_placement(footprint: Footprint, weights: Weights, callbacks: Callbacks) -> None:
    if weights.arithmetic and (on_disk := len(weights.shelf.layers)):
        table = as_table(places(replace(footprint, grid=weights.grid), weights.arithmetic, on_disk))
        callbacks.on_message(f"{table} in {weights.shelf.folder}")


def as_table(rows: list[Place]) -> str:
    lines = [f"{row.device:<6}{row.layers:>8}{row.weights_mb:>10,.0f} MB" for row in rows]
    return "\n".join([f"{'Place':<6}{'Layers':>8}{'Weights':>13}", *lines])
