"""Attention for generation: a few new tokens, or many, against a cache of keys and values.

A tile is up to ROWS queries that share a key/value head. Every sum runs in the order of positions, so a token's
result is the same to the last bit however its sequence was cut up, batched or shared.
"""

from typing import NamedTuple

import numpy as np
import torch

from homespun.ops.cpu.attention import HIDDEN, NO_WINDOW, copy_rotated
from homespun.ops.cpu.jit import inline, kernel, routine
from homespun.ops.cpu.memory import NO_MATRIX, as_array, as_stored, empty
from homespun.ops.cpu.processor import LANES, ROWS
from homespun.ops.cpu.simd import (
    Pointer,
    at,
    exp,
    fill,
    if_less,
    largest,
    load,
    maximum,
    prefetch,
    store,
    store_column,
    total,
)
from homespun.ops.cpu.tiles import add_product, add_tile, repeat, store_tile
from homespun.ops.layout import GROUP, Attention, LayerCache, Rotation

CHUNK = 64  # values that stay in the level 1 cache while each of their columns is summed
COUNTING = np.arange(LANES, dtype=np.float32)


class _Job(NamedTuple):
    qkv: np.ndarray  # [tokens, heads + 2 kv_heads, size]
    cos: np.ndarray
    sin: np.ndarray
    keys: np.ndarray  # as in `LayerCache`
    values: np.ndarray
    segments: np.ndarray  # rows of `Segment`
    mixed: np.ndarray  # [tokens, heads, size]: the result
    slopes: np.ndarray  # [heads], or empty
    scale: float
    window: int


def scratch_for(shape: Attention, cache: LayerCache) -> np.ndarray:
    """Each thread's queries, results and scores. Only as much of it is touched as the longest sequence needs."""
    return empty(torch.get_num_threads(), ROWS * (2 * shape.head_size + LANES + GROUP * cache.keys.shape[1]))


def attend_cached(
    qkv: np.ndarray, shape: Attention, segments: np.ndarray, rotation: Rotation | None, cache: LayerCache,
    mixed: np.ndarray, scratch: np.ndarray,
) -> None:  # fmt: skip
    keys, values = map(as_stored, cache)
    cos, sin = map(as_array, rotation) if rotation else (NO_MATRIX, NO_MATRIX)
    qkv, mixed = (part.reshape(len(part), -1, shape.head_size) for part in (qkv, mixed))
    slopes, window = np.array(shape.slopes, np.float32), shape.window or NO_WINDOW
    job = _Job(qkv, cos, sin, keys, values, segments, mixed, slopes, float(shape.scale), window)
    _remember(job, scratch)
    _attend(job, scratch)


@kernel
def _remember(thread: int, threads: int, job: _Job, scratch: np.ndarray) -> None:
    (kv_heads, _, size, _), heads, key = job.keys.shape, job.mixed.shape[1], at(scratch, thread)
    for head in range(kv_heads):
        for index in range(len(job.segments)):
            segment = at(job.segments, index)
            for token in range(segment[0], segment[1]):
                group, place = divmod(segment[3] - segment[1] + token, GROUP)
                if (head + group) % threads != thread:
                    continue
                copy_rotated(at(job.qkv, token, heads + head), key, job, token, 1.0, 1.0)
                value = at(job.qkv, token, heads + kv_heads + head)
                store_token(job.keys, head, group, place, key)
                for k in range(0, size, LANES):
                    store(at(job.values, head, group, place, k), load(value + k))


@inline
def store_token(keys: np.ndarray, head: int, group: int, place: int, key: Pointer) -> None:
    for k in range(0, keys.shape[2], LANES):
        store_column(at(keys, head, group, k, place), load(key + k))


@inline
def _group_at(segment: Pointer, position: int) -> int:
    shared = segment[5] - segment[4]
    return (segment[4] + position if position < shared else segment[2] + position - shared) // GROUP


@routine
def softmax(scores: Pointer, count: int, own: int, window: int, slope: float) -> tuple[float, float]:
    """Of the query at place `own` among the scores, in place. Gives the top score, and the total to divide by."""
    peak, sums = fill(HIDDEN), fill(0)
    for j in range(0, count, LANES):
        score = load(scores + j)
        if slope or j + LANES > own or j + window <= own:
            distance = (own - j) - load(at(COUNTING))
            score = if_less(distance, 0, HIDDEN, if_less(distance, window, score - slope * distance, HIDDEN))
            store(scores + j, score)
        peak = maximum(peak, score)
    top = largest(peak)
    for j in range(0, count, LANES):
        weight = exp(load(scores + j) - top)
        store(scores + j, weight)
        sums += weight
    return top, total(sums)


@routine
def _attend_tile(job: _Job, segment: Pointer, kv_head: int, first: int, scratch: Pointer) -> None:
    """Queries are counted from the segment's start, each token with all heads of its group."""
    size, sharing = job.qkv.shape[2], job.mixed.shape[1] // len(job.keys)
    tokens, shared = segment[1] - segment[0], segment[5] - segment[4]
    rows, opening = min(ROWS, tokens * sharing - first), shared + segment[3] - segment[2] - tokens
    begin = max(0, opening + first // sharing - job.window + 1) // GROUP * GROUP
    stop = opening + (first + rows - 1) // sharing + 1
    stride = -(-(stop - begin) // GROUP) * GROUP
    queries, mixed, totals = scratch, scratch + ROWS * size, scratch + 2 * ROWS * size
    scores = totals + LANES

    for row in range(rows):
        token, head = segment[0] + (first + row) // sharing, kv_head * sharing + (first + row) % sharing
        copy_rotated(at(job.qkv, token, head), queries + row * size, job, token, 1.0, job.scale)
    for position in range(begin, stop, GROUP):
        group = _group_at(segment, position)
        keys = at(job.keys, kv_head, group)
        for k in range(0, GROUP * size if first == 0 else 0, 64 // job.keys.itemsize):
            prefetch(keys + (2 * GROUP * size + k))
            prefetch(at(job.values, kv_head, group) + k)
        sums = add_product(repeat(0), queries, size, 1, rows, keys, GROUP, size)
        store_tile(scores + (position - begin), stride, rows, sums)
    for row in range(rows):
        slope = at(job.slopes, kv_head * sharing + (first + row) % sharing)[0] if len(job.slopes) else np.float32(0)
        own = opening + (first + row) // sharing - begin
        totals[row] = softmax(scores + row * stride, stride, own, job.window, slope)[1]

    position = begin
    while position < stop:
        count = min(CHUNK, (shared if position < shared else stop) - position)
        values = at(job.values, kv_head, _group_at(segment, position))
        for k in range(0, size, LANES):
            sums = repeat(0) if position == begin else add_tile(repeat(0), mixed + k, size, rows)
            sums = add_product(sums, scores + (position - begin), stride, 1, rows, values + k, size, count)
            store_tile(mixed + k, size, rows, sums)
        position += count
    for row in range(rows):
        token, head = segment[0] + (first + row) // sharing, kv_head * sharing + (first + row) % sharing
        for k in range(0, size, LANES):
            store(at(job.mixed, token, head, k), load(mixed + (row * size + k)) * (1 / totals[row]))


@kernel
def _attend(thread: int, threads: int, job: _Job, scratch: np.ndarray) -> None:
    sharing, turn = job.mixed.shape[1] // len(job.keys), 0
    for kv_head in range(len(job.keys)):
        for index in range(len(job.segments)):
            segment = at(job.segments, index)
            for first in range(0, (segment[1] - segment[0]) * sharing, ROWS):
                if turn % threads == thread:
                    _attend_tile(job, segment, kv_head, first, at(scratch, thread))
                turn += 1
