"""Attention over packed segments in Triton, with memory linear in length: plain or by landmarks, cached or not.

A program takes a tile of one segment's queries, or of its keys. With landmarks a tile of keys is one block, so the
grouped softmax is the ordinary one with a shift for each query and tile. Scores are logarithms to base 2.
"""

import math

import triton
import triton.language as tl

HIDDEN = tl.constexpr(-1e30)  # a score; infinity would make NaN of a tile in which nothing is seen
BITS_PER_NAT = tl.constexpr(math.log2(math.e))


@triton.jit
def rotate(
    source: tl.tensor, target: tl.tensor, cos: tl.tensor, sin: tl.tensor, keys: tl.tensor, values: tl.tensor,
    slots: tl.tensor, head_stride: int, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr,
    PADDED: tl.constexpr, HALF: tl.constexpr, SIGN: tl.constexpr, AT_ONCE: tl.constexpr,
) -> None:  # fmt: skip
    """Turns a token's queries and keys, and copies its values. Keys and values also go into any cache."""
    token, channels = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)[None, :]
    heads = tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)[:, None]
    starts, is_real = (
        (token * (HEADS + 2 * KV_HEADS) + heads) * SIZE,
        (heads < HEADS + 2 * KV_HEADS) & (channels < SIZE),
    )
    x = tl.load(source + starts + channels, is_real).to(tl.float32)
    if HALF:
        is_turned, angles = (heads < HEADS + KV_HEADS) & (channels < 2 * HALF), token * HALF + channels % HALF
        partner = tl.load(source + starts + (channels + HALF) % (2 * HALF), is_turned, 0.0).to(tl.float32)
        turned = x * tl.load(cos + angles) + partner * tl.load(sin + angles) * tl.where(channels < HALF, -SIGN, SIGN)
        x = tl.where(is_turned, turned, x)
    tl.store(target + starts + channels, x, is_real)
    if keys is not None:
        places = (heads - HEADS).to(tl.int64) % KV_HEADS * head_stride + tl.load(slots + token) * SIZE + channels
        tl.store(keys + places, x, is_real & (heads >= HEADS) & (heads < HEADS + KV_HEADS))
        tl.store(values + places, x, is_real & (heads >= HEADS + KV_HEADS))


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
    products: tl.tensor, corner: tl.tuple, scale: float, slopes: tl.tensor, window: int, PERIOD: tl.constexpr,
    KEY_AXIS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """As the outer softmax gets them; the weights within the block; the queries that lie after it; and its landmark.

    `corner` is the head, and how far the tile's first query lies after its first key.
    """
    QUERIES: tl.constexpr = products.shape[1 - KEY_AXIS]
    KEYS: tl.constexpr = products.shape[KEY_AXIS]
    head, ahead = corner
    queries = tl.expand_dims(ahead + tl.arange(0, QUERIES), KEY_AXIS)
    keys = tl.expand_dims(tl.arange(0, KEYS), 1 - KEY_AXIS)
    scores = products * (scale * BITS_PER_NAT)
    if slopes is not None:
        scores -= tl.load(slopes + head) * BITS_PER_NAT * (queries - keys)
    if PERIOD:
        is_mark, is_earlier = keys == PERIOD - 1, queries >= PERIOD
        gate = tl.sum(tl.where(is_mark, scores, 0.0), KEY_AXIS, keep_dims=True)
        scores = tl.where(keys <= tl.minimum(queries, PERIOD - 2), scores, HIDDEN)
        peak = tl.max(scores, KEY_AXIS, keep_dims=True)
        within = tl.exp2(scores - peak)
        total = tl.sum(within, KEY_AXIS, keep_dims=True)
        return (
            scores + tl.where(is_earlier, gate - peak - tl.log2(total), 0.0),
            within * (1 / total),
            is_earlier,
            is_mark,
        )
    else:  # noqa: RET505 - Triton compiles both ends of a function unless they are branches
        if ahead < KEYS - 1 or ahead + QUERIES > window:
            scores = tl.where((keys <= queries) & (keys > queries - window), scores, HIDDEN)
        return scores, scores, scores, scores


@triton.jit
def _slopes_of_scores(
    scored: tl.tuple, at_values: tl.tensor, log_total: tl.tensor, at_output: tl.tensor, PERIOD: tl.constexpr,
    KEY_AXIS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The weights, and the gradient at the scores. `at_values` and `at_output` are those times dy."""
    scores, within, is_earlier, is_mark = scored
    weights, at_output = tl.exp2(scores - tl.expand_dims(log_total, KEY_AXIS)), tl.expand_dims(at_output, KEY_AXIS)
    if PERIOD:
        at_group = tl.where(is_earlier, tl.sum(within * at_values, KEY_AXIS, keep_dims=True), at_output)
        at_gate = tl.sum(weights, KEY_AXIS, keep_dims=True) * (at_group - at_output)
        return weights, tl.where(is_mark, at_gate, weights * (at_values - at_group))
    else:  # noqa: RET505
        return weights, weights * (at_values - at_output)


@triton.jit
def visit_keys(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, query_strides: tl.tuple, key_strides: tl.tuple,
    table: tl.tensor, slopes: tl.tensor, scale: float, window: int, group: int, tokens: int, mixed: tl.tensor,
    log_totals: tl.tensor, dy: tl.tensor, at_outputs: tl.tensor, d_queries: tl.tensor, SIZE: tl.constexpr,
    PADDED: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr, PERIOD: tl.constexpr, PARTS: tl.constexpr,
) -> None:  # fmt: skip
    """For a tile of queries. Writes `mixed` and `log_totals` or, if there is a `dy`, `at_outputs` and `d_queries`."""
    STEP: tl.constexpr = PERIOD if PERIOD else KEYS
    start, count, length, starts = _segment(table)
    head, tile = tl.program_id(0), tl.num_programs(2) - 1 - tl.program_id(2)  # the longest start first
    top, part = tile // PARTS * QUERIES, tile % PARTS
    if top >= count:
        return
    rows, first = top + tl.arange(0, QUERIES), length - count
    is_query = rows < count
    own, own_mask = _tile(head, start + rows, is_query, query_strides, SIZE, PADDED)
    q = tl.load(queries + own, own_mask, 0.0)
    entries = ((part * tokens + start + rows) * tl.num_programs(0) + head).to(tl.int64)  # [parts, tokens, heads]
    dense = entries[:, None] * SIZE + tl.arange(0, PADDED)[None, :]
    sums = tl.zeros((QUERIES, PADDED), tl.float32)
    if dy is None:
        peak, total = tl.full((QUERIES,), HIDDEN, tl.float32), tl.full((QUERIES,), 1.0, tl.float32)
    else:
        own_dy, log_total = tl.load(dy + dense, own_mask, 0.0), tl.load(log_totals + entries, is_query, -HIDDEN)
        at_output = tl.sum(own_dy.to(tl.float32) * tl.load(mixed + dense, own_mask, 0.0).to(tl.float32), 1)
        tl.store(at_outputs + entries, at_output, is_query)

    lowest, stop = tl.maximum(first + top - window + 1, 0) // STEP * STEP, tl.minimum(first + top + QUERIES, length)
    for left in range(lowest + part * STEP, stop, PARTS * STEP):
        places = left + tl.arange(0, KEYS)
        is_key = places < tl.minimum(left + STEP, length)
        theirs, mask = _tile(head // group, _slots(places, starts), is_key, key_strides, SIZE, PADDED)
        k, v = tl.load(keys + theirs, mask, 0.0), tl.load(values + theirs, mask, 0.0)
        products = tl.dot(q, tl.trans(k), input_precision="ieee")
        scored = _scores(products, (head, first + top - left), scale, slopes, window, PERIOD, 1)
        if dy is None:
            higher = tl.maximum(peak, tl.max(scored[0], 1))
            weights, fading = tl.exp2(scored[0] - higher[:, None]), tl.exp2(peak - higher)
            peak, total = higher, total * fading + tl.sum(weights, 1)
            sums = tl.dot(weights.to(v.dtype), v, sums * fading[:, None], input_precision="ieee")
        else:
            at_values = tl.dot(own_dy, tl.trans(v), input_precision="ieee")
            _, d_scores = _slopes_of_scores(scored, at_values, log_total, at_output, PERIOD, 1)
            sums = tl.dot(d_scores.to(k.dtype), k, sums, input_precision="ieee")
    if dy is None:
        tl.store(log_totals + entries, peak + tl.log2(total), is_query)
        tl.store(mixed + dense, sums / total[:, None], own_mask)
    else:
        tl.store(d_queries + own, sums * scale, own_mask)


@triton.jit
def join_parts(
    parts: tl.tensor, log_totals: tl.tensor, mixed: tl.tensor, SIZE: tl.constexpr, PADDED: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:  # fmt: skip
    """For a head of a token whose keys were split among several programs."""
    entries, channels = tl.arange(0, PARTS) * tl.num_programs(0) + tl.program_id(0), tl.arange(0, PADDED)
    logarithms = tl.load(log_totals + entries)
    shares = tl.exp2(logarithms - tl.max(logarithms))
    rows = tl.load(parts + entries[:, None] * SIZE + channels[None, :], channels[None, :] < SIZE)
    joined = tl.sum(rows * shares[:, None], 0) / tl.sum(shares)
    tl.store(mixed + tl.program_id(0) * SIZE + channels, joined, channels < SIZE)


@triton.jit
def visit_queries(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, strides: tl.tuple, table: tl.tensor, slopes: tl.tensor,
    scale: float, window: int, group: int, log_totals: tl.tensor, dy: tl.tensor, at_outputs: tl.tensor,
    d_keys: tl.tensor, d_values: tl.tensor, SIZE: tl.constexpr, PADDED: tl.constexpr, QUERIES: tl.constexpr,
    KEYS: tl.constexpr, PERIOD: tl.constexpr,
) -> None:  # fmt: skip
    """For a tile of keys. Adds to their gradients and their values', since heads and segments may share them."""
    STEP: tl.constexpr = PERIOD if PERIOD else KEYS
    start, count, length, starts = _segment(table)
    head, left = tl.program_id(0), tl.program_id(2) * STEP
    if left >= length:
        return
    places, first = left + tl.arange(0, KEYS), length - count
    is_key = places < tl.minimum(left + STEP, length)
    own, own_mask = _tile(head // group, _slots(places, starts), is_key, strides, SIZE, PADDED)
    k, v = tl.load(keys + own, own_mask, 0.0), tl.load(values + own, own_mask, 0.0)
    dk, dv = tl.zeros((KEYS, PADDED), tl.float32), tl.zeros((KEYS, PADDED), tl.float32)
    for top in range(tl.maximum(left - first, 0), tl.minimum(count, left + STEP + window - first), QUERIES):
        rows = top + tl.arange(0, QUERIES)
        is_query, entries = rows < count, ((start + rows) * tl.num_programs(0) + head).to(tl.int64)
        theirs, mask = _tile(head, start + rows, is_query, strides, SIZE, PADDED)
        q = tl.load(queries + theirs, mask, 0.0)
        their_dy = tl.load(dy + entries[:, None] * SIZE + tl.arange(0, PADDED)[None, :], mask, 0.0)
        log_total = tl.load(log_totals + entries, is_query, -HIDDEN)
        at_output = tl.load(at_outputs + entries, is_query, 0.0)
        products = tl.dot(k, tl.trans(q), input_precision="ieee")
        scored = _scores(products, (head, first + top - left), scale, slopes, window, PERIOD, 0)
        at_values = tl.dot(v, tl.trans(their_dy), input_precision="ieee")
        weights, d_scores = _slopes_of_scores(scored, at_values, log_total, at_output, PERIOD, 0)
        dv = tl.dot(weights.to(q.dtype), their_dy, dv, input_precision="ieee")
        dk = tl.dot(d_scores.to(q.dtype), q, dk, input_precision="ieee")
    tl.atomic_add(d_keys + own, dk * scale, own_mask, sem="relaxed")
    tl.atomic_add(d_values + own, dv, own_mask, sem="relaxed")
