"""Each reader gets damaged files. It may take one or refuse it, but only with an error of ours.

HOMESPUN_FUZZ_ROUNDS sets how long that goes on.
"""

import json
import os
import random
import shutil
import traceback
import warnings

import numpy as np
import pyarrow.parquet
import pytest
import tiny
import torch

import homespun
from homespun.settings import TrainSettings, read_config
from homespun.settings.deepspeed import read_deepspeed

ROUNDS = int(os.environ.get("HOMESPUN_FUZZ_ROUNDS", 40))
ODD_VALUES = [None, True, -1, 0, 3, 0.5, 10**12, float("nan"), "", "x", "\ud800", [], [[]], [3], ["x"], {}, {"x": 1}]
ODD_BYTES = [b"", b"\0", b"\xff" * 4, b'"', b"\n", b"\r", b",", b"{", b"[", b"\\", b"-", b"9" * 12]
CALL = {"id": "1", "type": "function", "function": {"name": "feed", "arguments": '{"animal": "cow"}'}}
CHAT = {
    "system": "Be a farmer.",
    "tools": [{"type": "function", "function": {"name": "feed", "parameters": {"type": "object"}}}],
    "messages": [
        {"role": "user", "content": [{"type": "text", "text": "Feed the cow."}]},
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "content": "done"},
        {"role": "assistant", "content": "It says moo.", "weight": 1},
    ],
}


def with_odd_bytes(content, chance):
    """Headers are where the structure is, so damage comes mostly near either end."""
    for _ in range(chance.randint(1, 3)):
        place = int(len(content) * chance.random() ** 4)
        place = chance.choice([place, len(content) - place])
        odd = chance.choice([*ODD_BYTES, *[chance.randbytes(1)] * 6])
        content = content[:place] + odd + content[place + chance.choice([0, *[len(odd)] * 5, 9, 10**9]) :]
    return content


def with_an_odd_value(tree, chance, depth=0):
    if not (tree and isinstance(tree, dict | list)) or (depth and chance.random() < 0.3):
        return chance.choice(ODD_VALUES)
    key = chance.choice(list(tree) if isinstance(tree, dict) else range(len(tree)))
    if chance.random() < 0.1:
        del tree[key]
    else:
        tree[key] = with_an_odd_value(tree[key], chance, depth + 1)
    return tree


def fuzz(path, use):
    whole, crashes = path.read_bytes(), {}
    use()
    for seed in range(ROUNDS):
        chance = random.Random(f"{path.name} {seed}")
        if path.suffix in (".json", ".jsonl") and seed % 4:
            path.write_text(json.dumps(with_an_odd_value(json.loads(whole), chance)))
        else:
            path.write_bytes(with_odd_bytes(whole, chance))
        try:
            with warnings.catch_warnings(action="ignore"):
                use()
        except homespun.HomespunError as error:
            assert str(error)
        except Exception as error:  # noqa: BLE001 - all are reported together
            *_, ours = (frame for frame in traceback.extract_tb(error.__traceback__) if "homespun" in frame.filename)
            crashes[f"{ours.filename.rpartition('homespun')[2]}:{ours.lineno}"] = f"round {seed}: {error!r:.150}"
    assert not crashes, "\n".join(f"{place}, {what}" for place, what in crashes.items())


DATA = {
    "chat.jsonl": json.dumps(CHAT),
    "alpaca.json": json.dumps([{"instruction": "Hi", "input": "cow", "output": "moo", "history": [["a", "b"]]}] * 2),
    "sharegpt.json": json.dumps(
        [{"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Ho"}]}]
    ),
    "tokens.jsonl": json.dumps({"input_ids": [5, 6, 7], "labels": [-100, 6, 7], "attention_mask": [1, 1, 1]}),
    "own.jsonl": json.dumps({"id": 1, "prompt": "Hi", "completion": "Ho", "settings": {"n": 2, "stop": ["x"]}}),
    "pairs.csv": 'prompt,completion\n"Well, cow?",moo\nAnd the cat?,"It says\n""meow"""\n',
    "story.txt": f"{tiny.STORY[:99]}<|endoftext|>{tiny.STORY[:99]}",
}


@pytest.mark.parametrize("name", [*DATA, "rows.npy", "pairs.parquet"])
def test_data(name, llama, tmp_path):
    path = tmp_path / name
    if name in DATA:
        path.write_text(DATA[name])
    elif name == "rows.npy":
        np.save(path, tiny.IDS[:40].view(4, 10).numpy().astype(np.uint16))
    else:
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(tiny.PAIRS), path)
    fuzz(path, lambda: homespun.preview(llama, path))


@pytest.mark.parametrize("name", ["chat.jsonl", "tokens.jsonl", "own.jsonl", "pairs.csv"])
def test_prompts(name, llama, tmp_path):
    (path := tmp_path / name).write_text(DATA[name].replace('"tools"', '"unused"'))
    model = homespun.load(llama)
    fuzz(path, lambda: list(homespun.generate_file(model, path, max_tokens=1)))


SETTINGS = {
    "run.toml": 'rank = 8\ntargets = ["q_proj"]\nmemory = "4GB"\nlayers = "cpu=1"\n[override]\nn_layer = 2\n',
    "run.yaml": "rank: 8\nbetas: [0.9, 0.99]\nlog-to: [wandb]\noverride: {n_layer: 2}\n",
    "deepspeed.json": json.dumps(
        {"zero_optimization": {"stage": 3, "cpu_offload": True}, "bf16": {"enabled": True}, "gradient_clipping": 1}
    ),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_settings(name, tmp_path):
    (path := tmp_path / name).write_text(SETTINGS[name])
    fuzz(path, lambda: TrainSettings.of(read_deepspeed(path)[0] if name == "deepspeed.json" else read_config(path)))


def answer(model, **options):
    homespun.generate(model, "Hi", max_tokens=1, **options)


MODEL_FILES = ["config.json", "generation_config.json", "tokenizer_config.json", "chat_template.jinja"]


@pytest.mark.parametrize(
    "name", [*MODEL_FILES, "model.safetensors", "model.bin", "old.bin", "model.safetensors.index.json"]
)
def test_a_model(name, llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "model")
    if name.endswith(".bin"):
        torch.save(tiny.weights(folder), folder / name, _use_new_zipfile_serialization=name != "old.bin")
        (folder / "model.safetensors").unlink()
    elif "index" in name:
        (folder / name).write_text(json.dumps({"weight_map": {"all": "part.safetensors"}}))
        (folder / "model.safetensors").rename(folder / "part.safetensors")
    fuzz(folder / name, lambda: answer(folder))


def test_a_quantised_model(llama, tmp_path):
    folder = homespun.quantize(llama, tmp_path / "model", calibration_tokens=256, group_size=32)
    config = json.loads((folder / "config.json").read_text())
    (path := folder / "quantize_config.json").write_text(json.dumps(config.pop("quantization_config")))
    (folder / "config.json").write_text(json.dumps(config))
    fuzz(path, lambda: answer(folder))


@pytest.mark.parametrize(
    "name", ["adapter_config.json", "adapter_model.safetensors", "homespun.json", "landmarks.json"]
)
def test_a_run(name, llama, out):
    tiny.train(llama, tiny.PAIRS, out, steps=1, rank=2, landmarks=7, max_length=32)
    fuzz(out / name, lambda: answer(out))


@pytest.mark.parametrize("name", ["homespun.json", "metrics.jsonl", "checkpoints/step-000000001.safetensors"])
def test_resuming(name, llama, out, tmp_path):
    def resume():
        shutil.rmtree(tmp_path / "copy", ignore_errors=True)
        tiny.train(llama, tiny.PAIRS, shutil.copytree(out, tmp_path / "copy"), steps=2, rank=1, targets=["q_proj"])

    tiny.train(llama, tiny.PAIRS, out, steps=1, rank=1, targets=["q_proj"])
    fuzz(out / name, resume)


@pytest.mark.parametrize("name", ["prompt.zip", "prompt.json", "prompt.mkusp"])
def test_a_soft_prompt(name, adapters, llama, tmp_path):
    path = tmp_path / name
    if name == "prompt.mkusp":
        torch.save({"tensor": torch.ones(2, 64)}, path)
    else:
        homespun.export(adapters / "soft", "kobold" if name == "prompt.zip" else "mkultra", path)
    fuzz(path, lambda: answer(llama, adapter=str(path)))
