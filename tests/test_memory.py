"""Budgets, layers on disk, and the plan. That the estimates are close is for benchmarks/planning.py to show."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import tiny
import torch
from tiny import IDS, train

import homespun
from homespun import RunError, SettingsError, machine
from homespun.cli.commands import main
from homespun.model.native import NativeNetwork

DEPTH = 7


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("deep"), "llama", num_hidden_layers=DEPTH, intermediate_size=128)


@pytest.fixture
def bare_process(monkeypatch):
    """So that a budget is for the model alone."""
    monkeypatch.setattr("homespun.machine.used_memory", lambda: 0)
    for name in "KERNEL_BYTES", "WORKING_BYTES":
        monkeypatch.setattr(f"homespun.loading.placement.{name}", 0)
    monkeypatch.setattr("homespun.training.rehearsal.SECONDS", 0.01)


def rows(*lengths):
    return [{"input_ids": ((torch.arange(length) + 7 * row) % 300).tolist()} for row, length in enumerate(lengths)]


def on_disk(heard):
    tables = [message for message in heard.messages if message.startswith("Place")]
    return int(tables[-1].splitlines()[-1].split()[1]) if tables else 0


@pytest.mark.parametrize(
    "options",
    [{}, {"precision": "bf16"}, {"precision": "int8"}, {"precision": "int8", "bits": 4}, {"bits": 4}],
    ids=str,
)
@pytest.mark.parametrize("count", [1, 4, DEPTH])
def test_layers_on_disk_generate_what_the_unsplit_model_does(count, options, deep, heard):
    split, whole = (
        homespun.load(deep, layers={"disk": count}, callbacks=heard, **options),
        homespun.load(deep, **options),
    )
    assert on_disk(heard) == count
    for length in 3, 41, 70:
        ids = IDS.repeat(2)[:length].tolist()
        assert torch.equal(split.logits(ids), whole.logits(ids))
    answers = [homespun.generate(model, "Hi", n=2, seed=1, temperature=1, max_tokens=12) for model in (split, whole)]
    assert answers[0].outputs == answers[1].outputs


def test_only_two_layers_from_the_disk_are_in_memory(deep):
    layers = homespun.load(deep, layers="cpu=0").module.decoder.layers
    assert len({layer.up.weight.matrix.data_ptr() for layer in layers}) == 2


def test_int8_weights_are_cached_whole_from_layers_on_disk(deep, heard, monkeypatch):
    wanted = homespun.load(deep, precision="int8")
    monkeypatch.setattr("homespun.loading.precision.SMALLEST_MODEL", 0)
    for layers in "disk=5", "disk=0", "disk=7":
        assert torch.equal(
            homespun.load(deep, precision="int8", layers=layers, callbacks=heard).logits("Hi"), wanted.logits("Hi")
        )
    assert sum("Preparing int8" in message for message in heard.messages) == 1


@pytest.mark.parametrize(
    "options",
    [{}, {"precision": "int8", "recompute": True}, {"precision": "int8", "bits": 4}, {"bits": 4, "soft_tokens": 3}],
    ids=str,
)
def test_layers_on_disk_train_to_the_very_same_weights(options, deep, pairs, tmp_path, heard):
    options = options | {"steps": 3, "micro_batch": 80, "samples": 1, "eval": pairs}
    whole = train(deep, pairs, tmp_path / "whole", **options)
    for count in 4, DEPTH:
        split = train(deep, pairs, tmp_path / str(count), layers={"disk": count}, callbacks=heard, **options)
        tiny.assert_same_weights(tmp_path / "whole", tmp_path / str(count))
        assert on_disk(heard) == count and (split.eval_loss, split.samples) == (whole.eval_loss, whole.samples)


def test_a_run_resumes_with_its_layers_elsewhere(deep, pairs, out, tmp_path, heard):
    train(deep, pairs, tmp_path / "whole", steps=4, bits=4, precision="int8")
    heard.stop_after = 2
    train(deep, pairs, out, steps=4, bits=4, precision="int8", layers="disk=5", callbacks=heard)
    train(deep, pairs, out, steps=4, bits=4, precision="int8")
    tiny.assert_same_weights(tmp_path / "whole", out)


def test_scratch_space_is_private_and_inputs_stay_as_they_are(deep, pairs, tmp_path, monkeypatch):
    folders = [
        shutil.copytree(deep, tmp_path / "one"),
        tiny.write_model(tmp_path / "other", "llama", seed=1, num_hidden_layers=5),
    ]
    (scratch := tmp_path / "work").mkdir()
    (scratch / "notes.txt").write_text("mine")
    monkeypatch.chdir(scratch)
    for path in [*folders, *(path for folder in folders for path in folder.iterdir())]:
        path.chmod(0o555)
    before = [tiny.contents(folder) for folder in [*folders, scratch]]
    with ThreadPoolExecutor(2) as pool:
        models = list(pool.map(lambda folder: homespun.load(folder, layers="cpu=0", scratch="."), folders))
    train(folders[0], pairs, tmp_path / "run", steps=1, layers="cpu=0", scratch=".")
    for model, folder in zip(models, folders, strict=True):
        tiny.assert_same_logits(model, tiny.reference(folder))
    assert [tiny.contents(folder) for folder in [*folders, scratch]] == before


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")  # noqa: PTH110
def test_a_full_or_unusable_scratch_folder_is_named(deep, pairs, monkeypatch):
    with pytest.raises(RunError, match="Choose another --scratch"):
        homespun.load(deep, layers="disk=3", scratch=pairs)
    monkeypatch.setattr("tempfile.TemporaryFile", lambda **_: open("/dev/full", "r+b", buffering=0))  # noqa: SIM115, PTH123
    with pytest.raises(RunError, match="No space left"):
        homespun.load(deep, layers="disk=3")


@pytest.mark.parametrize(
    ("layers", "cause"),
    [("cpu=3,disk=3", "comes to 6, and the model has 7"), ("disk=8", "comes to 8"), ("gpu=1", "gpu")],
)
def test_layer_counts_must_add_up(layers, cause, deep):
    with pytest.raises(SettingsError, match=cause):
        homespun.load(deep, layers=layers)


def test_what_does_not_fit_goes_to_disk_or_is_refused(bare_process, deep, heard, monkeypatch):
    tiny.assert_same_logits(homespun.load(deep, memory="1.3MB", callbacks=heard), tiny.reference(deep))
    assert 2 < on_disk(heard) < DEPTH
    monkeypatch.setattr("homespun.machine.free_memory", lambda _=None: 500_000 - psutil.swap_memory().free)
    with pytest.raises(SettingsError, match=r"7 layers on disk.*--precision int8"):
        homespun.load(deep, precision="fp32")


def test_a_tight_budget_shrinks_the_passes_and_recomputes(bare_process, deep, out, heard, monkeypatch):
    passes, loss = [], NativeNetwork.loss

    def noting(network, batch, recompute):
        passes.append((len(batch.ids), recompute))
        return loss(network, batch, recompute)

    monkeypatch.setattr(NativeNetwork, "loss", noting)
    train(deep, rows(200, 40, 41, 42, 43, 44), out, memory="5.6MB", callbacks=heard)
    assert passes[0][0] == 199 and 0 < passes[0][1] < 1 and not on_disk(heard)
    assert len(passes) > 2 and not any(recompute for _, recompute in passes[1:])


@pytest.mark.parametrize("options", [{"memory": "5MB"}, {"memory": "6.4MB", "bits": 4}], ids=str)
def test_train_does_what_the_plan_says(options, bare_process, deep, out, heard):
    planned = homespun.plan(deep, rows(200, 40), held_out=0, **options)
    result = train(deep, rows(200, 40), out, callbacks=heard, **options)
    assert planned.fits and planned.seconds > 0 and planned.placement[1].layers == on_disk(heard) > 2
    assert (planned.steps, planned.tokens, planned.precision) == (result.steps, result.tokens, result.precision)


@pytest.mark.parametrize(
    ("options", "mend", "mended"),
    [
        ({"memory": "3MB"}, "--rank 4", {"rank": 4}),
        ({"memory": "1MB"}, "a larger --memory", {"memory": "1GB"}),
        ({"memory": "4MB"}, "--max-length 100", {"max_length": 100}),
        ({"memory": "6MB", "method": "full"}, "--optimizer adafactor", {"optimizer": "adafactor"}),
    ],
)
def test_what_cannot_fit_is_refused_without_weights_and_the_advice_works(
    options, mend, mended, bare_process, deep, out, tmp_path
):
    folder = shutil.copytree(deep, tmp_path / "config only", ignore=shutil.ignore_patterns("*.safetensors"))
    planned = homespun.plan(folder, rows(200, 40), **options)
    assert not planned.fits and planned.seconds is None and mend in planned.advice
    with pytest.raises(SettingsError, match=f"needs about.*{mend}"):
        train(folder, rows(200, 40), out, **options)
    assert not out.exists() and homespun.plan(folder, rows(200, 40), **options | mended).fits


@pytest.mark.parametrize(
    "flags", [[], ["--method", "full"], ["--soft-tokens", "5", "--bits", "4", "--layers", "cpu=0"]]
)
def test_the_plan_command_needs_no_data(flags, bare_process, model_of, capsys):
    main(["plan", str(model_of("gpt2")), "--json", *flags])
    result = json.loads(capsys.readouterr().out)
    assert result["fits"] is True and result["peak_memory_mb"] > 0 and result["seconds"] > 0 and result["steps"] == 125
    main(["plan", str(model_of("gpt2")), *flags])
    assert "It fits" in capsys.readouterr().out


def test_the_transformers_route_refuses_what_it_cannot_do(model_of):
    for options in {"memory": "64GB"}, {"layers": "disk=1"}, {"bits": 4}:
        with pytest.raises(homespun.HomespunError, match="our own decoder"):
            homespun.load(model_of("phi"), **options)
    with pytest.raises(SettingsError, match="our own decoder"):
        homespun.plan(model_of("phi"))


@pytest.mark.parametrize(
    ("line", "path"), [("0::/a/b", "a/memory.max"), ("4:memory:/a", "memory/memory.limit_in_bytes")]
)
def test_a_containers_limit_counts(line, path, bare_process, tmp_path, monkeypatch):
    for name, text in {"own": f"3:cpuset:/\n{line}\n", "a/b/memory.max": "max\n", path: "123456\n"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "_GROUPS", tmp_path)
    monkeypatch.setattr(machine, "_OWN_GROUPS", tmp_path / "own")
    assert machine.free_memory() == 123456 and machine.free_memory(1000) == 1000
