"""Every command on an imitated accelerator, which takes the reference ops as Apple's GPUs do, against the CPU.

With HOMESPUN_TEST_GPU=1, a real GPU stands in for it.
"""

import shutil
from functools import partial

import imitation
import pytest
import tiny
import torch
from tiny import IDS, train
from torch.utils.checkpoint import checkpoint

import homespun
from homespun import SettingsError
from homespun.model import devices
from homespun.training.state import Progress, State

FAR = {"device": "mps", "precision": "fp32"}
REAL = {"auto": "cpu", "mps": "cuda"}
only_imitated = pytest.mark.skipif(torch.cuda.is_available(), reason="It is about what only the imitation does")


@pytest.fixture(autouse=True)
def accelerator(monkeypatch):
    if torch.cuda.is_available():
        monkeypatch.setattr(devices, "find_place", lambda name, find=devices.find_place: find(REAL.get(name, name)))
        yield
        return
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(devices, "Portable", lambda place, kind=devices.Portable: kind(imitation.PLACE))
    monkeypatch.setattr("homespun.ops.reference.checkpoint", partial(checkpoint, determinism_check="none"))
    devices._device_at.cache_clear()
    with imitation.Imitation():
        yield
    devices._device_at.cache_clear()


@only_imitated
def test_the_imitation_refuses_what_a_gpu_would(llama):
    table = homespun.load(llama, **FAR).module.tables[0].matrix
    for mistake in lambda: table.numpy(), lambda: table + torch.ones(64), lambda: torch.ones(9)[table[0].long() * 0]:
        with pytest.raises((TypeError, AssertionError)):
            mistake()


@pytest.mark.parametrize("name", ["llama", "gemma3", "gpt2", "xglm", "bloom", "phi"])
def test_logits_equal_transformers(name, model_of):
    ours = homespun.load(model_of(name), **FAR).logits(IDS.tolist())
    with torch.no_grad():
        torch.testing.assert_close(ours, tiny.reference(model_of(name))(IDS[None]).logits[0], atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"dropout": 0.1, "add_tokens": ["moo moo"], "keep_best": True}),
        ("gpt2", {"soft_tokens": 3, "optimizer": "adafactor", "momentum": 0.5}),
        ("gpt-j", {"method": "full", "optimizer": "adafactor", "recompute": True}),
        ("llama", {"landmarks": 7, "max_length": 32, "bits": 4}),
        ("phi", {}),
    ],
    ids=str,
)
def test_a_run_equals_the_cpus_and_resumes_there(name, options, model_of, pairs, tmp_path, heard):
    options = options | {"steps": 4, "eval": pairs, "samples": 1, "lr": 1e-3, "precision": "fp32"}
    near = train(model_of(name), pairs, tmp_path / "near", **options)
    for heard.stop_after, device in (1, "mps"), (2, "cpu"), (None, "mps"):
        far = train(model_of(name), pairs, tmp_path / "far", callbacks=heard, device=device, **options)
    assert far.eval_loss == pytest.approx(near.eval_loss, abs=1e-4) and far.samples[0].before == near.samples[0].before
    tiny.assert_same_weights(tmp_path / "near", tmp_path / "far", 2e-4)
    models = [homespun.load(tmp_path / "far", **where) for where in (FAR, {})]
    tiny.assert_same_logits(*models)
    answers = [homespun.generate(model, IDS.tolist(), max_tokens=9, n=2, seed=1, temperature=1) for model in models]
    assert answers[0] == answers[1]


@pytest.mark.parametrize("layers", ["gpu=1", "cpu=2,disk=2", "disk=5"])
def test_layers_in_main_memory_and_on_disk_change_nothing(layers, pairs, tmp_path, heard):
    folder = tiny.write_model(tmp_path / "deep", "llama", num_hidden_layers=5)
    split, whole = homespun.load(folder, layers=layers, callbacks=heard, **FAR), homespun.load(folder, **FAR)
    counts = [int(line.split()[1]) for line in heard.messages[-1].splitlines()[1:]]
    assert counts == {"gpu=1": [1, 4, 0], "cpu=2,disk=2": [1, 2, 2], "disk=5": [0, 0, 5]}[layers]
    assert torch.equal(split.logits("Hi"), whole.logits("Hi"))
    train(folder, pairs, tmp_path / "split", steps=2, layers=layers, **FAR)
    train(folder, pairs, tmp_path / "whole", steps=2, **FAR)
    tiny.assert_same_weights(tmp_path / "split", tmp_path / "whole")


@only_imitated
def test_auto_checks_fp16_and_a_loss_scale_that_overflows_comes_down(llama, pairs, tmp_path, monkeypatch):
    monkeypatch.setattr("homespun.training.precision.SMALLEST_MODEL", 0)
    exact = train(llama, pairs, tmp_path / "fp32", steps=4, **FAR)
    monkeypatch.setattr("homespun.training.run.State", partial(State, progress=Progress(loss_scale=2.0**24)))
    narrow = train(llama, pairs, tmp_path / "fp16", steps=4, device="mps")
    assert narrow.precision == "fp16" and narrow.gradient_cosine > 0.999
    assert narrow.steps == 4 and narrow.train_loss == pytest.approx(exact.train_loss, rel=1e-3)


def test_the_other_commands(llama, adapters, pairs, tmp_path, monkeypatch):
    monkeypatch.setattr("homespun.training.rehearsal.SECONDS", 0.01)
    assert [place.device for place in homespun.plan(llama, pairs, **FAR).placement] == ["gpu", "cpu", "disk"]
    near, far = (homespun.evaluate(adapters / "tokens", pairs, metric="exact", **where) for where in ({}, FAR))
    assert (far.loss, far.base.loss) == pytest.approx((near.loss, near.base.loss), abs=1e-4)
    homespun.quantize(adapters / "lora", tmp_path / "small", bits=8, calibration_tokens=256, **FAR)
    tiny.assert_same_logits(tmp_path / "small", adapters / "lora", tolerance=0.1)
    model = homespun.load(shutil.copytree(adapters / "tokens", tmp_path / "tokens"), **FAR)
    model.merge()
    model.save(tmp_path / "merged")
    tiny.assert_same_logits(tmp_path / "merged", adapters / "tokens")


@only_imitated
@pytest.mark.parametrize(
    ("options", "cause"),
    [({"device": "cuda"}, "needs a GPU"), ({"device": "gpu"}, "Give auto"), (FAR | {"precision": "int8"}, "not run")],
)
def test_what_a_device_cannot_do_is_named(options, cause, llama):
    with pytest.raises(SettingsError, match=cause):
        homespun.load(llama, **options)
