"""The one decoder. A `Spec` says which family it is; `Ops` does all of its arithmetic."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from homespun.model.batch import Batch
from homespun.model.recompute import recomputed
from homespun.model.spec import LINEARS, Rotary, Spec
from homespun.ops.landmarks import AnyCache
from homespun.ops.layers import Head, Linear, Norm, TokenTable
from homespun.ops.layout import Attention, Layout, Rotation
from homespun.ops.reference import Ops

Layers = list[AnyCache]


class Layer(nn.Module):
    """Attention, then a feed-forward block. The loader attaches the parts."""

    attention_norm: Norm
    qkv: Linear  # outputs: every query head, then every key head, then every value head
    query_norm: Norm
    key_norm: Norm
    out: Linear
    mlp_norm: Norm
    up: Linear  # outputs: the gate, if there is one, then the value
    down: Linear
    out_norm: Norm
    down_norm: Norm

    def __init__(self, spec: Spec, shape: Attention) -> None:
        super().__init__()
        self.spec = spec
        self.shape = shape

    def forward(
        self,
        x: Tensor,
        ops: Ops,
        layout: Layout,
        rotation: Rotation | None,
        cache: AnyCache | None = None,
        rows: Tensor | None = None,
        unread: bool = False,
    ) -> tuple[Tensor, AnyCache | None]:
        """With `rows`, the other tokens only lend their keys and values, and get no output. See `Ops` for `unread`."""
        qkv = ops.project(x, self.qkv, first=self.attention_norm)
        if self.spec.head_norms:
            qkv = ops.norm_heads(qkv, self.shape, self.query_norm, self.key_norm)
        mixed, cache = ops.attend(qkv, self.shape, layout, rotation, cache)
        if rows is not None:
            x, mixed = ops.select(x, rows), ops.select(mixed, rows)
        if self.spec.output_norms:
            x = ops.norm(ops.project(mixed, self.out), self.out_norm, onto=x)
            inner = ops.project(x, self.up, first=self.mlp_norm)
            return ops.norm(ops.project(inner, self.down, first=self.spec.nonlinearity), self.down_norm, onto=x), cache
        attended = ops.project(mixed, self.out, onto=x)
        inner = ops.project(x if self.spec.parallel else attended, self.up, first=self.mlp_norm)
        return ops.project(inner, self.down, first=self.spec.nonlinearity, onto=attended, unread=unread), cache


class Decoder(nn.Module):
    """From embedded tokens to hidden states; `head` turns those into logits."""

    embedding: TokenTable  # the head's own, if they are tied
    position_embedding: nn.Parameter  # [offset and context length, width], where positions are learned
    embedding_norm: Norm
    final_norm: Norm
    head: Head

    def __init__(self, spec: Spec, ops: Ops) -> None:
        super().__init__()
        self.spec = spec
        self.ops = ops
        self.layers = nn.ModuleList(Layer(spec, shape) for shape in spec.attention)
        self._rotaries = list(dict.fromkeys(spec.rotary))
        self.frequencies = nn.Buffer(torch.tensor([rotary.frequencies for rotary in self._rotaries]))

    def forward(
        self, x: Tensor, batch: Batch, cache: Layers | None = None, recompute: float = 0
    ) -> tuple[Tensor, Layers | None]:
        """The final hidden state of each scored row, [scored, width], and the cache with the batch added.

        `recompute` is the share of layers that keep only their input, and are redone in the backward pass.
        """
        x, rotations = self.enter(x, batch.layout.positions)
        x, cache = self.run_layers(x, self.ops, batch.layout, rotations, cache, batch.scored.to(x.device), recompute)
        return self.ops.norm(x, self.final_norm), cache

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(hidden) if len(hidden) else hidden.new_empty(0, self.head.vocabulary)

    def enter(self, x: Tensor, positions: Tensor) -> tuple[Tensor, dict[Rotary, Rotation]]:
        """The first layer's input, and what else the positions decide."""
        positions = positions.to(x.device)
        if self.spec.positions:
            x = x + self.embed_positions(positions)
        if self.spec.embedding_norm:
            x = self.ops.norm(x, self.embedding_norm)
        return x, self.rotations(positions)

    def rotations(self, positions: Tensor) -> dict[Rotary, Rotation]:
        rotaries = zip(self._rotaries, self.frequencies.to(positions.device), strict=True)
        return {rotary: _rotation(rotary, frequencies, positions) for rotary, frequencies in rotaries}

    def run_layers(
        self, x: Tensor, ops: Ops, layout: Layout, rotations: dict[Rotary, Rotation], cache: Layers | None,
        scored: Tensor | None = None, recompute: float = 0,
    ) -> tuple[Tensor, Layers | None]:  # fmt: skip
        spec, updated = self.spec, []
        for index, layer in enumerate(self.layers):
            rows = scored if index == spec.layers - 1 else None
            rotation = rotations[spec.rotary[index]] if rotations else None
            arguments = (ops, layout, rotation, cache[index] if cache else None, rows)
            if index < recompute * spec.layers:
                x = recomputed(partial(_output, layer, arguments), x)
                continue
            x, layer_cache = layer(x, *arguments)
            updated.append(layer_cache)
        return x, updated if cache else None

    def embed_positions(self, positions: Tensor) -> Tensor:
        positions = positions + self.spec.position_offset
        if self.spec.positions == "learned":
            return nn.functional.embedding(positions, self.position_embedding)
        half = self.spec.width // 2
        frequencies = torch.exp(torch.arange(half, device=positions.device) * -(math.log(10000) / (half - 1)))
        angles = torch.outer(positions.float(), frequencies)
        return torch.cat([angles.sin(), angles.cos()], dim=1)

    def linears(self) -> Iterator[tuple[int, str, Linear]]:
        """Every linear layer, with its layer's index and its name in `LINEARS`."""
        for index, layer in enumerate(self.layers):
            for name in LINEARS:
                yield index, name, cast(Linear, getattr(layer, name))


def _output(layer: nn.Module, arguments: tuple[Any, ...], x: Tensor, unread: bool) -> Tensor:
    return layer(x, *arguments, unread)[0]


def _rotation(rotary: Rotary, frequencies: Tensor, positions: Tensor) -> Rotation:
    angles = torch.outer(positions.float(), frequencies)
    return Rotation(angles.cos() * rotary.gain, angles.sin() * rotary.gain)
