"""Families that came out of fairseq, which starts counting positions at 2."""

from dataclasses import replace
from typing import Literal, Self

from pydantic import AliasChoices, Field, PositiveInt, model_validator

from homespun.model.families.base import ActivationName, Family, nonlinearity
from homespun.model.naming import Names
from homespun.model.spec import LINEARS, Spec
from homespun.ops.layout import Attention


class Xglm(Family):
    width: PositiveInt = Field(validation_alias=AliasChoices("d_model", "hidden_size"))
    layers: PositiveInt = Field(validation_alias=AliasChoices("num_layers", "num_hidden_layers"))
    heads: PositiveInt = Field(validation_alias=AliasChoices("attention_heads", "num_attention_heads"))
    ffn_dim: PositiveInt
    max_position_embeddings: PositiveInt = 2048
    activation_function: ActivationName = "gelu"
    scale_embedding: bool = True

    def names(self) -> Names:
        return Names(
            root="model",
            embedding="embed_tokens",
            layers="layers",
            norms={"attention_norm": "self_attn_layer_norm", "mlp_norm": "final_layer_norm"},
            linears={
                "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
                "out": ("self_attn.out_proj",),
                "up": ("fc1",),
                "down": ("fc2",),
            },
            final_norm="layer_norm",
        )

    def spec(self) -> Spec:
        size = self.width // self.heads
        return self.spec_with(
            width=self.width,
            inner_width=self.ffn_dim,
            context_length=self.max_position_embeddings,
            attention=(Attention(self.heads, self.heads, size, size**-0.5),) * self.layers,
            nonlinearity=nonlinearity(self.activation_function),
            norm_eps=1e-5,
            positions="sinusoid",
            position_offset=2,
            embedding_scale=self.width**0.5 if self.scale_embedding else 1.0,
            biased=frozenset(LINEARS),
        )


class Opt(Xglm):
    activation_function: ActivationName = "relu"
    enable_bias: bool = True
    word_embed_proj_dim: PositiveInt | None = None
    do_layer_norm_before: Literal[True] = True
    layer_norm_elementwise_affine: Literal[True] = True
    no_final_norm: Literal[False] = Field(False, validation_alias="_remove_final_layer_norm")

    @model_validator(mode="after")
    def _embeddings_are_full_width(self) -> Self:
        if self.word_embed_proj_dim not in (None, self.width):
            raise ValueError("word_embed_proj_dim differs from hidden_size")
        return self

    def names(self) -> Names:
        return replace(
            super().names(),
            embedding="decoder.embed_tokens",
            positions="decoder.embed_positions",
            layers="decoder.layers",
            final_norm="decoder.final_layer_norm",
        )

    def spec(self) -> Spec:
        biased = frozenset(LINEARS * self.enable_bias)
        return replace(super().spec(), positions="learned", embedding_scale=1.0, biased=biased)
