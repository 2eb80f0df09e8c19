"""What an answer may hold: banned phrases, choices, a JSON schema or a grammar. All go by bytes, not by tokens."""

import json
import re
import weakref
from functools import cached_property, lru_cache
from typing import Any, Protocol

import llguidance
import numpy as np

from homespun.errors import ModelError, SettingsError
from homespun.settings import Sampling
from homespun.text.tokenizer import Tokenizer

# With free white space, a small model can go on indenting for ever.
_JSON_FORM: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Constraint(Protocol):
    def restrict(self, logits: np.ndarray) -> None: ...

    def accept(self, token: int) -> bool:
        """Whether the answer is now complete."""


class Vocabulary:
    """A tokenizer's tokens as bytes."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        try:
            self.guidance = llguidance.LLTokenizer(tokenizer.serialized(), len(tokenizer), tokenizer.end)
        except ValueError as error:
            raise ModelError(
                f"This needs the bytes of each token, which this tokenizer does not tell: {error}"
            ) from None
        self.finishing = lru_cache(8192)(self._finishing)

    @staticmethod
    def of(tokenizer: Tokenizer) -> "Vocabulary":
        if tokenizer not in _VOCABULARIES:
            _VOCABULARIES[tokenizer] = Vocabulary(tokenizer)
        return _VOCABULARIES[tokenizer]

    def bytes_of(self, token: int) -> bytes:
        return self.guidance.decode_bytes([token])

    @cached_property
    def _joined(self) -> tuple[bytes, np.ndarray]:
        """All tokens in lower case, each after a byte that text never has, and where each begins."""
        spellings = [b"\xfe" + self.bytes_of(token).lower() for token in range(self.guidance.vocab_size)]
        return b"".join(spellings), np.cumsum([0, *map(len, spellings)])

    def _finishing(self, rest: bytes, anywhere: bool) -> np.ndarray:
        """The tokens that start with `rest`, or that hold it `anywhere`."""
        joined, starts = self._joined
        found = [match.start() for match in re.finditer(re.escape(rest if anywhere else b"\xfe" + rest), joined)]
        return starts.searchsorted(found, side="right") - 1


_VOCABULARIES: "weakref.WeakKeyDictionary[Tokenizer, Vocabulary]" = weakref.WeakKeyDictionary()


class BannedPhrases:
    """Bans just the tokens that would complete a phrase, however it was spelt so far. A to Z count as a to z."""

    def __init__(self, vocabulary: Vocabulary, phrases: tuple[str, ...], written: list[int]) -> None:
        self._vocabulary, self._phrases = vocabulary, [phrase.encode().lower() for phrase in phrases]
        self._always = np.unique(np.concatenate([vocabulary.finishing(phrase, True) for phrase in self._phrases]))
        self._begun: list[bytes] = []  # what is missing of each phrase that the answer ends in the midst of
        for token in written:
            self.accept(token)

    def restrict(self, logits: np.ndarray) -> None:
        logits[self._always] = -np.inf
        for rest in self._begun:
            logits[self._vocabulary.finishing(rest, False)] = -np.inf

    def accept(self, token: int) -> bool:
        for byte in self._vocabulary.bytes_of(token).lower():
            self._begun = [rest[1:] for rest in self._begun + self._phrases if rest[0] == byte and len(rest) > 1]
        return False


class Grammar:
    def __init__(self, vocabulary: Vocabulary, settings: Sampling, stops: set[int], written: list[int]) -> None:
        try:
            grammar = _grammar_of(settings)
        except Exception as error:  # noqa: BLE001 - its GBNF reader raises nothing narrower
            raise SettingsError(f"The grammar or schema cannot be read: {error!s:.300}") from None
        self._matcher, self._stops = llguidance.LLMatcher(vocabulary.guidance, grammar, log_level=0), list(stops)
        self._matcher.consume_tokens(written)
        self._check()

    def restrict(self, logits: np.ndarray) -> None:
        allowed = np.unpackbits(np.frombuffer(self._matcher.compute_bitmask(), np.uint8), bitorder="little").view(bool)
        self._check()
        allowed[self._stops] = self._matcher.is_accepting()
        np.copyto(logits, -np.inf, where=~allowed[: len(logits)])

    def accept(self, token: int) -> bool:
        self._matcher.consume_token(token)
        self._check()
        return self._matcher.is_stopped()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise SettingsError(f"The answer cannot be held to this form: {self._matcher.get_error():.300}")


def _grammar_of(settings: Sampling) -> str:
    if settings.choices:
        return "start: CHOICE\nCHOICE: " + " | ".join(json.dumps(one, ensure_ascii=False) for one in settings.choices)
    if settings.grammar:
        return llguidance.grammar_from("gbnf" if "::=" in settings.grammar else "lark", settings.grammar)
    return llguidance.LLMatcher.grammar_from_json_schema(json.dumps(settings.json_schema), None, _JSON_FORM)


def constraints_of(settings: Sampling, tokenizer: Tokenizer, stops: set[int], written: list[int]) -> list[Constraint]:
    """For an answer that has begun with `written`."""
    constraints: list[Constraint] = []
    if settings.ban:
        constraints.append(BannedPhrases(Vocabulary.of(tokenizer), settings.ban, written))
    if settings.has_form:
        constraints.append(Grammar(Vocabulary.of(tokenizer), settings, stops, written))
    return constraints
