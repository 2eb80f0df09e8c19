"""Landmark attention (Mohtashami and Jaggi, 2023) in plain PyTorch, and the cache from which blocks are retrieved.

Positions count landmarks. A block is `period` of them, of which the last is its landmark.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from homespun.ops.layout import GROUP, Attention, LayerCache, Rotation, Segment, whole_groups

Choice = Literal["per-token-head", "per-head", "per-token", "random"]


class Retrieval(NamedTuple):
    """A token sees its own chunk, and the `top` blocks before that. Chunks lie on a fixed grid of positions."""

    period: int
    top: int
    chunk: int  # positions, in whole blocks
    choice: Choice


class BlockCache(NamedTuple):
    """One layer's cache. Slots are counted as in any other, but each block is stored in whole groups.

    Keys are rotated by their place within the block. To move a block, the query is rotated instead.
    """

    blocks: LayerCache
    marks: Tensor  # each landmark's key once more, laid out like `LayerCache.keys`
    distances: Rotation  # for each distance that a query can have from the start of a block
    retrieval: Retrieval
    after_use: Callable[[], None] | None = None


AnyCache = LayerCache | BlockCache


def grouped_softmax(scores: Tensor, positions: Tensor, is_seen: Tensor | None = None) -> Tensor:
    """From scores [heads, queries, blocks, period] to the weights of the text keys, [heads, queries, keys].

    An earlier block competes as one, by its landmark's score, and shares out what it wins among its tokens.
    """
    (blocks, period), text = scores.shape[-2:], scores[..., :-1]
    is_earlier = torch.arange(blocks) < positions[:, None] // period
    gated = text + torch.where(is_earlier, scores[..., -1] - text.logsumexp(dim=-1), 0)[..., None]
    hidden = torch.arange(blocks * period).view(blocks, period)[:, :-1] > positions[:, None, None]
    if is_seen is not None:
        hidden = hidden | ~is_seen[..., None]
    return gated.masked_fill(hidden, -torch.inf).flatten(-2).softmax(dim=-1)


def attend_in_groups(queries: Tensor, keys: Tensor, values: Tensor, shape: Attention, period: int) -> Tensor:
    """As in training. All are [heads, tokens, size] and rotated, and the queries belong to the last of the keys."""
    positions = torch.arange(keys.shape[1] - queries.shape[1], keys.shape[1])
    keys, values = (_by_block(part, shape, period) for part in (keys, values))
    scores = torch.einsum("hqd,hbkd->hqbk", queries * shape.scale, keys)
    return grouped_softmax(scores, positions) @ values[:, :, :-1].flatten(1, 2)


def attend_retrieved(
    queries: Tensor, keys: Tensor, values: Tensor, shape: Attention, segment: Segment, cache: BlockCache
) -> Tensor:
    """For a segment's tokens, which are not rotated yet."""
    period, positions, seen = cache.retrieval.period, torch.tensor(segment.positions), segment.seen_slots()
    stored, is_landmark = seen // period * whole_groups(period) + seen % period, positions % period == period - 1
    keys = _rotated(keys, cache, positions % period)
    cache.blocks.write(stored[positions], keys, values)
    if cache.retrieval.choice != "random":
        marked = seen[positions[is_landmark]] // period
        cache.marks.mT[:, marked // GROUP, marked % GROUP] = keys[:, is_landmark].to(cache.marks.dtype)
    keys, values = (_by_block(part, shape, period) for part in cache.blocks.read(stored))
    marks = cache.marks.mT.flatten(1, 2)[:, seen[::period] // period].float()
    marks = marks.repeat_interleave(shape.heads // shape.kv_heads, dim=0)

    chunks, mixed = positions // cache.retrieval.chunk, []
    for chunk in chunks.unique():
        own, at = queries[:, chunks == chunk] * shape.scale, positions[chunks == chunk]
        count = int(at[-1]) // period + 1
        distances, is_seen = _place(own, at, marks[:, :count], cache)
        scores = torch.einsum("hqbd,hbkd->hqbk", _rotated(own[:, :, None], cache, distances), keys[:, :count])
        mixed.append(grouped_softmax(scores, at, is_seen) @ values[:, :count, :-1].flatten(1, 2))
    return torch.cat(mixed, dim=1)


def _place(queries: Tensor, positions: Tensor, marks: Tensor, cache: BlockCache) -> tuple[Tensor, Tensor]:
    """For one chunk: each block's distance from each query, and whether it is seen. Both are [heads, queries, blocks].

    There are `top` + 1 places before the chunk. The `top` latest blocks are recent, and keep their distance while
    they are rated; all others are rated from the first place. Then the chosen ones line up in order, with one
    place left empty before those that are recent.
    """
    (period, top, chunk, choice), blocks = cache.retrieval, torch.arange(marks.shape[1])
    earlier = int(positions[0]) // chunk * chunk // period
    top = min(top, earlier)
    own, is_recent = (positions - (earlier - top - 1) * period)[:, None], blocks >= earlier - top
    distances = own - (blocks[:earlier] - (earlier - top - 1)).clamp(min=0) * period
    ratings = torch.einsum("hqbd,hbd->hqb", _rotated(queries[:, :, None], cache, distances), marks[:, :earlier])
    ratings = ratings.log_softmax(dim=-1)
    if earlier and choice in ("per-head", "per-token"):
        ratings = ratings.amax(dim=int(choice == "per-head"), keepdim=True).expand_as(ratings)
    is_seen = (blocks >= earlier).repeat(*queries.shape[:2], 1).scatter(2, ratings.topk(top).indices, True)
    return (own - (is_seen.cumsum(dim=2) - 1 + is_recent) * period).clamp(min=0) * is_seen, is_seen


def _rotated(x: Tensor, cache: BlockCache, distances: Tensor) -> Tensor:
    return Rotation(*(part[distances] for part in cache.distances)).apply(x)


def _by_block(x: Tensor, shape: Attention, period: int) -> Tensor:
    """From [key/value heads, tokens, size] to [heads, blocks, period, size]."""
    whole = F.pad(x, (0, 0, 0, -x.shape[1] % period)).unflatten(1, (-1, period))
    return whole.repeat_interleave(shape.heads // shape.kv_heads, dim=0)
