"""Turns samples into examples that fit the length limit, and counts whatever is cut or left out."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import groupby
from typing import Any, cast

import numpy as np

from homespun.data.answers import mark_answers, to_example
from homespun.data.samples import Chat, Example, Passage, Sample
from homespun.errors import DataError, SettingsError
from homespun.extras import import_extra
from homespun.settings import DataSettings
from homespun.text.prompting import LONGEST_TOKEN, Prompting, check_unicode
from homespun.text.template import ChatTemplate

DEFAULT_LENGTH, DEFAULT_WINDOW = 2048, 512
CHARACTERS_AT_ONCE = 2**21


class Encoder:
    def __init__(
        self, prompting: Prompting, settings: DataSettings, room: int, vocabulary: int, joins: bool = False
    ) -> None:
        """`room` is the most tokens that the model can take. If it `joins` documents, they share windows."""
        if (settings.max_length or 2) > room:
            raise SettingsError(
                f"--max-length {settings.max_length or 2} is more than the {room} tokens that the model has room for."
            )
        self.prompting = prompting
        self.tokenizer, self.system, self.vocabulary = prompting.tokenizer, prompting.system, vocabulary
        self.length = settings.max_length or min(room, DEFAULT_LENGTH)
        self.window = settings.max_length or min(room, DEFAULT_WINDOW)
        self.repair: Callable[[str], str] = import_extra("ftfy", "data").fix_text if settings.fix_text else str
        self.template = prompting.template
        self.has_chats, self.joins = False, joins
        self.empty = self.too_long = self.truncated = 0
        self._unfinished = np.empty(0, np.int32)  # of the document in hand

    def encode(self, samples: Iterable[Sample]) -> Iterator[Example]:
        for kind, alike in groupby(samples, type):
            if kind is Passage:
                yield from self._texts(cast(Iterator[Passage], alike))
                continue
            encode: Any = self._chats if kind is Chat else self._tokenized
            for batch in _batches(alike):
                yield from encode(batch)

    def _texts(self, passages: Iterator[Passage]) -> Iterator[Example]:
        """Each batch is tokenized while the one before it is cut up, which would else leave cores idle."""
        earlier: Iterable[Example] = ()
        with ThreadPoolExecutor(1) as pool:
            for batch in _batches(passages):
                pieces = [(self.repair(passage.text), passage.goes_on) for passage in batch]
                for text, _ in pieces:
                    check_unicode(text)
                tokens = pool.submit(self.tokenizer.encode_pieces, pieces)
                yield from earlier
                earlier = self._windows(batch, tokens)
            yield from earlier
        if len(rest := self._unfinished):
            yield from self._cut(rest, len(rest))
            self._unfinished = rest[:0]

    def _windows(self, passages: list[Passage], tokens: Future[Iterator[np.ndarray]]) -> Iterator[Example]:
        """A long document is cut into windows, and nothing of it is lost."""
        opening, end = np.array(self.tokenizer.opening, np.int32), self.tokenizer.end
        for passage, ids in zip(passages, tokens.result(), strict=True):
            if not passage.goes_on:
                if passage.closes and not passage.text.strip():
                    self.empty += 1
                    continue
                ids = ids[len(opening) :] if np.array_equal(ids[: len(opening)], opening) else ids
            ids = np.concatenate([self._unfinished, ids])
            if passage.closes and (ids[-1:] != end).all():
                ids = np.append(ids, np.int32(end))
            stop = len(ids) if passage.closes and not self.joins else max(0, len(ids) - 2) // self._size * self._size
            yield from self._cut(ids, stop)
            self._unfinished = ids[stop:]

    @property
    def _size(self) -> int:
        return max(2, self.window - len(self.tokenizer.opening))

    def _cut(self, ids: np.ndarray, stop: int) -> Iterator[Example]:
        opening = np.array(self.tokenizer.opening, np.int32)
        for start in range(0, stop, self._size):
            alone = start == len(ids) - 1 and not len(opening)  # an end token needs something before it
            window = np.concatenate([opening, ids[start - alone : start + self._size]])
            yield from self._fitted(Example(window, np.ones(len(window), bool)))

    def _chats(self, chats: list[Chat]) -> Iterator[Example]:
        self.has_chats = True
        self.template = self.template or ChatTemplate.choose(chats[0].fallback, self.tokenizer)
        eos, marked = self.tokenizer.spelling(self.tokenizer.end), []
        for chat in chats:
            messages = [message | {"content": self.repair(message["content"])} for message in chat.messages]
            asked = any(message["content"].strip() for message in messages if message["role"] != "assistant")
            longest = LONGEST_TOKEN * self.length
            try:
                found = mark_answers(chat._replace(messages=messages), self.template, self.system, eos, longest)
                for one in found:
                    check_unicode(one.text)
            except DataError as error:
                raise DataError(f"{chat.origin}: {error}") from None
            if found and asked:
                marked += found
            elif _size(chat) >= longest:
                self.too_long += 1
            else:
                self.empty += 1
        for one, located in zip(marked, self.tokenizer.encode_located([one.text for one in marked]), strict=True):
            yield from self._fitted(to_example(one, *located, self.tokenizer), one.cut)

    def _tokenized(self, examples: list[Example]) -> Iterator[Example]:
        for example in examples:
            yield from self._fitted(example)

    def _fitted(self, example: Example, cut: bool = False) -> Iterator[Example]:
        """Cut to the limit, and after the last target, since nothing is learnt from what follows that."""
        ids, trained = example.ids[: self.length], example.trained[: self.length].copy()
        trained[:1] = False
        cut = cut or bool(example.trained[self.length :].any())
        if not trained.any():
            self.too_long += cut
            self.empty += not cut
            return
        if ids.min() < 0 or ids.max() >= self.vocabulary:
            wrong = ids.min() if ids.min() < 0 else ids.max()
            raise DataError(
                f"The data holds token {wrong}, but the model has {self.vocabulary:,} tokens. "
                "Is the tokenizer another model's?"
            )
        self.truncated += cut
        stop = len(ids) - int(trained[::-1].argmax())
        yield Example(ids[:stop], trained[:stop])


def _size(sample: Sample) -> int:
    if isinstance(sample, Chat):
        return sum(len(message["content"]) + 100 for message in sample.messages)
    return len(sample[0]) + 100


def _batches[Kind: Sample](samples: Iterable[Kind]) -> Iterator[list[Kind]]:
    batch, size = [], 0
    for sample in samples:
        batch.append(sample)
        size += _size(sample)
        if size >= CHARACTERS_AT_ONCE:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
