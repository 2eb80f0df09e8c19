"""The generation loop: batching, the cache, speculation, beams and adapters side by side."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch
from tiny import IDS, Script

import homespun
from homespun import Request, SettingsError
from homespun.generation.engine import Engine
from homespun.generation.speculation import Speculator

PROMPTS = [IDS[:2].tolist(), IDS[:20].tolist(), IDS[:20].tolist() + IDS[5:30].tolist(), IDS[:9].tolist() * 3]


def tokens(results):
    return [result.outputs[0].token_ids for result in results]


def alone(model, prompt, **options):
    Engine.of(model).forget()
    return homespun.generate(model, prompt, speculate=False, **options).outputs[0].token_ids


@pytest.fixture
def passes(monkeypatch):
    """The number of rows in each pass."""
    rows, plan = [], Engine._plan

    def counting(self, lanes):
        batch, taken = plan(self, lanes)
        rows.append(len(batch.ids))
        return batch, taken

    monkeypatch.setattr(Engine, "_plan", counting)
    return rows


@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_greedy_equals_transformers_alone_batched_and_speculating(name, model_of, monkeypatch):
    model, reference = homespun.load(model_of(name)), tiny.reference(model_of(name))
    wanted = [
        reference.generate(torch.tensor([ids]), max_new_tokens=14, do_sample=False, eos_token_id=None)[
            0, len(ids) :
        ].tolist()
        for ids in PROMPTS
    ]
    options = {"max_tokens": 14, "ignore_end": True}
    assert [alone(model, prompt, **options) for prompt in PROMPTS] == wanted
    monkeypatch.setattr("homespun.generation.engine.ROWS_AT_ONCE", 13)
    monkeypatch.setattr("homespun.generation.engine.ANSWERS_AT_ONCE", 3)
    Engine.of(model).forget()
    assert tokens(homespun.generate_all(model, PROMPTS, speculate=False, **options)) == wanted

    def two_right_and_then_wrong(self, most, worthwhile):
        whole = next(
            ids + new
            for ids, new in zip(PROMPTS, wanted, strict=True)
            if (ids + new)[: len(self._context)] == self._context
        )
        return [*whole[len(self._context) :][:2], 5, 6][:most]

    monkeypatch.setattr(Speculator, "guess", two_right_and_then_wrong)
    assert tokens(homespun.generate_all(model, PROMPTS, **options)) == wanted


@pytest.mark.parametrize("name", tiny.NATIVE)
def test_recorded_int8_passes_are_close_to_transformers(name, model_of):
    model, script = homespun.load(model_of(name), precision="int8"), Script(IDS[25:].tolist())
    homespun.generate(model, IDS[:25].tolist(), hooks=[script])
    exact = tiny.reference(model_of(name))(IDS[None]).logits[0, 24:].log_softmax(dim=1)
    assert torch.kl_div(torch.stack(script.logits).log_softmax(dim=1), exact, log_target=True).sum(dim=1).mean() < 0.005


@pytest.mark.parametrize("precision", ["int8", "fp32"])
@pytest.mark.parametrize("room", [700, 100_000])
def test_no_answer_depends_on_what_else_the_engine_does_or_did(precision, room, llama, adapters, monkeypatch):
    """Prompts share openings of all lengths, under several adapters, in a cache that may be too small."""
    monkeypatch.setattr("homespun.model.native.NativeNetwork.free_memory", lambda _: room * 1024)
    monkeypatch.setattr("homespun.generation.slots.FIRST_SLOTS", 64)
    monkeypatch.setattr("homespun.generation.engine.LEAST_SPARE", 5)
    base, chance = homespun.load(llama, precision=precision), random.Random(0)
    models = [base, base, base.with_adapter(adapters / "lora"), base.with_adapter(adapters / "soft")]
    prompts = [[chance.randrange(4, 12) for _ in range(120)]]
    for _ in range(40):
        opening = chance.choice(prompts)[: chance.choice([1, 17, 70, 96, 110, 140])]
        prompts.append(opening + [chance.randrange(4, 12) for _ in range(chance.choice([0, 1, 20]))])
    own = [
        {"seed": seed, "temperature": chance.choice([0, 0.5]), "max_tokens": chance.randrange(1, 24)}
        for seed in range(41)
    ]
    requests = [Request(*item, chance.choice(models), [Script()]) for item in zip(prompts, own, strict=True)]
    together = tokens(homespun.generate_all(base, requests))
    for request, wanted in zip(requests, together, strict=True):
        script = Script()
        assert alone(request.model, request.prompt, hooks=[script], **request.settings) == wanted
        tolerance = 0 if precision == "int8" else 1e-4
        got, fresh = (torch.stack(hook.logits) for hook in (request.hooks[0], script))
        torch.testing.assert_close(got, fresh, atol=tolerance, rtol=0)


def test_a_prompt_is_read_once_for_all_its_answers_and_later_calls(llama, passes):
    model, prompt = homespun.load(llama), IDS.tolist() * 4
    outputs = homespun.generate(model, prompt, n=8, temperature=1, seed=0, max_tokens=1, ignore_end=True).outputs
    assert sum(passes) == len(prompt) + 7 and len({output.text for output in outputs}) > 4
    assert sum(block.size for block in Engine.of(model)._slots._blocks) < 2 * len(prompt)
    passes.clear()
    homespun.generate(model, [*prompt, 9, 9], max_tokens=1)
    assert passes == [2]


def test_answers_join_and_leave_a_running_batch(llama, passes, monkeypatch):
    monkeypatch.setattr("homespun.generation.engine.ANSWERS_AT_ONCE", 2)
    requests = [Request([5 + index], {"max_tokens": count}) for index, count in enumerate([6, 2, 2, 2])]
    list(homespun.generate_all(llama, requests, ignore_end=True, speculate=False))
    assert passes == [2] * 6


def test_quoting_takes_few_passes(llama, passes):
    text = IDS.tolist()
    result = homespun.generate(llama, text + text[:3], hooks=[Script(text[3:])])
    assert result.outputs[0].token_ids == text[3:] and len(passes) < 15


def test_a_draft_model_saves_passes_and_changes_nothing(llama, model_of, passes, monkeypatch):
    model, options = homespun.load(llama), {"max_tokens": 40, "ignore_end": True}
    sampled = options | {"temperature": 0.1, "seed": 1}
    assert tokens([homespun.generate(model, [7], draft=model_of("gpt2"), **sampled)]) == [alone(model, [7], **sampled)]
    twin, wanted, own_passes = homespun.load(llama), alone(model, [7], **options), []
    monkeypatch.setattr(
        twin.module.weights.__class__, "sizes", property(lambda self: {"all": 1 if self is twin.module.weights else 99})
    )
    model.module.register_forward_hook(lambda *_: own_passes.append(1))
    assert tokens([homespun.generate(model, [7], draft=twin, **options)]) == [wanted] and len(own_passes) < 16


def test_a_draft_model_with_another_tokenizer_is_refused(llama, monkeypatch):
    other = homespun.load(llama)
    monkeypatch.setattr(other.tokenizer, "spelling", str)
    with pytest.raises(SettingsError, match="another tokenizer"):
        homespun.generate(llama, "Hi", draft=other)


@pytest.mark.parametrize(
    ("name", "penalty", "bias"), [("llama", 1, 0), ("gpt2", 1, 1.5), ("llama", 0, 2), ("phi", 2, 2)]
)
def test_beam_search_equals_transformers(name, penalty, bias, model_of):
    model = homespun.load(model_of(name))
    options = {
        "length_penalty": penalty,
        "sequence_bias": [[[tiny.EOS], float(bias)]],
        "eos_token_id": [tiny.EOS, tiny.END],
    }
    found = tiny.reference(model_of(name)).generate(
        IDS[None, :9], num_beams=4, num_return_sequences=3, max_new_tokens=10, **options
    )
    outputs = homespun.generate(
        model, IDS[:9].tolist(), beams=4, n=3, max_tokens=10, length_penalty=penalty, logit_bias={tiny.EOS: bias}
    ).outputs
    assert [output.token_ids for output in outputs] == [
        [t for t in row[9:].tolist() if t not in (tiny.EOS, tiny.END)] for row in found
    ]


@pytest.mark.parametrize("precision", ["int8", "fp32"])
def test_adapters_side_by_side_equal_those_loaded_alone(precision, llama, adapters):
    first = homespun.load(adapters / "lora", precision=precision)
    names = ["lora", "soft", "soft.zip", "tokens", None]
    paths = [name and adapters / name for name in names]
    models = [first, *map(first.with_adapter, paths[1:])]
    requests = [Request("What does the cow say?", model=model, hooks=[Script([7, 8, 9])]) for model in models]
    list(homespun.generate_all(first, requests))
    for path, request in zip(paths, requests, strict=True):
        homespun.generate(homespun.load(llama, adapter=path), request.prompt, hooks=[script := Script([7, 8, 9])])
        tolerance = 0.25 if precision == "int8" else 1e-4
        torch.testing.assert_close(request.hooks[0].logits, script.logits, atol=tolerance, rtol=0)
    assert (requests[0].hooks[0].logits[0] - requests[-1].hooks[0].logits[0]).abs().max() > 0.5
    with pytest.raises(SettingsError, match="also serve"):
        first.merge()


def test_threads_share_a_model(llama, adapters):
    base = homespun.load(llama, precision="int8")
    jobs = [(model, prompt) for model in (base, base.with_adapter(adapters / "soft")) for prompt in PROMPTS]
    with ThreadPoolExecutor(4) as pool:
        texts = list(pool.map(lambda job: "".join(homespun.stream(*job, max_tokens=30)), jobs))
    assert texts == [homespun.generate(*job, max_tokens=30).text for job in jobs]


def test_changed_weights_empty_the_cache(llama):
    model, prompt = homespun.load(llama), IDS.tolist()
    homespun.generate(model, prompt, max_tokens=1)
    model.module.decoder.layers[0].attention_norm.weight.neg_()
    homespun.generate(model, prompt, max_tokens=1, hooks=[script := Script()])
    torch.testing.assert_close(script.logits[0], model.logits(prompt)[-1], atol=1e-4, rtol=0)


def test_an_abandoned_stream_frees_its_lane(llama):
    model = homespun.load(llama)
    pieces = homespun.stream(model, "Hi", ignore_end=True)
    next(pieces)
    pieces.close()
    Engine.of(model).step()
    assert not Engine.of(model).busy
