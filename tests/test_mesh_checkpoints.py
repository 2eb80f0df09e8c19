"""`convert` on mesh-transformer-jax checkpoints, which are written here from a GPT-J of Transformers'."""

import shutil

import numpy as np
import pytest
import tiny
import torch

import homespun
from homespun import ModelError
from homespun.cli.commands import main

SHARDS, PADDING = 2, 6


@pytest.fixture(scope="module")
def gpt_j(tmp_path_factory):
    """With more than ten layers, since they are sorted as text."""
    return tiny.write_model(tmp_path_factory.mktemp("gpt-j"), "gpt-j", num_hidden_layers=12)


def write_checkpoint(folder, model, dtype=torch.float32, full=False):
    weights, random = tiny.weights(model), torch.Generator().manual_seed(0)

    def noise(like):
        return torch.randn(like.shape, generator=random) / 8

    def summed(bias):
        return [part := noise(bias), bias - part]

    def norm(name):
        return {
            ours: [weights[f"{name}.{theirs}"], noise(weights[f"{name}.{theirs}"])]
            for ours, theirs in (("offset", "bias"), ("scale", "weight"))
        }

    def padded(name):
        return torch.cat([weights[name], noise(weights[name][:PADDING])])

    offset = noise(weights["transformer.ln_f.bias"])
    tree = {
        "embedding_shard/~/linear": {"b": summed(offset), "w": (padded("transformer.wte.weight") - offset).chunk(2)},
        "projection_shard/~/linear": {
            "b": padded("lm_head.bias").chunk(2),
            "w": padded("lm_head.weight").T.chunk(2, 1),
        },
        "projection_shard/~/replicated_layer_norm": norm("transformer.ln_f"),
    }
    modules = ("attn.q_proj", "attn.v_proj", "attn.k_proj", "attn.out_proj", "mlp.fc_in", "mlp.fc_out")
    for layer in range(12):
        own = f"transformer.h.{layer}"
        for index, module in enumerate(modules):
            leaves = {"w": weights[f"{own}.{module}.weight"].T.chunk(2, int("out" not in module))}
            if (bias := weights.get(f"{own}.{module}.bias")) is not None:
                leaves["b"] = summed(bias) if "out" in module else bias.chunk(2)
            tree[f"layer_{layer}/~/linear" + f"_{index}" * bool(index)] = leaves
        tree[f"layer_{layer}/~/replicated_layer_norm"] = norm(f"{own}.ln_1")
    for shard in range(SHARDS):
        tensors = [tree[module][leaf][shard].to(dtype) for module in sorted(tree) for leaf in sorted(tree[module])]
        arrays = [
            one.view(torch.int16).numpy().view("V2") if dtype == torch.bfloat16 else one.numpy() for one in tensors
        ]
        moments = [np.int32(5), *(np.ones_like(array) for array in 2 * arrays), np.int32(5)] if full else []
        arrays = [*moments, *arrays, np.int32(5)]
        (folder / f"shard_{shard}").mkdir(parents=True)
        for number, own in enumerate(np.array_split(np.arange(len(arrays)), 16)):
            np.savez(folder / f"shard_{shard}" / f"{number}.npz", *(arrays[index] for index in own))
    return folder


@pytest.mark.parametrize(
    ("dtype", "full", "tolerance"),
    [
        (torch.float32, True, 1e-6),
        (torch.float32, False, 1e-6),
        (torch.bfloat16, False, 6e-3),
        (torch.float16, False, 1e-3),
    ],
)
def test_it_converts_to_the_gpt_j_that_it_was_made_from(dtype, full, tolerance, gpt_j, tmp_path):
    source = write_checkpoint(tmp_path / "step_5", gpt_j, dtype, full)
    main(["convert", str(source), "--base", str(gpt_j), "--out", str(out := tmp_path / "out"), "--quiet"])
    torch.testing.assert_close(tiny.weights(out), tiny.weights(gpt_j), atol=tolerance, rtol=0, check_dtype=False)
    tiny.assert_same_logits(out, tiny.reference(out))


def test_what_is_missing_or_damaged_is_named(gpt_j, llama, model_of, tmp_path):
    source, out = write_checkpoint(tmp_path / "run" / "step_5", gpt_j), tmp_path / "out"

    def refused(cause, given=source, base=gpt_j):
        with pytest.raises(ModelError, match=cause):
            homespun.convert(given, out, base)
        assert not out.exists()

    refused("one of its folders: step_5", source.parent)
    refused("how many heads", base=None)
    refused("not a GPT-J", base=llama)
    refused("12 layers.*does not fit", base=model_of("gpt-j"))
    (file := source / "shard_1" / "7.npz").write_bytes(file.read_bytes()[:-30])
    refused("Cannot read .*7.npz")
    np.savez(file, np.array([tiny.Trap(tmp_path / "trapped")]))
    refused("not those of a GPT-J")
    assert not (tmp_path / "trapped").exists()
    shutil.rmtree(source / "shard_1")
    refused("Is a shard missing")
