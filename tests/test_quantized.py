"""Quantised checkpoints: those that other tools wrote, and those that `quantize` writes."""

import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import tiny
import torch
import transformers
from tiny import IDS, assert_same_logits

import homespun
from homespun import ModelError, SettingsError
from homespun.formats.bit_packing import pack, unpack
from homespun.methods.gptq import round_to_nearest, round_with_feedback
from homespun.ops.cpu.nibble_product import Nibbles


def words(*numbers):
    return torch.from_numpy(np.array(numbers, np.uint32).view(np.int32))


@pytest.mark.parametrize(
    ("bits", "values", "packed"),
    [
        (4, list(range(8)), words(0x76543210)),
        (3, list(range(8)) * 4, words(0x88FAC688, 0xC688FAC6, 0xFAC688FA)),
        (2, [0, 1, 2, 3] * 4, words(0xE4E4E4E4)),
        (8, [1, 2, 3, 255], words(0xFF030201)),
    ],
)
def test_bit_packing_on_worked_values(bits, values, packed):
    assert unpack(packed, bits).tolist() == values and torch.equal(pack(torch.tensor(values), bits), packed)


def write_packed(source, folder, stored, config=None, bits=4, size=32, shuffled=False, name="model.safetensors"):
    """A copy with random quantised matrices, laid out by `stored`. Gives Transformers' model with their values."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model.safetensors"))
    wanted, tensors = tiny.reference(source), tiny.weights(source)
    torch.manual_seed(0)
    for path, module in wanted.named_modules():
        if isinstance(module, torch.nn.Linear) and path != "lm_head":
            outputs, inputs = tensors.pop(f"{path}.weight").shape
            groups = (torch.randperm(inputs) if shuffled else torch.arange(inputs)) // size
            codes, zeros = (torch.randint(2**bits, (outputs, count)) for count in (inputs, -(-inputs // size)))
            scales = ((1 + torch.rand(zeros.shape)) / 2**bits / 8).half()
            module.weight.data = (codes - zeros[:, groups]) * scales[:, groups].float()
            tensors |= {
                f"{path}.{part}": value.contiguous() for part, value in stored(codes, zeros, scales, groups).items()
            }
    (torch.save if name.endswith(".pt") else safetensors.torch.save_file)(tensors, folder / name)
    if config:
        tiny.edit_json(folder / "config.json", quantization_config=config)
    return wanted


def as_gptq(bits=4, less=1, without=()):
    def stored(codes, zeros, scales, groups):
        parts = {"qweight": pack(codes.T, bits), "qzeros": pack((zeros - less) % 2**bits, bits).T, "scales": scales.T}
        parts |= {"g_idx": groups.int(), "bias": torch.zeros(len(codes))}
        return {name: part for name, part in parts.items() if name not in without}

    return stored


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize(("form", "less"), [("gptq", 1), ("gptq_v2", 0)])
def test_gptq_with_act_order(bits, form, less, llama, tmp_path):
    config = {"quant_method": "gptq", "bits": bits, "group_size": 32, "desc_act": True, "checkpoint_format": form}
    assert_same_logits(
        tmp_path / "q", write_packed(llama, tmp_path / "q", as_gptq(bits, less), config, bits, shuffled=True)
    )


def test_gptqmodels_borrowed_zero_points(llama, tmp_path):
    def stored(codes, zeros, *rest):
        return as_gptq()(codes, zeros, *rest) | {"qzeros": pack(zeros, 4).T - 0x11111111}

    assert torch.equal(pack(torch.tensor([0, 5, 8, 8, 8, 8, 8, 8]), 4) - 0x11111111, words(0x7777773F))
    config = {"quant_method": "gptq", "meta": {"quantizer": ["gptqmodel:4.0"]}}
    assert_same_logits(tmp_path / "q", write_packed(llama, tmp_path / "q", stored, config))


@pytest.mark.parametrize("bits", [3, 4])
def test_old_single_files_with_no_settings(bits, llama, tmp_path):
    def first_form(codes, zeros, scales, _):
        return {
            "qweight": pack(codes.T, bits),
            "zeros": zeros * scales.float(),
            "scales": scales,
            "bias": torch.zeros(len(codes)),
        }

    for stored, size, name in [
        (first_form, 999, "llama-4bit.pt"),
        (as_gptq(bits, without=["g_idx"]), 64, "7b-64g.safetensors"),
    ]:
        assert_same_logits(
            tmp_path / str(size), write_packed(llama, tmp_path / str(size), stored, None, bits, size, name=name)
        )


def test_awq(llama, tmp_path):
    def interleaved(values):
        return pack(values.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1).T, 4).T

    def stored(codes, zeros, scales, _):
        return {"qweight": interleaved(codes), "qzeros": interleaved(zeros), "scales": scales.T}

    assert torch.equal(interleaved(torch.arange(8)[:, None])[0], words(0x75316420))
    config = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}
    assert_same_logits(tmp_path / "q", write_packed(llama, tmp_path / "q", stored, config))


@pytest.mark.parametrize("bits", [4, 8])
def test_compressed_tensors_as_its_library_packs_them(bits, llama, tmp_path):
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme

    scheme = QuantizationScheme(
        targets=["Linear"], weights=QuantizationArgs(num_bits=bits, group_size=32, symmetric=False)
    )

    def stored(codes, zeros, scales, groups):
        weight, signed = (
            (codes - zeros[:, groups]) * scales[:, groups].float(),
            (zeros - 2 ** (bits - 1)).to(torch.int8),
        )
        return PackedQuantizationCompressor.compress(
            {"weight": weight, "weight_scale": scales.float(), "weight_zero_point": signed}, scheme
        )

    config = QuantizationConfig(config_groups={"group_0": scheme}, format="pack-quantized").model_dump(mode="json")
    assert_same_logits(tmp_path / "q", write_packed(llama, tmp_path / "q", stored, config, bits))


@pytest.mark.parametrize(("name", "twice"), [("llama", False), ("llama", True), ("gpt2", True)])
def test_nf4_as_transformers_saves_it(name, twice, model_of, tmp_path):
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=twice
    )
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        model_of(name), quantization_config=config, device_map="cpu", dtype=torch.float32
    )
    shutil.copytree(model_of(name), tmp_path / "q")
    theirs.save_pretrained(tmp_path / "q")
    assert_same_logits(tmp_path / "q", theirs.eval(), tolerance=2e-3)
    assert (homespun.load(model_of(name)).logits([5]) - homespun.load(tmp_path / "q").logits([5])).abs().max() > 0.05


@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_merge_starts_from_the_weights_that_training_saw(method, llama, pairs, out, tmp_path):
    write_packed(llama, tmp_path / "q", as_gptq(), {"quant_method": "gptq"})
    result = tiny.train(tmp_path / "q", pairs, out, method=method, steps=8, lr=3e-3, eval=pairs)
    merged = homespun.export(out, "merged", tmp_path / "merged")
    assert result.eval_loss < result.eval_loss_before
    assert_same_logits(out, tiny.reference(merged))


@pytest.mark.parametrize(
    ("config", "without", "cause"),
    [
        ({"quant_method": "hqq"}, [], "quantised by hqq"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, [], "marlin"),
        ({"quant_method": "awq"}, [], "do not fit its llama config"),
        ({"quant_method": "gptq", "group_size": 128}, ["g_idx"], "scales for 2 groups, and its inputs make 1"),
        ({"quant_method": "gptq"}, ["scales"], "it has no scales"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": False}, [], "load_in_4bit"),
    ],
)
def test_a_mismatched_checkpoint_is_explained(config, without, cause, llama, tmp_path):
    write_packed(llama, tmp_path / "q", as_gptq(without=without), config)
    with pytest.raises(ModelError, match=cause):
        homespun.load(tmp_path / "q")


def test_error_feedback_beats_rounding_to_nearest_on_unseen_inputs():
    torch.manual_seed(0)
    x, matrix = (
        torch.randn(4000, 320) @ (torch.randn(320, 320) * torch.logspace(0, -2, 320)[:, None]),
        torch.randn(64, 320),
    )
    moments = x[:2000].T @ x[:2000]
    nearest, fed_back = (
        round_to_nearest(matrix, moments.diagonal(), 4, 128),
        round_with_feedback(matrix, moments, 4, 128),
    )
    errors = [
        (x[2000:] @ (one.widened() - matrix).T).norm() / (x[2000:] @ matrix.T).norm() for one in (nearest, fed_back)
    ]
    assert errors[1] < 0.7 * errors[0] < 0.7 * 0.12


@pytest.mark.parametrize("name", ["llama", "gpt2", "gpt-j", "gpt-neox", "bloom", "gemma3"])
def test_quantize_comes_closer_with_more_bits(name, model_of, heard, tmp_path):
    exact, errors = homespun.load(model_of(name)).logits(IDS.tolist()), []
    for bits in (3, 4, 8):
        folder = homespun.quantize(
            model_of(name), tmp_path / str(bits), bits=bits, calibration_tokens=500, callbacks=heard
        )
        errors.append((homespun.load(folder).logits(IDS.tolist()) - exact).norm() / exact.norm())
    assert errors[0] > errors[1] > 4 * errors[2] and errors[2] < 0.02 and "KL divergence" in heard.messages[-1]


def test_quantize_takes_a_run_and_data_and_overwrites_nothing(adapters, pairs, heard, tmp_path):
    folder = homespun.quantize(adapters / "tokens", tmp_path / "q", bits=8, calibration=pairs, callbacks=heard)
    run, quantized = homespun.load(adapters / "tokens"), homespun.load(folder)
    assert quantized.encode("moo moo") == run.encode("moo moo")
    assert_same_logits(quantized, run, tolerance=0.1)
    assert json.loads((folder / "config.json").read_bytes())["quantization_config"]["group_size"] == 32
    assert (tiny.weights(folder)["model.layers.0.mlp.up_proj.qzeros"] == 0x7F7F7F7F).all()
    for model, cause in [(adapters / "soft", "soft prompt"), (adapters / "lora", "exists already")]:
        with pytest.raises(SettingsError, match=cause):
            homespun.quantize(model, folder if cause == "exists already" else tmp_path / "other")


def test_bits_4_is_the_nf4_of_bitsandbytes(tmp_path):
    folder = tiny.write_model(tmp_path / "model", "llama", intermediate_size=128)
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, device_map="cpu", dtype=torch.float32
    )
    assert_same_logits(homespun.load(folder, bits=4), theirs.eval(), tolerance=2e-3)


@pytest.mark.parametrize("name", ["llama", "gpt2", "gpt-j", "gpt-neox"])
@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_a_run_remembers_bits_4_and_merges_into_those_weights(name, precision, model_of, pairs, out, tmp_path):
    result = tiny.train(model_of(name), pairs, out, bits=4, precision=precision, steps=8, lr=3e-3, eval=pairs)
    assert homespun.evaluate(out, pairs, precision=precision).loss == pytest.approx(result.eval_loss, rel=0.01)
    assert result.eval_loss < result.eval_loss_before - 0.3
    merged = homespun.export(out, "merged", tmp_path / "merged")
    assert_same_logits(out, tiny.reference(merged))
    assert_same_logits(merged, tiny.reference(merged))
    assert_same_logits(homespun.load(out, bits=16), tiny.reference(model_of(name), out))


def test_training_further_keeps_bits_4(llama, pairs, out, tmp_path):
    tiny.train(llama, pairs, out, bits=4, steps=1)
    tiny.train(out, pairs, tmp_path / "further", steps=1)
    assert homespun.load(tmp_path / "further").blueprint.rounded


@pytest.mark.parametrize("method", ["lora", "soft-prompt"])
def test_a_packed_base_trains_as_its_widened_copy_does(method, pairs, tmp_path):
    source = tiny.write_model(tmp_path / "model", "llama", intermediate_size=128)
    write_packed(source, tmp_path / "q", as_gptq(), {"quant_method": "gptq"}).save_pretrained(source)
    for precision, tolerance in ("fp32", 1e-4), ("int8", 5e-3):
        packed, wide = (
            tiny.train(base, pairs, tmp_path / f"{precision}-{base.name}", method=method, precision=precision, steps=6)
            for base in (tmp_path / "q", source)
        )
        assert packed.train_loss == pytest.approx(wide.train_loss, rel=tolerance)
    model = homespun.load(tmp_path / "q", precision="int8")
    assert all(isinstance(linear.weight.ahead, Nibbles) for *_, linear in model.module.decoder.linears())
    with pytest.raises(SettingsError, match="quantised already"):
        homespun.load(tmp_path / "q", bits=4)


@pytest.mark.parametrize(("form", "least_zero"), [("gptq", 1), ("gptq_v2", 0)])
@pytest.mark.parametrize("first", [True, False], ids=["first form", "act-order"])
def test_convert_gives_the_hubs_layout(first, form, least_zero, llama, tmp_path):
    def stored(codes, zeros, scales, groups):
        zeros = zeros.clamp(min=least_zero)
        if first:
            return {"qweight": pack(codes.T, 4), "zeros": zeros * scales, "scales": scales}
        return as_gptq()(codes, zeros, scales, groups)

    write_packed(llama, tmp_path / "q", stored, size=999 if first else 32, shuffled=True, name="7b-4bit.pt")
    source = shutil.copy(tmp_path / "q/7b-4bit.pt", tmp_path)
    with pytest.raises(ModelError, match="--base"):
        homespun.convert(source, tmp_path / "hub")
    folder = homespun.convert(source, tmp_path / "hub", llama)
    assert_same_logits(folder, tmp_path / "q", tolerance=0.02 if first else 0)
    config = transformers.GPTQConfig.from_dict(json.loads((folder / "config.json").read_bytes())["quantization_config"])
    assert (config.format, config.bits, config.group_size, config.desc_act) == (form, 4, -1 if first else 32, not first)


def test_convert_refuses_a_float_or_a_cut_checkpoint(llama, tmp_path):
    with pytest.raises(ModelError, match="not a GPTQ checkpoint"):
        homespun.convert(llama / "model.safetensors", tmp_path / "hub")
    for name in "4bit.pt", "4bit.safetensors":
        write_packed(llama, folder := tmp_path / name, as_gptq(), name=name)
        (folder / name).write_bytes((folder / name).read_bytes()[:-2000])
        with pytest.raises(ModelError, match="cut short"):
            homespun.convert(folder / name, tmp_path / "hub")
        with pytest.raises(ModelError, match="cut short"):
            homespun.load(folder)
    assert not (tmp_path / "hub").exists()
