"""GPT-2 and EleutherAI's first two successors to it."""

from functools import partial
from typing import Literal

from pydantic import PositiveInt

from homespun.model.families.base import ActivationName, Family, nonlinearity
from homespun.model.naming import Names, unpaired
from homespun.model.rotary import RopeConfig
from homespun.model.spec import LINEARS, Spec
from homespun.ops.layout import Attention

_names = partial(
    Names,
    root="transformer",
    embedding="wte",
    positions="wpe",
    layers="h",
    norms={"attention_norm": "ln_1", "mlp_norm": "ln_2"},
    final_norm="ln_f",
)


class _Gpt(Family):
    activation_function: ActivationName = "gelu_new"
    layer_norm_epsilon: float = 1e-5

    def shared_spec(self, width: int, inner_width: int | None) -> partial[Spec]:
        return partial(
            self.spec_with,
            width=width,
            inner_width=inner_width or 4 * width,
            nonlinearity=nonlinearity(self.activation_function),
            norm_eps=self.layer_norm_epsilon,
        )


class _ShortKeys(_Gpt):
    n_embd: PositiveInt
    n_layer: PositiveInt
    n_head: PositiveInt
    n_inner: PositiveInt | None = None


class Gpt2(_ShortKeys):
    n_positions: PositiveInt = 1024
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False

    def names(self) -> Names:
        linears = {
            "qkv": ("attn.c_attn",),
            "out": ("attn.c_proj",),
            "up": ("mlp.c_fc",),
            "down": ("mlp.c_proj",),
        }
        return _names(linears=linears, transposed=True)

    def spec(self) -> Spec:
        size = self.n_embd // self.n_head
        scale = size**-0.5 if self.scale_attn_weights else 1.0
        return self.shared_spec(self.n_embd, self.n_inner)(
            context_length=self.n_positions,
            attention=tuple(
                Attention(self.n_head, self.n_head, size, scale / (1 + layer * self.scale_attn_by_inverse_layer_idx))
                for layer in range(self.n_layer)
            ),
            positions="learned",
            biased=frozenset(LINEARS),
        )


class GptNeo(_Gpt):
    hidden_size: PositiveInt
    num_heads: PositiveInt
    intermediate_size: PositiveInt | None = None
    max_position_embeddings: PositiveInt = 2048
    attention_types: list[tuple[list[Literal["global", "local"]], PositiveInt]]  # patterns, and their repeats
    window_size: PositiveInt = 256

    def names(self) -> Names:
        qkv = ("attn.attention.q_proj", "attn.attention.k_proj", "attn.attention.v_proj")
        return _names(
            linears={
                "qkv": qkv,
                "out": ("attn.attention.out_proj",),
                "up": ("mlp.c_fc",),
                "down": ("mlp.c_proj",),
            }
        )

    def spec(self) -> Spec:
        heads, kinds = (
            self.num_heads,
            [kind for pattern, repeats in self.attention_types for kind in pattern * repeats],
        )
        return self.shared_spec(self.hidden_size, self.intermediate_size)(
            context_length=self.max_position_embeddings,
            attention=tuple(
                Attention(
                    heads,
                    heads,
                    self.hidden_size // heads,
                    1.0,
                    self.window_size if kind == "local" else None,
                )
                for kind in kinds
            ),
            positions="learned",
            biased=frozenset({"out", "up", "down"}),
        )


class GptJ(_ShortKeys):
    n_positions: PositiveInt = 2048
    rotary_dim: PositiveInt = 64
    tie_word_embeddings: bool = False

    def names(self) -> Names:
        qkv = ("attn.q_proj", "attn.k_proj", "attn.v_proj")
        return _names(
            norms={"attention_norm": "ln_1", "mlp_norm": "ln_1"},
            linears={"qkv": qkv, "out": ("attn.out_proj",), "up": ("mlp.fc_in",), "down": ("mlp.fc_out",)},
            qkv_order=partial(unpaired, rotated=self.rotary_dim),
        )

    def spec(self) -> Spec:
        size = self.n_embd // self.n_head
        return self.shared_spec(self.n_embd, self.n_inner)(
            context_length=self.n_positions,
            attention=(Attention(self.n_head, self.n_head, size, size**-0.5),) * self.n_layer,
            rotary=(RopeConfig().rotary(self.rotary_dim, self.n_positions, 10000.0),) * self.n_layer,
            biased=frozenset({"up", "down", "head"}),
            parallel=True,
        )
