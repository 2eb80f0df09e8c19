"""Launches the attention kernels, forward and backward."""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from homespun.ops.gpu import attention_kernels as kernels
from homespun.ops.layout import Attention, LayerCache, Layout, Placed, Rotation

TILE_BYTES = 2**14  # of keys or queries, so that a few tiles fit in the shared memory of any card
BUSY_PROGRAMS, MOST_PARTS = 512, 8  # with fewer programs, each query's keys are split among several
ROTATED_AT_ONCE = 16  # heads


def _padded(size: int) -> int:
    return max(16, 1 << (size - 1).bit_length())


def fits(shape: Attention, period: int, dtype: torch.dtype) -> bool:
    """Whether a whole block of keys makes a tile."""
    return _padded(period) * _padded(shape.head_size) * dtype.itemsize <= TILE_BYTES


@cache
def _slopes(shape: Attention, device: torch.device) -> Tensor | None:
    return torch.tensor(shape.slopes, device=device) if shape.slopes else None


class _Launch(NamedTuple):
    """What all passes have in common."""

    shape: Attention
    segments: Placed
    rotation: Rotation | None
    period: int

    @property
    def head(self) -> dict[str, int]:
        return {"SIZE": self.shape.head_size, "PADDED": _padded(self.shape.head_size)}

    def tiles(self, dtype: torch.dtype) -> dict[str, int]:
        rows = min(64, TILE_BYTES // (self.head["PADDED"] * dtype.itemsize))
        tile = {"QUERIES": min(rows, _padded(self.segments.most_queries)), "KEYS": _padded(self.period or rows)}
        return tile | self.head | {"PERIOD": self.period, "num_stages": 2}

    def rules(self) -> tuple[Any, ...]:
        shape, table = self.shape, self.segments.table
        window = (not self.period and shape.window) or 2**30
        return table, _slopes(shape, table.device), shape.scale, window, shape.heads // shape.kv_heads

    def rotated(self, qkv: Tensor, dtype: torch.dtype, sign: int, stored: tuple[Tensor, ...] = ()) -> Tensor:
        """Keys and values also go to their slots in `stored`."""
        shape, turned, (cos, sin) = self.shape, qkv.new_empty(qkv.shape, dtype=dtype), self.rotation or (None, None)
        cached = (*stored, self.segments.slots, stored[0].stride(0)) if stored else (None, None, None, 0)
        kernels.rotate[len(qkv), -(-(shape.heads + 2 * shape.kv_heads) // ROTATED_AT_ONCE)](
            qkv, turned, cos, sin, *cached, shape.heads, shape.kv_heads,
            HALF=0 if cos is None else cos.shape[1], SIGN=sign, AT_ONCE=ROTATED_AT_ONCE, **self.head,
        )  # fmt: skip
        return turned

    def split(self, qkv: Tensor) -> tuple[tuple[Tensor, ...], tuple[int, int]]:
        """Queries, keys and values, and their strides from head to head and from token to token."""
        widths = [heads * self.shape.head_size for heads in (self.shape.heads, *[self.shape.kv_heads] * 2)]
        return qkv.split_with_sizes(widths, dim=1), (self.shape.head_size, qkv.shape[1])


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, launch: _Launch, cache: LayerCache | None) -> Tensor:
        tokens, (heads, kv_heads, size), segments = len(qkv), launch.shape[:3], len(launch.segments.table)
        stored = tuple(part.view(kv_heads, -1, size) for part in (cache.keys.mT, cache.values)) if cache else ()
        qkv = launch.rotated(qkv.contiguous(), stored[0].dtype if stored else qkv.dtype, 1, stored)
        (queries, *own), strides = launch.split(qkv)
        sizes = launch.tiles(qkv.dtype)
        tiles = -(-launch.segments.most_queries // sizes["QUERIES"])
        parts = MOST_PARTS if cache and tiles == 1 and segments * heads < BUSY_PROGRAMS else 1
        mixed = qkv.new_empty(tokens, heads * size)
        log_totals = qkv.new_empty(parts, tokens, heads, dtype=torch.float32)
        partial = mixed if parts == 1 else log_totals.new_empty(parts, *mixed.shape)
        kernels.visit_keys[heads, segments, tiles * parts](
            queries, *(stored or own), strides, stored[0].stride()[:2] if stored else strides, *launch.rules(), tokens,
            partial, log_totals, None, None, None, PARTS=parts, **sizes,
        )  # fmt: skip
        if parts > 1:
            kernels.join_parts[(tokens * heads,)](partial, log_totals, mixed, PARTS=parts, **launch.head)
        ctx.launch = launch
        ctx.save_for_backward(qkv, mixed, log_totals)
        return mixed

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (qkv, mixed, log_totals), launch = ctx.saved_tensors, ctx.launch
        d_qkv, segments, sizes = torch.zeros_like(qkv, dtype=torch.float32), launch.segments, launch.tiles(qkv.dtype)
        (parts, strides), ((d_queries, *d_others), _) = launch.split(qkv), launch.split(d_qkv)
        given = log_totals, dy.contiguous(), torch.empty_like(log_totals)
        grid = launch.shape.heads, len(segments.table)
        kernels.visit_keys[*grid, -(-segments.most_queries // sizes["QUERIES"])](
            *parts, strides, strides, *launch.rules(), len(qkv), mixed, *given, d_queries, PARTS=1, **sizes
        )
        sizes["QUERIES"] = min(sizes["QUERIES"], 32)  # it holds two sums, and would run out of registers
        kernels.visit_queries[*grid, -(-segments.most_keys // (launch.period or sizes["KEYS"]))](
            *parts, strides, *launch.rules(), *given, *d_others, **sizes
        )
        return launch.rotated(d_qkv, qkv.dtype, -1), None, None


def attend(
    qkv: Tensor, shape: Attention, layout: Layout, rotation: Rotation | None, cache: LayerCache | None
) -> Tensor:
    return _Attend.apply(qkv, _Launch(shape, layout.on(qkv.device), rotation, layout.period), cache)
