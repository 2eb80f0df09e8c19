"""Hides a number in dull text, and asks for it at the end."""

import re
from collections.abc import Sequence

import numpy as np

from homespun.callbacks import Callbacks
from homespun.errors import SettingsError
from homespun.generation.generate import answer_all
from homespun.loading.model import Model

DEPTHS = (0.0, 0.25, 0.5, 0.75, 1.0)  # how far into the text the key lies, give or take an eighth
ANSWER_TOKENS = 10
_OPENING = (
    "One fact that matters is hidden in the dull text below. Find it and keep it in mind; you will be asked for it.\n"
)
_FILLER = " The road is long. The hills are low. The wind is mild. On we walk. Day follows day."
_FACT = "\nThe pass key is {0}. Remember it. {0} is the pass key.\n"
_QUESTION = "\nWhat is the pass key? The pass key is"


def passkey_trials(
    model: Model, lengths: Sequence[int], trials: int, callbacks: Callbacks
) -> dict[int, dict[float, list[bool]]]:
    """Whether each trial was right, by length and depth."""
    results: dict[int, dict[float, list[bool]]] = {}
    for length in lengths:
        random, depths = np.random.default_rng(length), [DEPTHS[trial % len(DEPTHS)] for trial in range(trials)]
        keys = random.integers(10_000, 100_000, trials).tolist()
        places = [random.uniform(max(0, depth - 0.125), min(1, depth + 0.125)) for depth in depths]
        prompts = [_prompt(model, length, key, place) for key, place in zip(keys, places, strict=True)]
        results[length] = {}
        for depth, key, answer in zip(depths, keys, answer_all(model, prompts, ANSWER_TOKENS, callbacks), strict=True):
            results[length].setdefault(depth, []).append(re.findall(r"\d+", answer)[:1] == [str(key)])
    return results


def _prompt(model: Model, length: int, key: int, place: float) -> list[int]:
    """With its answer, it has `length` tokens."""
    opening = model.tokenizer.encode(_OPENING)
    filler, fact, question = (
        model.tokenizer.encode(text, opening=False) for text in (_FILLER, _FACT.format(key), _QUESTION)
    )
    if (room := length - len(opening) - len(fact) - len(question) - ANSWER_TOKENS) < 0:
        raise SettingsError(f"--passkey {length} is too short for the question, which takes {length - room} tokens.")
    before = round(room * place)
    return [*opening, *np.resize(filler, before).tolist(), *fact, *np.resize(filler, room - before).tolist(), *question]
