"""Writes a model in a few bits for each weight, by GPTQ. Only one layer and the calibration text are in memory."""

from collections import deque
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from homespun.callbacks import QUIET, Callbacks, track
from homespun.data.packing import pack
from homespun.data.samples import Example
from homespun.errors import SettingsError
from homespun.exporting.destination import require_free
from homespun.exporting.trial import model_folder, require_plain_attention
from homespun.formats.bit_packing import pack as pack_bits
from homespun.formats.coded import Coded
from homespun.formats.quantized import Gptq
from homespun.generation.generate import generate_all
from homespun.loading.blueprint import Blueprint, find_model
from homespun.loading.data import prepare_for
from homespun.loading.model import Model, open_model
from homespun.methods.gptq import DAMPING, Rounded, round_with_feedback
from homespun.model.batch import Batch
from homespun.model.naming import Part
from homespun.model.native import NativeNetwork
from homespun.model.spec import LINEARS
from homespun.ops.layers import FloatWeight
from homespun.ops.portable import PortableOps
from homespun.settings import ModelSettings, QuantizeSettings

OWN_TEXT_TOKENS = 256  # in each text that the model writes for its own calibration


def quantize(
    model: str | Path, out: str | Path, settings: QuantizeSettings | None = None,
    *, callbacks: Callbacks = QUIET, **options: Any,
) -> Path:  # fmt: skip
    """`options` are those of `QuantizeSettings`."""
    settings, out = QuantizeSettings.of(settings, options), Path(out).expanduser()
    require_free(out, may_be_empty=True)
    loading = ModelSettings.of(settings, {"bits": None})
    blueprint = find_model(model, loading, callbacks)
    require_plain_attention(blueprint)
    group_size = _group_size(blueprint, settings)
    batches = [pack([example]) for example in _calibration(blueprint, settings, callbacks)]
    opened = Model(blueprint, loading, callbacks)
    network, bits = opened.module, settings.bits
    assert isinstance(network, NativeNetwork)
    described: dict[str, Any] = {
        "quant_method": "gptq",
        "checkpoint_format": "gptq",
        "bits": bits,
        "group_size": group_size,
    }
    described |= {"sym": True, "desc_act": False, "damp_percent": DAMPING}
    mend = "Put the adapter on the quantised base to keep it whole."
    with model_folder(opened, out, f"{bits} bits", mend, callbacks) as folder, torch.no_grad():
        opened.save_tokenizer(folder, with_stops=True)
        layers, scheme = _round_layers(network, batches, bits, group_size, callbacks), Gptq.model_validate(described)
        tensors = (one for part, rounded in layers for one in scheme.stored(part.module, _coded(part, rounded, bits)))
        dtype = torch.float16 if network.tables[0].matrix.dtype == torch.float16 else torch.bfloat16
        network.save_with(folder, dtype, tensors, quantization_config=described)
    return out


def _group_size(blueprint: Blueprint, settings: QuantizeSettings) -> int:
    if not blueprint.family:
        raise SettingsError(f"quantize needs our own decoder. {blueprint.why_foreign}")
    if blueprint.soft_length:
        raise SettingsError("A soft prompt cannot be merged into weights. Quantise its base, and use it as --adapter.")
    spec = blueprint.family.spec()
    inputs = [spec.input_width(0, name) for name in LINEARS]
    if odd := [size for size in [*inputs, *spec.output_widths(0, "qkv")] if size % 32]:
        raise SettingsError(f"GPTQ's layout needs sizes that are multiples of 32, and this model has one of {odd[0]}.")
    return settings.group_size or next(size for size in (128, 64, 32) if not any(one % size for one in inputs))


def _calibration(blueprint: Blueprint, settings: QuantizeSettings, callbacks: Callbacks) -> list[Example]:
    if settings.calibration:
        examples = prepare_for(blueprint, settings.calibration, settings, callbacks).examples
        return list(examples.spread(max(1, round(settings.calibration_tokens / examples.lengths.mean()))))
    callbacks.on_message("There is no --calibration data, so the model writes its own.")
    model = open_model(blueprint, settings, callbacks)
    length = min(OWN_TEXT_TOKENS, model.context_length)
    count = -(-settings.calibration_tokens // length)
    words = np.random.default_rng(0).integers(len(model.tokenizer) // 10, size=count)  # the commoner tokens come first
    openings = [[*model.tokenizer.opening, int(word)] for word in words]
    texts = []
    results = generate_all(
        model, openings, temperature=0.9, seed=0, max_tokens=length - len(openings[0]), ignore_end=True
    )
    for opening, result in zip(track(openings, "Writing", callbacks), results, strict=True):
        texts.append(Example.of_text(opening + result.outputs[0].token_ids))
    return texts


def _round_layers(
    network: NativeNetwork, batches: list[Batch], bits: int, group_size: int, callbacks: Callbacks
) -> Iterator[tuple[Part, Rounded]]:
    """Each layer is calibrated on what the rounded layers before it give."""
    decoder, spec = network.decoder, network.decoder.spec
    ops = decoder.ops if network.device.is_host else PortableOps()  # compiled ones would not call the hooks below
    entered = [decoder.enter(network.embed(batch.ids), batch.layout.positions) for batch in batches]
    states = [x for x, _ in entered]

    def outputs(index: int) -> Iterator[Tensor]:
        for x, batch, (_, rotations) in zip(states, batches, entered, strict=True):
            rotation = rotations[spec.rotary[index]] if rotations else None
            yield decoder.layers[index](x, ops, batch.layout, rotation)[0]

    for index in track(range(spec.layers), "Quantising", callbacks):
        linears = {name: getattr(decoder.layers[index], name) for name in LINEARS}
        sources = {name: linear.weight for name, linear in linears.items()}
        moments = {name: states[0].new_zeros(source.shape[1], source.shape[1]) for name, source in sources.items()}
        hooks = []
        for name, linear in linears.items():
            linear.weight = FloatWeight(sources[name].read().to(network.device.place, torch.float32, copy=True))
            hooks.append(linear.weight.register_forward_pre_hook(partial(_add_moments, moments[name])))
        deque(outputs(index), maxlen=0)
        for (name, linear), hook in zip(linears.items(), hooks, strict=True):
            hook.remove()
            rounded = round_with_feedback(linear.weight.matrix, moments.pop(name), bits, group_size)
            linear.weight.matrix.copy_(rounded.widened())
            rounded = Rounded(*(tensor.cpu() for tensor in rounded))
            yield from ((part, rounded) for part in network.names.parts(spec, index, name))
        for state, output in zip(states, outputs(index), strict=True):
            state.copy_(output)
        for name, linear in linears.items():
            linear.weight = sources[name]


def _add_moments(moments: Tensor, _: object, inputs: tuple[Tensor]) -> None:
    """Rows count alike whatever their length, or the huge ones of first tokens would drown the rest."""
    x = inputs[0] / inputs[0].norm(dim=1, keepdim=True).clamp(min=1e-20)
    moments.addmm_(x.T, x)


def _coded(part: Part, rounded: Rounded, bits: int) -> Coded:
    steps, scales = (part.to_theirs(rows[part.start : part.stop]) for rows in (rounded.steps, rounded.scales))
    zero = torch.tensor(2 ** (bits - 1))
    return Coded.on_grid(pack_bits(steps.T.int() + zero, bits), bits, scales.T, zero, rounded.groups)
