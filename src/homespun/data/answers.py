"""Finds the assistant's answers in a rendered conversation, and the tokens that they come to."""

from typing import NamedTuple

import numpy as np

from homespun.data.samples import Chat, Example
from homespun.errors import DataError
from homespun.text.template import ChatTemplate
from homespun.text.tokenizer import Tokenizer


class Marked(NamedTuple):
    text: str
    answers: list[tuple[int, int]]  # characters start:stop, each with its end token
    cut: bool = False


def mark_answers(chat: Chat, template: ChatTemplate, system: str | None, eos: str, longest: int) -> list[Marked]:
    """Each answer follows exactly the text that generation would be given for it.

    That makes one text, unless the template rewrites earlier turns; then a new one starts wherever it does.
    Nothing beyond `longest` characters is looked at.
    """
    messages, tools = template.adapt(chat.messages, chat.tools, system)
    end = template.end_of_turn or eos
    messages = [message | {"content": message["content"].removesuffix(end).removesuffix(eos)} for message in messages]
    marked: list[Marked] = []
    for index, message in enumerate(messages):
        if message["role"] != "assistant" or message.get("weight") == 0 or not index:
            continue
        if not (message["content"].strip() or message.get("tool_calls")):
            continue
        prompt = template.render(messages[:index], tools, to_answer=True)
        if len(prompt) >= longest:
            return [*marked[:-1], *(last._replace(cut=True) for last in marked[-1:])]
        through = template.render(messages[: index + 1], tools)
        if through.startswith(prompt):
            written = through[len(prompt) :]
            answer = written[: written.rindex(end)] if end in written else written.rstrip()
        elif message.get("tool_calls"):
            raise DataError("The chat template opens an answer differently in prompts and in finished turns.")
        else:
            answer = message["content"]
        text = prompt + answer + end
        earlier = marked.pop().answers if marked and prompt.startswith(marked[-1].text) else []
        marked.append(Marked(text[:longest], [*earlier, (len(prompt), len(text))], len(text) > longest))
    return marked


def to_example(marked: Marked, ids: np.ndarray, places: np.ndarray, tokenizer: Tokenizer) -> Example:
    """From the whole text's tokens and their places in it.

    A token that straddles the start of an answer is split there, as it will be when the prompt stands alone.
    """
    edges = [start for start, _ in marked.answers if ((places[:, 0] < start) & (start < places[:, 1])).any()]
    if edges:
        parts = []
        for start, stop in zip([0, *edges], [*edges, len(marked.text)], strict=True):
            [(part, located)] = tokenizer.encode_located([marked.text[start:stop]], goes_on=start > 0)
            parts.append((part, located + start))
        ids, places = map(np.concatenate, zip(*parts, strict=True))
    return Example(ids, np.searchsorted(np.ravel(marked.answers), places[:, 0], side="right") % 2 == 1)
