"""Llama and its relatives: RMS norms, rotary positions and a gated feed-forward block."""

from dataclasses import replace
from typing import ClassVar, Literal

from pydantic import AliasChoices, Field, PositiveInt

from homespun.model.families.base import ActivationName, RotaryFamily, nonlinearity
from homespun.model.naming import Names
from homespun.model.rotary import RopeConfig
from homespun.model.spec import Rotary, Spec
from homespun.ops.layout import Attention

LayerType = Literal["full_attention", "sliding_attention"]


class Llama(RotaryFamily):
    head_norms: ClassVar[bool] = False
    intermediate_size: PositiveInt
    tie_word_embeddings: bool = False
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    hidden_act: ActivationName = "silu"
    rms_norm_eps: float = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    rope_interleaved: Literal[False] = False

    def names(self) -> Names:
        return Names(
            root="model",
            embedding="embed_tokens",
            layers="layers",
            norms={
                "attention_norm": "input_layernorm",
                "mlp_norm": "post_attention_layernorm",
                "query_norm": "self_attn.q_norm",
                "key_norm": "self_attn.k_norm",
            },
            linears={
                "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
                "out": ("self_attn.o_proj",),
                "up": ("mlp.gate_proj", "mlp.up_proj"),
                "down": ("mlp.down_proj",),
            },
            final_norm="norm",
        )

    def window(self, layer: int) -> int | None:
        return None

    def rotary(self, layer: int, head_size: int) -> Rotary:
        return self.rope.rotary(head_size, self.max_position_embeddings, self.rope_theta)

    def biased(self) -> set[str]:
        return {*("qkv", "out") * self.attention_bias, *("up", "down") * self.mlp_bias}

    def spec(self) -> Spec:
        heads, size = self.num_attention_heads, self.head_dim or self.hidden_size // self.num_attention_heads
        kv_heads, layers = self.num_key_value_heads or heads, range(self.num_hidden_layers)
        return self.spec_with(
            width=self.hidden_size,
            inner_width=self.intermediate_size,
            context_length=self.rope.reach(self.max_position_embeddings),
            attention=tuple(Attention(heads, kv_heads, size, size**-0.5, self.window(layer)) for layer in layers),
            nonlinearity=nonlinearity(self.hidden_act, gated=True),
            norm_eps=self.rms_norm_eps,
            centred_norm=False,
            rotary=tuple(self.rotary(layer, size) for layer in layers),
            biased=frozenset(self.biased()),
            head_norms=self.head_norms,
        )


class Mistral(Llama):
    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 131072
    sliding_window: PositiveInt | None = 4096

    def window(self, layer: int) -> int | None:
        return self.sliding_window


class _Qwen(Llama):
    max_position_embeddings: PositiveInt = 32768
    use_sliding_window: bool = False
    sliding_window: PositiveInt | None = 4096
    max_window_layers: int = 28
    layer_types: list[LayerType] | None = None

    def window(self, layer: int) -> int | None:
        slides = self.layer_types[layer] == "sliding_attention" if self.layer_types else layer >= self.max_window_layers
        return self.sliding_window if slides and self.use_sliding_window else None


class Qwen2(_Qwen):
    def biased(self) -> set[str]:
        return {"qkv"}


class Qwen3(_Qwen):
    head_norms = True
    head_dim: PositiveInt | None = 128


class Phi3(Mistral):
    num_key_value_heads: PositiveInt | None = None
    max_position_embeddings: PositiveInt = 4096
    original_max_position_embeddings: PositiveInt = 4096
    sliding_window: PositiveInt | None = None
    rms_norm_eps: float = 1e-5
    partial_rotary_factor: float = 1.0

    def names(self) -> Names:
        names = super().names()
        return replace(names, linears={**names.linears, "qkv": ("self_attn.qkv_proj",), "up": ("mlp.gate_up_proj",)})

    @property
    def rope(self) -> RopeConfig:
        rope = super().rope
        if rope.kind == "yarn":  # its earliest configs meant LongRoPE by this
            rope = rope.model_copy(update={"kind": "longrope"})
        return rope.model_copy(update={"original_max_position_embeddings": self.original_max_position_embeddings})

    def rotary(self, layer: int, head_size: int) -> Rotary:
        return self.rope.rotary(head_size, self.max_position_embeddings, self.rope_theta, self.partial_rotary_factor)


class Gemma3(Llama):
    head_norms = True
    tie_word_embeddings: bool = True
    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = 256
    hidden_act: ActivationName = Field("gelu_pytorch_tanh", validation_alias="hidden_activation")
    max_position_embeddings: PositiveInt = 131072
    query_pre_attn_scalar: float = 256
    sliding_window: PositiveInt = 4096
    sliding_window_pattern: PositiveInt = Field(
        6, validation_alias=AliasChoices("sliding_window_pattern", "_sliding_window_pattern")
    )
    layer_types: list[LayerType] | None = None
    rope_theta: float = 1_000_000.0
    rope_local_base_freq: float = 10000.0
    rope_parameters: None = Field(None, validation_alias="")  # here they come for each type of layer
    ropes: dict[LayerType, RopeConfig] | None = Field(None, validation_alias="rope_parameters")
    final_logit_softcapping: None = None
    attn_logit_softcapping: None = None
    use_bidirectional_attention: Literal[False] | None = False

    def names(self) -> Names:
        names = super().names()
        norms = {
            "out_norm": "post_attention_layernorm",
            "mlp_norm": "pre_feedforward_layernorm",
            "down_norm": "post_feedforward_layernorm",
        }
        return replace(names, norms=names.norms | norms)

    def window(self, layer: int) -> int | None:
        if self.layer_types:
            return self.sliding_window if self.layer_types[layer] == "sliding_attention" else None
        return self.sliding_window if (layer + 1) % self.sliding_window_pattern else None

    def rotary(self, layer: int, head_size: int) -> Rotary:
        ropes: dict[LayerType, RopeConfig] = self.ropes or {}
        length = self.max_position_embeddings
        if self.window(layer):
            return ropes.get("sliding_attention", RopeConfig()).rotary(head_size, length, self.rope_local_base_freq)
        return ropes.get("full_attention", self.rope).rotary(head_size, length, self.rope_theta)

    def spec(self) -> Spec:
        spec = super().spec()
        attention = tuple(shape._replace(scale=self.query_pre_attn_scalar**-0.5) for shape in spec.attention)
        return replace(spec, attention=attention, norm_offset=1.0, output_norms=True, embedding_scale=spec.width**0.5)
