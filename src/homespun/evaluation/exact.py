"""Exact match: whether the model's own answer is the expected one."""

import re
from typing import NamedTuple

import numpy as np

from homespun.data.samples import Example
from homespun.text.tokenizer import TextStream, Tokenizer


class Question(NamedTuple):
    prompt: list[int]
    expected: str
    length: int  # of the expected answer, in tokens


def questions_in(example: Example, tokenizer: Tokenizer, stops: set[int]) -> list[Question]:
    """One for each of the assistant's turns."""
    edges = np.flatnonzero(np.diff(example.trained, prepend=False, append=False)).reshape(-1, 2)
    questions = []
    for start, stop in edges:
        prompt, answer = example.ids[:start].tolist(), example.ids[start:stop].tolist()
        text = TextStream(tokenizer, prompt).whole(answer[:-1] if answer[-1] in stops else answer)
        questions.append(Question(prompt, text, len(answer)))
    return questions


def pick(text: str, pattern: re.Pattern[str] | None) -> str | None:
    """What is compared: the text, or the pattern's last match in it, without the space around it."""
    if pattern is None:
        return text.strip()
    matches = list(pattern.finditer(text))
    return (matches[-1][min(1, pattern.groups)] or "").strip() if matches else None
