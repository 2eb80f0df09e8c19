"""Puts a landmark after each block of a batch's text. Nothing outside the network ever sees one."""

import numpy as np
import torch

from homespun.formats.landmarks import Landmarks
from homespun.model.batch import Batch
from homespun.ops.layout import Layout, Segment

_LANDMARK = -1  # in place of a row of the text


def with_landmarks(batch: Batch, landmarks: Landmarks, cached: bool) -> Batch:
    """If it is `cached`, its slots and shared openings must start and end with whole blocks."""
    block, pieces, segments, start = landmarks.block, [], [], 0

    def stretched(count: int) -> int:
        return count + count // block

    for rows, first, segment in _runs(batch.layout, block, cached):
        pieces.append(np.insert(rows, np.arange(block - first % block, len(rows) + 1, block), _LANDMARK))
        stop, prefix = start + len(pieces[-1]), (stretched(segment.prefix_start), stretched(segment.prefix_stop))
        keys = (stretched(segment.key_start), stretched(segment.key_stop)) if cached else (start, stop)
        segments.append(Segment(start, stop, *keys, *prefix))
        start = stop
    sources = np.concatenate(pieces)
    places = np.empty(len(batch.ids) + 1, np.int64)
    places[sources] = np.arange(len(sources))
    scored = places[batch.scored.numpy()]
    if landmarks.in_loss:
        scored += np.append(sources, 0)[scored + 1] == _LANDMARK
    ids = np.append(batch.ids.numpy(), landmarks.token)[sources]
    return Batch(torch.from_numpy(ids), Layout(tuple(segments), block + 1), torch.from_numpy(scored), batch.targets)


def _runs(layout: Layout, block: int, cached: bool) -> list[tuple[np.ndarray, int, Segment]]:
    """Each segment's rows and first position. No block may be only partly shared, so such a part is repeated."""
    shared = 0 if cached else layout.segments[-1].prefix_stop
    if not shared % block:
        return [(np.arange(one.start, one.stop), one.positions.start, one) for one in layout.segments]
    whole, (opening, *others) = shared - shared % block, layout.segments
    runs = [(np.r_[whole:shared, one.start : one.stop], whole, one._replace(prefix_stop=whole)) for one in others]
    return [(np.arange(whole), 0, opening)] * bool(whole) + runs
