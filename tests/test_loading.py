"""Models as they come: in other file layouts, damaged, or not there at all."""

import http.server
import json
import os
import shutil
import subprocess
import sys
import threading

import pytest
import safetensors.torch
import tiny
import tokenizers
import torch
from tiny import assert_same_logits, reference

import homespun
from homespun import ModelError, SettingsError
from homespun.formats.pickles import load_tensors


@pytest.fixture
def copy(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "copy")


@pytest.mark.parametrize("kind", ["bin", "safetensors"])
@pytest.mark.parametrize("shards", [1, 3])
def test_weight_files(kind, shards, llama, copy):
    tensors, stem = tiny.weights(copy), {"bin": "pytorch_model", "safetensors": "model"}[kind]
    (copy / "model.safetensors").unlink()
    files = {name: f"{stem}{f'-{n % shards}' * (shards > 1)}.{kind}" for n, name in enumerate(tensors)}
    for file in set(files.values()):
        save = torch.save if kind == "bin" else safetensors.torch.save_file
        save({name: tensor for name, tensor in tensors.items() if files[name] == file}, copy / file)
    if shards > 1:
        (copy / f"{stem}.{kind}.index.json").write_text(json.dumps({"weight_map": files}))
    assert_same_logits(copy, llama, tolerance=0)


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_text('{"model": ')])
def test_a_broken_tokenizer_is_never_replaced(damage, copy):
    damage(copy / "tokenizer.json")
    with pytest.raises(ModelError, match=r"Cannot load the tokenizer.*(no tokenizer.json|EOF)"):
        homespun.load(copy)


@pytest.mark.parametrize("name", ["llama", "phi"])
def test_config_and_weights_must_account_for_each_other(name, model_of, tmp_path):
    folder = shutil.copytree(model_of(name), tmp_path / "copy")
    tensors = tiny.weights(folder)
    safetensors.torch.save_file(tensors | {"model.stray.weight": torch.ones(2)}, folder / "model.safetensors")
    with pytest.raises(ModelError, match=r"model\.stray\.weight"):
        homespun.load(folder)
    del tensors["model.layers.1.self_attn.v_proj.weight"]
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    with pytest.raises(ModelError, match=r"v_proj\.weight (is|are) missing"):
        homespun.load(folder)
    shutil.copy(model_of("gpt2") / "model.safetensors", folder)
    with pytest.raises(ModelError, match="do not fit"):
        homespun.load(folder)


def test_the_path_decides_nothing_and_is_left_alone(model_of, tmp_path):
    folder = shutil.copytree(model_of("gpt2"), tmp_path / "llama-4bit.ckpt")
    before = tiny.contents(folder)
    assert_same_logits(folder, model_of("gpt2"), tolerance=0)
    assert tiny.contents(folder) == before


def test_a_download_that_was_cut_short(copy):
    os.truncate(copy / "model.safetensors", 5000)
    with pytest.raises(ModelError, match="fetch that file again"):
        homespun.load(copy)


@pytest.mark.parametrize("name", ["llama", "phi"])
def test_weights_from_before_pytorch_wrote_zips(name, model_of, tmp_path):
    copy = shutil.copytree(model_of(name), tmp_path / "copy")
    tensors = tiny.weights(copy)
    (copy / "model.safetensors").unlink()
    torch.save(tensors, copy / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    assert_same_logits(copy, model_of(name), tolerance=0)

    whole = torch.arange(12.0).view(3, 4)
    odd = {"turned": whole.T, "part": whole[1:, 2], "empty": torch.ones(0, 2), "learned": torch.nn.Parameter(whole)}
    odd |= {str(kind): whole[0, :3].to(kind) for kind in (torch.bool, torch.bfloat16, torch.int32, torch.half)}
    torch.save(odd, copy / "odd.bin", _use_new_zipfile_serialization=False)
    torch.testing.assert_close(load_tensors(copy / "odd.bin"), odd, rtol=0, atol=0)

    os.truncate(copy / "pytorch_model.bin", 50_000)
    with pytest.raises(ModelError, match="ends too early"):
        homespun.load(copy)


@pytest.mark.parametrize("zipped", [True, False])
def test_code_in_a_weight_file_is_not_run(zipped, copy, tmp_path):
    (copy / "model.safetensors").unlink()
    trap = {"weight": tiny.Trap(tmp_path / "sprung")}
    torch.save(trap, copy / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    with pytest.raises(ModelError, match="never run"):
        homespun.load(copy)
    assert not (tmp_path / "sprung").exists()


def test_remote_code_needs_the_flag(llama, copy, tmp_path):
    (copy / "own.py").write_text(
        f"import pathlib, transformers\npathlib.Path({str(tmp_path / 'ran')!r}).touch()\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class Own(transformers.LlamaForCausalLM):\n    config_class = Config\n"
    )
    tiny.edit_json(
        copy / "config.json",
        model_type="own",
        auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Own"},
    )
    with pytest.raises(SettingsError, match="--trust-remote-code"):
        homespun.load(copy)
    assert not (tmp_path / "ran").exists()
    assert_same_logits(homespun.load(copy, trust_remote_code=True), llama)


def test_a_value_that_the_spec_lacks_goes_to_transformers(copy, heard):
    tiny.edit_json(copy / "config.json", hidden_act="mish")
    assert_same_logits(homespun.load(copy, callbacks=heard), reference(copy))
    assert "hidden_act is 'mish'" in heard.messages[0]


def test_overrides_take_effect_and_misspelt_ones_are_refused(llama, copy):
    tiny.edit_json(copy / "config.json", rms_norm_eps=0.5)
    assert_same_logits(homespun.load(llama, override=["rms_norm_eps=0.5"]), reference(copy))
    with pytest.raises(SettingsError, match="no such key"):
        homespun.load(llama, override={"rms_eps": 0.5})


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [
        (401, "GatedRepo", "is gated"),
        (404, "RepoNotFound", "Check the spelling"),
        (404, "RevisionNotFound", "no revision 'v9'"),
    ],
)
def test_what_the_hub_refuses(status, code, message, tmp_path):
    asked = []

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append((self.path, self.headers["Authorization"]))
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        command = [
            "generate",
            "owner/model",
            "Hi",
            "--revision",
            "v9",
            "--token",
            "key",
            "--cache-dir",
            tmp_path,
        ]
        environment = os.environ | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "NO_PROXY": "127.0.0.1",
        }
        done = subprocess.run(
            [sys.executable, "-m", "homespun", *command], env=environment, capture_output=True, text=True
        )
        server.shutdown()
    assert done.returncode == 1 and message in done.stderr and "Traceback" not in done.stderr
    assert any("v9" in path and token == "Bearer key" for path, token in asked)


def test_a_config_cannot_name_a_kernel_to_fetch(model_of, tmp_path):
    folder = shutil.copytree(model_of("phi"), tmp_path / "copy")
    tiny.edit_json(folder / "config.json", attn_implementation="nonesuch", _attn_implementation_internal="nonesuch")
    assert_same_logits(folder, model_of("phi"))


def test_a_tokenizer_in_the_older_files(copy):
    wanted = homespun.load(copy).encode(tiny.STORY[:200], raw=True)
    tokenizers.Tokenizer.from_file(str(copy / "tokenizer.json")).model.save(str(copy))
    (copy / "tokenizer.json").unlink()
    config = {"tokenizer_class": "GPT2Tokenizer", "add_bos_token": True, "bos_token": "<s>", "eos_token": "</s>"}
    (copy / "tokenizer_config.json").write_text(json.dumps(config | {"unk_token": "</s>"}))
    assert homespun.load(copy).encode(tiny.STORY[:200], raw=True) == wanted
