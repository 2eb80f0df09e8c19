"""Everything that makes one decoder differ from another, as data."""

from dataclasses import dataclass

from homespun.ops.layers import Nonlinearity
from homespun.ops.layout import Attention


@dataclass(frozen=True)
class Rotary:
    frequencies: tuple[float, ...]  # radians per position for each pair of channels, after any scaling
    gain: float = 1.0  # multiplies cosine and sine (YaRN)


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
    centred_norm: bool  # layer norm with a bias, in place of RMS norm
    rotary: Rotary | None  # None: positions are a learned table
    tied_head: bool
    biased: frozenset[str] = frozenset()  # which of qkv, out, up and down have a bias
    head_norms: bool = False  # each head's query and key are normed
    parallel: bool = False  # attention and feed-forward both read the layer's input

    @property
    def layers(self) -> int:
        return len(self.attention)
