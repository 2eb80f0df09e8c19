"""Who attends to whom in a flat run of tokens, and the cache that keeps earlier tokens."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

GROUP = 16  # slots of a cache


def whole_groups(slots: int) -> int:
    return -(-slots // GROUP) * GROUP


class Segment(NamedTuple):
    """Consecutive tokens of one sequence.

    Keys and values lie in numbered slots: the rows of a cache or, without one, of the batch itself.
    A token sees the whole prefix, and its sequence's own slots up to itself.
    """

    start: int  # the tokens are rows start:stop of the batch
    stop: int
    key_start: int  # the sequence's own slots, of which these tokens fill the last
    key_stop: int
    prefix_start: int = 0  # the slots of an opening that it shares with other sequences
    prefix_stop: int = 0

    @property
    def slots(self) -> range:
        return range(self.key_stop - (self.stop - self.start), self.key_stop)

    @property
    def positions(self) -> range:
        length = self.prefix_stop - self.prefix_start + self.key_stop - self.key_start
        return range(length - (self.stop - self.start), length)

    def seen_slots(self) -> Tensor:
        """Those of every position up to its last."""
        prefix = torch.arange(self.prefix_start, self.prefix_stop)
        return torch.cat([prefix, torch.arange(self.key_start, self.key_stop)])


class Placed(NamedTuple):
    """A layout as an accelerator's kernels read it."""

    table: Tensor  # a segment in each row
    slots: Tensor
    most_queries: int  # in a segment
    most_keys: int


@dataclass(frozen=True)
class Layout:
    """The segments of a batch, which cover its rows in order."""

    segments: tuple[Segment, ...]
    period: int = 0  # if set, each block of so many positions ends with a landmark, and no prefix ends within one
    placed: dict[torch.device, Placed] = field(default_factory=dict, compare=False, repr=False)

    @cached_property
    def positions(self) -> Tensor:
        return torch.tensor([position for segment in self.segments for position in segment.positions])

    @cached_property
    def slots(self) -> Tensor:
        return torch.tensor([slot for segment in self.segments for slot in segment.slots])

    @cached_property
    def table(self) -> np.ndarray:
        return np.array(self.segments, dtype=np.int64)

    def on(self, device: torch.device) -> Placed:
        if device not in self.placed:
            self.placed[device] = self.placed_as(torch.from_numpy(self.table).int().to(device), self.slots.to(device))
        return self.placed[device]

    def placed_as(self, table: Tensor, slots: Tensor) -> Placed:
        positions = [segment.positions for segment in self.segments]
        return Placed(table, slots, max(map(len, positions)), max(own.stop for own in positions))


class LayerCache(NamedTuple):
    """One layer's rotated keys and its values, in fp32 or fp16.

    Slots come in groups of 16, and each run of slots that a `Segment` names starts a group. A prefix also ends one.
    """

    keys: Tensor  # [key/value heads, groups, head size, 16]
    values: Tensor  # [key/value heads, groups, 16, head size]

    def write(self, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        """Both are [key/value heads, tokens, head size]."""
        for stored, new in ((self.keys.mT, keys), (self.values, values)):
            stored[:, slots // GROUP, slots % GROUP] = new.to(stored.dtype)

    def read(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = (stored[:, slots // GROUP, slots % GROUP].float() for stored in (self.keys.mT, self.values))
        return keys, values


class Rotation(NamedTuple):
    """Each token's rotary angles, [tokens, rotated size / 2]. Channel i pairs with i + rotated size / 2."""

    cos: Tensor
    sin: Tensor

    def apply(self, x: Tensor) -> Tensor:
        half = self.cos.shape[-1]
        a, b, rest = x.split([half, half, x.shape[-1] - 2 * half], dim=-1)
        a, b = a * self.cos - b * self.sin, b * self.cos + a * self.sin
        return torch.cat([a, b, rest.expand(*a.shape[:-1], -1)], dim=-1)


class Attention(NamedTuple):
    """The shape of one layer's attention."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int | None = None  # how many positions a token sees, itself included
    slopes: tuple[float, ...] = ()  # ALiBi: what each head's score loses for each position of distance
