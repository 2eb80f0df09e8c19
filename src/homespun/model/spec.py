"""Everything that makes one decoder differ from another, as data."""

from dataclasses import dataclass
from typing import Literal

from homespun.ops.layers import Nonlinearity
from homespun.ops.layout import Attention

LINEARS = ("qkv", "out", "up", "down")


@dataclass(frozen=True)
class Rotary:
    frequencies: tuple[float, ...]  # radians per position for each pair of channels, after any scaling
    base: float  # of the frequencies before that
    gain: float = 1.0  # multiplies cosine and sine


@dataclass(frozen=True)
class Spec:
    family: str  # the config's model_type
    vocabulary: int
    width: int
    inner_width: int  # of the feed-forward block, after any gate
    context_length: int
    attention: tuple[Attention, ...]  # one for each layer
    nonlinearity: Nonlinearity
    norm_eps: float
    tied_head: bool
    centred_norm: bool = True  # layer norm with a bias, in place of RMS norm
    norm_offset: float = 0.0  # added to the stored weight of every norm
    rotary: tuple[Rotary, ...] = ()  # one for each layer, or none
    positions: Literal["learned", "sinusoid"] | None = None  # added to the embeddings
    position_offset: int = 0
    embedding_scale: float = 1.0
    embedding_norm: bool = False
    biased: frozenset[str] = frozenset()  # which of the LINEARS, and the head, have a bias
    head_norms: bool = False  # each head's query and key are normed
    output_norms: bool = False  # so is what attention and feed-forward give
    parallel: bool = False  # attention and feed-forward both read the layer's input

    @property
    def layers(self) -> int:
        return len(self.attention)

    def norm_widths(self, layer: int) -> dict[str, int]:
        """The norms that a layer has."""
        widths = {"attention_norm": self.width, "mlp_norm": self.width}
        if self.head_norms:
            widths |= dict.fromkeys(("query_norm", "key_norm"), self.attention[layer].head_size)
        if self.output_norms:
            widths |= dict.fromkeys(("out_norm", "down_norm"), self.width)
        return widths

    def input_width(self, layer: int, linear: str) -> int:
        shape = self.attention[layer]
        return {"out": shape.heads * shape.head_size, "down": self.inner_width}.get(linear, self.width)

    def output_widths(self, layer: int, linear: str) -> list[int]:
        """Of the projections that one of a layer's linears stands for."""
        shape = self.attention[layer]
        if linear == "qkv":
            return [count * shape.head_size for count in (shape.heads, shape.kv_heads, shape.kv_heads)]
        return [self.inner_width] * (1 + self.nonlinearity.gated) if linear == "up" else [self.width]
