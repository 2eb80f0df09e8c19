"""Adapters and their tokens: saved, reloaded, continued, merged, and exchanged with PEFT."""

import shutil

import peft
import pytest
import safetensors.torch
import tiny
import torch
import transformers
from tiny import assert_same_logits, reference, train

import homespun
from homespun import ModelError, SettingsError
from homespun.methods.adapting import is_adapted


def peft_adapter(base, folder, **options):
    torch.manual_seed(0)
    model = peft.get_peft_model(reference(base), peft.LoraConfig(**{"task_type": "CAUSAL_LM", "r": 4} | options))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter) * parameter.requires_grad
    model.save_pretrained(folder)
    return model.eval()


@pytest.mark.parametrize("name", ["llama", "qwen2"], ids=["tied", "untied"])
@pytest.mark.parametrize(
    "options",
    [
        {"use_rslora": True},
        {"target_modules": r".*\.1\.mlp\.(up|down)_proj"},
        {
            "target_modules": "all-linear",
            "rank_pattern": {"k_proj": 7},
            "alpha_pattern": {"v_proj": 30},
            "use_rslora": True,
        },
        {"layers_to_transform": [1]},
        {"exclude_modules": ["0.self_attn.v_proj"]},
        {"target_modules": ["q_proj", "embed_tokens"]},
        {"target_modules": ["q_proj", "lm_head"]},
        {"modules_to_save": ["lm_head"]},
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"trainable_token_indices": [int(tiny.IDS[3]), 5]},
    ],
    ids=str,
)
def test_what_peft_writes_opens_saves_and_merges(name, options, model_of, tmp_path):
    theirs = peft_adapter(model_of(name), tmp_path / "theirs", **options)
    ours = homespun.load(tmp_path / "theirs")
    assert_same_logits(ours, theirs)
    ours.save(tmp_path / "ours")
    assert_same_logits(reference(model_of(name), tmp_path / "ours"), theirs)
    assert_same_logits(reference(homespun.export(tmp_path / "theirs", "merged", tmp_path / "merged")), theirs)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"bias": "all"}, "bias"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
    ],
)
def test_other_kinds_are_refused_by_name(changes, named, llama, tmp_path):
    peft_adapter(llama, tmp_path)
    tiny.edit_json(tmp_path / "adapter_config.json", **changes)
    with pytest.raises(ModelError, match=named):
        homespun.load(tmp_path)


@pytest.mark.parametrize(
    ("rename", "message"),
    [
        (lambda name: name.replace("1.mlp.up_proj", "7.mlp.up_proj"), "no linear layer model.layers.7"),
        (lambda name: None if "1.mlp.up_proj.lora_A" in name else name, "incomplete"),
        (lambda name: None if "1.mlp.up_proj" in name else name, "no weights for model.layers.1.mlp.up_proj"),
        (lambda name: name.replace("lora_A.weight", "lora_A.default.weight"), "no part of a plain LoRA"),
        (lambda name: None, "empty adapter"),
    ],
)
def test_missing_and_extra_keys_are_errors(rename, message, llama, pairs, out):
    train(llama, pairs, out)
    tensors = {rename(name): tensor for name, tensor in tiny.weights(out).items() if rename(name)}
    safetensors.torch.save_file(tensors, out / "adapter_model.safetensors")
    with pytest.raises(ModelError, match=message):
        homespun.load(out)


def test_another_base_is_noticed(llama, pairs, out, tmp_path, heard):
    base = shutil.copytree(llama, tmp_path / "base")
    train(base, pairs, out)
    homespun.load(llama, adapter=out, callbacks=heard)
    assert not heard.warnings
    tiny.write_model(base, "llama", seed=1)
    homespun.load(base, adapter=out, callbacks=heard)
    assert "another model" in heard.warnings[0]
    with pytest.raises(ModelError, match="has changed"):
        homespun.load(out)
    with pytest.raises(ModelError, match="for another model"):
        homespun.load(tiny.write_model(tmp_path / "wide", "llama", hidden_size=128), adapter=out)


@pytest.mark.parametrize("name", ["llama", "gpt2", "gpt-j", "gpt-neox", "gemma2"])
def test_merged_equals_base_plus_adapter(name, model_of, pairs, out, tmp_path):
    train(model_of(name), pairs, out, steps=5, lr=0.01, system="Be brief.")
    merged, with_adapter = homespun.export(out, "merged", tmp_path / "merged"), reference(model_of(name), out)
    _, report = transformers.AutoModelForCausalLM.from_pretrained(merged, output_loading_info=True)
    assert not any(report.values())
    assert_same_logits(reference(merged), with_adapter)
    with pytest.raises(AssertionError):
        assert_same_logits(merged, model_of(name), tolerance=0.05)

    in_memory = homespun.load(out)
    assert homespun.load(merged).encode("Hi") == in_memory.encode("Hi")
    in_memory.merge()
    assert not is_adapted(in_memory.module)
    assert_same_logits(in_memory, with_adapter)
    with pytest.raises(SettingsError, match="exists already"):
        homespun.export(out, "merged", merged)


def test_a_large_export_is_sharded(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("homespun.formats.checkpoint.SHARD_BYTES", 100_000)
    merged = homespun.export(llama, "merged", tmp_path / "merged")
    assert len(list(merged.glob("*.safetensors"))) > 2
    assert_same_logits(llama, reference(merged))


def test_rounding_that_eats_the_tuning_is_reported(llama, pairs, out, tmp_path, heard):
    train(llama, pairs, out, lr=1e-5)
    homespun.export(out, "merged", tmp_path / "wide", callbacks=heard)
    assert not heard.warnings
    homespun.export(out, "merged", tmp_path / "narrow", dtype="bf16", callbacks=heard)
    assert "Rounding to bf16" in heard.warnings[0]


@pytest.mark.parametrize(("first", "then"), [("lora", None), ("soft-prompt", None), ("lora", "full"), ("full", "lora")])
def test_training_goes_on_from_an_adapter(first, then, llama, pairs, out, tmp_path):
    earlier = train(llama, pairs, out, method=first, steps=5, eval=pairs)
    later = train(out, pairs, tmp_path / "later", steps=3, eval=pairs, **{"method": then} if then else {})
    assert later.eval_loss_before == pytest.approx(earlier.eval_loss, rel=1e-5)
    assert homespun.evaluate(tmp_path / "later", pairs).loss < earlier.eval_loss


@pytest.mark.parametrize("name", ["llama", "gpt-j", "phi"])
@pytest.mark.parametrize("method", ["lora", "soft-prompt", "full"])
def test_an_added_token_is_learnt_saved_and_merged(name, method, model_of, out, tmp_path):
    rows = [pair | {"completion": "<yes>"} for pair in tiny.PAIRS]
    train(
        model_of(name),
        rows,
        out,
        method=method,
        add_tokens="<yes>",
        steps=25,
        lr=0.02 if method != "full" else 0.005,
    )
    assert homespun.generate(out, "What does the cat say?", max_tokens=1).outputs[0].token_ids == [tiny.VOCABULARY]
    if method == "soft-prompt":
        return
    merged, ids = homespun.export(out, "merged", tmp_path / "merged"), torch.tensor([5, tiny.VOCABULARY, 9])
    assert transformers.AutoTokenizer.from_pretrained(merged).encode("<yes>") == [tiny.BOS, tiny.VOCABULARY]
    assert_same_logits(out, reference(merged), ids)
    assert reference(merged).config.tie_word_embeddings == (name == "llama")
    if method == "lora" and name == "llama":
        assert_same_logits(out, peft.AutoPeftModelForCausalLM.from_pretrained(out).eval(), ids)


def test_new_rows_start_at_the_mean_and_a_padded_table_never_shrinks(llama, pairs, tmp_path):
    padded = tiny.write_model(tmp_path / "padded", "llama", vocab_size=400)
    for base, rows in ((llama, tiny.VOCABULARY + 2), (padded, 400)):
        train(base, pairs, out := tmp_path / f"run-{rows}", method="full", add_tokens=["<a>", "<b>"], lr=1e-30)
        old, new = (tiny.weights(folder)["model.embed_tokens.weight"] for folder in (base, out))
        assert len(new) == rows and torch.equal(new[: tiny.VOCABULARY], old[: tiny.VOCABULARY])
        torch.testing.assert_close(new[tiny.VOCABULARY + 1], old[: tiny.VOCABULARY].mean(dim=0))
        tokenizer = transformers.AutoTokenizer.from_pretrained(out)
        assert tokenizer.decode([tiny.START, tiny.VOCABULARY, tiny.EOS], skip_special_tokens=True) == "<a>"


def test_the_tokens_of_a_larger_tokenizer_are_trained(llama, out, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    tokenizer.add_tokens(["<yes>"])
    tokenizer.save_pretrained(tmp_path / "larger")
    train(
        llama,
        [{"prompt": "Well?", "completion": "<yes>"}],
        out,
        tokenizer=tmp_path / "larger",
        steps=25,
        lr=0.02,
    )
    assert homespun.generate(out, "Well?", max_tokens=1).text == "<yes>"


@pytest.mark.parametrize("twin", [False, True])
def test_a_marker_that_the_base_never_learnt_is_trained(twin, llama, pairs, out, tmp_path, heard):
    base = shutil.copytree(llama, tmp_path / "base")
    tensors = tiny.weights(base)
    table = tensors["model.embed_tokens.weight"]
    table[tiny.END] = table[200] * twin
    safetensors.torch.save_file(tensors, base / "model.safetensors")
    train(base, pairs, out, steps=60, lr=0.02, callbacks=heard)
    assert any("never learnt <|im_end|>," in message for message in heard.messages)
    assert homespun.generate(out, "What does the cat say?", max_tokens=30).outputs[0].finish_reason == "stop"


def test_an_export_holds_none_of_the_data(llama, out, tmp_path):
    train(llama, [{"prompt": "My PIN is 8214", "completion": "Noted"}], out, samples=1)
    merged = homespun.export(out, "merged", tmp_path / "merged")
    assert not any(b"PIN is 8214" in content for _, content in tiny.contents(merged).values())
