"""Soft prompts: where they start, the files that they travel in, and generation with them."""

import base64
import io
import json
import pickle
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tiny
import torch
from tiny import IDS, assert_same_logits, reference, train

import homespun
from homespun import ModelError, SettingsError

ROWS = torch.randn(6, 64, generator=torch.Generator().manual_seed(0)).bfloat16().float()


def write_zip(path, array):
    np.save(content := io.BytesIO(), array)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("tensor.npy", content.getvalue(), zipfile.ZIP_LZMA)
    return path


def write_mkultra(path, thing):
    path.write_text(json.dumps({"metadata": {}, "tensor": base64.b64encode(pickle.dumps(thing, 4)).decode()}))
    return path


def test_starting_points(llama, pairs, tmp_path):
    def start(name, **options):
        train(llama, pairs, tmp_path / name, method="soft-prompt", lr=1e-30, steps=1, **options)
        return tiny.weights(tmp_path / name)["prompt_embeddings"]

    table, ids = (
        tiny.weights(llama)["model.embed_tokens.weight"],
        homespun.load(llama).encode("the duck", raw=True)[1:],
    )
    assert torch.equal(start("text", soft_text="the duck"), table[ids])
    assert torch.equal(start("ids", soft_ids=[7, 9], soft_tokens=3), table[[7, 9, 7]])
    sampled = torch.cdist(start("sample", soft_tokens=200), table).argmin(dim=1).tolist()
    assert len(set(sampled)) == 200 and min(sampled) > tiny.END
    assert not torch.equal(start("one", seed=1), start("two", seed=2))
    random = start("random", soft_init="random")
    assert torch.cdist(random, table).min() > 0.1 and random.std().item() == pytest.approx(table.std().item(), rel=0.2)


@pytest.mark.parametrize("name", ["gpt2", "xglm"])
def test_every_export_gives_the_same_logits(name, model_of, pairs, out, tmp_path):
    base = model_of(name)
    train(base, pairs, out, soft_tokens=4)
    assert_same_logits(out, reference(base, out))
    kobold = homespun.export(out, "kobold", tmp_path / "p.zip", author="A", description="D")
    mkultra = homespun.export(out, "mkultra", tmp_path / "p.json", name="N")
    for path in (kobold, mkultra):
        assert_same_logits(homespun.load(base, adapter=path), out)

    rows = tiny.weights(out)["prompt_embeddings"]
    with zipfile.ZipFile(kobold) as archive:
        assert json.loads(archive.read("meta.json")) == {
            "name": "p",
            "author": "A",
            "supported": [base.name],
            "description": "D",
        }
        np.testing.assert_allclose(np.load(archive.open("tensor.npy")) * (8 if name == "xglm" else 1), rows)
    content = json.loads(mkultra.read_text())
    assert content["metadata"].keys() == {"name", "description", "uuid", "epoch", "step", "loss"}
    assert torch.equal(pickle.loads(base64.b64decode(content["tensor"])), rows)
    with pytest.raises(SettingsError, match="soft prompt exports to"):
        homespun.export(out, "merged", tmp_path / "merged")


def test_every_file_opens_and_trains_on(llama, pairs, tmp_path):
    as_bf16 = ROWS.bfloat16().view(torch.int16).numpy().view("V2")
    torch.save(
        {"tensor": ROWS, "opt_state": {"state": {0: {"step": 3}, "step": 3}}, "step": 3, "loss": 1.0},
        tmp_path / "a.mkusp",
    )
    with (tmp_path / "a.mtjsp").open("wb") as file:
        np.savez_compressed(
            file, tensor=as_bf16, step=np.uint32(3), opt_state=np.array([tiny.Trap(tmp_path / "sprung")])
        )
    files = [
        *(tmp_path / "a.mkusp", tmp_path / "a.mtjsp"),
        *(write_zip(tmp_path / "a.zip", as_bf16), write_zip(tmp_path / "b.zip", ROWS.half().numpy())),
        write_mkultra(tmp_path / "a.json", ROWS[None].half().requires_grad_()),
    ]
    for path in files:
        torch.testing.assert_close(homespun.load(llama, adapter=path).module.soft_prompt.data, ROWS)
        train(llama, pairs, tmp_path / f"{path.name}.run", adapter=path, steps=1, lr=0.01)
        assert (tiny.weights(tmp_path / f"{path.name}.run")["prompt_embeddings"] - ROWS).abs().max() == pytest.approx(
            0.01, rel=0.01
        )
    assert not (tmp_path / "sprung").exists()


def test_bad_files_are_explained_and_never_run(llama, tmp_path):
    trap = tiny.Trap(tmp_path / "sprung")

    class Inner:
        def __reduce__(self):
            torch.save(trap, content := io.BytesIO(), _use_new_zipfile_serialization=False)
            return torch.storage._load_from_bytes, (content.getvalue(),)

    torch.save({"tensor": trap}, tmp_path / "trap.mkusp")
    (tmp_path / "cut.zip").write_bytes(write_zip(tmp_path / "whole.zip", ROWS.numpy()).read_bytes()[:300])
    (tmp_path / "other.json").write_text("{}")
    for path, message in [
        (tmp_path / "trap.mkusp", "never run"),
        (write_mkultra(tmp_path / "outer.json", trap), "never run"),
        (write_mkultra(tmp_path / "inner.json", Inner()), "never run"),
        (write_mkultra(tmp_path / "vast.json", torch.ones(1).expand(10**6, 10**6)), "its shape"),
        (write_zip(tmp_path / "objects.zip", np.array([[trap]])), "its type is object"),
        (write_zip(tmp_path / "nan.zip", np.full((2, 64), np.nan, np.float32)), "finite"),
        (write_zip(tmp_path / "narrow.zip", np.ones((2, 8), np.float32)), "8 wide, not 64"),
        (tmp_path / "cut.zip", "not a zip file"),
        (tmp_path / "other.json", "no 'tensor'"),
    ]:
        with pytest.raises(ModelError, match=message):
            homespun.load(llama, adapter=path)
    assert not trap.path.exists()


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_generation_keeps_the_prompt_in_its_cache_and_to_itself(name, model_of, tmp_path):
    def cached(model):
        return homespun.generate(model, IDS[:5].tolist(), max_tokens=10, n=2).outputs[1].token_ids

    def uncached(model):
        ids = IDS[:5].tolist()
        for _ in range(10):
            ids.append(int(model.logits(ids)[-1].argmax()))
        return ids[5:]

    adapters = [
        None,
        write_zip(tmp_path / "a.zip", ROWS.numpy()),
        write_zip(tmp_path / "b.zip", -ROWS.numpy()),
    ]
    models = [homespun.load(model_of(name), adapter=adapter) for adapter in adapters]
    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(cached, models))
    assert together == list(map(uncached, models)) and together[0] not in together[1:]


def test_the_prompt_takes_its_share_of_the_context(llama, out, tmp_path):
    (story := tmp_path / "story.txt").write_text(tiny.STORY)
    with pytest.raises(SettingsError, match="236 tokens"):
        train(llama, story, out, soft_tokens=20, max_length=256)
    train(llama, story, out, soft_tokens=20)
    assert homespun.load(out).context_length == homespun.preview(out, story).lengths["max"] == 236


def test_a_published_mkultra_file_generates(shared_data):
    model = homespun.load(
        "openai-community/gpt2", precision="fp32", adapter=shared_data / "formats" / "mkultra_neuromancer_gpt2.json"
    )
    theirs, ids = reference("openai-community/gpt2"), torch.tensor(model.encode("The sky above the port"))
    inputs = torch.cat([model.module.soft_prompt, theirs.get_input_embeddings()(ids)])[None]
    wanted = theirs.generate(
        inputs_embeds=inputs, attention_mask=torch.ones(inputs.shape[:2]), max_new_tokens=8, do_sample=False
    )
    assert homespun.generate(model, "The sky above the port", max_tokens=8).outputs[0].token_ids == wanted[0].tolist()
