"""A decoder in llama.cpp's terms: which of its architectures that is, and its settings and tensors there."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from homespun.errors import SettingsError
from homespun.model.decoder import Decoder
from homespun.model.spec import Spec
from homespun.ops.layers import Norm

_ARCHITECTURES = dict.fromkeys(("llama", "mistral", "phi3"), "llama") | {
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "gpt2": "gpt2",
    "gpt_neox": "gptneox",
}
_NORMS = {"attention_norm": "attn_norm", "mlp_norm": "ffn_norm", "query_norm": "attn_q_norm", "key_norm": "attn_k_norm"}


class Piece(NamedTuple):
    """One of llama.cpp's matrices: these rows of one of ours, each times a gain."""

    name: str
    rows: Tensor
    gains: Tensor


def architecture_of(spec: Spec) -> str:
    if spec.family not in _ARCHITECTURES:
        raise SettingsError(f"--to gguf can write {', '.join(_ARCHITECTURES)}, and this model is {spec.family}.")
    architecture, size = _ARCHITECTURES[spec.family], spec.attention[0].head_size
    activations = ("gelu", "gelu_tanh") if spec.centred_norm else ("silu",)
    lacks = {
        "its activation": spec.nonlinearity not in [(name, not spec.centred_norm) for name in activations],
        "its partial rotation": architecture == "llama" and 2 * len(spec.rotary[0].frequencies) != size,
        "its rotary scaling": architecture != "llama" and bool(spec.rotary) and _rotary_factors(spec) is not None,
        "its biases": (architecture == "qwen3" and bool(spec.biased)) or (spec.centred_norm and len(spec.biased) != 4),
    }
    if lacking := [what for what, is_lacking in lacks.items() if is_lacking]:
        raise SettingsError(f"--to gguf cannot write this {spec.family} model with {lacking[0]}.")
    return architecture


def context_length(spec: Spec) -> int:
    """llama.cpp has no sliding window for these architectures, and within one window none is needed."""
    return min(spec.context_length, *(shape.window or spec.context_length for shape in spec.attention))


def describe(spec: Spec, writer: Any) -> None:
    shape = spec.attention[0]
    writer.add_context_length(context_length(spec))
    writer.add_embedding_length(spec.width)
    writer.add_feed_forward_length(spec.inner_width)
    writer.add_block_count(spec.layers)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(shape.head_size)
    writer.add_value_length(shape.head_size)
    (writer.add_layer_norm_eps if spec.centred_norm else writer.add_layer_norm_rms_eps)(spec.norm_eps)
    if spec.rotary:
        writer.add_rope_freq_base(spec.rotary[0].base)
        writer.add_rope_dimension_count(2 * len(spec.rotary[0].frequencies))
    if spec.family == "gpt_neox":
        writer.add_parallel_residual(spec.parallel)


def pieces_of(spec: Spec, layer: int, linear: str) -> list[Piece]:
    shape, widths = spec.attention[layer], spec.output_widths(layer, linear)
    rows, gains = torch.arange(sum(widths)), torch.ones(sum(widths))
    if linear == "qkv":
        # llama.cpp always scales scores by the head size, so whatever else does goes into the queries.
        gains[: widths[0]] = shape.scale * shape.head_size**0.5 * (spec.rotary[0].gain ** 2 if spec.rotary else 1)
        if architecture_of(spec) == "llama":  # there, neighbouring channels rotate together
            turning = rows[: -widths[2]]
            turning.copy_(turning.view(-1, 2, shape.head_size // 2).mT.flatten())
    names = {
        "qkv": ["attn_qkv"] if spec.centred_norm else ["attn_q", "attn_k", "attn_v"],
        "out": ["attn_output"],
        "up": ["ffn_gate", "ffn_up"][-len(widths) :],
        "down": ["ffn_down"],
    }[linear]
    sizes = widths if len(names) > 1 else [len(rows)]
    return [
        Piece(f"blk.{layer}.{name}", *parts)
        for name, *parts in zip(names, rows.split(sizes), gains.split(sizes), strict=True)
    ]


def small_tensors(decoder: Decoder) -> Iterator[tuple[str, Tensor]]:
    """All but the matrices of the linear layers and the token tables."""
    spec, norms = decoder.spec, dict[str, Norm](output_norm=decoder.final_norm)
    for index, layer in enumerate(decoder.layers):
        norms |= {f"blk.{index}.{_NORMS[name]}": getattr(layer, name) for name in spec.norm_widths(index)}
    for name, norm in norms.items():
        yield f"{name}.weight", norm.weight
        if norm.bias is not None:
            yield f"{name}.bias", norm.bias
    for index, name, linear in decoder.linears():
        if linear.bias is not None:
            yield from ((f"{one.name}.bias", linear.bias[one.rows] * one.gains) for one in pieces_of(spec, index, name))
    if spec.positions:
        yield "position_embd.weight", decoder.position_embedding
    if spec.rotary and (factors := _rotary_factors(spec)) is not None:
        yield "rope_freqs.weight", factors


def _rotary_factors(spec: Spec) -> Tensor | None:
    """By which any scaling has slowed each frequency."""
    rotary = spec.rotary[0]
    factors = rotary.base ** -(torch.arange(len(rotary.frequencies)) / len(rotary.frequencies)) / torch.tensor(
        rotary.frequencies
    )
    return None if rotary.gain == 1 and torch.allclose(factors, torch.ones(1), rtol=1e-4) else factors
