"""Generating on shards and on a JAX mesh, whose eight devices are CPUs here."""

from functools import cache

import openai
import psutil
import pytest
import tiny
import torch
from served import serving
from tiny import IDS

import homespun
from homespun import Request, RunError, SettingsError
from homespun.model.slicing import suitable_counts

WAYS = {"shards": {"shards": 2}, "mesh": {"device": "tpu", "precision": "fp32"}}
SAMPLED = [
    {},
    {"temperature": 0.8, "top_k": 30, "top_p": 0.9, "repetition_penalty": 1.3, "repetition_range": 9},
    {"typical": 0.8, "top_a": 0.1, "min_p": 0.02, "presence_penalty": 0.5, "frequency_penalty": 0.2},
    {"tail_free": 0.9, "repetition_penalty": 1.5, "repetition_range": 20, "repetition_slope": 2, "logit_bias": {9: 3}},
]


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A model with eight heads, and a soft prompt and a LoRA with a new token for it."""

    @cache
    def folders(name):
        home = tmp_path_factory.mktemp("wide")
        model = tiny.write_model(home / "model", name, hidden_size=128, num_attention_heads=8)
        tiny.train(model, tiny.PAIRS, home / "soft", steps=1, soft_tokens=70)
        tiny.train(model, tiny.PAIRS, home / "lora", steps=3, lr=0.02, add_tokens=[f"moo{n}" for n in range(60)])
        return model, home / "soft", home / "lora"

    return folders


class Nudge(homespun.Hook):
    def on_logits(self, answer, logits):
        logits[answer.context[-1]] -= 2


def answers(model, adapters):
    requests = [Request(tiny.STORY[: 90 * count], settings) for count, settings in enumerate(SAMPLED, 1)]
    requests += [Request("Hi moo3", model=model.with_adapter(adapter)) for adapter in adapters]
    hooked = homespun.generate(model, "Hi", hooks=[Nudge()], max_tokens=5)
    return [hooked, *homespun.generate_all(model, requests, max_tokens=20, seed=3, ignore_end=True)]


@pytest.mark.parametrize("name", ["llama", "gpt-j", "gpt-neox"])
@pytest.mark.parametrize("way", WAYS)
def test_a_split_model_answers_as_a_whole_one_and_each_part_holds_its_share(way, name, wide, heard):
    folder, *adapters = wide(name)
    split, whole = homespun.load(folder, callbacks=heard, **WAYS[way]), homespun.load(folder)
    size = 4 * sum(whole.module.weights.sizes.values())
    if way == "mesh":
        import jax

        held = dict.fromkeys(jax.devices(), 0)
        for array in jax.tree.leaves([split.module.arrays().layers, split.module.arrays().tables[1]]):
            for part in array.addressable_shards:
                held[part.device] += part.data.nbytes
        assert len(held) == 8 and all(size / 8 <= own <= 1.5 * size / 8 for own in held.values())
    else:
        assert all(size / 2 <= own <= 1.05 * size / 2 for own in split.module.ask("count_bytes"))
    tiny.assert_same_logits(split, tiny.reference(folder))
    assert answers(split, adapters) == answers(whole, adapters)
    for adapter in adapters:
        tiny.assert_same_logits(split.with_adapter(adapter), whole.with_adapter(adapter))


@pytest.mark.parametrize("name", ["gemma3", "gpt2", "xglm", "bloom", "falcon-7b", "phi3-longrope", "llama-biased"])
def test_other_families_on_a_mesh(name, model_of):
    tiny.assert_same_logits(homespun.load(model_of(name), **WAYS["mesh"]), tiny.reference(model_of(name)))


def test_a_mesh_compiles_once_and_writes_many_tokens_in_each_turn(wide, monkeypatch):
    from homespun.model.mesh import MeshCache

    turns, run_ahead = [], MeshCache.run_ahead
    monkeypatch.setattr(MeshCache, "run_ahead", lambda *given: turns.append(1) or run_ahead(*given))
    model = homespun.load(wide("llama")[0], device="tpu")
    for count, settings in enumerate(SAMPLED, 1):
        turns.clear()
        homespun.generate(model, tiny.STORY[: 70 * count], max_tokens=33, n=count, seed=1, ignore_end=True, **settings)
        assert 2 <= len(turns) <= 3, settings
    assert model.module.programs.one_pass._cache_size() == model.module.programs.loop._cache_size() == 1
    exact = homespun.load(wide("llama")[0]).logits(IDS.tolist())
    assert 0 < (model.logits(IDS.tolist()) - exact).norm() < 0.03 * exact.norm()


def test_shards_of_a_4_bit_model_score_serve_and_notice_a_death(wide, pairs):
    before, (folder, _, lora) = set(psutil.Process().children()), wide("gpt-j")
    split, whole = (homespun.load(folder, adapter=lora, bits=4, **how) for how in ({"shards": 2}, {}))
    assert sum(split.module.ask("count_bytes")) < 2 * sum(whole.module.weights.sizes.values())
    scores = [homespun.evaluate(model, pairs) for model in (split, whole)]
    assert (scores[0].loss, scores[0].base.loss) == pytest.approx((scores[1].loss, scores[1].base.loss), rel=1e-4)
    with serving(split) as address, openai.OpenAI(base_url=f"{address}/v1", api_key="-") as client:
        name = client.models.list().data[0].id
        served = client.completions.create(model=name, prompt="Hi", max_tokens=6, temperature=0).choices[0].text
    assert served == homespun.generate(whole, "Hi", raw=True, max_tokens=6).text
    workers = list(set(psutil.Process().children()) - before)
    workers[0].kill()
    with pytest.raises(RunError, match="was killed"):
        homespun.generate(split, "Hello")
    assert len(workers) == 2 and not psutil.wait_procs(workers, timeout=30)[1]


def test_a_shard_reads_only_its_own_part(llama, monkeypatch):
    from homespun.formats.checkpoint import Checkpoint

    sources = homespun.load(llama).module.weights.sources
    whole = sources["0.qkv"].read()
    monkeypatch.setattr(Checkpoint, "read", None)
    assert torch.equal(
        sources["0.qkv"].part(torch.tensor([3, 70, 127]), slice(8, 24)).read(), whole[[3, 70, 127], 8:24]
    )


def test_what_cannot_be_split_is_named(llama, model_of, monkeypatch):
    assert suitable_counts(homespun.load(model_of("bloom")).module.decoder.spec) == [1, 2, 3, 6]
    for model, options, cause in [
        (llama, {"shards": 3}, "Give 1 or 2 or 4"),
        (llama, {"shards": 2, "precision": "int8"}, "int8"),
        (model_of("phi"), {"shards": 2}, "our own decoder"),
        (model_of("phi"), {"device": "tpu"}, "our own decoder"),
    ]:
        with pytest.raises(SettingsError, match=cause):
            homespun.load(model, **options)
    homespun.load(llama, device="tpu")
    monkeypatch.delenv("JAX_PLATFORMS")
    with pytest.raises(SettingsError, match="no TPU"):
        homespun.load(llama, device="tpu")
