"""Families that came out of Megatron, which keeps queries, keys and values in one matrix, head by head."""

from functools import partial
from typing import Literal

from pydantic import AliasChoices, Field, PositiveInt

from homespun.model.families.base import ActivationName, Family, RotaryFamily, nonlinearity
from homespun.model.naming import Names, head_by_head
from homespun.model.spec import LINEARS, Spec
from homespun.ops.layout import Attention

_TWO_NORMS = {"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}


def _linears(attention: str) -> dict[str, tuple[str, ...]]:
    return {
        "qkv": (f"{attention}.query_key_value",),
        "out": (f"{attention}.dense",),
        "up": ("mlp.dense_h_to_4h",),
        "down": ("mlp.dense_4h_to_h",),
    }


_bloom_names = partial(
    Names,
    root="transformer",
    embedding="word_embeddings",
    layers="h",
    linears=_linears("self_attention"),
    final_norm="ln_f",
    qkv_order=head_by_head,
)


class GptNeoX(RotaryFamily):
    intermediate_size: PositiveInt
    tie_word_embeddings: bool = False
    hidden_act: ActivationName = "gelu"
    layer_norm_eps: float = 1e-5
    rope_theta: float = Field(10000.0, validation_alias=AliasChoices("rotary_emb_base", "rope_theta"))
    rotary_pct: float = 0.25
    attention_bias: bool = True
    use_parallel_residual: bool = True

    def names(self) -> Names:
        return Names(
            root="gpt_neox",
            embedding="embed_in",
            layers="layers",
            norms=_TWO_NORMS,
            linears=_linears("attention"),
            final_norm="final_layer_norm",
            head="embed_out",
            qkv_order=head_by_head,
        )

    def spec(self) -> Spec:
        heads, size = self.num_attention_heads, self.hidden_size // self.num_attention_heads
        rotary = self.rope.rotary(size, self.max_position_embeddings, self.rope_theta, self.rotary_pct)
        return self.spec_with(
            width=self.hidden_size,
            inner_width=self.intermediate_size,
            context_length=self.rope.reach(self.max_position_embeddings),
            attention=(Attention(heads, heads, size, size**-0.5),) * self.num_hidden_layers,
            nonlinearity=nonlinearity(self.hidden_act),
            norm_eps=self.layer_norm_eps,
            rotary=(rotary,) * self.num_hidden_layers,
            biased=frozenset(LINEARS if self.attention_bias else ("up", "down")),
            parallel=self.use_parallel_residual,
        )


class Falcon(RotaryFamily):
    ffn_hidden_size: PositiveInt | None = None
    num_kv_heads: PositiveInt | None = None
    num_ln_in_parallel_attn: Literal[1, 2] | None = None
    new_decoder_architecture: bool = False
    multi_query: bool = True
    parallel_attn: bool = True
    bias: bool = False
    alibi: Literal[False] = False  # Falcon rounds its ALiBi to bf16, which makes it another function
    activation: ActivationName = "gelu"
    layer_norm_epsilon: float = 1e-5

    def names(self) -> Names:
        if not self.parallel_attn:
            return _bloom_names(norms=_TWO_NORMS)
        if self.new_decoder_architecture and self.num_ln_in_parallel_attn != 1:
            return _bloom_names(norms={"attention_norm": "ln_attn", "mlp_norm": "ln_mlp"})
        return _bloom_names(norms=dict.fromkeys(_TWO_NORMS, "input_layernorm"))

    def spec(self) -> Spec:
        heads, size = self.num_attention_heads, self.hidden_size // self.num_attention_heads
        kv_heads = (self.num_kv_heads or heads) if self.new_decoder_architecture else 1 if self.multi_query else heads
        return self.spec_with(
            width=self.hidden_size,
            inner_width=self.ffn_hidden_size or 4 * self.hidden_size,
            context_length=self.rope.reach(self.max_position_embeddings),
            attention=(Attention(heads, kv_heads, size, size**-0.5),) * self.num_hidden_layers,
            nonlinearity=nonlinearity(self.activation),
            norm_eps=self.layer_norm_epsilon,
            rotary=(self.rope.rotary(size, self.max_position_embeddings, self.rope_theta),) * self.num_hidden_layers,
            biased=frozenset(LINEARS * self.bias),
            parallel=self.parallel_attn,
        )


class Bloom(Family):
    hidden_size: PositiveInt = Field(validation_alias=AliasChoices("n_embed", "hidden_size"))
    n_layer: PositiveInt = Field(validation_alias=AliasChoices("num_hidden_layers", "n_layer"))
    n_head: PositiveInt = Field(validation_alias=AliasChoices("num_attention_heads", "n_head"))
    seq_length: PositiveInt = 2048  # what it was trained on
    layer_norm_epsilon: float = 1e-5
    apply_residual_connection_post_layernorm: Literal[False] = False

    def names(self) -> Names:
        return _bloom_names(norms=_TWO_NORMS, embedding_norm="word_embeddings_layernorm")

    def spec(self) -> Spec:
        heads, size = self.n_head, self.hidden_size // self.n_head
        whole = 2 ** (heads.bit_length() - 1)  # heads beyond a power of two take slopes between the others'
        steps = [*range(1, whole + 1), *(extra + 0.5 for extra in range(heads - whole))]
        slopes = tuple(2 ** (-8 * step / whole) for step in steps)
        return self.spec_with(
            width=self.hidden_size,
            inner_width=4 * self.hidden_size,
            context_length=self.seq_length,
            attention=(Attention(heads, heads, size, size**-0.5, slopes=slopes),) * self.n_layer,
            nonlinearity=nonlinearity("gelu_new"),
            norm_eps=self.layer_norm_epsilon,
            embedding_norm=True,
            biased=frozenset(LINEARS),
        )
