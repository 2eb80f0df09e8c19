"""Attention over packed segments in Triton, with memory linear in length: plain or by landmarks, cached or not.

A program takes a tile of one segment's queries, or of its keys. With landmarks a tile of keys is one block, so the
grouped softmax is the ordinary one with a shift for each query and tile. Tensors are [heads, tokens, head size].
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from homespun.ops.layout import Attention, Placed

HIDDEN = tl.constexpr(-1e30)  # a score; infinity would make NaN of a tile in which nothing is seen
TILE_BYTES = 2**14  # of keys or queries, so that a few tiles fit in the shared memory of any card
BUSY_PROGRAMS, MOST_PARTS = 512, 8  # with fewer programs, each query's keys are split among several


@triton.jit
def _segment(table: tl.tensor) -> tl.tuple:
    """Its first row, its rows, its positions, and what `_slots` needs."""
    row = table + 6 * tl.program_id(1)
    start, key_start, prefix_start = tl.load(row), tl.load(row + 2), tl.load(row + 4)
    shared = tl.load(row + 5) - prefix_start
    return start, tl.load(row + 1) - start, shared + tl.load(row + 3) - key_start, (shared, prefix_start, key_start)


@triton.jit
def _slots(places: tl.tensor, starts: tl.tuple) -> tl.tensor:
    shared, prefix_start, key_start = starts
    return tl.where(places < shared, prefix_start + places, key_start + places - shared)


@triton.jit
def _tile(
    head: tl.tensor, rows: tl.tensor, is_real: tl.tensor, strides: tl.tuple, SIZE: tl.constexpr,
    PADDED: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The offsets of these rows of a head, and their mask."""
    channels = tl.arange(0, PADDED)[None, :]
    offsets = head.to(tl.int64) * strides[0] + rows.to(tl.int64)[:, None] * strides[1] + channels
    return offsets, is_real[:, None] & (channels < SIZE)


@triton.jit
def _scores(
    q: tl.tensor, k: tl.tensor, distances: tl.tensor, is_key: tl.tensor, rules: tl.tuple,
    PERIOD: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """As the outer softmax gets them; the weights within the block; and the queries that lie after it."""
    scale, slope, window = rules
    scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale - slope * distances
    is_seen = is_key[None, :] & (distances >= 0) & (distances < window)
    if PERIOD:
        is_mark = (tl.arange(0, k.shape[0]) == PERIOD - 1)[None, :]
        gate = tl.sum(tl.where(is_mark, scores, 0.0), 1, keep_dims=True)
        scores = tl.where(is_seen & ~is_mark, scores, HIDDEN)
        peak = tl.max(scores, 1, keep_dims=True)
        within = tl.exp(scores - peak)
        total = tl.sum(within, 1, keep_dims=True)
        is_earlier = tl.max(distances, 1, keep_dims=True) >= PERIOD
        return scores + tl.where(is_earlier, gate - peak - tl.log(total), 0.0), within / total, is_earlier
    else:  # noqa: RET505 - Triton compiles both ends of a function unless they are branches
        return tl.where(is_seen, scores, HIDDEN), scores, is_seen


@triton.jit
def _slopes_of_scores(
    scored: tl.tuple, v: tl.tensor, dy: tl.tensor, log_total: tl.tensor, at_output: tl.tensor,
    PERIOD: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The weights, and the gradient at the scores. `at_output` is dy times the output, for each query."""
    scores, within, is_earlier = scored
    weights = tl.exp(scores - log_total[:, None])
    at_values, at_output = tl.dot(dy, tl.trans(v), input_precision="ieee"), at_output[:, None]
    if PERIOD:
        at_group = tl.where(is_earlier, tl.sum(within * at_values, 1, keep_dims=True), at_output)
        at_gate = tl.sum(weights, 1, keep_dims=True) * (at_group - at_output)
        is_mark = (tl.arange(0, v.shape[0]) == PERIOD - 1)[None, :]
        return weights, tl.where(is_mark, at_gate, weights * (at_values - at_group))
    else:  # noqa: RET505
        return weights, weights * (at_values - at_output)


@triton.jit
def visit_keys(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, query_strides: tl.tuple,
    key_strides: tl.tuple, table: tl.tensor, slopes: tl.tensor, scale: float, window: int, group: int,
    tokens: int, out: tl.tensor, log_totals: tl.tensor, dy: tl.tensor, at_outputs: tl.tensor, SIZE: tl.constexpr,
    PADDED: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr, PERIOD: tl.constexpr, PARTS: tl.constexpr,
) -> None:  # fmt: skip
    """For a tile of queries. Writes their output and log totals or, if there is a `dy`, their gradient."""
    STEP: tl.constexpr = PERIOD if PERIOD else KEYS
    start, count, length, starts = _segment(table)
    top, part, head = tl.program_id(0) // PARTS * QUERIES, tl.program_id(0) % PARTS, tl.program_id(2)
    if top >= count:
        return
    rows, first = top + tl.arange(0, QUERIES), length - count
    is_query, rules = rows < count, (scale, tl.load(slopes + head), window)
    own, own_mask = _tile(head, start + rows, is_query, query_strides, SIZE, PADDED)
    q = tl.load(queries + own, own_mask, 0.0)
    entries = ((part * tokens + start + rows) * tl.num_programs(2) + head).to(tl.int64)  # [parts, tokens, heads]
    dense = entries[:, None] * SIZE + tl.arange(0, PADDED)[None, :]
    sums = tl.zeros((QUERIES, PADDED), tl.float32)
    if dy is None:
        peak, total = tl.full((QUERIES,), HIDDEN, tl.float32), tl.full((QUERIES,), 1.0, tl.float32)
    else:
        own_dy, at_output = tl.load(dy + dense, own_mask, 0.0), tl.load(at_outputs + entries, is_query, 0.0)
        log_total = tl.load(log_totals + entries, is_query, -HIDDEN)

    lowest, stop = tl.maximum(first + top - window + 1, 0) // STEP * STEP, tl.minimum(first + top + QUERIES, length)
    for left in range(lowest + part * STEP, stop, PARTS * STEP):
        places = left + tl.arange(0, KEYS)
        is_key = places < tl.minimum(left + STEP, length)
        theirs, mask = _tile(head // group, _slots(places, starts), is_key, key_strides, SIZE, PADDED)
        k, v = tl.load(keys + theirs, mask, 0.0), tl.load(values + theirs, mask, 0.0)
        scored = _scores(q, k, first + rows[:, None] - places[None, :], is_key, rules, PERIOD)
        if dy is None:
            higher = tl.maximum(peak, tl.max(scored[0], 1))
            weights, fading = tl.exp(scored[0] - higher[:, None]), tl.exp(peak - higher)
            peak, total = higher, total * fading + tl.sum(weights, 1)
            sums = tl.dot(weights.to(v.dtype), v, sums * fading[:, None], input_precision="ieee")
        else:
            _, d_scores = _slopes_of_scores(scored, v, own_dy, log_total, at_output, PERIOD)
            sums = tl.dot(d_scores.to(k.dtype), k, sums, input_precision="ieee")
    if dy is None:
        tl.store(log_totals + entries, peak + tl.log(total), is_query)
        tl.store(out + dense, sums / total[:, None], own_mask)
    else:
        tl.store(out + dense, sums * scale, own_mask)


@triton.jit
def visit_queries(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, query_strides: tl.tuple,
    key_strides: tl.tuple, table: tl.tensor, slopes: tl.tensor, scale: float, window: int, group: int,
    d_keys: tl.tensor, d_values: tl.tensor, log_totals: tl.tensor, dy: tl.tensor, at_outputs: tl.tensor,
    SIZE: tl.constexpr, PADDED: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr, PERIOD: tl.constexpr,
) -> None:  # fmt: skip
    """For a tile of keys. Adds to their gradients and their values', since segments may share them."""
    STEP: tl.constexpr = PERIOD if PERIOD else KEYS
    start, count, length, starts = _segment(table)
    left, kv_head, kv_heads = tl.program_id(0) * STEP, tl.program_id(2), tl.num_programs(2)
    if left >= length:
        return
    places, first = left + tl.arange(0, KEYS), length - count
    is_key, slots = places < tl.minimum(left + STEP, length), _slots(places, starts)
    own, own_mask = _tile(kv_head, slots, is_key, key_strides, SIZE, PADDED)
    k, v = tl.load(keys + own, own_mask, 0.0), tl.load(values + own, own_mask, 0.0)
    dk, dv = tl.zeros((KEYS, PADDED), tl.float32), tl.zeros((KEYS, PADDED), tl.float32)
    for head in range(kv_head * group, (kv_head + 1) * group):
        rules = scale, tl.load(slopes + head), window
        for top in range(tl.maximum(left - first, 0), tl.minimum(count, left + STEP + window - first), QUERIES):
            rows = top + tl.arange(0, QUERIES)
            is_query, entries = rows < count, ((start + rows) * kv_heads * group + head).to(tl.int64)
            theirs, mask = _tile(tl.cast(head, tl.int32), start + rows, is_query, query_strides, SIZE, PADDED)
            q = tl.load(queries + theirs, mask, 0.0)
            their_dy = tl.load(dy + entries[:, None] * SIZE + tl.arange(0, PADDED)[None, :], mask, 0.0)
            log_total = tl.load(log_totals + entries, is_query, -HIDDEN)
            at_output = tl.load(at_outputs + entries, is_query, 0.0)
            scored = _scores(q, k, first + rows[:, None] - places[None, :], is_key, rules, PERIOD)
            weights, d_scores = _slopes_of_scores(scored, v, their_dy, log_total, at_output, PERIOD)
            dv = tl.dot(tl.trans(weights.to(q.dtype)), their_dy, dv, input_precision="ieee")
            dk = tl.dot(tl.trans(d_scores.to(q.dtype)), q, dk, input_precision="ieee")
    dense, _ = _tile(kv_head, slots, is_key, (SIZE, kv_heads * SIZE), SIZE, PADDED)
    tl.atomic_add(d_keys + dense, dk * scale, own_mask, sem="relaxed")
    tl.atomic_add(d_values + dense, dv, own_mask, sem="relaxed")


def _padded(size: int) -> int:
    return max(16, triton.next_power_of_2(size))


def fits(shape: Attention, period: int, dtype: torch.dtype) -> bool:
    """Whether a whole block of keys makes a tile."""
    return _padded(period) * _padded(shape.head_size) * dtype.itemsize <= TILE_BYTES


class _Launch(NamedTuple):
    """What all three passes have in common."""

    shape: Attention
    segments: Placed
    slopes: Tensor
    period: int

    def sizes(self, queries: Tensor) -> dict[str, int]:
        padded = _padded(self.shape.head_size)
        rows = min(64, TILE_BYTES // (padded * queries.itemsize))
        tile = {"QUERIES": min(rows, _padded(self.segments.most_queries)), "KEYS": _padded(self.period or rows)}
        return tile | {"SIZE": self.shape.head_size, "PADDED": padded, "PERIOD": self.period, "num_stages": 2}

    def arguments(self, queries: Tensor, keys: Tensor, values: Tensor) -> tuple[Any, ...]:
        assert queries.stride(2) == keys.stride(2) == 1 and keys.stride() == values.stride()
        shape, strides = self.shape, (queries.stride()[:2], keys.stride()[:2])
        rules = self.slopes, shape.scale, (not self.period and shape.window) or 2**30, shape.heads // shape.kv_heads
        return queries, keys, values, *strides, self.segments.table, *rules


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, queries: Tensor, keys: Tensor, values: Tensor, launch: _Launch) -> Tensor:
        (heads, tokens, size), sizes, segments = queries.shape, launch.sizes(queries), len(launch.segments.table)
        tiles = triton.cdiv(launch.segments.most_queries, sizes["QUERIES"])
        is_split = not any(ctx.needs_input_grad) and tiles == 1 and segments * heads < BUSY_PROGRAMS
        parts = MOST_PARTS if is_split else 1
        mixed = queries.new_empty(parts, tokens, heads, size)
        log_totals = queries.new_empty(parts, tokens, heads, dtype=torch.float32)
        visit_keys[tiles * parts, segments, heads](
            *launch.arguments(queries, keys, values), tokens, mixed, log_totals, None, None, PARTS=parts, **sizes
        )
        ctx.launch = launch
        ctx.save_for_backward(queries, keys, values, mixed, log_totals)
        return (mixed * log_totals.softmax(dim=0)[..., None]).sum(dim=0).to(mixed.dtype) if is_split else mixed[0]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (queries, keys, values, mixed, log_totals), launch, dy = ctx.saved_tensors, ctx.launch, dy.contiguous()
        arguments, sizes, segments = launch.arguments(queries, keys, values), launch.sizes(queries), launch.segments
        given = log_totals, dy, (dy.float() * mixed[0]).sum(dim=2)
        d_queries, (heads, tokens, size) = torch.empty_like(dy), queries.shape
        d_keys, d_values = dy.new_zeros(2, tokens, len(keys), size, dtype=torch.float32)
        grid = triton.cdiv(segments.most_queries, sizes["QUERIES"]), len(segments.table), heads
        visit_keys[grid](*arguments, tokens, d_queries, *given, PARTS=1, **sizes)
        grid = triton.cdiv(segments.most_keys, launch.period or sizes["KEYS"]), len(segments.table), len(keys)
        sizes["QUERIES"] = min(sizes["QUERIES"], 32)  # it holds two sums, and would run out of registers
        visit_queries[grid](*arguments, d_keys, d_values, *given, **sizes)
        return *(part.transpose(0, 1) for part in (d_queries, d_keys, d_values)), None


def attend(
    queries: Tensor, keys: Tensor, values: Tensor, shape: Attention, segments: Placed, slopes: Tensor, period: int
) -> Tensor:
    """Gives [tokens, heads, head size]. Keys and values are indexed by slot."""
    return _Attend.apply(queries, keys, values, _Launch(shape, segments, slopes, period))
