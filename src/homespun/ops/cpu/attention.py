"""Attention for training: over packed segments, forward and backward, in memory linear in their length.

A block is up to 48 queries that share a key/value head: consecutive tokens, each with all heads of its group.
Scores are laid out [keys, queries], so softmax runs down whole vectors and keys are read where they lie.

With landmarks, keys are taken a period at a time. Grouped softmax is then the ordinary one, once the scores of each
earlier period's text are shifted so that their exponentials add up to that of its landmark.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from homespun.ops.cpu.float_strips import multiply
from homespun.ops.cpu.jit import inline, kernel, routine, share
from homespun.ops.cpu.memory import NO_MATRIX, as_array, empty
from homespun.ops.cpu.processor import LANES
from homespun.ops.cpu.simd import (
    Pointer,
    at,
    exp,
    fill,
    float_pointer,
    if_less,
    load,
    maximum,
    stack_room,
    store,
    total,
)
from homespun.ops.cpu.tiles import transpose_8x8
from homespun.ops.layout import Attention, Layout, Rotation

BLOCK = 48  # queries
CHUNK = 96  # keys that a block looks at in one go
NO_WINDOW = 2**24
HIDDEN = -1e30  # the score of a key that may not be seen
_lanes_room = stack_room(float_pointer, LANES)


class _Job(NamedTuple):
    qkv: np.ndarray  # [tokens, heads + 2 kv_heads, size]
    cos: np.ndarray
    sin: np.ndarray
    keys: np.ndarray  # [kv_heads, slots, size], rotated
    values: np.ndarray
    segments: np.ndarray  # rows of `Segment`
    mixed: np.ndarray  # [tokens, heads, size]: the result
    log_totals: np.ndarray  # [tokens, heads]: the logarithm of each softmax's denominator
    slopes: np.ndarray  # [heads], or empty
    scale: float
    window: int
    period: int  # of landmarks, or 0


class _Block(NamedTuple):
    kv_head: int
    start: int  # the segment's first token
    first: int  # the block's first query, counted from there
    rows: int
    group: int
    position: int  # of the segment's first token


class Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, shape: Attention, layout: Layout, rotation: Rotation | None) -> Tensor:
        widths = shape.heads * shape.head_size, shape.heads
        mixed, log_totals = (torch.from_numpy(empty(len(qkv), width)) for width in widths)
        _forward(_prepare(qkv, mixed, log_totals, shape, layout, rotation), _scratch(shape, layout))
        ctx.arguments = shape, layout, rotation
        ctx.save_for_backward(qkv, mixed, log_totals)
        return mixed

    @staticmethod
    def backward(ctx: Any, d_mixed: Tensor) -> tuple[Tensor | None, ...]:
        (qkv, mixed, log_totals), (shape, layout, rotation) = ctx.saved_tensors, ctx.arguments
        job = _prepare(qkv, mixed, log_totals, shape, layout, rotation)
        # Threads that share a head each sum into their own copy, so the result does not depend on timing.
        copies = torch.get_num_threads() // math.gcd(torch.get_num_threads(), shape.kv_heads)
        d_qkv, d_cache = empty(*job.qkv.shape), _by_slot(len(qkv), shape, copies)
        _backward(job, as_array(d_mixed).reshape(job.mixed.shape), d_qkv, d_cache, _scratch(shape, layout))
        _collect_keys(job, d_cache, d_qkv)
        return torch.from_numpy(d_qkv.reshape(len(qkv), -1)), None, None, None


def _prepare(
    qkv: Tensor, mixed: Tensor, log_totals: Tensor, shape: Attention, layout: Layout, rotation: Rotation | None
) -> _Job:
    """Rotates the keys and puts them, with the values, in their slots."""
    keys, values = _by_slot(len(qkv), shape, 1)[0]
    cos, sin = map(as_array, rotation) if rotation else (NO_MATRIX, NO_MATRIX)
    by_head, mixed_by_head = (as_array(part).reshape(len(qkv), -1, shape.head_size) for part in (qkv, mixed))
    arrays = by_head, cos, sin, keys, values, layout.table, mixed_by_head, as_array(log_totals)
    job = _Job(
        *arrays, np.array(shape.slopes, np.float32), float(shape.scale), shape.window or NO_WINDOW, layout.period
    )
    _place_keys(job, layout.slots.numpy())
    return job


def _by_slot(slots: int, shape: Attention, copies: int) -> np.ndarray:
    """Room for keys and values, [copies, 2, kv_heads, slots, size]."""
    room = empty(slots, copies * 2 * shape.kv_heads * shape.head_size)
    return room.reshape(copies, 2, shape.kv_heads, slots, shape.head_size)


def _scratch(shape: Attention, layout: Layout) -> np.ndarray:
    return empty(torch.get_num_threads(), 8, BLOCK * max(shape.head_size, CHUNK, layout.period))


@routine
def copy_rotated(source: Pointer, target: Pointer, job: Any, token: int, direction: float, gain: float) -> None:
    """Copies one head, times `gain`, rotated forward (direction 1) or back (-1)."""
    half, size = job.cos.shape[1], job.qkv.shape[2]
    cos, sin = at(job.cos, token), at(job.sin, token)
    for k in range(0, size, LANES):
        store(target + k, load(source + k) * gain)
    whole = half - half % LANES
    for k in range(0, whole, LANES):
        a, b, c, s = load(target + k), load(target + (half + k)), load(cos + k), load(sin + k) * direction
        store(target + k, a * c - b * s)
        store(target + (half + k), b * c + a * s)
    for k in range(whole, half):
        one, other, sine = target[k], target[half + k], sin[k] * direction
        target[k], target[half + k] = one * cos[k] - other * sine, other * cos[k] + one * sine


@routine
def _transpose(block: Pointer, rows: int, size: int, transposed: Pointer) -> None:
    """The block is first padded with zeros to whole vectors of queries."""
    padded = -(-rows // LANES) * LANES
    for k in range(rows * size, padded * size, LANES):
        store(block + k, 0)
    for row in range(0, padded, 8):
        for k in range(0, size, 8):
            transpose_8x8(block + (row * size + k), size, transposed + (k * BLOCK + row), BLOCK)


@inline
def _query(block: _Block, row: int) -> tuple[int, int]:
    """The token and head of one of the block's queries."""
    query = block.first + row
    return block.start + query // block.group, block.kv_head * block.group + query % block.group


@inline
def _block(job: _Job, segment: Pointer, kv_head: int, first: int) -> _Block:
    group, tokens = job.mixed.shape[1] // len(job.keys), segment[1] - segment[0]
    position = segment[5] - segment[4] + segment[3] - segment[2] - tokens
    return _Block(kv_head, segment[0], first, min(BLOCK, tokens * group - first), group, position)


@routine
def _load_queries(job: _Job, block: _Block, queries: Pointer, transposed: Pointer, positions: Pointer) -> None:
    """After a block's worth of `positions` come the queries' slopes."""
    size, slopes = job.qkv.shape[2], positions + BLOCK
    for row in range(block.rows, BLOCK):
        positions[row] = slopes[row] = 0
    for row in range(block.rows):
        token, head = _query(block, row)
        copy_rotated(at(job.qkv, token, head), queries + row * size, job, token, 1.0, job.scale)
        positions[row] = block.position + token - block.start
        slopes[row] = at(job.slopes, head)[0] if len(job.slopes) else 0
    _transpose(queries, block.rows, size, transposed)


@inline
def _visible_positions(job: _Job, block: _Block) -> tuple[int, int]:
    first, last = block.first // block.group, (block.first + block.rows - 1) // block.group
    return max(0, block.position + first - job.window + 1), block.position + last + 1


@inline
def _chunk(job: _Job, segment: Pointer, position: int, stop: int) -> tuple[int, int]:
    """The slot of the key at `position`, and how many keys to take from there."""
    shared, most = segment[5] - segment[4], job.period if job.period else CHUNK
    if position < shared:
        return segment[4] + position, min(most, shared - position)
    return segment[2] + position - shared, min(most, stop - position)


@routine
def _hide(job: _Job, block: _Block, scores: Pointer, positions: Pointer, first_key: int, count: int) -> None:
    """Hides from each query the keys that lie ahead of it, or behind its window. ALiBi dims the rest."""
    earliest, latest = int(positions[0]), int(positions[block.rows - 1])
    for key in range(first_key, first_key + count):
        for j in range(0, block.rows if len(job.slopes) else 0, LANES):
            here = scores + ((key - first_key) * BLOCK + j)
            store(here, load(here) - load(positions + (BLOCK + j)) * (load(positions + j) - key))
        if key > earliest or key + job.window <= latest:
            for j in range(0, block.rows, LANES):
                here, queries_at = scores + ((key - first_key) * BLOCK + j), load(positions + j)
                within = if_less(queries_at, key + job.window, load(here), HIDDEN)
                store(here, if_less(queries_at, key, HIDDEN, within))


@routine
def _gate(block: _Block, scores: Pointer, positions: Pointer, first_key: int, period: int) -> None:
    """Shifts a whole period's scores for the queries that come after it, and hides its landmark from all."""
    text, room = period - 1, _lanes_room()
    for j in range(0, block.rows, LANES):
        peak, sums = fill(HIDDEN), fill(0)
        for key in range(text):
            peak = maximum(peak, load(scores + (key * BLOCK + j)))
        for key in range(text):
            sums += exp(load(scores + (key * BLOCK + j)) - peak)
        store(room, sums)
        for lane in range(LANES):
            room[lane] = math.log(room[lane])
        landmark = scores + (text * BLOCK + j)
        shift = if_less(first_key + text, load(positions + j), load(landmark) - peak - load(room), 0)
        for key in range(text):
            store(scores + (key * BLOCK + j), load(scores + (key * BLOCK + j)) + shift)
        store(landmark, HIDDEN)


@routine
def _ungate(
    block: _Block, weights: Pointer, d_scores: Pointer, positions: Pointer, first_key: int, period: int
) -> None:
    """The gradient of the shift goes to the landmark, and is taken from the text in proportion."""
    text = period - 1
    for j in range(0, block.rows, LANES):
        gate, d_shift = fill(1e-30), fill(0)
        for key in range(text):
            gate, d_shift = gate + load(weights + (key * BLOCK + j)), d_shift + load(d_scores + (key * BLOCK + j))
        d_shift = if_less(first_key + text, load(positions + j), d_shift, 0)
        store(d_scores + (text * BLOCK + j), d_shift)
        for_weight = d_shift / gate
        for key in range(text):
            here = key * BLOCK + j
            store(d_scores + here, load(d_scores + here) - load(weights + here) * for_weight)


@routine
def _forward_block(job: _Job, segment: Pointer, block: _Block, scratch: np.ndarray) -> None:
    size, rows, columns = job.qkv.shape[2], block.rows, -(-block.rows // LANES) * LANES
    mixed, queries, scores, positions = at(scratch, 0), at(scratch, 1), at(scratch, 2), at(scratch, 3)
    peaks, totals, fades = at(scratch, 4), at(scratch, 5), at(scratch, 6)
    _load_queries(job, block, mixed, queries, positions)
    for row in range(columns):
        peaks[row], totals[row] = HIDDEN / 2, 0

    position, stop = _visible_positions(job, block)
    begun = False
    while position < stop:
        slot, count = _chunk(job, segment, position, stop)
        keys, values = at(job.keys, block.kv_head, slot), at(job.values, block.kv_head, slot)
        multiply(scores, BLOCK, keys, size, 1, queries, BLOCK, count, columns, size, False)
        _hide(job, block, scores, positions, position, count)
        if count == job.period:
            _gate(block, scores, positions, position, count)
        for j in range(0, columns, LANES):
            peak = before = load(peaks + j)
            for key in range(count):
                peak = maximum(peak, load(scores + (key * BLOCK + j)))
            fade = exp(before - peak)
            sums = load(totals + j) * fade
            for key in range(count):
                weight = exp(load(scores + (key * BLOCK + j)) - peak)
                store(scores + (key * BLOCK + j), weight)
                sums += weight
            store(peaks + j, peak)
            store(totals + j, sums)
            store(fades + j, fade)
        for row in range(rows if begun else 0):
            for k in range(row * size, (row + 1) * size, LANES):
                store(mixed + k, load(mixed + k) * fades[row])
        multiply(mixed, size, scores, 1, BLOCK, values, size, rows, size, count, begun)
        position, begun = position + count, True

    for row in range(rows):
        token, head = _query(block, row)
        at(job.log_totals, token, head)[0] = peaks[row] + math.log(totals[row])
        for k in range(0, size, LANES):
            store(at(job.mixed, token, head, k), load(mixed + (row * size + k)) * (1 / totals[row]))


@routine
def _backward_block(
    job: _Job, segment: Pointer, block: _Block,
    d_mixed: np.ndarray, d_qkv: np.ndarray, d_keys: Pointer, d_values: Pointer, scratch: np.ndarray,
) -> None:  # fmt: skip
    size, rows, columns = job.qkv.shape[2], block.rows, -(-block.rows // LANES) * LANES
    queries, queries_t, d_out, d_out_t = at(scratch, 0), at(scratch, 1), at(scratch, 2), at(scratch, 3)
    d_queries, weights, d_scores = at(scratch, 4), at(scratch, 5), at(scratch, 6)
    positions, log_totals, means = at(scratch, 7), at(scratch, 7, 2 * BLOCK), at(scratch, 7, 3 * BLOCK)
    _load_queries(job, block, queries, queries_t, positions)
    for row in range(rows):
        token, head = _query(block, row)
        along = fill(0)
        for k in range(0, size, LANES):
            slope = load(at(d_mixed, token, head, k))
            store(d_out + (row * size + k), slope)
            along += slope * load(at(job.mixed, token, head, k))
        log_totals[row], means[row] = at(job.log_totals, token, head)[0], total(along)
    for row in range(rows, columns):
        log_totals[row] = means[row] = 0
    _transpose(d_out, rows, size, d_out_t)

    position, stop = _visible_positions(job, block)
    begun = False
    while position < stop:
        slot, count = _chunk(job, segment, position, stop)
        keys, values = at(job.keys, block.kv_head, slot), at(job.values, block.kv_head, slot)
        multiply(weights, BLOCK, keys, size, 1, queries_t, BLOCK, count, columns, size, False)
        multiply(d_scores, BLOCK, values, size, 1, d_out_t, BLOCK, count, columns, size, False)
        _hide(job, block, weights, positions, position, count)
        if count == job.period:
            _gate(block, weights, positions, position, count)
        for j in range(0, columns, LANES):
            for key in range(count):
                here = key * BLOCK + j
                weight = exp(load(weights + here) - load(log_totals + j))
                store(weights + here, weight)
                store(d_scores + here, weight * (load(d_scores + here) - load(means + j)))
        if count == job.period:
            _ungate(block, weights, d_scores, positions, position, count)
        multiply(d_values + slot * size, size, weights, BLOCK, 1, d_out, size, count, size, rows, True)
        multiply(d_keys + slot * size, size, d_scores, BLOCK, 1, queries, size, count, size, rows, True)
        multiply(d_queries, size, d_scores, 1, BLOCK, keys, size, rows, size, count, begun)
        position, begun = position + count, True

    for row in range(rows):
        token, head = _query(block, row)
        copy_rotated(d_queries + row * size, at(d_qkv, token, head), job, token, -1.0, job.scale)


@kernel
def _place_keys(thread: int, threads: int, job: _Job, slots: np.ndarray) -> None:
    (kv_heads, _, size), heads = job.keys.shape, job.mixed.shape[1]
    for token in share(len(slots), thread, threads):
        for head in range(kv_heads):
            copy_rotated(at(job.qkv, token, heads + head), at(job.keys, head, slots[token]), job, token, 1.0, 1.0)
            for k in range(0, size, LANES):
                store(at(job.values, head, slots[token], k), load(at(job.qkv, token, heads + kv_heads + head, k)))


@kernel
def _forward(thread: int, threads: int, job: _Job, scratch: np.ndarray) -> None:
    group, turn = job.mixed.shape[1] // len(job.keys), 0
    for kv_head in range(len(job.keys)):
        for index in range(len(job.segments)):
            segment = at(job.segments, index)
            for first in range(0, (segment[1] - segment[0]) * group, BLOCK):
                turn += 1
                if turn % threads == thread:
                    _forward_block(job, segment, _block(job, segment, kv_head, first), scratch[thread])


@kernel
def _backward(
    thread: int,
    threads: int,
    job: _Job,
    d_mixed: np.ndarray,
    d_qkv: np.ndarray,
    d_cache: np.ndarray,
    scratch: np.ndarray,
) -> None:
    group, copies = job.mixed.shape[1] // len(job.keys), len(d_cache)
    for task in range(thread, len(job.keys) * copies, threads):
        kv_head, copy = task // copies, task % copies
        d_keys, d_values, turn = at(d_cache, copy, 0, kv_head), at(d_cache, copy, 1, kv_head), kv_head
        for k in range(0, job.keys.shape[1] * job.keys.shape[2], LANES):
            store(d_keys + k, 0)
            store(d_values + k, 0)
        for index in range(len(job.segments)):
            segment = at(job.segments, index)
            for first in range(0, (segment[1] - segment[0]) * group, BLOCK):
                turn += 1
                if turn % copies == copy:
                    block = _block(job, segment, kv_head, first)
                    _backward_block(job, segment, block, d_mixed, d_qkv, d_keys, d_values, scratch[thread])


@kernel
def _collect_keys(thread: int, threads: int, job: _Job, d_cache: np.ndarray, d_qkv: np.ndarray) -> None:
    (kv_heads, tokens, size), heads = job.keys.shape, job.mixed.shape[1]
    for token in share(tokens, thread, threads):
        for head in range(2 * kv_heads):  # keys, then values
            target = at(d_qkv, token, heads + head)
            for k in range(0, size, LANES):
                sums = fill(0)
                for copy in range(len(d_cache)):
                    sums += load(at(d_cache, copy, head // kv_heads, head % kv_heads, token, k))
                store(target + k, sums)
            if head < kv_heads:
                copy_rotated(target, target, job, token, -1.0, 1.0)
