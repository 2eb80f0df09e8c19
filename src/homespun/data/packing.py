"""Lays examples end to end in batches, with no padding, and with the opening that they share only once."""

from collections.abc import Sequence

import numpy as np
import torch

from homespun.data.samples import Example
from homespun.model.batch import Batch
from homespun.ops.layout import Layout, Segment


def common_length(sequences: Sequence[np.ndarray]) -> int:
    """How many tokens all of the sequences start with."""
    shortest = min(map(len, sequences))
    differs = np.zeros(shortest, bool)
    for sequence in sequences[1:]:
        differs |= sequence[:shortest] != sequences[0][:shortest]
    return int(differs.argmax()) if differs.any() else shortest


def shared_length(examples: Sequence[Example]) -> int:
    """The common opening, short of any token whose successor is a target."""
    return common_length([example.ids[: example.first_target - 1] for example in examples])


def pack(examples: Sequence[Example]) -> Batch:
    """An example's last token is only a target, so it takes no row."""
    shared = shared_length(examples) if len(examples) > 1 else 0
    segments = [Segment(0, shared, 0, shared)] if shared else []
    pieces, scored, targets, start = [examples[0].ids[:shared]], [], [], shared
    for ids, trained in examples:
        stop = start + len(ids) - 1 - shared
        segments.append(Segment(start, stop, start, stop, 0, shared))
        pieces.append(ids[shared:-1])
        scored.append(np.flatnonzero(trained) - 1 - shared + start)
        targets.append(ids[trained])
        start = stop
    tokens, rows, wanted = (torch.from_numpy(np.concatenate(parts)).long() for parts in (pieces, scored, targets))
    return Batch(tokens, Layout(tuple(segments)), rows, wanted)


def micro_batches(examples: Sequence[Example], tokens: int, for_each_shared: int = 0) -> list[Batch]:
    """Few batches of at most `tokens` rows. An example that is longer gets one to itself.

    `for_each_shared` makes them larger, so that a long common opening is not repeated for only a few rows.
    """
    shared = shared_length(examples)
    tokens = max(tokens, (1 + for_each_shared) * shared if for_each_shared else 0)
    groups: list[list[Example]] = []
    room: list[int] = []
    for example in sorted(examples, key=lambda example: -len(example.ids)):
        rows = len(example.ids) - 1 - shared
        place = next((place for place, free in enumerate(room) if rows <= free), len(room))
        if place == len(room):
            groups.append([])
            room.append(tokens - shared)
        groups[place].append(example)
        room[place] -= rows
    return [pack(group) for group in groups]
