"""One answer: its text, its limits, and what can steer it."""

import json
from typing import Literal

import jsonschema
import pydantic
import pytest
import tiny
import torch
from tiny import IDS, Script

import homespun
from homespun import DataError, SettingsError, Story, WorldInfo
from homespun.text.tokenizer import TextStream


@pytest.fixture
def model(llama):
    return homespun.load(llama)


def test_streamed_text_equals_whole_text(model):
    options = {"temperature": 1.5, "seed": 3, "max_tokens": 60}
    assert "".join(homespun.stream(model, "Hi", **options)) == homespun.generate(model, "Hi", **options).text


def test_a_character_is_held_back_until_it_is_whole(model):
    text, stream = "안녕 🙂 é", TextStream(model.tokenizer, [])
    pieces = [stream.add(token) for token in model.encode(text, raw=True)[1:]]
    assert "".join(pieces) == text and "" in pieces


def test_sampling_follows_the_distribution_and_the_seed(model):
    def sample(seed):
        outputs = homespun.generate(model, [5, 6], temperature=0.2, n=1000, max_tokens=1, seed=seed).outputs
        return [output.token_ids for output in outputs]

    likeliest = (model.logits([5, 6])[-1] / 0.2).softmax(dim=0).max(dim=0)
    drawn = sample(0)
    assert drawn.count([int(likeliest.indices)]) / 1000 == pytest.approx(float(likeliest.values), abs=0.05)
    assert drawn == sample(0) != sample(1)


def test_the_context_is_a_limit(model):
    [output] = homespun.generate(model, [7] * 250, max_tokens=100).outputs
    assert (len(output.token_ids), output.finish_reason) == (7, "length")
    with pytest.raises(DataError, match="257 tokens"):
        homespun.generate(model, [7] * 257)
    with pytest.raises(DataError, match="each from 0 to 329"):
        homespun.generate(model, [999])


def test_a_loaded_model_cannot_be_given_loading_options(model):
    with pytest.raises(SettingsError, match="when a model is loaded"):
        homespun.generate(model, "Hi", precision="int8")


@pytest.mark.parametrize("precision", ["int8", "bf16", "fp16"])
def test_other_precisions_are_close_but_not_the_same(precision, model, llama):
    exact, close = (
        one.logits(IDS.tolist()).log_softmax(dim=1) for one in (model, homespun.load(llama, precision=precision))
    )
    assert (exact - close).abs().max() > 0 and torch.kl_div(close, exact, log_target=True).sum(dim=1).mean() < 0.005


def scripted(model, text):
    return [Script(model.encode(text, raw=True)[1:])]


@pytest.mark.parametrize(
    ("stop", "wanted"),
    [
        ("w said", "On day 1 the co"),
        ("ay", "On d"),
        ("\nUser", "On day 1 the cow said 안녕 🙂?\nUs"),
        ("🙂", "On day 1 the cow said 안녕 "),
    ],
)
def test_stop_strings(stop, wanted, model):
    text = "On day 1 the cow said 안녕 🙂?\nUs"
    pieces = list(homespun.stream(model, "Hi", hooks=scripted(model, text), stop=stop))
    [output] = homespun.generate(model, "Hi", hooks=scripted(model, text), stop=stop).outputs
    assert "".join(pieces) == output.text == wanted and output.finish_reason == "stop"


def test_an_early_end_token_ends_the_answer(model):
    [output] = homespun.generate(model, "Hi", hooks=[Script([9, tiny.END, 9])]).outputs
    assert (output.token_ids, output.finish_reason) == ([9], "stop")


def test_a_soft_prompt_takes_its_room_and_is_not_penalised(adapters):
    model, script = homespun.load(adapters / "soft"), Script()
    assert len(homespun.generate(model, [7] * 180, ignore_end=True).outputs[0].token_ids) == 7
    with pytest.raises(DataError, match="room for 186"):
        homespun.generate(model, [7] * 187)
    for token in (tiny.BOS, tiny.EOS, tiny.VOCABULARY - 1):  # a narrow lead, which any penalty would undo
        homespun.generate(model, [7], hooks=[script], max_tokens=1)
        bias = {token: 5.01 - float(script.logits[0][token]), 9: 5 - float(script.logits[0][9])}
        result = homespun.generate(model, [7], logit_bias=bias, repetition_penalty=1.3, max_tokens=1, ignore_end=True)
        assert result.outputs[0].token_ids == [token]


def test_only_the_whole_of_a_banned_phrase_is_blocked(model):
    def written(text, *ban):
        return homespun.generate(model, "Hi", hooks=scripted(model, text), ban=ban).text

    assert written("the cow and the cat said", "cow said", "duck") == "the cow and the cat said"
    assert written("the COW said it", "cow said", "duck").startswith("the COW")
    assert "cow said" not in written("the COW said it", "cow said", "duck").lower()
    assert "duck" not in written("a duck", "cow said", "duck") and "안" not in written("a 안녕", "안")
    letters = [model.tokenizer.backend.token_to_id(letter) for letter in "duck"]
    assert homespun.generate(model, "Hi", hooks=[Script(letters)], ban="duck").text[:4] not in ("duck", "ducK")


def test_bans_and_biases_of_tokens(model):
    first, second = model.logits([7])[-1].topk(2).indices.tolist()
    for options, token in [({}, first), ({"ban_tokens": [first]}, second), ({"logit_bias": {99: 50}}, 99)]:
        assert homespun.generate(model, [7], max_tokens=1, **options).outputs[0].token_ids == [token]
    with pytest.raises(SettingsError, match="no token 330"):
        homespun.generate(model, [7], ban_tokens=[330])
    with pytest.raises(SettingsError, match="No token is left"):
        homespun.generate(model, [7], choices=["a"], ban="a")


def test_logprobs_are_the_models_own(model, llama):
    [output] = homespun.generate(model, [7], logprobs=3, top_k=9, seed=0, max_tokens=5, logit_bias={50: 2}).outputs
    wanted = tiny.reference(llama)(torch.tensor([[7, *output.token_ids]])).logits[0].detach().log_softmax(dim=1)
    assert [entry.token_id for entry in output.logprobs] == output.token_ids
    for entry, row in zip(output.logprobs, wanted, strict=False):
        assert entry.logprob == pytest.approx(float(row[entry.token_id]), abs=1e-4)
        assert [other.token_id for other in entry.top] == row.topk(3).indices.tolist()


def test_choices(model):
    choices = ["cow", "cow said", 'a "b"\n\\', "안녕"]
    outputs = homespun.generate(model, "Hi", choices=choices, temperature=2, n=60, seed=0).outputs
    assert {output.text for output in outputs} == set(choices) and {output.finish_reason for output in outputs} == {
        "stop"
    }


def test_a_json_schema_and_a_grammar(model):
    class Pet(pydantic.BaseModel, extra="forbid"):
        kind: Literal["cat", "dog"]
        name: str = pydantic.Field(max_length=5)
        legs: int = pydantic.Field(ge=0, le=4)

    for output in homespun.generate(model, "Hi", json_schema=Pet, temperature=1, n=10, seed=0).outputs:
        jsonschema.validate(json.loads(output.text), Pet.model_json_schema())
    assert homespun.generate(model, "Hi", grammar='root ::= "a" [0-9] [0-9]').text[1:].isdigit()
    for options in ({"json_schema": {"type": "nonsense"}}, {"grammar": "root ::= ("}, {"grammar": "start: other"}):
        with pytest.raises(SettingsError, match="cannot be"):
            homespun.generate(model, "Hi", **options)


class After(homespun.Hook):
    def __init__(self, count, action):
        self.count, self.action = count, action

    def on_token(self, answer):
        if len(answer.token_ids) == self.count:
            self.action(answer)


@pytest.mark.parametrize("name", ["llama", "phi"])
def test_hooks(name, model_of):
    model = homespun.load(model_of(name))

    def written(prompt, *hooks, max_tokens=8):
        return homespun.generate(model, prompt, hooks=hooks, max_tokens=max_tokens).outputs[0].token_ids

    plain, other = written([7, 8] * 4), IDS[:12].tolist()
    assert written([7, 8] * 4, After(3, lambda answer: answer.stop())) == plain[:3]
    assert written([7, 8] * 4, After(3, lambda answer: answer.change(logit_bias={99: 50}))) == plain[:3] + [99] * 5
    assert written([7, 8] * 4, After(3, lambda answer: answer.replace_context(other))) == plain[:3] + written(other)[:5]
    assert written([7, 8] * 4, After(3, lambda answer: written(other))) == plain
    with pytest.raises(SettingsError, match="cannot change"):
        written([7], After(1, lambda answer: answer.change(n=2)))
    with pytest.raises(ZeroDivisionError):
        written([7], After(1, lambda answer: 1 / 0))
    assert written([7, 8] * 4) == plain


def test_a_story_is_assembled_as_in_koboldai(model):
    entries = [
        WorldInfo("owl", "Too far back."),
        WorldInfo("hen, Cow", "Cows moo."),
        WorldInfo("cow", "Lacks its second key.", secondary_keys="milk"),
        WorldInfo("", "Always.", constant=True),
    ]
    story = Story(["An owl. ", "A cow. ", "A dog. ", "A cat"], "A farm.", "Be calm.", entries)
    wanted = "<s>A farm.\nCows moo.\nAlways.\nAn owl. \n[Author's note: Be calm.]\nA cow. A dog. A cat"
    assert model.decode(story.encode(model, 10)) == wanted
    ids = Story(tiny.STORY, "A farm.").encode(model, 100)
    assert (
        len(ids) == 156
        and model.decode(ids).startswith("<s>A farm.\n")
        and model.decode(ids).endswith(tiny.STORY[-99:])
    )
    with pytest.raises(DataError, match="memory and world info have"):
        homespun.generate(model, Story("Hi", tiny.STORY))


def test_generated_text_brings_in_world_info(model):
    story, [script] = Story("On day 1", world_info=[WorldInfo("cow", "Cows moo.")]), scripted(model, " the cow said")
    assert homespun.generate(model, story, hooks=[script]).text == " the cow said"
    torch.testing.assert_close(script.logits[0], model.logits("On day 1", raw=True)[-1])
    torch.testing.assert_close(script.logits[-1], model.logits("Cows moo.\nOn day 1 the cow said", raw=True)[-1])
