"""What data comes to, whichever file and layout it arrived in."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from homespun.text.template import Message, Tools


class Row(NamedTuple):
    origin: str  # such as "train.csv, line 12"
    fields: Any


class Passage(NamedTuple):
    """A document, or a piece of a long one."""

    text: str
    goes_on: bool = False  # from the passage before
    closes: bool = True


class Chat(NamedTuple):
    origin: str
    messages: list[Message]  # an assistant's with a `weight` of 0 is not trained
    tools: Tools = None
    fallback: str = "plain"  # the built-in template for a model that has none


class Example(NamedTuple):
    ids: np.ndarray
    trained: np.ndarray  # whether each token is a target; the first never is

    @classmethod
    def of_text(cls, ids: Sequence[int]) -> "Example":
        """Every token that can be a target is one."""
        return cls(np.array(ids), np.arange(len(ids)) > 0)

    @property
    def first_target(self) -> int:
        return int(self.trained.argmax())

    def after_soft_prompt(self, rows: int) -> "Example":
        ids = np.concatenate([np.arange(-rows, 0), self.ids.astype(np.int64)])
        return Example(ids, np.concatenate([np.zeros(rows, bool), self.trained]))


Sample = Passage | Chat | Example
