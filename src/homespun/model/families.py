"""The families that the decoder can be. Each is its config's fields, the spec they make, and its weight names.

Defaults are those of Transformers, on which published configs rely. A value that is not listed is refused.
"""

from abc import abstractmethod
from pathlib import Path
from typing import ClassVar, Literal

from pydantic import AliasChoices, BaseModel, Field, PositiveInt

from homespun.errors import ModelError
from homespun.formats.files import parse, read_json
from homespun.model.naming import Names, head_by_head
from homespun.model.rotary import RopeConfig
from homespun.model.spec import LINEARS, Spec
from homespun.ops.layers import Activation, Nonlinearity
from homespun.ops.layout import Attention

ActivationName = Literal["silu", "swish", "relu", "gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh"]
ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


class Family(BaseModel):
    names: ClassVar[Names]
    model_type: str
    vocab_size: PositiveInt

    @abstractmethod
    def spec(self) -> Spec: ...


class _RotaryFamily(Family):
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    max_position_embeddings: PositiveInt = 2048
    tie_word_embeddings: bool = False
    rope_scaling: RopeConfig | None = None
    rope_parameters: RopeConfig | None = None

    @property
    def rope(self) -> RopeConfig:
        return self.rope_scaling or self.rope_parameters or RopeConfig()


class Llama(_RotaryFamily):
    names = Names(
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
    head_norms: ClassVar[bool] = False
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    hidden_act: ActivationName = "silu"
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10000.0
    attention_bias: bool = False
    mlp_bias: bool = False
    rope_interleaved: Literal[False] = False

    def window(self, layer: int) -> int | None:
        return None

    def biased(self) -> set[str]:
        return {*("qkv", "out") * self.attention_bias, *("up", "down") * self.mlp_bias}

    def spec(self) -> Spec:
        heads, size = self.num_attention_heads, self.head_dim or self.hidden_size // self.num_attention_heads
        return Spec(
            family=self.model_type,
            vocabulary=self.vocab_size,
            width=self.hidden_size,
            inner_width=self.intermediate_size,
            context_length=self.max_position_embeddings,
            attention=tuple(
                Attention(heads, self.num_key_value_heads or heads, size, size**-0.5, self.window(layer))
                for layer in range(self.num_hidden_layers)
            ),
            nonlinearity=Nonlinearity(ACTIVATIONS[self.hidden_act], gated=True),
            norm_eps=self.rms_norm_eps,
            centred_norm=False,
            rotary=self.rope.rotary(size, self.max_position_embeddings, self.rope_theta),
            tied_head=self.tie_word_embeddings,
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
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    def window(self, layer: int) -> int | None:
        slides = self.layer_types[layer] == "sliding_attention" if self.layer_types else layer >= self.max_window_layers
        return self.sliding_window if slides and self.use_sliding_window else None


class Qwen2(_Qwen):
    def biased(self) -> set[str]:
        return {"qkv"}


class Qwen3(_Qwen):
    head_norms = True
    head_dim: PositiveInt | None = 128


class Gpt2(Family):
    names = Names(
        root="transformer",
        embedding="wte",
        positions="wpe",
        layers="h",
        norms={"attention_norm": "ln_1", "mlp_norm": "ln_2"},
        linears={"qkv": ("attn.c_attn",), "out": ("attn.c_proj",), "up": ("mlp.c_fc",), "down": ("mlp.c_proj",)},
        final_norm="ln_f",
        transposed=True,
    )
    n_embd: PositiveInt
    n_layer: PositiveInt
    n_head: PositiveInt
    n_inner: PositiveInt | None = None
    n_positions: PositiveInt = 1024
    activation_function: ActivationName = "gelu_new"
    layer_norm_epsilon: float = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    tie_word_embeddings: bool = True

    def spec(self) -> Spec:
        size = self.n_embd // self.n_head
        scale = size**-0.5 if self.scale_attn_weights else 1.0
        return Spec(
            family=self.model_type,
            vocabulary=self.vocab_size,
            width=self.n_embd,
            inner_width=self.n_inner or 4 * self.n_embd,
            context_length=self.n_positions,
            attention=tuple(
                Attention(self.n_head, self.n_head, size, scale / (1 + layer * self.scale_attn_by_inverse_layer_idx))
                for layer in range(self.n_layer)
            ),
            nonlinearity=Nonlinearity(ACTIVATIONS[self.activation_function], gated=False),
            norm_eps=self.layer_norm_epsilon,
            centred_norm=True,
            rotary=None,
            tied_head=self.tie_word_embeddings,
            biased=frozenset(LINEARS),
        )


class GptNeoX(_RotaryFamily):
    names = Names(
        root="gpt_neox",
        embedding="embed_in",
        layers="layers",
        norms={"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"},
        linears={
            "qkv": ("attention.query_key_value",),
            "out": ("attention.dense",),
            "up": ("mlp.dense_h_to_4h",),
            "down": ("mlp.dense_4h_to_h",),
        },
        final_norm="final_layer_norm",
        head="embed_out",
        qkv_order=head_by_head,
    )
    hidden_act: ActivationName = "gelu"
    layer_norm_eps: float = 1e-5
    rotary_emb_base: float = Field(10000.0, validation_alias=AliasChoices("rotary_emb_base", "rope_theta"))
    rotary_pct: float = 0.25
    attention_bias: bool = True
    use_parallel_residual: bool = True

    def spec(self) -> Spec:
        heads, size = self.num_attention_heads, self.hidden_size // self.num_attention_heads
        return Spec(
            family=self.model_type,
            vocabulary=self.vocab_size,
            width=self.hidden_size,
            inner_width=self.intermediate_size,
            context_length=self.max_position_embeddings,
            attention=(Attention(heads, heads, size, size**-0.5),) * self.num_hidden_layers,
            nonlinearity=Nonlinearity(ACTIVATIONS[self.hidden_act], gated=False),
            norm_eps=self.layer_norm_eps,
            centred_norm=True,
            rotary=self.rope.rotary(size, self.max_position_embeddings, self.rotary_emb_base, self.rotary_pct),
            tied_head=self.tie_word_embeddings,
            biased=frozenset(LINEARS if self.attention_bias else ("up", "down")),
            parallel=self.use_parallel_residual,
        )


FAMILIES: dict[str, type[Family]] = {
    "llama": Llama,
    "mistral": Mistral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "gpt2": Gpt2,
    "gpt_neox": GptNeoX,
}


def read_family(folder: Path) -> Family:
    path = folder / "config.json"
    if not path.exists():
        raise ModelError(f"{folder} is not a model: it has no config.json.")
    config = read_json(path)
    if config.get("quantization_config"):
        raise ModelError(f"{path} describes a quantised model. Only float weights can be read; use the original.")
    if (kind := str(config.get("model_type"))) not in FAMILIES:
        raise ModelError(f"{path} has model_type {kind!r}. The supported ones are {', '.join(FAMILIES)}.")
    return parse(FAMILIES[kind], config, path)
