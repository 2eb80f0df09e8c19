"""A run folder: stopping, killing, resuming, and what is refused."""

import datetime
import json
import os
import signal
import subprocess
import sys
import time

import pytest
import tiny
from tiny import assert_same_weights, train

import homespun
from homespun import RunError

OPTIONS = {"steps": 10, "batch_size": 3, "warmup": 7}  # four steps an epoch
VARIANTS = [
    {"dropout": 0.2},
    {"precision": "int8", "add_tokens": "quack"},
    {"method": "soft-prompt", "optimizer": "adafactor", "momentum": 0.9},
    {"method": "full", "precision": "int8", "eval": tiny.PAIRS[:2], "eval_every": 3, "keep_best": True},
]


def metrics(folder):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [{key: value for key, value in line.items() if key != "seconds"} for line in lines]


@pytest.mark.parametrize("cut", [4, 6])
@pytest.mark.parametrize("variant", VARIANTS, ids=lambda variant: ",".join(variant))
def test_a_resumed_run_equals_an_unbroken_one(cut, variant, llama, pairs, out, tmp_path, heard):
    train(llama, pairs, tmp_path / "unbroken", **OPTIONS | variant)
    heard.stop_after = cut
    assert not train(llama, pairs, out, callbacks=heard, **OPTIONS | variant).finished
    assert train(llama, pairs, out, callbacks=heard, **OPTIONS | variant).finished
    assert [step.step for step in heard.steps] == list(range(1, 11))
    assert metrics(out) == metrics(tmp_path / "unbroken")
    assert_same_weights(out, tmp_path / "unbroken")


def command(*arguments):
    return [sys.executable, "-m", "homespun", "train", *map(str, arguments), "--quiet", "--json"]


def start_and_wait(arguments, path):
    """Until `path` is there and has changed."""

    def stamp():
        return path.stat().st_mtime_ns if path.exists() else None

    before, process = (
        stamp(),
        subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True),
    )
    while stamp() == before and process.poll() is None:
        time.sleep(0.001)
    return process


@pytest.mark.skipif(os.name == "nt", reason="Windows cannot send Ctrl-C to one child")
def test_ctrl_c_saves(llama, pairs, out):
    process = start_and_wait(command(llama, pairs, "--out", out, "--steps", 100_000), out / "metrics.jsonl")
    while not (out / "metrics.jsonl").stat().st_size:
        time.sleep(0.01)
    with pytest.raises(RunError, match="Another run is writing"):
        homespun.train(llama, pairs, out, steps=100_000)
    process.send_signal(signal.SIGINT)
    assert process.communicate()[1].startswith("Stopped.") and process.returncode == 130
    assert (out / "checkpoints" / f"step-{len(metrics(out)):09}.safetensors").exists()
    homespun.load(out)


def test_a_full_disk_leaves_the_last_checkpoint(llama, pairs, out, tmp_path, heard, monkeypatch):
    def fail_from_step_six(descriptor):
        if len(heard.steps) >= 6:
            raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(RunError, match="No space left"):
        patch.setattr(os, "fsync", fail_from_step_six)
        train(llama, pairs, out, save_every=3, keep=1, callbacks=heard, **OPTIONS)
    train(llama, pairs, out, callbacks=heard, **OPTIONS)
    assert "Resuming from step 3 of 10." in heard.messages
    train(llama, pairs, tmp_path / "unbroken", **OPTIONS)
    assert_same_weights(out, tmp_path / "unbroken")


def test_a_damaged_checkpoint_is_passed_over(llama, pairs, out, heard):
    train(llama, pairs, out, save_every=4, **OPTIONS)
    wanted = tiny.weights(out)
    os.truncate(out / "checkpoints" / "step-000000010.safetensors", 9000)
    train(llama, pairs, out, callbacks=heard, **OPTIONS)
    assert "damaged" in heard.warnings[0] and [step.step for step in heard.steps] == [9, 10]
    assert all(tensor.equal(wanted[name]) for name, tensor in tiny.weights(out).items())


def test_a_run_without_its_checkpoints_is_not_overwritten(llama, pairs, out):
    train(llama, pairs, out)
    for path in (out / "checkpoints").iterdir():
        path.unlink()
    with pytest.raises(RunError, match="no checkpoint to resume from"):
        train(llama, pairs, out, epochs=2)


def test_the_last_steps_are_saved_and_old_checkpoints_go(llama, pairs, out, tmp_path, heard):
    train(llama, pairs, out, steps=25, save_every=10, callbacks=heard)
    assert [(int(path.stem[5:]), path.exists()) for path in heard.saved] == [
        (10, False),
        (20, True),
        (25, True),
    ]
    train(llama, pairs, tmp_path / "once", steps=25)
    assert_same_weights(out, tmp_path / "once")


def test_more_epochs_and_another_budget_resume(llama, pairs, out, heard):
    first = train(llama, pairs, out, epochs=1)
    assert train(llama, pairs, out, epochs=1, callbacks=heard) == first
    train(llama, pairs, out, epochs=2, memory="64GB", micro_batch=30, callbacks=heard)
    assert [step.step for step in heard.steps] == [3, 4]


def test_another_run_is_refused_and_nothing_is_touched(llama, pairs, out, tmp_path):
    train(llama, pairs, out, steps=3)
    before, twin = tiny.contents(out), tiny.write_model(tmp_path / "twin", "llama", seed=1)
    for model, data, options, message in [
        (twin, pairs, {}, "another model"),
        (out, pairs, {}, "another model"),
        (llama, tiny.PAIRS[1:], {}, "other data"),
        (llama, pairs, {"system": "Be brief."}, "other data"),
        (llama, pairs, {"rank": 4}, "--rank 16"),
        (llama, pairs, {"lr": 0.1}, "--lr left out"),
        (llama, pairs, {"steps": 2}, "at step 3 already"),
    ]:
        with pytest.raises(RunError, match=message):
            train(model, data, out, **{"steps": 3} | options)
    after = tiny.contents(out)
    assert {**after, out / ".lock": None} == {**before, out / ".lock": None}


def test_a_folder_that_holds_something_else_is_refused(llama, pairs):
    with pytest.raises(RunError, match="not empty"):
        train(llama, pairs, llama)


def test_a_newer_format_is_named(llama, pairs, out):
    train(llama, pairs, out)
    tiny.edit_json(out / "homespun.json", format=99)
    with pytest.raises(RunError, match="format 99"):
        homespun.load(out)


def test_a_template_that_writes_the_date_resumes_on_another_day(llama, pairs, out, monkeypatch):
    class Tomorrow(datetime.date):
        @classmethod
        def today(cls):
            return super().today() + datetime.timedelta(1)

    dated = "{{ strftime_now('%d %b') }}" + tiny.CHATML
    train(llama, pairs, out, chat_template=dated)
    prompt = homespun.load(out).encode("Hi")
    monkeypatch.setattr("homespun.text.tokenizer.date", Tomorrow)
    assert train(llama, pairs, out, chat_template=dated, epochs=2).steps == 4
    assert homespun.load(out).encode("Hi") == prompt != homespun.load(llama, chat_template=dated).encode("Hi")
