"""Landmark attention against a cache: each query rates the landmarks, and attends to the blocks that it chose.

Queries that chose the same block visit it together. Each meets its blocks in order, so its result is the same to
the last bit whichever others share its pass.
"""

import math
from typing import NamedTuple

import numpy as np
import torch

from homespun.ops.cpu.attention import HIDDEN, NO_WINDOW, copy_rotated
from homespun.ops.cpu.cached_attention import COUNTING, softmax, store_token
from homespun.ops.cpu.jit import in_turn, inline, kernel, routine
from homespun.ops.cpu.memory import as_array, as_stored, empty
from homespun.ops.cpu.processor import LANES, ROWS
from homespun.ops.cpu.score import find_largest
from homespun.ops.cpu.simd import Pointer, at, exp, fill, if_less, largest, load, maximum, store, total
from homespun.ops.cpu.tiles import add_product, repeat, store_tile
from homespun.ops.landmarks import BlockCache
from homespun.ops.layout import GROUP, Attention, whole_groups

QUERIES = 96  # that look for blocks in common
_DONE = 2**30


class _Job(NamedTuple):
    qkv: np.ndarray  # [tokens, heads + 2 kv_heads, size]
    cos: np.ndarray  # by distance
    sin: np.ndarray
    keys: np.ndarray  # as in `BlockCache`
    values: np.ndarray
    marks: np.ndarray
    segments: np.ndarray
    mixed: np.ndarray  # [tokens, heads, size]: the result
    chosen: np.ndarray  # [tokens, heads, top]: blocks of the sequence, in order
    scale: float
    period: int
    chunk: int
    per_head: int  # these three are flags
    per_token: int
    at_random: int


class Scratch(NamedTuple):
    """Each thread's. Only as much is touched as the longest sequence needs."""

    floats: np.ndarray
    integers: np.ndarray
    chosen: np.ndarray

    @classmethod
    def of(cls, tokens: int, shape: Attention, cache: BlockCache) -> "Scratch":
        threads, size, period = torch.get_num_threads(), shape.head_size, whole_groups(cache.retrieval.period)
        rating = ROWS * (size + (2 + shape.heads) * GROUP * (cache.marks.shape[1] + 3))
        attending = QUERIES * (size + 2) + ROWS * (2 * size + period + LANES)
        chosen = np.zeros((tokens, shape.heads, cache.retrieval.top), np.int64)
        return cls(empty(threads, max(rating, attending)), np.empty((threads, 2 * QUERIES + ROWS), np.int64), chosen)


def attend_retrieved(
    qkv: np.ndarray, shape: Attention, segments: np.ndarray, cache: BlockCache, mixed: np.ndarray, scratch: Scratch
) -> None:
    (period, _, chunk, choice), (cos, sin) = cache.retrieval, map(as_array, cache.distances)
    qkv, mixed = (part.reshape(len(part), -1, shape.head_size) for part in (qkv, mixed))
    keys, values, marks = map(as_stored, (*cache.blocks, cache.marks))
    arrays = qkv, cos, sin, keys, values, marks, segments, mixed, scratch.chosen
    flags = int(choice == "per-head"), int(choice == "per-token"), int(choice == "random")
    job = _Job(*arrays, float(shape.scale), period, chunk, *flags)
    _remember(job, scratch.floats)
    _choose(job, scratch.floats)
    _attend(job, scratch.floats, scratch.integers)
    if cache.after_use:
        in_turn(cache.after_use)


@inline
def _position(segment: Pointer, token: int) -> int:
    return segment[5] - segment[4] + segment[3] - segment[2] - (segment[1] - token)


@inline
def _stored(job: _Job, segment: Pointer, block: int) -> int:
    """Where one of a sequence's blocks lies among the cache's."""
    shared = (segment[5] - segment[4]) // job.period
    return segment[4] // job.period + block if block < shared else segment[2] // job.period + block - shared


@inline
def _groups(job: _Job) -> int:
    return -(-job.period // GROUP)


@kernel
def _remember(thread: int, threads: int, job: _Job, scratch: np.ndarray) -> None:
    (kv_heads, _, size, _), heads, key = job.keys.shape, job.mixed.shape[1], at(scratch, thread)
    for head in range(kv_heads):
        for index in range(len(job.segments)):
            segment = at(job.segments, index)
            for token in range(segment[0], segment[1]):
                block, offset = divmod(segment[3] - segment[1] + token, job.period)
                group = block * _groups(job) + offset // GROUP
                if (head + group) % threads != thread:
                    continue
                copy_rotated(at(job.qkv, token, heads + head), key, job, offset, 1.0, 1.0)
                store_token(job.keys, head, group, offset % GROUP, key)
                if offset == job.period - 1 and not job.at_random:
                    store_token(job.marks, head, block // GROUP, block % GROUP, key)
                value = at(job.qkv, token, heads + kv_heads + head)
                for k in range(0, size, LANES):
                    store(at(job.values, head, group, offset % GROUP, k), load(value + k))


@routine
def _rate(job: _Job, segment: Pointer, kv_head: int, first: int, rows: int, stride: int, scratch: Pointer) -> Pointer:
    """Each earlier block's score, for a tile of one chunk's queries, which are counted from the batch's start."""
    size, sharing, top = job.qkv.shape[2], job.mixed.shape[1] // len(job.keys), job.chosen.shape[2]
    queries, unaligned, ratings = scratch, scratch + ROWS * size, scratch + ROWS * (size + stride)
    earlier = _position(segment, first // sharing) // job.chunk * job.chunk // job.period
    shared, old, block = (segment[5] - segment[4]) // job.period, earlier - top, 0
    while block < earlier:  # by runs that lie side by side and have one distance
        stop = block + 1 if block >= old else min(old, shared) if block < shared else old
        for row in range(rows):
            token, head = (first + row) // sharing, kv_head * sharing + (first + row) % sharing
            distance = _position(segment, token) - max(block, old - 1) * job.period
            copy_rotated(at(job.qkv, token, head), queries + row * size, job, distance, 1.0, job.scale)
        group, skipped = divmod(_stored(job, segment, block), GROUP)
        for j in range(0, skipped + stop - block, GROUP):
            sums = add_product(
                repeat(0), queries, size, 1, rows, at(job.marks, kv_head, group + j // GROUP), GROUP, size
            )
            store_tile(unaligned + j, stride, rows, sums)
        for row in range(rows):
            for j in range(row * stride, row * stride + stop - block, LANES):
                store(ratings + (j + block), load(unaligned + (j + skipped)))
        block = stop
    return ratings


@routine
def _pool(ratings: Pointer, count: int, pool: Pointer, is_shared: int) -> None:
    """Each block keeps its best rating. Those of several queries are compared as probabilities."""
    peak, sums, shift = fill(HIDDEN), fill(0), np.float32(0)
    for j in range(0, count, LANES):
        store(ratings + j, if_less(load(at(COUNTING)), count - j, load(ratings + j), HIDDEN))
        peak = maximum(peak, load(ratings + j))
    if is_shared:
        best = largest(peak)
        for j in range(0, count, LANES):
            sums += exp(load(ratings + j) - best)
        shift = best + np.float32(math.log(total(sums)))
    for j in range(0, count, LANES):
        store(pool + j, maximum(load(pool + j), load(ratings + j) - shift))


@routine
def _choose_for(job: _Job, segment: Pointer, start: int, stop: int, scratch: Pointer) -> None:
    """For some tokens of one chunk."""
    (_, heads, top), sharing = job.chosen.shape, job.mixed.shape[1] // len(job.keys)
    earlier = _position(segment, start) // job.chunk * job.chunk // job.period
    stride = (earlier // LANES + 3) * LANES
    pools = scratch + ROWS * (job.qkv.shape[2] + 2 * stride)
    by_token, by_head = 0 if job.per_head else heads * stride, 0 if job.per_token else stride
    for j in range(0, (stop - start - 1) * by_token + heads * stride, LANES):
        store(pools + j, HIDDEN)
    for kv_head in range(len(job.keys) if earlier > top else 0):
        for first in range(start * sharing, stop * sharing, ROWS):
            rows = min(ROWS, stop * sharing - first)
            ratings = _rate(job, segment, kv_head, first, rows, stride, scratch)
            for row in range(rows):
                token, head = (first + row) // sharing, kv_head * sharing + (first + row) % sharing
                pool = pools + ((token - start) * by_token + head * by_head)
                _pool(ratings + row * stride, earlier, pool, job.per_head or job.per_token)
    for token in range(start, stop):
        for head in range(heads):
            chosen = at(job.chosen, token, head)
            for place in range(top):
                chosen[place] = place
            if earlier > top:
                find_largest(pools + ((token - start) * by_token + head * by_head), earlier, chosen, top)
            for end in range(1, top):
                place, block = end, chosen[end]
                while place and chosen[place - 1] > block:
                    chosen[place] = chosen[place - 1]
                    place -= 1
                chosen[place] = block


@kernel
def _choose(thread: int, threads: int, job: _Job, scratch: np.ndarray) -> None:
    turn = 0
    for index in range(len(job.segments)):
        segment = at(job.segments, index)
        start = segment[0]
        while start < segment[1]:
            stop = min(segment[1], start + job.chunk - _position(segment, start) % job.chunk)
            stop = stop if job.per_head else min(stop, start + ROWS)
            if turn % threads == thread:
                _choose_for(job, segment, start, stop, at(scratch, thread))
            start, turn = stop, turn + 1


class _Task(NamedTuple):
    """Some queries that share a key/value head, counted from the batch's start."""

    kv_head: int
    first: int
    sharing: int


@inline
def _query(task: _Task, query: int) -> tuple[int, int]:
    return (task.first + query) // task.sharing, task.kv_head * task.sharing + (task.first + query) % task.sharing


@routine
def _upcoming(job: _Job, segment: Pointer, task: _Task, query: int, visited: int) -> tuple[int, int]:
    """The next block of a query that has visited so many, and its distance from that block's start."""
    token, head = _query(task, query)
    position = _position(segment, token)
    earlier = position // job.chunk * job.chunk // job.period
    top = min(job.chosen.shape[2], earlier)
    block = at(job.chosen, token, head, visited)[0] if visited < top else earlier + visited - top
    place = visited + (block >= earlier - top)
    return block if block * job.period <= position else _DONE, position - (earlier - top - 1 + place) * job.period


@routine
def _visit(
    job: _Job, segment: Pointer, task: _Task, block: int, tile: Pointer, rows: int, visits: Pointer, scratch: Pointer
) -> None:
    """The block enters each query's running softmax as one item: by its landmark, unless it is the query's own."""
    size, stride = job.qkv.shape[2], _groups(job) * GROUP
    peaks, totals = scratch + QUERIES * size, scratch + QUERIES * (size + 1)
    queries = scratch + QUERIES * (size + 2)
    mixed, shares, scores = queries + ROWS * size, queries + 2 * ROWS * size, queries + (2 * ROWS * size + ROWS * LANES)
    group, depth = _stored(job, segment, block) * _groups(job), 0
    for row in range(rows):
        token, head = _query(task, tile[row])
        distance = _upcoming(job, segment, task, tile[row], visits[tile[row]])[1]
        copy_rotated(at(job.qkv, token, head), queries + row * size, job, distance, 1.0, job.scale)
        depth = max(depth, min(job.period, distance + 1))
    for j in range(0, depth, GROUP):
        sums = add_product(
            repeat(0), queries, size, 1, rows, at(job.keys, task.kv_head, group + j // GROUP), GROUP, size
        )
        store_tile(scores + j, stride, rows, sums)
    for row in range(rows):
        query, own = tile[row], scores + row * stride
        offset, gate = _position(segment, _query(task, query)[0]) - block * job.period, own[job.period - 1]
        best, weight = softmax(own, depth, min(offset, job.period - 2), NO_WINDOW, np.float32(0))
        score = gate if offset >= job.period else best
        peak = max(peaks[query], score)
        fade, share = largest(exp(fill(peaks[query] - peak))), largest(exp(fill(score - peak)))
        share = share / weight if offset >= job.period else share
        peaks[query], totals[query] = peak, totals[query] * fade + share * weight
        shares[2 * row], shares[2 * row + 1] = fade, share
    values = at(job.values, task.kv_head, group)
    for k in range(0, size, LANES):
        store_tile(mixed + k, size, rows, add_product(repeat(0), scores, stride, 1, rows, values + k, size, depth))
    for row in range(rows):
        for k in range(0, size, LANES):
            result = scratch + (tile[row] * size + k)
            store(result, load(result) * shares[2 * row] + load(mixed + (row * size + k)) * shares[2 * row + 1])


@routine
def _attend_task(job: _Job, segment: Pointer, task: _Task, count: int, scratch: Pointer, integers: Pointer) -> None:
    size = job.qkv.shape[2]
    peaks, totals = scratch + QUERIES * size, scratch + QUERIES * (size + 1)
    visits, upcoming, tile = integers, integers + QUERIES, integers + 2 * QUERIES
    for k in range(0, count * size, LANES):
        store(scratch + k, 0)
    block = _DONE
    for query in range(count):
        peaks[query], totals[query], visits[query] = HIDDEN, 0, 0
        upcoming[query] = _upcoming(job, segment, task, query, 0)[0]
        block = min(block, upcoming[query])
    while block < _DONE:
        rows = 0
        for query in range(count):
            if upcoming[query] == block and rows < ROWS:
                tile[rows] = query
                rows += 1
        _visit(job, segment, task, block, tile, rows, visits, scratch)
        for row in range(rows):
            visits[tile[row]] += 1
            upcoming[tile[row]] = _upcoming(job, segment, task, tile[row], visits[tile[row]])[0]
        block = _DONE
        for query in range(count):
            block = min(block, upcoming[query])
    for query in range(count):
        token, head = _query(task, query)
        for k in range(0, size, LANES):
            store(at(job.mixed, token, head, k), load(scratch + (query * size + k)) * (1 / totals[query]))


@kernel
def _attend(thread: int, threads: int, job: _Job, scratch: np.ndarray, integers: np.ndarray) -> None:
    sharing, turn = job.mixed.shape[1] // len(job.keys), 0
    for kv_head in range(len(job.keys)):
        for index in range(len(job.segments)):
            segment = at(job.segments, index)
            for first in range(segment[0] * sharing, segment[1] * sharing, QUERIES):
                if turn % threads == thread:
                    task, count = _Task(kv_head, first, sharing), min(QUERIES, segment[1] * sharing - first)
                    _attend_task(job, segment, task, count, at(scratch, thread), at(integers, thread))
                turn += 1
