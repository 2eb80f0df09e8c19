"""Cuts a decoder into shards that each have some of the heads, of the feed-forward block and of the vocabulary.

A shard is a narrower decoder. Its `out` and `down` give only a part of each sum, and the shards add those up.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from homespun.model.build import build_head
from homespun.model.decoder import Decoder
from homespun.model.sources import StreamedWeight
from homespun.model.spec import Spec
from homespun.ops.layers import Head, Linear, LowRank, Norm, TokenTable, frozen
from homespun.ops.layout import Attention

PARTIAL = ("out", "down")


def suitable_counts(spec: Spec) -> list[int]:
    """Where there are more shards than key/value heads, several have a copy of the same one."""
    return [
        count
        for count in range(1, spec.attention[0].heads + 1)
        if spec.inner_width % count == 0
        and all(
            one.heads % count == 0 and not (one.kv_heads % count and count % one.kv_heads) for one in spec.attention
        )
    ]


@dataclass(frozen=True)
class Shard:
    whole: Spec
    rank: int
    count: int

    @property
    def spec(self) -> Spec:
        whole, attention = self.whole, tuple(map(self._attention, self.whole.attention))
        vocabulary = self.tokens(whole.vocabulary)
        return replace(
            whole, attention=attention, inner_width=whole.inner_width // self.count, vocabulary=len(vocabulary)
        )

    def tokens(self, vocabulary: int) -> range:
        """The last shard's may reach beyond it."""
        size = -(-vocabulary // (self.count * Head.ROW_MULTIPLE)) * Head.ROW_MULTIPLE
        return range(self.rank * size, (self.rank + 1) * size)

    def of(self, whole: Decoder, decoder: Decoder) -> Decoder:
        """Fills a decoder of `self.spec`, all but its head. No matrix is read yet."""
        everything = whole.named_modules(remove_duplicate=False)
        for name, norm in [(name, module) for name, module in everything if isinstance(module, Norm)]:
            decoder.set_submodule(name, norm)
        if self.whole.positions == "learned":
            decoder.position_embedding = whole.position_embedding
        for layer, name, linear in whole.linears():
            assert isinstance(linear.weight, StreamedWeight)
            outputs, inputs = self._part(layer, name)
            bias = None if linear.bias is None else linear.bias[outputs] * (name not in PARTIAL or self.rank == 0)
            own = Linear(linear.weight.part(outputs, inputs), bias)
            own.is_partial = name in PARTIAL
            setattr(decoder.layers[layer], name, own)
        return decoder.eval()

    def rows_of(self, table: Tensor, vocabulary: int) -> Tensor:
        tokens = self.tokens(vocabulary)
        rows = table.detach()[tokens.start : tokens.stop]
        return torch.cat([rows, rows.new_zeros(len(tokens) - len(rows), *rows.shape[1:])])

    def head(self, whole: Head) -> tuple[Tensor, Tensor | None]:
        """Its rows of the head's table and of its bias."""
        bias = None if whole.bias is None else self.rows_of(whole.bias, whole.vocabulary)
        return self.rows_of(whole.table.matrix, whole.vocabulary), bias

    def loras(self, whole: Decoder) -> list[LowRank | None]:
        """For each linear layer in turn."""
        return [linear.lora and self._lora(linear.lora, *self._part(*site)) for *site, linear in whole.linears()]  # type: ignore[arg-type]

    def changed_rows(self, head: Head) -> tuple[Tensor, Tensor] | None:
        table, tokens = head.table, self.tokens(head.vocabulary)
        if table.change is None:
            return None
        is_own = (tokens.start <= table.changed) & (table.changed < tokens.stop)
        return (table.changed[is_own] - tokens.start, table.change.detach()[is_own]) if is_own.any() else None

    def _attention(self, shape: Attention) -> Attention:
        heads = shape.heads // self.count
        slopes = shape.slopes[self.rank * heads : (self.rank + 1) * heads]
        return shape._replace(heads=heads, kv_heads=max(1, shape.kv_heads // self.count), slopes=slopes)

    def _part(self, layer: int, linear: str) -> tuple[Tensor, slice]:
        """Its outputs of a linear layer, ascending, and its inputs."""
        widths, size = self.whole.output_widths(layer, linear), self.whole.attention[layer].head_size
        if linear in PARTIAL:
            inputs = self.whole.input_width(layer, linear) // self.count
            return torch.arange(widths[0]), slice(self.rank * inputs, (self.rank + 1) * inputs)
        unit, outputs = size if linear == "qkv" else 1, []
        for projection in torch.arange(sum(widths)).split(widths):
            units = projection.view(-1, unit)
            outputs.append(units[self.rank * len(units) // self.count :][: max(1, len(units) // self.count)].flatten())
        return torch.cat(outputs), slice(None)

    @staticmethod
    def _lora(lora: LowRank, outputs: Tensor, inputs: slice) -> LowRank:
        spans = tuple((int((outputs < start).sum()), int((outputs < stop).sum())) for start, stop in lora.spans)
        return LowRank(lora.down.detach()[inputs].clone(), lora.up.detach()[outputs], spans, lora.scale).eval()


def head_of(rows: Tensor, bias: Tensor | None) -> Head:
    return build_head(TokenTable(frozen(rows)), len(rows), bias)
