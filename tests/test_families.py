"""Every family against Transformers and PEFT, in fp32."""

import numpy as np
import peft
import pytest
import tiny
import torch
import transformers
from tiny import IDS, assert_same_logits, reference

import homespun
from homespun.data.packing import pack
from homespun.data.samples import Example
from homespun.methods.adapting import extract
from homespun.model.native import NativeNetwork
from homespun.ops.reference import Ops

every_model = pytest.mark.parametrize("name", tiny.CONFIGS)
BATCH = pack([Example(IDS.numpy(), np.arange(len(IDS)) > 0)])


def mean_loss(model):
    logits = model(input_ids=IDS[None]).logits[0, -len(IDS) : -1]
    return torch.nn.functional.cross_entropy(logits, IDS[1:])


def turn_weights_into_gradients(network):
    """What is saved after this holds each gradient under its weight's name."""
    (network.loss(BATCH) / len(BATCH.scored)).backward()
    for parameter in network.trainable().values():
        parameter.data.copy_(parameter.grad.to_dense())


@every_model
def test_logits_and_greedy_tokens(name, model_of):
    ours, theirs = homespun.load(model_of(name)), reference(model_of(name))
    assert isinstance(ours.module, NativeNetwork) == (name in tiny.NATIVE)
    assert_same_logits(ours, theirs)
    wanted = theirs.generate(IDS[None, :20], attention_mask=torch.ones(1, 20), max_new_tokens=12, do_sample=False)
    got = homespun.generate(ours, IDS[:20].tolist(), max_tokens=12).outputs[0].token_ids
    assert got and got == wanted[0, 20 : 20 + len(got)].tolist()
    if name in tiny.NATIVE:
        ours.module.decoder.ops = Ops()
        assert_same_logits(ours, theirs)


@every_model
def test_lora_gradients_and_adapters_both_ways(name, model_of, tmp_path):
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", r=4, lora_alpha=2, target_modules="all-linear", init_lora_weights=False
    )
    theirs = peft.get_peft_model(reference(model_of(name)), config).eval()
    theirs.save_pretrained(tmp_path / "theirs")
    ours = homespun.load(tmp_path / "theirs")
    assert_same_logits(ours, theirs)
    ours.save(tmp_path / "ours")
    assert_same_logits(ours, reference(model_of(name), tmp_path / "ours"))

    mean_loss(theirs).backward()
    turn_weights_into_gradients(ours.module)
    got = extract(ours.module).lora
    assert len(got) >= 8
    for module, factors in got.items():
        layer = theirs.base_model.model.get_submodule(module)
        wanted = layer.lora_A["default"].weight.grad, layer.lora_B["default"].weight.grad
        torch.testing.assert_close(tuple(factors), wanted, atol=2e-5, rtol=1e-3)


@every_model
def test_gradients_of_all_weights(name, model_of, tmp_path):
    theirs, ours = reference(model_of(name)), homespun.load(model_of(name))
    ours.module.unfreeze()
    ours.save(tmp_path)
    assert_same_logits(reference(tmp_path), theirs)

    mean_loss(theirs).backward()
    turn_weights_into_gradients(ours.module)
    ours.save(tmp_path)
    offset = 1 if name == "gemma3" else 0  # which saving took off its norms
    got = {key: value + offset * ("norm" in key) for key, value in reference(tmp_path).named_parameters()}
    torch.testing.assert_close(got, {key: value.grad for key, value in theirs.named_parameters()}, atol=2e-5, rtol=1e-3)


@every_model
def test_soft_prompt_gradients(name, model_of, tmp_path):
    base = reference(model_of(name))
    width = base.get_input_embeddings().weight.shape[1]
    config = peft.PromptTuningConfig(
        task_type="CAUSAL_LM", num_virtual_tokens=5, token_dim=width, num_attention_heads=4
    )
    theirs = peft.get_peft_model(base, config).eval()
    theirs.save_pretrained(tmp_path)
    ours = homespun.load(tmp_path)
    assert_same_logits(ours, theirs)

    mean_loss(theirs).backward()
    batch = pack([Example(IDS.numpy(), np.arange(len(IDS)) > 0).after_soft_prompt(5)] * 2)
    (ours.module.loss(batch) / len(batch.scored)).backward()
    wanted = theirs.prompt_encoder["default"].embedding.weight.grad
    torch.testing.assert_close(ours.module.soft_prompt.grad, wanted, atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize(
    "name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2", "EleutherAI/pythia-70m"]
)
def test_published_models(name):
    text = "It was 1,024 °C in Zürich — naïve, isn't it?\n\n  def f(x):\treturn 你好 🙂"
    ours, tokenizer = homespun.load(name, precision="fp32"), transformers.AutoTokenizer.from_pretrained(name)
    ids = ours.encode(text, raw=True)
    assert ids == tokenizer.encode(text) and ours.decode(ids) == text
    if tokenizer.chat_template:
        messages = [{"role": "user", "content": text}]
        assert ours.encode(text) == tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert_same_logits(ours, reference(name), torch.tensor(ids), tolerance=1e-3)


def test_gemma_config_in_its_first_published_form(model_of, tmp_path):
    folder = tiny.write_model(tmp_path, "gemma3")
    older = {
        "rope_theta": 900.0,
        "rope_local_base_freq": 50.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    }
    tiny.edit_json(folder / "config.json", rope_parameters=None, layer_types=None, sliding_window_pattern=2, **older)
    assert_same_logits(folder, reference(folder))
