"""Every op in plain PyTorch: the portable path, and the definition that tuned kernels are tested against."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from homespun.ops.landmarks import AnyCache, BlockCache, attend_in_groups, attend_retrieved
from homespun.ops.layers import Head, Linear, Nonlinearity, Norm
from homespun.ops.layout import Attention, LayerCache, Layout, Rotation

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
}
SCORED_AT_ONCE = 128  # tokens whose logits exist at one time


class Ops:
    """Tensors are fp32 and hold one token a row. A subclass overrides what it can do faster."""

    def norm(self, x: Tensor, norm: Norm, onto: Tensor | None = None) -> Tensor:
        if norm.centred:
            y = F.layer_norm(x, x.shape[-1:], norm.weight, norm.bias, norm.eps)
        else:
            y = F.rms_norm(x, x.shape[-1:], norm.weight, norm.eps)
        return y if onto is None else onto + y

    def norm_heads(self, qkv: Tensor, shape: Attention, query_norm: Norm, key_norm: Norm) -> Tensor:
        by_head = qkv.unflatten(1, (-1, shape.head_size))
        queries, keys, values = by_head.split([shape.heads, shape.kv_heads, shape.kv_heads], dim=1)
        return torch.cat([self.norm(queries, query_norm), self.norm(keys, key_norm), values], dim=1).flatten(1)

    def select(self, x: Tensor, rows: Tensor) -> Tensor:
        return x[rows]

    def activate(self, x: Tensor, nonlinearity: Nonlinearity) -> Tensor:
        function = ACTIVATIONS[nonlinearity.function]
        if not nonlinearity.gated:
            return function(x)
        gate, value = x.chunk(2, dim=-1)
        return function(gate) * value

    def project(
        self, x: Tensor, linear: Linear, first: Norm | Nonlinearity | None = None, onto: Tensor | None = None,
        unread: bool = False,
    ) -> Tensor:  # fmt: skip
        """`onto + linear(first(x))`. As one op, it need not keep `first(x)` for the backward pass.

        If it is `unread`, only gradients are wanted, and its values may be anything.
        """
        return self.project_masked(x, linear, first, onto, linear.lora.draw_mask(len(x)) if linear.lora else None)

    def project_masked(
        self, x: Tensor, linear: Linear, first: Norm | Nonlinearity | None, onto: Tensor | None, mask: Tensor | None
    ) -> Tensor:
        if isinstance(first, Norm):
            x = self.norm(x, first)
        elif first is not None:
            x = self.activate(x, first)
        y = self.multiply(x, linear, mask)
        if linear.bias is not None:
            y = y + linear.bias
        return y if onto is None else onto + y

    def multiply(self, x: Tensor, linear: Linear, mask: Tensor | None) -> Tensor:
        y = linear.weight(x)
        return y if linear.lora is None else y + linear.lora(x, mask)

    def attend(
        self,
        qkv: Tensor,
        shape: Attention,
        layout: Layout,
        rotation: Rotation | None,
        cache: AnyCache | None,
    ) -> tuple[Tensor, AnyCache | None]:
        """Causal attention within each segment. `qkv` is [tokens, (heads + 2 kv_heads) * head_size]."""
        queries, keys, values = split_heads(qkv, shape, None if isinstance(cache, BlockCache) else rotation)
        if isinstance(cache, LayerCache):
            cache.write(layout.slots, keys, values)
        mixed = []
        for segment in layout.segments:
            rows, seen = slice(segment.start, segment.stop), segment.seen_slots()
            if isinstance(cache, BlockCache):
                mixed.append(attend_retrieved(queries[:, rows], keys[:, rows], values[:, rows], shape, segment, cache))
                continue
            its_keys, its_values = cache.read(seen) if cache else (keys[:, seen], values[:, seen])
            own = queries[:, rows], its_keys, its_values, shape
            mixed.append(attend_in_groups(*own, layout.period) if layout.period else _attend_segment(*own))
        return torch.cat(mixed, dim=1).transpose(0, 1).flatten(1), cache

    def score(self, hidden: Tensor, head: Head, targets: Tensor) -> Tensor:
        """The targets' summed cross-entropy. Logits are made a tile at a time and never kept."""
        tiles = zip(hidden.split(SCORED_AT_ONCE), targets.split(SCORED_AT_ONCE), strict=True)
        return torch.stack([checkpoint(summed_loss, head, *tile, use_reentrant=False) for tile in tiles]).sum()


def summed_loss(head: Head, hidden: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(head(hidden), targets, reduction="sum")


def split_heads(qkv: Tensor, shape: Attention, rotation: Rotation | None) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values, each [heads, tokens, head size]."""
    by_head = qkv.unflatten(1, (-1, shape.head_size)).transpose(0, 1)
    queries, keys, values = by_head.split([shape.heads, shape.kv_heads, shape.kv_heads])
    return (queries, keys, values) if rotation is None else (rotation.apply(queries), rotation.apply(keys), values)


def _attend_segment(queries: Tensor, keys: Tensor, values: Tensor, shape: Attention) -> Tensor:
    """The queries belong to the last of the keys."""
    positions = torch.arange(keys.shape[1])
    distance = positions[len(positions) - queries.shape[1] :, None] - positions
    mask = (distance >= 0) & (distance < (shape.window or len(positions)))
    if shape.slopes:
        mask = (-torch.tensor(shape.slopes)[:, None, None] * distance).masked_fill(~mask, -torch.inf)
    return F.scaled_dot_product_attention(
        queries[None], keys[None], values[None], attn_mask=mask, scale=shape.scale, enable_gqa=True
    )[0]
