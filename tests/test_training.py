"""The loop: its gradients, its rates and its optimizers."""

import json
import math
import shutil

import numpy as np
import peft
import pytest
import safetensors.torch
import tiny
import torch
import transformers
from tiny import assert_same_weights, train

import homespun
from homespun import RunError, SettingsError
from homespun.data.packing import micro_batches, pack
from homespun.data.samples import Example
from homespun.settings import TrainSettings
from homespun.training.optimizers import OPTIMIZERS

METHODS = ["lora", "soft-prompt", "full"]


def random_rows(*lengths, prompt=3):
    rows = [
        torch.randint(4, tiny.VOCABULARY, (n,), generator=torch.Generator().manual_seed(n)).tolist() for n in lengths
    ]
    return [{"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]} for ids in rows]


def test_steps_equal_a_plain_peft_loop(llama, out, tmp_path, heard):
    """The rows have 2, 200 and 30 targets, and each goes through alone."""
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj", "down_proj"])
    theirs, rows = peft.get_peft_model(tiny.reference(llama), config), random_rows(5, 203, 33)
    theirs.save_pretrained(tmp_path / "start")
    options = {
        "lr": 0.01,
        "betas": (0.8, 0.9),
        "weight_decay": 0.1,
        "clip": 0.05,
        "schedule": "linear",
        "warmup": 0,
    }
    train(tmp_path / "start", rows, out, steps=4, micro_batch=1, callbacks=heard, **options)

    parameters = [parameter for parameter in theirs.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, 0.01, (0.8, 0.9), weight_decay=0.1)
    rates = transformers.get_linear_schedule_with_warmup(optimizer, 0, 4)
    padded = {
        key: torch.nn.utils.rnn.pad_sequence([torch.tensor(row[key]) for row in rows], True, filler)
        for key, filler in (("input_ids", 0), ("labels", -100))
    }
    for step in heard.steps:
        (loss := theirs(**padded).loss).backward()
        norm = torch.nn.utils.clip_grad_norm_(parameters, 0.05)
        assert norm > 0.05 and (step.loss, step.gradient_norm) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
        optimizer.step(), optimizer.zero_grad(), rates.step()
    tiny.assert_same_logits(out, theirs, tolerance=2e-3)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("cost", [{"micro_batch": 1}, {"recompute": True}], ids=str)
def test_what_only_changes_the_cost_leaves_each_step_alone(method, cost, llama, pairs, tmp_path, heard):
    for name, options in (("plain", {}), ("other", cost)):
        train(llama, pairs, tmp_path / name, method=method, steps=4, callbacks=heard, **options)
    plain, other = np.array([(step.loss, step.gradient_norm) for step in heard.steps]).reshape(2, 4, 2)
    np.testing.assert_allclose(plain, other, rtol=1e-4)
    assert plain[:, 1].min() > 0


def test_recomputing_repeats_dropout_and_every_tensor_moves(llama, pairs, tmp_path):
    for name, options in {"plain": {}, "redone": {"recompute": True}, "start": {"lr": 1e-30}}.items():
        train(llama, pairs, tmp_path / name, steps=3, dropout=0.3, **options)
    assert_same_weights(tmp_path / "plain", tmp_path / "redone")
    start = tiny.weights(tmp_path / "start")
    assert all((tensor - start[name]).abs().max() > 1e-5 for name, tensor in tiny.weights(tmp_path / "redone").items())


def test_a_short_last_batch_has_its_full_weight(llama, tmp_path, heard):
    rows = random_rows(10) * 6
    train(llama, rows, tmp_path / "short", batch_size=4, micro_batch=1, callbacks=heard)
    train(llama, rows[:4], tmp_path / "plain", batch_size=2, callbacks=heard)
    assert [step.tokens for step in heard.steps[:2]] == [40, 60]
    assert heard.steps[1].gradient_norm == pytest.approx(heard.steps[3].gradient_norm, rel=1e-4)
    assert_same_weights(tmp_path / "short", tmp_path / "plain", 2e-5)


@pytest.mark.parametrize("name", ["llama", "llama-odd-sizes", "gpt2", "mistral", "bloom", "gemma2"])
@pytest.mark.parametrize("opening", [0, 12])
def test_packed_examples_do_not_see_each_other(name, opening, model_of):
    network = homespun.load(model_of(name)).module
    examples = [
        Example(
            np.array([*range(5, 5 + opening), *row["input_ids"]]),
            np.arange(opening + len(row["labels"])) >= opening + 3,
        )
        for row in random_rows(9, 30, 17)
    ]
    [batch] = micro_batches(examples, 512)
    assert len(batch.ids) == opening + 8 + 29 + 16
    assert network.loss(batch).item() == pytest.approx(
        sum(network.loss(pack([one])).item() for one in examples), rel=1e-5
    )
    before = network(pack(examples))[0]
    examples[0].ids[opening + 1 :] = 7
    assert torch.equal(network(pack(examples))[0][6:], before[6:])


@pytest.mark.parametrize(
    ("options", "curve"),
    [
        ({"schedule": "constant"}, lambda n: 1),
        ({"schedule": "linear"}, lambda n: 1 - n / 18),
        ({"schedule": "cosine"}, lambda n: math.cos(math.pi * n / 36) ** 2),
        ({"schedule": "cosine-floor"}, lambda n: 0.1 + 0.9 * math.cos(math.pi * n / 36) ** 2),
        ({"schedule": "cosine-restarts", "cycle_steps": 7}, lambda n: math.cos(math.pi * (n % 7) / 14) ** 2),
        ({"schedule": "cosine-restarts", "cycle_steps": 100}, lambda n: math.cos(math.pi * n / 200) ** 2),
    ],
)
def test_the_rate_follows_its_curve_to_the_last_step(options, curve, llama, out, heard):
    train(llama, random_rows(6), out, steps=20, warmup=2, lr=1e-3, callbacks=heard, **options)
    assert [step.learning_rate * 1000 for step in heard.steps] == pytest.approx([0.5, 1, *map(curve, range(18))])
    assert heard.steps[-1].learning_rate > 0


def test_fractional_epochs(llama, pairs, out):
    assert train(llama, pairs, out, epochs=1.5, batch_size=2).steps == 9


@pytest.mark.parametrize("momentum", [0, 0.9])
def test_adafactor_equals_that_of_transformers(momentum):
    torch.manual_seed(0)
    ours = {name: torch.nn.Parameter(torch.randn(shape)) for name, shape in {"matrix": (7, 5), "bias": (7,)}.items()}
    theirs = {name: torch.nn.Parameter(parameter.detach().clone()) for name, parameter in ours.items()}
    settings = TrainSettings(optimizer="adafactor", momentum=momentum, decay_rate=0.7, weight_decay=0.2)
    optimizer = OPTIMIZERS["adafactor"](ours, settings)
    groups = [{"params": [theirs["matrix"]], "weight_decay": 0.2}, {"params": [theirs["bias"]]}]
    wanted = transformers.Adafactor(
        groups, 0.1, decay_rate=-0.7, beta1=momentum or None, scale_parameter=False, relative_step=False
    )
    for step in range(1, 6):
        for name in ours:
            theirs[name].grad = step * torch.randn_like(ours[name])
            ours[name].grad = theirs[name].grad.clone()
        optimizer.update(step, 0.1), wanted.step()
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("name", ["llama", "gemma2"])
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("optimizer", ["adamw", "adafactor"])
def test_every_method_learns_with_its_defaults(name, method, optimizer, model_of, pairs, out):
    result = train(model_of(name), pairs, out, method=method, optimizer=optimizer, steps=15, eval=pairs, samples=1)
    assert result.eval_loss < result.eval_loss_before - 0.03
    scored = homespun.evaluate(out, pairs)
    assert (scored.loss, scored.base.loss) == pytest.approx((result.eval_loss, result.eval_loss_before), rel=1e-5)
    assert homespun.generate(out, result.samples[0].prompt, max_tokens=40).text == result.samples[0].after


def test_an_overfitted_model_answers_and_stops(model_of, pairs, out, tmp_path):
    train(model_of("qwen2"), pairs, out, method="full", steps=120, lr=3e-3, batch_size=12, chat_template="plain")
    [answer] = homespun.generate(out, "What does the duck say?").outputs
    assert (answer.text, answer.finish_reason) == ("It says quack quack.", "stop")
    scored = homespun.evaluate(out, pairs, metric="exact", predictions=tmp_path / "predictions.jsonl")
    assert (scored.exact_match, scored.base.exact_match) == (1, 0)
    first = json.loads((tmp_path / "predictions.jsonl").read_text("utf-8").split("\n")[0])
    assert first["expected"] == first["prediction"] == "It says meow." != first["base_prediction"]

    reworded = [pair | {"completion": pair["completion"].replace("It says", "Surely")} for pair in tiny.PAIRS]
    assert homespun.evaluate(out, reworded, metric="exact", base=False).exact_match == 0
    assert homespun.evaluate(out, reworded, metric="exact", base=False, pattern=r"(\w+)\.").exact_match == 1


def test_the_seed_decides_everything(llama, pairs, tmp_path):
    before = torch.get_rng_state()
    for name, seed in (("one", 1), ("same", 1), ("other", 2)):
        train(llama, pairs, tmp_path / name, batch_size=3, dropout=0.1, seed=seed)
    assert torch.equal(before, torch.get_rng_state())
    assert_same_weights(tmp_path / "one", tmp_path / "same")
    with pytest.raises(AssertionError):
        assert_same_weights(tmp_path / "one", tmp_path / "other", 1e-3)


def test_the_best_weights_are_kept_and_patience_runs_out(llama, pairs, out, heard):
    unlike = [{"prompt": "What does the fox say?", "completion": "It says: Z9#Q! 77 &&& ÿ"}]
    options = {"eval": unlike, "eval_every": 2, "patience": 3, "method": "full", "lr": 0.01, "steps": 200}
    result = train(llama, pairs, out, callbacks=heard, **options)
    losses = [step.eval_loss for step in heard.steps if step.eval_loss]
    assert result.steps == result.best_step + 6 < 200 and result.eval_loss == min(losses) < losses[-1]
    assert homespun.evaluate(out, unlike).loss == pytest.approx(min(losses), rel=1e-5)
    assert train(llama, pairs, out, **options).steps == result.steps


def test_small_updates_survive_a_bf16_checkpoint(llama, pairs, tmp_path):
    narrow = shutil.copytree(llama, tmp_path / "narrow")
    start = {name: tensor.bfloat16() for name, tensor in tiny.weights(llama).items()}
    safetensors.torch.save_file(start, narrow / "model.safetensors")
    moved = {}
    for precision in ("fp32", "bf16"):
        train(
            narrow,
            pairs,
            tmp_path / precision,
            method="full",
            precision=precision,
            lr=1e-5,
            steps=30,
            schedule="constant",
        )
        moved[precision] = tiny.weights(tmp_path / precision)["model.norm.weight"] - start["model.norm.weight"].float()
    assert 1e-4 < moved["bf16"].abs().max() < 1e-3  # far below bf16's step of 0.004
    assert torch.cosine_similarity(moved["fp32"], moved["bf16"], dim=0) > 0.99


def test_an_overflow_stops_the_run_before_it_reaches_the_weights(llama, pairs, out, tmp_path):
    loud = shutil.copytree(llama, tmp_path / "loud")
    tensors = tiny.weights(loud)
    tensors["model.layers.0.mlp.up_proj.weight"] *= 1e5
    safetensors.torch.save_file(tensors, loud / "model.safetensors")
    with pytest.raises(RunError, match="fp16 overflowed"):
        train(loud, pairs, out, precision="fp16")
    assert all(
        tensor.isfinite().all()
        for path in out.rglob("*.safetensors")
        for tensor in safetensors.torch.load_file(path).values()
    )
    with pytest.raises(homespun.ModelError, match="fp16"):
        homespun.generate(loud, "Hi " * 30, precision="fp16")  # a few rows would be multiplied in fp32
    assert math.isfinite(train(loud, pairs, out).train_loss)


def test_targets_decide_what_is_trained(llama, pairs, out, tmp_path):
    result = train(llama, pairs, out, targets="q_proj,v_proj", rank=3)
    assert {name.split(".")[-3] for name in tiny.weights(out)} == {"q_proj", "v_proj"}
    assert result.trained_parameters == sum(tensor.numel() for tensor in tiny.weights(out).values())
    with pytest.raises(SettingsError, match=r"query matches no linear layer.*q_proj"):
        train(llama, pairs, tmp_path / "other", targets="query")
    assert not (tmp_path / "other").exists()


@pytest.mark.parametrize("start", ["type", "file", "folder", "type without a spec"])
def test_from_scratch(start, llama, pairs, out):
    model = {"type": "llama", "file": llama / "config.json", "folder": llama, "type without a spec": "olmo"}[start]
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    options = {"from_scratch": True, "tokenizer": llama, "override": sizes, "eval": pairs}
    train(model, pairs, out, steps=10, **options)
    result = train(model, pairs, out, steps=20, **options)
    assert result.eval_loss_before == pytest.approx(math.log(tiny.VOCABULARY), abs=0.1)
    assert result.eval_loss < result.eval_loss_before - 0.2
    assert tiny.reference(out).config.hidden_size == 32
    tiny.assert_same_logits(out, tiny.reference(out))
