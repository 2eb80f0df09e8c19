"""Generation: batches, streams, sampling and limits."""

import pytest
import tiny
import torch
from tiny import IDS

import homespun
from homespun import DataError, SettingsError
from homespun.generation.loop import Continuation, continue_all
from homespun.text.tokenizer import TextStream


@pytest.fixture
def model(llama):
    return homespun.load(llama)


@pytest.mark.parametrize("name", ["mistral", "gpt2", "bloom", "gemma2"])
def test_batched_equals_alone(name, model_of, monkeypatch):
    network = homespun.load(model_of(name)).module

    def run(prompts):
        jobs = [Continuation(prompt, 8) for prompt in prompts]
        list(continue_all(network, jobs, (), tiny.VOCABULARY))
        return [job.tokens for job in jobs]

    prompts = [IDS[:length].tolist() + IDS[-extra:].tolist() for length, extra in ((20, 1), (20, 9), (25, 3), (21, 30))]
    alone = [run([prompt])[0] for prompt in prompts]
    monkeypatch.setattr("homespun.generation.loop.ROWS_AT_ONCE", 7)
    monkeypatch.setattr("homespun.generation.loop.SEQUENCES_AT_ONCE", 3)
    assert run(prompts) == alone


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
