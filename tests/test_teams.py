"""Training on several processes. One process is the reference, and other tests hold that to Transformers and PEFT."""

import json
import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest
import tiny
from tiny import train

import homespun
from homespun import RunError, SettingsError
from homespun.settings.deepspeed import read_deepspeed

# Batches of 3, 3 and 1 of these, so that shares are uneven, and one process has none.
ROWS = [{"input_ids": [(7 * row + 3 * place) % 300 for place in range(length)]} for row, length in
        enumerate((3, 90, 20, 21, 64, 9, 33))]  # fmt: skip
PLAIN = {"batch_size": 3, "steps": 4, "micro_batch": 40, "precision": "fp32", "lr": 1e-3, "eval": ROWS[2:5]}


def metrics(folder):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [line.get(name, 0) for line in lines for name in ("loss", "gradient_norm", "tokens", "eval_loss")]


def assert_same_run(one, other):
    assert metrics(one) == pytest.approx(metrics(other), rel=1e-4)
    tiny.assert_same_weights(one, other, 2e-5)


@pytest.mark.parametrize(
    ("name", "options", "team", "how"),
    [
        ("llama", {"samples": 1}, {}, "copies on"),
        ("gpt2", {"soft_tokens": 5}, {}, "copies on"),
        ("llama", {"landmarks": 7, "max_length": 96}, {}, "copies on"),
        ("llama", {"method": "full", "keep_best": True, "weight_decay": 0.1}, {}, "spread over"),
        ("gpt-j", {"method": "full", "optimizer": "adafactor", "momentum": 0.5}, {"offload": True}, "spread over"),
        ("llama", {"add_tokens": ["moo"], "recompute": True}, {"fsdp": True}, "spread over"),
    ],
    ids=["lora", "soft-prompt", "landmarks", "full", "full-offload", "lora-fsdp"],
)
def test_two_processes_train_as_one_does_and_each_resumes_the_other(
    name, options, team, how, model_of, tmp_path, heard
):
    model, options = model_of(name), PLAIN | options | {"steps": 6, "eval_every": 1}
    alone = train(model, ROWS, tmp_path / "alone", **options)
    for heard.stop_after, where in (1, {}), (5, {"devices": 2} | team), (None, {}):
        together = train(model, ROWS, tmp_path / "together", callbacks=heard, **options, **where)
        if where:  # what the team has published is what it scored
            scored = homespun.evaluate(tmp_path / "together", ROWS[2:5], base=False).loss
            assert scored == pytest.approx(together.eval_loss, rel=1e-4)
    assert any(f"{how} 2 devices" in message for message in heard.messages)
    assert together.samples == alone.samples
    assert_same_run(tmp_path / "alone", tmp_path / "together")


def test_a_process_that_dies_ends_the_run_which_then_resumes(llama, out, tmp_path):
    class Killer(homespun.Callbacks):
        def on_step(self, step, total):
            if step.step == 3:
                [helper] = [child for child in psutil.Process().children() if "homespun.processes" in child.cmdline()]
                listening = [one.laddr.ip for one in helper.net_connections() if one.status == "LISTEN"]
                assert set(listening) <= {"127.0.0.1", "::1"}
                helper.kill()

    options = PLAIN | {"save_every": 2, "precision": "int8"}
    with pytest.raises(RunError, match=r"Process 1 was killed.*goes on from the last checkpoint"):
        train(llama, iter(ROWS), out, devices=2, callbacks=Killer(), **options)
    train(llama, ROWS, out, **options)
    train(llama, ROWS, tmp_path / "alone", **options)
    assert metrics(out) == pytest.approx(metrics(tmp_path / "alone"), rel=1e-3)


@pytest.fixture
def two_hosts():
    """Network namespaces, with a cable between them."""
    names = [f"homespun{os.getpid()}{side}" for side in "ab"]

    def ip(*words):
        return subprocess.run(["ip", *words], capture_output=True).returncode == 0

    try:
        if not (shutil.which("ip") and all(ip("netns", "add", name) for name in names)):
            pytest.skip("needs the right to make network namespaces")
        assert ip("-n", names[0], "link", "add", "cable", "type", "veth", "peer", "name", "cable", "netns", names[1])
        for number, name in enumerate(names, 1):
            assert ip("-n", name, "address", "add", f"10.77.0.{number}/24", "dev", "cable")
            assert ip("-n", name, "link", "set", "cable", "up") and ip("-n", name, "link", "set", "lo", "up")
        yield names
    finally:
        for name in names if shutil.which("ip") else ():
            ip("netns", "delete", name)


def test_torchrun_across_two_hosts_that_share_neither_data_nor_folder(two_hosts, llama, tmp_path):
    homes, launchers = [tmp_path / name for name in two_hosts], []
    flags = "--method full --batch-size 3 --steps 4 --micro-batch 40 --precision fp32 --lr 1e-3 --held-out 0 --json"
    for home in homes:
        home.mkdir()
    tiny.write_rows(homes[0] / "rows.jsonl", ROWS)
    try:
        for rank, (name, home) in enumerate(zip(two_hosts, homes, strict=True)):
            torchrun = f"-m torch.distributed.run --nnodes 2 --node-rank {rank} --master-addr 10.77.0.1 -m homespun"
            command = ["ip", "netns", "exec", name, sys.executable, *torchrun.split(), "train", llama, "rows.jsonl"]
            environment = os.environ | {"GLOO_SOCKET_IFNAME": "cable", "OMP_NUM_THREADS": "1"}
            launchers.append(
                subprocess.Popen(
                    [*command, "--out", "run", *flags.split()], cwd=home, env=environment, stdout=subprocess.PIPE
                )
            )
        printed = [launcher.communicate(timeout=120)[0] for launcher in launchers]
    finally:
        for launcher in launchers:
            launcher.send_signal(signal.SIGTERM)
    assert [launcher.returncode for launcher in launchers] == [0, 0]
    assert json.loads(printed[0])["steps"] == 4 and not printed[1] and not any(homes[1].iterdir())
    train(llama, ROWS, tmp_path / "alone", method="full", **PLAIN | {"eval": (), "held_out": 0})
    assert_same_run(tmp_path / "alone", homes[0] / "run")


def test_a_base_that_does_not_fit_on_one_device_is_spread(tmp_path, monkeypatch):
    monkeypatch.setattr("homespun.machine.used_memory", lambda: 0)
    monkeypatch.setattr("homespun.loading.placement.overhead", lambda device: 0)
    monkeypatch.setattr("homespun.training.rehearsal.SECONDS", 0.01)
    deep = tiny.write_model(tmp_path / "deep", "llama", num_hidden_layers=24)
    one, four = (homespun.plan(deep, ROWS[2:4], rank=1, memory="2.5MB", devices=count) for count in (1, 4))
    assert one.placement[1].layers and four.fits and not four.placement[1].layers


def test_a_deepspeed_config_sets_what_it_can_and_the_rest_is_named(llama, out, tmp_path, heard):
    zero = {"stage": 3, "offload_optimizer": {"device": "cpu", "pin_memory": True}, "overlap_comm": True}
    config = {
        "zero_optimization": zero,
        "bf16": {"enabled": True},
        "fp16": {"enabled": "auto"},
        "gradient_clipping": 0.5,
    }
    (path := tmp_path / "ds.json").write_text(json.dumps(config | {"optimizer": {"type": "Lamb"}}), "utf-8-sig")
    assert read_deepspeed(path)[0] == {"fsdp": True, "offload": True, "precision": "bf16", "clip": 0.5}
    assert train(llama, ROWS, out, steps=1, method="full", deepspeed=path, clip=2, callbacks=heard).precision == "bf16"
    assert json.loads((out / "homespun.json").read_text())["settings"]["clip"] == 2
    idle = "optimizer.type, zero_optimization.offload_optimizer.pin_memory, zero_optimization.overlap_comm."
    assert heard.warnings[0].endswith(idle)
    for text, cause in ('{"zero_optimization": {"offload_param": {"device": "nvme"}}}', "nvme"), ("[", "Cannot read"):
        path.write_text(text)
        with pytest.raises(SettingsError, match=cause):
            train(llama, ROWS, out, deepspeed=path)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"fsdp": True, "bits": 4}, "a quantised base"),
        ({"offload": True, "precision": "int8"}, "int8"),
        ({"offload": True, "fsdp": False}, "--no-fsdp"),
        ({"shards": 2}, "give --devices"),
        ({"device": "tpu"}, "only generates"),
    ],
)
def test_what_cannot_be_spread_is_named(options, cause, llama, out):
    with pytest.raises(SettingsError, match=cause):
        train(llama, ROWS, out, **options)
    assert not out.exists()
