"""Decides how many layers stay off the device: as few as the memory allows, unless the user has said."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import platformdirs
import psutil

from homespun import machine
from homespun.callbacks import Callbacks
from homespun.errors import SettingsError
from homespun.machine import MB
from homespun.model.devices import Device, find_device
from homespun.model.footprint import Footprint
from homespun.model.shelf import Shelving, spread
from homespun.model.weights import Arithmetic, Weights
from homespun.settings import ModelSettings

KERNEL_BYTES = 80 * MB  # the compiler and what it has made
WORKING_BYTES = 60 * MB  # logits and other short-lived arrays
ACCELERATOR_BYTES = 1000 * MB  # the same there, where logits come in large tiles
CACHED_TOKENS = 1024  # that there is room for, beside the weights


class Budget(NamedTuple):
    """In bytes, for all that this process has on its device."""

    used: int  # before the model is opened
    aim: float
    limit: int  # what needs more is refused, since the system would kill it with no word of why
    stated: bool
    host: int  # main memory that is free for an accelerator's layers

    @classmethod
    def measure(cls, settings: ModelSettings, neighbours: int = 1) -> "Budget":
        """`neighbours` processes run on this machine. With CPUs, they share its memory."""
        device = find_device(settings.device)
        used, free = device.used_memory(), device.free_memory() // (neighbours if device.is_host else 1)
        aim, limit = used + 0.9 * free, used + free + psutil.swap_memory().free * device.is_host
        host, stated = machine.free_memory() // neighbours, settings.memory
        if stated:
            return cls(used, min(aim, 0.96 * stated), min(limit, stated), stated < limit, host)
        return cls(used, aim, limit, False, host)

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


def overhead(device: Device) -> int:
    return KERNEL_BYTES + WORKING_BYTES if device.is_host else ACCELERATOR_BYTES


def stated_shelving(settings: ModelSettings, footprint: Footprint) -> Shelving | None:
    """Layers that it leaves out go to the fastest place that it does not name."""
    if not (counts := settings.layers):
        return None
    layers, is_host = footprint.spec.layers, footprint.device.is_host
    if is_host and counts.get("gpu"):
        raise SettingsError("--layers puts some on a gpu, and the model runs on the CPU.")
    unnamed = [place for place in ("gpu", "cpu", "disk")[is_host:] if place not in counts]
    if (rest := layers - sum(counts.values())) < 0 or (rest and not unnamed):
        raise SettingsError(f"--layers comes to {sum(counts.values())}, and the model has {layers}.")
    placed: dict[str, int] = {"gpu": 0, "cpu": 0, "disk": 0} | dict.fromkeys(unnamed[:1], rest) | counts
    return Shelving(placed["disk"]) if is_host else Shelving(layers - placed["gpu"], placed["cpu"])


def shelving_of(count: int, footprint: Footprint, arithmetic: Arithmetic, host_room: int) -> Shelving:
    """Main memory takes as many of an accelerator's layers as fit in half of it, since they cannot be paged out."""
    fitting = 0 if footprint.device.is_host or not count else host_room // 2 // max(footprint.layers(arithmetic))
    return Shelving(count, min(count, fitting))


def shelving_for_inference(
    footprint: Footprint, budget: Budget, settings: ModelSettings, arithmetic: Arithmetic
) -> Shelving:
    spec, device = footprint.spec, footprint.device
    token = sum(shape.kv_heads * shape.head_size for shape in spec.attention) * (
        4 if arithmetic.precision == "int8" or not device.is_host else 8
    )
    others = budget.used + overhead(device) + token * min(CACHED_TOKENS, spec.context_length)
    if (shelving := stated_shelving(settings, footprint)) is None:
        count = footprint.layers_beyond(arithmetic, budget.aim - others)
        shelving = shelving_of(count, footprint, arithmetic, budget.host)
    if (needed := others + footprint.in_memory(arithmetic, shelving.layers)) > budget.limit:
        away = "on disk" if device.is_host else "off the GPU"
        mends = [f"more --layers {away}"] * (shelving.layers < spec.layers) + ["--bits 4"] * (not footprint.grid)
        mends += ["--precision int8"] * (arithmetic.precision != "int8" and device.is_host)
        problem = budget.shortfall(
            f"In {arithmetic.precision}, with {shelving.layers} layers {away}, the model", needed
        )
        raise SettingsError(f"{problem} Try {', or '.join([*mends, 'a smaller model'])}.")
    return shelving


def places(footprint: Footprint, arithmetic: Arithmetic, shelving: Shelving) -> list[Place]:
    sizes, is_host = footprint.layers(arithmetic), footprint.device.is_host
    each = sum(sizes[layer] for layer in spread(shelving.layers, len(sizes))) / max(1, shelving.layers) / MB
    held = footprint.in_memory(arithmetic, shelving.layers) + 4 * footprint.trained_here
    return [
        Place("cpu" if is_host else "gpu", len(sizes) - shelving.layers, held / MB),
        *[Place("cpu", shelving.in_host, each * shelving.in_host)] * (not is_host),
        Place("disk", shelving.on_disk, each * shelving.on_disk),
    ]


def show_placement(footprint: Footprint, weights: Weights, callbacks: Callbacks) -> None:
    if weights.arithmetic and (shelving := weights.shelf.shelving).layers:
        table = as_table(places(replace(footprint, grid=weights.grid), weights.arithmetic, shelving))
        callbacks.on_message(table + f" in {weights.shelf.folder}" * bool(shelving.on_disk))


def as_table(rows: list[Place]) -> str:
    lines = [f"{row.device:<6}{row.layers:>8}{row.weights_mb:>10,.0f} MB" for row in rows]
    return "\n".join([f"{'Place':<6}{'Layers':>8}{'Weights':>13}", *lines])
