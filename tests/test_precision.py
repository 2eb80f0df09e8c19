"""`--precision auto`. The probe's timing is replaced, so that no test depends on a clock."""

import json
from pathlib import Path

import pytest
import safetensors.torch
import tiny
import torch

import homespun
from homespun.ops.cpu import probe
from homespun.ops.cpu.int8 import Int8Weight
from homespun.ops.cpu.memory import as_stored
from homespun.ops.cpu.rescore import LIKELY, rescore
from homespun.training import precision


@pytest.fixture
def int8_is_fast(monkeypatch):
    monkeypatch.setattr(probe, "speedups", lambda: {"int8": 3.0})
    monkeypatch.setattr(precision, "SMALLEST_MODEL", 0)


def test_int8_is_checked_and_printed(int8_is_fast, llama, pairs, out, heard):
    result = tiny.train(llama, pairs, out, callbacks=heard)
    assert result.precision == "int8" and 0.992 < result.gradient_cosine < 1
    assert any(message.startswith("Precision: int8") for message in heard.messages)


def test_emulated_bf16_is_never_offered(monkeypatch):
    monkeypatch.setattr(probe, "NATIVE_BF16", False)
    monkeypatch.setattr(probe, "WORTHWHILE", 0)
    assert probe.speedups.__wrapped__().keys() == {"fp32", "int8"}


def test_int8_that_is_wrong_is_never_offered(monkeypatch):
    multiply = probe.Int8Weight.multiply
    monkeypatch.setattr(probe.Int8Weight, "multiply", lambda weight, x: multiply(weight, x).clamp(max=500))
    assert not probe.int8_is_right.__wrapped__()


def test_what_does_harm_is_kept_in_fp32(int8_is_fast, out, tmp_path, heard):
    """Pythia's attention is so sharp that int8 queries and keys ruin the gradient."""
    (story := tmp_path / "story.txt").write_text(tiny.STORY)
    result = tiny.train("EleutherAI/pythia-70m", story, out, steps=1, batch_size=1, callbacks=heard)
    assert result.precision == "int8" and result.gradient_cosine > 0.992
    assert any("of the weights in fp32" in message for message in heard.messages)


def test_a_later_check_can_fall_back_and_a_resumed_run_follows_it(
    int8_is_fast, llama, pairs, out, tmp_path, heard, monkeypatch
):
    class Stricter(type(heard)):
        def on_step(self, step, total):
            super().on_step(step, total)
            for name in ("ACCEPTED", "AIMED_AT"):
                monkeypatch.setattr(precision, name, 1.1 if 4 <= step.step < total else 0.992)

    listener = Stricter()
    monkeypatch.setattr("homespun.training.precision.CHECK_EVERY", 500)
    assert tiny.train(llama, pairs, tmp_path / "unbroken", steps=10, callbacks=listener).precision == "fp32"
    assert any("had fallen" in message for message in listener.messages)
    listener.stop_after = 3
    assert tiny.train(llama, pairs, out, steps=10, callbacks=listener).precision == "int8"
    monkeypatch.setattr(probe, "speedups", dict)  # as on another machine
    tiny.train(llama, pairs, out, steps=10, callbacks=listener)
    tiny.assert_same_weights(out, tmp_path / "unbroken")


def test_int8_is_refused_where_it_cannot_run(model_of):
    with pytest.raises(homespun.SettingsError, match="runs through Transformers"):
        homespun.load(model_of("phi"), precision="int8")
    assert homespun.load(model_of("llama-odd-sizes"), precision="int8").logits([5]).dtype == torch.float32


@pytest.mark.parametrize("name", ["llama", "gpt-j"])
def test_full_tuning_in_int8_follows_fp32(name, int8_is_fast, model_of, pairs, tmp_path, monkeypatch):
    monkeypatch.setattr("homespun.training.precision.CONVERTING_PAYS", 0)
    losses = {}
    for asked, used in (("auto", "int8"), ("fp32", "fp32")):
        options = {"method": "full", "precision": asked, "steps": 20, "lr": 1e-3, "eval": pairs}
        result = tiny.train(model_of(name), pairs, tmp_path / asked, **options)
        losses[used] = homespun.evaluate(tmp_path / asked, pairs, base=False).loss
        assert result.precision == used and result.eval_loss == pytest.approx(losses[used], rel=0.01)
    assert losses["int8"] == pytest.approx(losses["fp32"], rel=0.01) and losses["int8"] < result.eval_loss_before - 1


@pytest.fixture
def conversions(monkeypatch):
    """Tiny models count as large enough for int8. Gives a list that grows with each matrix that is converted."""
    converted, convert = [], Int8Weight.of
    monkeypatch.setattr("homespun.loading.precision.SMALLEST_MODEL", 0)
    monkeypatch.setattr("homespun.loading.precision.BYTE_PRODUCT", "fast")
    monkeypatch.setattr(Int8Weight, "of", lambda *given, **more: converted.append(1) or convert(*given, **more))
    return converted


def test_int8_weights_are_kept_on_disk_until_the_model_changes(conversions, tmp_path):
    folder = tiny.write_model(tmp_path / "model", "gpt-j")

    def load():
        conversions.clear()
        return homespun.load(folder).logits(tiny.IDS.tolist()), bool(conversions)

    (first, converted), (again, converted_again) = load(), load()
    assert converted and not converted_again and torch.equal(first, again)
    [entry] = (tmp_path / "cache").glob("int8/*/1.up")
    entry.write_bytes(entry.read_bytes()[:-100])
    assert torch.equal(load()[0], first) and conversions
    weights = tiny.weights(folder)
    weights["transformer.h.1.mlp.fc_in.weight"] *= -1
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    assert not torch.allclose(load()[0], first, atol=0.1)


def test_int8_that_strays_is_not_chosen_for_generation(conversions, llama, heard, monkeypatch):
    monkeypatch.setattr("homespun.loading.precision.MOST_DIVERGENCE", 1e-9)
    for _ in range(2):
        conversions.clear()
        tiny.assert_same_logits(homespun.load(llama, callbacks=heard), tiny.reference(llama))
    assert not conversions and sum("runs in fp32" in message for message in heard.messages) == 2
    assert homespun.load(llama, precision="int8").module.weights.arithmetic.precision == "int8"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_likely_tokens_are_scored_again_in_float(dtype):
    table, hidden, bias = torch.randn(4000, 64).to(dtype), torch.randn(3, 64) / 3, torch.randn(4000)
    exact, centre = hidden @ table.float().T + bias, table.float().mean(dim=0)
    logits = exact - (hidden @ centre)[:, None] + 0.05
    rescore(logits.numpy(), hidden.numpy(), as_stored(table), centre.numpy(), bias.numpy(), 3990)
    probabilities, error = exact[:, :3990].softmax(dim=1), (logits - exact)[:, :3990]
    assert error[probabilities > 1.01 * LIKELY].abs().max() < 1e-4
    assert (error[probabilities < 0.99 * LIKELY] - 0.05).abs().max() < 1e-4


def test_generation_in_int8_is_close_to_transformers_on_a_real_model():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = homespun.load(name, precision="int8")
    rows = map(json.loads, (Path(__file__).parents[1] / "examples" / "pirate.jsonl").read_bytes().splitlines()[:8])
    ids = model.encode(" ".join(str(text) for row in rows for text in row.values()), raw=True)
    with torch.no_grad():
        exact = tiny.reference(name)(torch.tensor([ids])).logits[0].log_softmax(dim=1)
    assert torch.kl_div(model.logits(ids).log_softmax(dim=1), exact, log_target=True).sum(dim=1).mean() <= 0.005


def test_a_run_with_new_landmarks_moves_back_up(int8_is_fast, llama, pairs, tmp_path, heard, monkeypatch):
    monkeypatch.setattr(precision, "CHECK_EVERY", 300)
    monkeypatch.setattr(heard, "should_stop", lambda: monkeypatch.setattr(precision, "ACCEPTED", 0.9))
    for options, reached in ({"landmarks": 7}, "int8"), ({}, "fp32"):
        for name in "ACCEPTED", "AIMED_AT":
            monkeypatch.setattr(precision, name, 1.1)
        heard.messages.clear()
        assert tiny.train(llama, pairs, tmp_path / reached, steps=3, callbacks=heard, **options).precision == reached
        assert "Precision: fp32." in heard.messages
