"""Reads a file of prompts: training data's layouts, with or without their answers, or one prompt a line."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from homespun.data.layouts import Fields, find_layout
from homespun.data.messages import maybe_json
from homespun.data.samples import Chat, Example, Row
from homespun.data.sources import file_rows
from homespun.errors import DataError, MissingColumnsError
from homespun.settings import DataSettings
from homespun.text.prompting import Prompt
from homespun.text.template import Tools

_NO_ANSWER = {"completion": "", "output": ""}  # with these, a layout that needs an answer takes a bare prompt


class PromptRow(NamedTuple):
    origin: str
    prompt: Prompt
    tools: Tools
    settings: dict[str, Any]
    id: Any


def read_prompts(path: Path, settings: DataSettings, note: Callable[[str], None]) -> Iterator[PromptRow]:
    def recognises(columns: Sequence[str]) -> bool:
        return find_layout([*columns, *_NO_ANSWER], settings) is not None

    for row in file_rows(path, settings, recognises, note):
        fields = {"text": row.fields} if isinstance(row.fields, str) else row.fields
        try:
            if not isinstance(fields, Mapping):
                raise DataError(f"expected an object with named fields, but found {fields!r:.60}.")
            if fields:
                yield _read(Fields(Row(row.origin, {**fields, **_NO_ANSWER})), list(fields), settings)
        except DataError as error:
            raise type(error)(f"{row.origin}: {error}") from None


def _read(row: Fields, columns: list[str], settings: DataSettings) -> PromptRow:
    if not (layout := find_layout([*columns, *_NO_ANSWER], settings)):
        listed = ", ".join(f"{name!r:.40}" for name in columns[:20])
        raise MissingColumnsError(
            f"cannot tell what the prompt is. The columns are {listed}. Choose with --prompt-column."
        )
    if not isinstance(own := maybe_json(row.get("settings") or {}), dict):
        raise DataError("'settings' should be an object.")
    prompt: Prompt = row.text("text") if layout.columns == ("text",) else ""
    tools = None
    for sample in layout.read(row):
        if isinstance(sample, Example):
            prompt = sample.ids.tolist()
        elif isinstance(sample, Chat):
            asked = (
                sample.messages[:-1]
                if sample.messages and sample.messages[-1]["role"] == "assistant"
                else sample.messages
            )
            is_plain = [message["role"] for message in asked] == ["user"] and not sample.tools
            prompt, tools = asked[0]["content"] if is_plain else asked, sample.tools
    if not prompt:
        raise DataError("the prompt is empty.")
    return PromptRow(row.origin, prompt, tools, own, row.get("id"))
