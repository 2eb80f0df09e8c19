"""Samplers against their worked values, against Transformers, and against plain definitions that sort everything."""

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from homespun import SettingsError
from homespun.generation import samplers
from homespun.settings import Sampling
from homespun.settings.generating import SAMPLERS
from homespun.text.stops import StopFinder

seeded = settings(derandomize=True, max_examples=150, deadline=None, database=None)


def narrowed(logits, context=(), answer=(), **options):
    steps = samplers.steps_of(Sampling.of({"temperature": 1}, options), len(logits), list(context), list(answer))
    return samplers.narrow(np.array(logits, np.float32), steps)


def distribution(logits, *texts, **options):
    left, whole = narrowed(logits, *texts, **options), np.zeros(len(logits))
    whole[slice(None) if left.ids is None else left.ids] = left.probabilities()
    return whole


def kept(probabilities, **options):
    return np.flatnonzero(distribution(np.log(probabilities), **options)).tolist()


def test_top_p_keeps_the_token_that_crosses_the_threshold():
    assert kept([0.2, 0.5, 0.3], top_p=0.7) == kept([0.2, 0.5, 0.3], top_p=0.8) == [1, 2]
    assert kept([0.2, 0.5, 0.3], top_p=0) == [1]


def test_tail_free_on_the_worked_values():
    falling = [0.5, 0.25, 0.12, 0.07, 0.04, 0.02]
    assert (kept(falling, tail_free=0.9), kept(falling, tail_free=0.96)) == ([0, 1], [0, 1, 2])


def test_nothing_divides_by_zero():
    assert kept([0.25] * 4, tail_free=0.5) == [0, 1, 2, 3]
    assert kept([0.2, 0.5, 0.3], temperature=0) == kept([0.2, 0.5, 0.3], temperature=1e-300) == [1]
    assert kept([0.2, 0.5, 0.3], top_a=50) == kept([0.2, 0.5, 0.3], tail_free=0) == [1]
    assert narrowed([2, 2], [0], repetition_penalty=2, repetition_range=1, repetition_slope=3).logits.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("slope", "penalties"),
    [(3, [1, 1.025, 1.1, 1.175, 1.2]), (0.7, [1, 1.058824, 1.1, 1.141176, 1.2]), (0, [1.2] * 5)],
)
def test_the_repetition_slope(slope, penalties):
    options = {"repetition_penalty": 1.2, "repetition_range": 5, "repetition_slope": slope}
    assert 1 / narrowed([1] * 7, range(6), **options).logits == pytest.approx([1, *penalties, 1])
    assert -narrowed([-1] * 7, [3, 4], **options).logits == pytest.approx([1, 1, 1, *penalties[3:], 1, 1])


def test_a_repeated_token_is_penalised_once_by_its_newest_place():
    options = {"repetition_penalty": 1.2, "repetition_range": 5, "repetition_slope": 3}
    assert 1 / narrowed([1, 1, 1], [0, 1, 0, 2, 2, 0, 2], **options).logits == pytest.approx([1.175, 1, 1.2])


def test_presence_and_frequency_count_the_answer_alone():
    left = narrowed([0, 0, 0], [2, 0, 0, 1], [0, 0, 1], presence_penalty=1, frequency_penalty=0.25)
    assert left.logits.tolist() == [-1.5, -1.25, 0]


@pytest.mark.parametrize(
    ("options", "theirs"),
    [
        ({"top_k": 40}, transformers.TopKLogitsWarper(40)),
        ({"top_p": 0.9}, transformers.TopPLogitsWarper(0.9)),
        ({"min_p": 0.02}, transformers.MinPLogitsWarper(0.02)),
        ({"typical": 0.6}, transformers.TypicalLogitsWarper(0.6)),
        ({"temperature": 0.6}, transformers.TemperatureLogitsWarper(0.6)),
        ({"repetition_penalty": 1.3}, transformers.RepetitionPenaltyLogitsProcessor(1.3)),
    ],
)
def test_samplers_equal_those_of_transformers(options, theirs):
    logits, context = 3 * torch.randn(1, 5000, generator=torch.Generator().manual_seed(0)), torch.arange(0, 5000, 3)
    ours = distribution(logits[0].numpy(), context.tolist(), **options)
    assert ours == pytest.approx(theirs(context[None], logits).softmax(dim=1)[0].numpy(), rel=1e-4, abs=1e-12)


def plainly(logits, context, options):
    """Each definition on the whole sorted list, in which removed tokens stay."""
    logits = logits.astype(np.float64)
    order = [step for name in options["sampler_order"] for step in ([name, "min-p"] if name == "top-p" else [name])]
    for name in order:
        p = torch.tensor(logits).softmax(dim=0).numpy()
        ranked, value = np.argsort(-p, kind="stable"), options.get(name.replace("-", "_"))
        if name == "repetition":
            logits[context] *= options["repetition_penalty"] ** -np.sign(logits[context])
        elif name == "temperature":
            logits /= value
        elif value is None:
            continue
        elif name in ("top-p", "typical"):
            if name == "typical":
                surprises = -np.log(p + 1e-300)
                ranked = np.argsort(np.abs(surprises - p @ surprises))
            logits[ranked[(p[ranked].cumsum() < value).sum() + 1 :]] = -np.inf
        elif name in ("min-p", "top-a"):
            logits[p < value * p.max() ** (1 + (name == "top-a"))] = -np.inf
        else:
            bends = np.abs(np.diff(p[ranked], 2))
            logits[
                ranked[value if name == "top-k" else max(1, (bends.cumsum() / bends.sum() <= value).sum()) :]
            ] = -np.inf
    return torch.tensor(logits).softmax(dim=0).numpy()


FILTERS = {"top_k": 30, "top_p": 0.93, "min_p": 0.01, "top_a": 0.1, "typical": 0.9, "tail_free": 0.97}


@seeded
@given(st.integers(0, 2**20), st.permutations(SAMPLERS), st.sets(st.sampled_from(list(FILTERS))))
def test_any_order_equals_the_plain_definitions(seed, order, names):
    random = np.random.default_rng(seed)
    logits, context = random.normal(0, 2, 600).astype(np.float32), random.permutation(600)[:200]
    logits[random.integers(600, size=5)] = -np.inf
    options = {name: FILTERS[name] for name in names} | {
        "temperature": 0.7,
        "repetition_penalty": 1.3,
        "sampler_order": order,
    }
    assert distribution(logits, context, **options) == pytest.approx(plainly(logits, context, options), abs=1e-5)


@pytest.mark.parametrize(
    "options", [{"top_k": 100}, {"top_p": 0.92}, {"min_p": 0.05}, {"top_a": 0.2}, {"typical": 0.9}]
)
def test_common_settings_sort_few_tokens(options, monkeypatch):
    sizes = []
    for name in ("sort", "argsort"):
        sort = getattr(np, name)
        monkeypatch.setattr(
            np, name, lambda values, sort=sort, **more: sizes.append(len(values)) or sort(values, **more)
        )
    assert len(narrowed(-1.5 * np.log(np.arange(1, 50_000)), **options).logits) < 500
    assert max(sizes, default=0) < 5000


def test_draws_follow_the_probabilities():
    probabilities = np.zeros(1000)
    probabilities[[3, 255, 256, 999]] = 0.1, 0.2, 0.3, 0.4
    with np.errstate(divide="ignore"):
        left = samplers.Candidates(np.log(probabilities).astype(np.float32))
    drawn = [samplers.draw(left, uniform) for uniform in [0, *np.arange(0.005, 1, 0.01), 1 - 2**-53]]
    assert drawn == [3] * 11 + [255] * 20 + [256] * 30 + [999] * 41


def test_settings():
    assert Sampling.of({"sampler_order": [5, 0, 1, 2, 3, 4]}).sampler_order[:2] == ("repetition", "temperature")
    assert (Sampling.of({"top_k": 5}).heat, Sampling.of({"top_k": 5, "temperature": 0}).heat, Sampling().heat) == (
        1,
        0,
        0,
    )
    for options, cause in [
        ({"sampler_order": "top-k,top-k"}, "each of these once"),
        ({"beams": 2, "top_k": 4}, "--top-k cannot be combined"),
        ({"choices": "a", "json_schema": {}}, "only one of"),
        ({"stop": ""}, "--stop"),
    ]:
        with pytest.raises(SettingsError, match=cause):
            Sampling.of(options)


@seeded
@given(st.lists(st.text("ab\n", max_size=4)), st.lists(st.text("ab\n", min_size=1, max_size=4), max_size=3))
def test_all_text_before_a_stop_string_is_delivered_and_none_after(pieces, stops):
    finder, text = StopFinder(stops), "".join(pieces)
    delivered = "".join(map(finder.add, pieces)) + finder.flush()
    ends = (end for end in range(len(text) + 1) if text[:end].endswith(tuple(stops)))
    if (end := next(ends, None)) is not None:
        text = text[: end - max(len(stop) for stop in stops if text[:end].endswith(stop))]
    assert delivered == text
