"""Where a family's checkpoints, and adapters for them, keep each part of the decoder."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from homespun.model.spec import Spec
from homespun.ops.layout import Attention


class Part(NamedTuple):
    """One of the checkpoint's linear modules, which is outputs start:stop of a decoder's linear layer."""

    module: str
    start: int
    stop: int
    order: Tensor | None = None  # the checkpoint's row for each of those outputs

    def to_ours(self, rows: Tensor) -> Tensor:
        return rows if self.order is None else rows[self.order]

    def to_theirs(self, rows: Tensor) -> Tensor:
        return rows if self.order is None else rows[self.order.argsort()]


def head_by_head(shape: Attention) -> Tensor:
    """The order of a fused matrix that holds each group's queries, key and value before the next group's."""
    rows = torch.arange((shape.heads + 2 * shape.kv_heads) * shape.head_size).view(shape.kv_heads, -1, shape.head_size)
    return torch.cat([rows[:, :-2].flatten(), rows[:, -2].flatten(), rows[:, -1].flatten()])


def unpaired(shape: Attention, rotated: int) -> Tensor:
    """The order of queries, keys and values whose rotary pairs are neighbours, where ours lie half a turn apart."""
    rows = torch.arange((shape.heads + 2 * shape.kv_heads) * shape.head_size).view(-1, shape.head_size)
    turning = rows[: -shape.kv_heads, :rotated]
    turning.copy_(torch.cat([turning[:, 0::2], turning[:, 1::2]], dim=1))
    return rows.flatten()


@dataclass(frozen=True)
class Names:
    """Module names as Transformers has them. All but `head` are within `root`."""

    root: str
    embedding: str
    layers: str
    norms: dict[str, str]  # within a layer, by our name for each; two may be the same
    linears: Mapping[str, tuple[str, ...]]  # several modules are stacked in this order
    final_norm: str
    head: str = "lm_head"
    positions: str = ""
    embedding_norm: str = ""
    transposed: bool = False  # matrices are stored [inputs, outputs]
    qkv_order: Callable[[Attention], Tensor] | None = None

    def in_root(self, name: str) -> str:
        return f"{self.root}.{name}"

    def in_layer(self, layer: int, name: str) -> str:
        return self.in_root(f"{self.layers}.{layer}.{name}")

    def parts(self, spec: Spec, layer: int, linear: str) -> list[Part]:
        modules, widths = self.linears[linear], spec.output_widths(layer, linear)
        if len(modules) == 1:
            widths = [sum(widths)]
        order = self.qkv_order(spec.attention[layer]) if linear == "qkv" and self.qkv_order else None
        parts, start = [], 0
        for module, width in zip(modules, widths, strict=True):
            rows = None if order is None else order[start : start + width] - start
            parts.append(Part(self.in_layer(layer, module), start, start + width, rows))
            start += width
        return parts
