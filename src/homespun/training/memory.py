"""Fits the passes through the model to the memory that there is."""

import sys
from typing import NamedTuple

import numpy as np

from homespun.data.examples import Examples
from homespun.data.packing import shared_length
from homespun.errors import SettingsError
from homespun.machine import MB, free_memory, used_memory
from homespun.model.native import NativeNetwork
from homespun.model.network import Network
from homespun.settings import TrainSettings

MICRO_BATCH = 512  # tokens; more are hardly faster
OWN_FOR_EACH_SHARED = 10  # so that repeating a shared opening in each pass costs a tenth at most
USUAL_SHARE = 0.9  # of all tokens lie in examples of a usual length
WORKING_BYTES = 100_000_000  # logits and other short-lived arrays


class Room(NamedTuple):
    """How many tokens a pass can have."""

    keeping: int  # with every layer's activations kept
    recomputing: int  # with every layer redone in the backward pass

    def share_to_recompute(self, tokens: int) -> float:
        if tokens <= self.keeping:
            return 0.0
        if tokens >= self.recomputing:
            return 1.0
        return (1 - self.keeping / tokens) / (1 - self.keeping / self.recomputing)

    def for_usual_passes(self, micro_batch: int, examples: Examples, soft_length: int) -> "Room":
        """So that a few long examples do not set the peak: they cost a little time in place of much memory."""
        lengths = np.sort(examples.lengths)
        usual = int(lengths[lengths.cumsum().searchsorted(USUAL_SHARE * lengths.sum())]) + soft_length
        keeping = max(micro_batch, usual)
        return self if keeping >= self.keeping else Room(keeping, self.recomputing * keeping // self.keeping)


def measure_room(network: Network, settings: TrainSettings, longest: int) -> Room:
    """Call it with the weights and the optimizer in memory."""
    if not isinstance(network, NativeNetwork):
        if settings.recompute or settings.memory:
            raise SettingsError(
                "--recompute and --memory need our own decoder, and this model runs through Transformers."
            )
        return Room(sys.maxsize, sys.maxsize)
    used, spec = used_memory(), network.decoder.spec
    budget = settings.memory or used + 0.9 * free_memory()
    gradients = sum(parameter.nbytes for parameter in network.trainable().values())
    spare = budget - used - gradients * (1.3 if settings.method == "full" else 1) - WORKING_BYTES

    compact = network.weights.arithmetic and network.weights.arithmetic.precision == "int8"
    qkv, up = (sum(spec.output_widths(0, name)) for name in ("qkv", "up"))
    norms = 2 * spec.width * (1 + 2 * (settings.method == "full") + 2 * spec.output_norms) + 3 * qkv * spec.head_norms
    layer = 1.1 * (4 * (qkv + spec.input_width(0, "out") + 7 * settings.rank) + (2 if compact else 4) * (norms + up))
    redone = 4 * spec.width * spec.layers + 3 * layer
    room = Room(int(spare / (layer * (spec.layers + 2))), int(spare / redone))
    if settings.memory and room.recomputing < longest:
        needed = budget - spare + longest * redone
        raise SettingsError(
            f"Training needs about {needed / MB:,.0f} MB here, and --memory allows {budget / MB:,.0f} MB. "
            "Allow more, or lower --max-length."
        )
    return room


def choose_micro_batch(network: Network, examples: Examples, settings: TrainSettings, room: Room) -> int:
    if not isinstance(network, NativeNetwork):
        return 1  # Transformers is given one example at a time in any case
    some = list(examples.spread(64))
    shared = network.soft_length + (shared_length(some) if len(some) > 1 else 0)
    wanted = max(MICRO_BATCH, (1 + OWN_FOR_EACH_SHARED) * shared)
    return max(1, min(wanted, room.recomputing if settings.recompute else room.keeping))
