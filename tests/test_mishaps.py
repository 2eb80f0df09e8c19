"""Kills, full disks, caches that cannot be written and a network that is down. Nothing is lost."""

import json
import os
import random
import shutil
import socket
import subprocess
import sys
import time

import children
import pytest
import tiny
from test_resume import metrics

import homespun
from homespun import RunError
from homespun.exporting.destination import workshop_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these use Linux's limits on a process")


def stamp(path):
    try:
        return path.stat().st_mtime_ns
    except FileNotFoundError:
        return None


def kill_soon_after_a_change(path, delay, *job, **options):
    """Whether it was still at work."""
    before, process = stamp(path), children.start(*job, **options)
    while stamp(path) in (before, None) and process.is_alive():
        time.sleep(0.001)
    time.sleep(delay)
    process.kill()
    process.join()
    assert process.exitcode in (0, -9)
    return bool(process.exitcode)


def test_training_that_is_killed_thirty_times_ends_as_an_unbroken_run(llama, pairs, out, tmp_path):
    """With a checkpoint at every step, most of the time goes on writing, so that is where most kills land."""
    options = {"batch_size": 2, "dropout": 0.1, "save_every": 1, "keep": 1, "precision": "int8", "samples": 0}
    options, delays = options | {"steps": 10_000, "schedule": "constant", "warmup": 2}, random.Random(0)
    for kill, sign in enumerate([out, out / "homespun.json", *[out / "checkpoints"] * 28]):
        assert kill_soon_after_a_change(
            sign, delays.uniform(0, 0.08) * (kill > 1), "train", llama, pairs, out, **options
        )
        if (out / "adapter_config.json").exists():
            homespun.load(out)
    steps = len((out / "metrics.jsonl").read_bytes().splitlines()) + 2
    for folder in out, tmp_path / "unbroken":
        homespun.train(llama, pairs, folder, **options | {"steps": steps})
    tiny.assert_same_weights(out, tmp_path / "unbroken")
    assert steps > 10 and metrics(out) == metrics(tmp_path / "unbroken")
    assert [path.name for path in (out / "checkpoints").iterdir()] == [f"step-{steps:09}.safetensors"]
    assert [path.name for path in out.rglob(".*")] in ([], [".lock"])


def bytes_in(folder):
    return {path.relative_to(folder): content for path, (_, content) in tiny.contents(folder).items()}


@pytest.mark.parametrize("form", ["merged", "gguf"])
def test_an_export_that_is_killed_ten_times_is_whole_or_absent_and_leaves_no_litter(form, adapters, tmp_path):
    run, delays, kills = adapters / "lora", random.Random(0), 0
    whole, out = homespun.export(run, form, tmp_path / "whole" / "export"), tmp_path / "killed" / "export"
    longest = 0.1
    while kills < 10:
        kill_soon_after_a_change(
            out.parent / ".export.unfinished/work", delays.uniform(0, longest), "export", run, form, out
        )
        if out.exists():  # it was quicker
            assert bytes_in(whole.parent).items() <= bytes_in(out.parent).items()
            shutil.rmtree(out.parent)
            longest /= 2
        else:
            kills += 1
    homespun.export(run, form, out)
    assert bytes_in(out.parent) == bytes_in(whole.parent)


def test_two_exports_cannot_write_to_one_place(adapters, out):
    with workshop_for(out) as path:
        path.write_text("first")
        with pytest.raises(RunError, match="Another export is writing"):
            homespun.export(adapters / "lora", "merged", out)
    assert out.read_text() == "first"


@pytest.mark.parametrize("form", ["merged", "gguf"])
def test_an_export_that_runs_out_of_room_leaves_nothing(form, adapters, tmp_path):
    homespun.export(adapters / "lora", form, tmp_path / "first")  # so that no kernel has yet to be stored
    with pytest.raises(RunError, match="Cannot write"):
        children.call_limited("export", adapters / "lora", form, tmp_path / "full" / "export", file_bytes=50_000)
    assert not any((tmp_path / "full").iterdir())


def test_tokens_that_run_out_of_room(llama):
    with pytest.raises(RunError, match=r"Cannot keep the tokens.*too large"):
        children.call_limited("preview", llama, [{"text": tiny.STORY}] * 50, file_bytes=10_000)


def generate(model, *flags, **environment):
    command = [sys.executable, "-m", "homespun", "generate", model, "Hi", "--max-tokens", 3, "--json", *flags]
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, env=os.environ | environment)


def test_no_cache_can_be_written(tmp_path, monkeypatch):
    """Below a file, nobody can make a folder."""
    (blocked := tmp_path / "cache").touch()
    model = tiny.write_model(tmp_path / "model", "llama")
    monkeypatch.setattr("homespun.loading.precision.SMALLEST_MODEL", 0)
    monkeypatch.setattr("homespun.data.prepare.CACHED_FROM", 0)
    tiny.train(model, tiny.write_rows(tmp_path / "pairs.jsonl", tiny.PAIRS), tmp_path / "run")
    tiny.assert_same_logits(homespun.load(model, precision="int8"), model, tolerance=0.2)
    nowhere = {"XDG_CACHE_HOME": str(blocked), "NUMBA_CACHE_LOCATOR_CLASSES": "UserWideCacheLocator"}
    code = "import torch; from homespun.ops.cpu.nf4 import round_to_nf4; round_to_nf4(torch.ones(16, 64))"
    subprocess.run([sys.executable, "-c", code], env=os.environ | nowhere, check=True)


def test_a_cached_model_needs_no_network(llama, tmp_path):
    cached, commit = tmp_path / "hub" / "models--owner--model", "a" * 40
    shutil.copytree(llama, cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(commit)
    with socket.socket() as deaf:  # it holds a port, and refuses all calls
        deaf.bind(("127.0.0.1", 0))
        down = {"HF_ENDPOINT": f"http://127.0.0.1:{deaf.getsockname()[1]}", "NO_PROXY": "127.0.0.1"}
        found, missing = (generate(name, "--cache-dir", tmp_path / "hub", **down) for name in ("owner/model", "a/b"))
    assert json.loads(found.stdout)["outputs"][0]["text"] == homespun.generate(llama, "Hi", max_tokens=3).text
    assert missing.stderr.startswith("Error: Could not download a/b") and "Traceback" not in missing.stderr
