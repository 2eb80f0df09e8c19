"""Recognises what a file's columns mean, and turns its rows into samples."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from homespun.data.messages import as_text, maybe_json, read_messages
from homespun.data.samples import Chat, Example, Row, Sample
from homespun.data.text_files import passages_of
from homespun.errors import DataError, MissingColumnsError
from homespun.settings import DataSettings
from homespun.text.template import Message

_PLACEHOLDER = re.compile(r"\{([^{}\"']+)\}")
_IGNORED_LABEL = -100  # as in Transformers


class Fields:
    """A row's values, by names in which case and surrounding spaces do not matter."""

    def __init__(self, row: Row) -> None:
        self.origin, self._exact = row.origin, row.fields
        self._values = {_folded(name): value for name, value in row.fields.items()}

    def get(self, name: str) -> Any:
        return self._exact[name] if name in self._exact else self._values.get(_folded(name))

    def text(self, name: str) -> str:
        if _folded(name) not in self._values:
            raise DataError(f"{name!r} is missing.")
        return "" if (value := self.get(name)) is None else as_text(value)


class Layout(NamedTuple):
    columns: tuple[str, ...]  # that must be there
    read: Callable[[Fields], Iterable[Sample]]


def find_layout(columns: Sequence[str], settings: DataSettings) -> Layout | None:
    present = set(map(_folded, columns))
    return next((layout for layout in _candidates(settings) if present >= set(map(_folded, layout.columns))), None)


def read_samples(rows: Iterable[Row], settings: DataSettings, note: Callable[[str], None]) -> Iterator[Sample]:
    """The first row decides the layout, so that a later one that lacks a field is an error."""
    layout, first, columns = None, "", set[str]()
    for row in rows:
        if isinstance(row.fields, str):
            row = Row(row.origin, {settings.text_column or "text": row.fields})
        if not isinstance(row.fields, Mapping):
            raise DataError(f"{row.origin}: expected an object with named fields, but found {row.fields!r:.60}.")
        if not row.fields:
            continue
        try:
            if layout is None:
                layout, first = _choose_layout(row, settings, note), row.origin
            elif row.fields.keys() - columns:
                own = find_layout(list(row.fields), settings) or layout
                if set(map(_folded, own.columns)) - set(map(_folded, columns)):
                    raise DataError(f"it has {' and '.join(map(repr, own.columns))}, unlike {first}.")
            columns |= row.fields.keys()
            yield from layout.read(Fields(row))
        except DataError as error:
            raise type(error)(f"{row.origin}: {error}") from None


def _choose_layout(row: Row, settings: DataSettings, note: Callable[[str], None]) -> Layout:
    listed = ", ".join(f"{name!r:.40}" for name in list(row.fields)[:20])
    if (layout := find_layout(list(row.fields), settings)) is None:
        wanted = [
            *settings.prompt_column,
            *_placeholders(settings),
            settings.completion_column,
            settings.text_column,
        ]
        missing = [name for name in wanted if name and _folded(name) not in map(_folded, row.fields)]
        raise MissingColumnsError(
            f"{f'there is no column {missing[0]!r}' if missing else 'cannot tell what to train on'}. The columns are "
            f"{listed}. Choose with --prompt-column and --completion-column, or with --text-column."
        )
    if layout.columns == ("text",) and len(row.fields) > 1 and not settings.text_column:
        note(f"{row.origin}: of {listed}, only the text is used. To train on answers, give --completion-column.")
    return layout


def _candidates(settings: DataSettings) -> list[Layout]:
    if settings.text_column:
        return [_text(settings.text_column)]
    if not (settings.prompt_column or settings.prompt_format or settings.completion_column):
        return _KNOWN
    answers = [settings.completion_column] if settings.completion_column else _ANSWERS
    if form := settings.prompt_format:
        return [
            _exchange(_placeholders(settings), answer, lambda row: _PLACEHOLDER.sub(lambda m: row.text(m[1]), form))
            for answer in answers
        ]
    prompts = [settings.prompt_column] if settings.prompt_column else [(name,) for name in (*_PROMPTS, "text")]
    return [_exchange(prompt, answer) for prompt in prompts for answer in answers if answer not in prompt]


def _folded(name: Any) -> str:
    return str(name).strip().casefold()


def _placeholders(settings: DataSettings) -> tuple[str, ...]:
    return tuple(_PLACEHOLDER.findall(settings.prompt_format or ""))


def _text(column: str) -> Layout:
    return Layout((column,), lambda row: passages_of(row.text(column)))


def _chat(row: Fields, messages: list[Message], fallback: str = "plain") -> list[Chat]:
    if row.get("system") and not (messages and messages[0]["role"] == "system"):
        messages = [{"role": "system", "content": row.text("system")}, *messages]
    tools = maybe_json(row.get("tools") or [])
    if not isinstance(tools, list):
        raise DataError("'tools' should be a list.")
    return [Chat(row.origin, messages, [maybe_json(tool) for tool in tools if tool] or None, fallback)]


def _conversation(column: str) -> Layout:
    def read(row: Fields) -> list[Chat]:
        return _chat(row, read_messages(row.get(column), column))

    return Layout((column,), read)


def _exchange(
    prompts: tuple[str, ...], answer: str, build: Callable[[Fields], str] | None = None,
    optional: tuple[str, ...] = (), fallback: str = "plain",
) -> Layout:  # fmt: skip
    def joined(row: Fields) -> str:
        parts = [*map(row.text, prompts), *(row.text(name) for name in optional if row.get(name) is not None)]
        return "\n\n".join(part for part in parts if part.strip())

    def read(row: Fields) -> list[Chat]:
        if not build and _are_messages(asked := row.get(prompts[0])):
            before = [message | {"weight": 0} for message in read_messages(asked, prompts[0])]
        else:
            before = [*_history(row), {"role": "user", "content": (build or joined)(row)}]
        if _are_messages(row.get(answer)):
            return _chat(row, before + read_messages(row.get(answer), answer))
        return _chat(row, [*before, {"role": "assistant", "content": row.text(answer)}], fallback)

    return Layout((*prompts, answer), read)


def _are_messages(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict) and "role" in value[0]


def _history(row: Fields) -> list[Message]:
    """LLaMA-Factory's earlier turns. Another kind of column by that name is none of our business."""
    pairs = maybe_json(row.get("history"))
    if not isinstance(pairs, list):
        return []
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise DataError("'history' should be a list of [prompt, reply] pairs.")
    return [
        {"role": role, "content": as_text(text)}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _read_tokens(row: Fields) -> Iterator[Example]:
    """One tokenized example or a padded batch of them, as Transformers' collators make."""
    try:
        ids = np.atleast_2d(np.asarray(maybe_json(row.get("input_ids"))))
        labels, real = (
            default if row.get(name) is None else np.asarray(maybe_json(row.get(name))).reshape(ids.shape)
            for name, default in (("labels", ids), ("attention_mask", np.ones(ids.shape)))
        )
        if (ids.size and ids.dtype.kind not in "iu") or ids.ndim != 2:
            raise ValueError("they are not whole numbers")
        if ((labels != ids) & (labels != _IGNORED_LABEL)).any():
            raise ValueError(f"a label is neither its token nor {_IGNORED_LABEL}")
    except ValueError as error:
        raise DataError(
            f"'input_ids', 'labels' and 'attention_mask' should be token lists of one length: {error}."
        ) from None
    for tokens, trained, kept in zip(ids, labels != _IGNORED_LABEL, real != 0, strict=True):
        yield Example(tokens[kept], trained[kept])


_PROMPTS = ("prompt", "instruction", "question", "input")
_ANSWERS = ["completion", "response", "output", "answer"]
_KNOWN = [
    *map(_conversation, ("messages", "conversations", "conversation")),
    _exchange(("prompt",), "completion", fallback="none"),
    *(_exchange(("instruction",), answer, optional=("input", "context")) for answer in _ANSWERS),  # Alpaca, Dolly
    *(_exchange((prompt,), answer, optional=("context",)) for prompt in ("prompt", "question") for answer in _ANSWERS),
    _exchange(("input",), "output", fallback="none"),  # LMFlow's text2text
    Layout(("input_ids",), _read_tokens),
    _text("text"),
]
