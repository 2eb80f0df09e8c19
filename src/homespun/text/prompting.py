"""How a model is spoken to, which must be the same in training and afterwards."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from homespun.errors import DataError, TooLongError
from homespun.text.template import ChatTemplate, Message, Tools
from homespun.text.tokenizer import Tokenizer

LONGEST_TOKEN = 64  # characters, as a mean over a whole context
Prompt = str | Sequence[int] | Sequence[Message]


@dataclass(frozen=True)
class Prompting:
    tokenizer: Tokenizer
    template: ChatTemplate | None
    system: str | None = None
    wraps: bool = True  # False after training on plain text: a prompt is then the start of a text

    @property
    def is_chat(self) -> bool:
        return self.wraps and self.template is not None

    @cached_property
    def chat_template(self) -> ChatTemplate:
        return self.template or ChatTemplate.choose("plain", self.tokenizer)

    def encode(self, prompt: Prompt, raw: bool = False, tools: Tools = None, room: int = 2**40) -> list[int]:
        """Text becomes a user's turn, unless `raw`, and is refused if far beyond `room`. Ids stay as they are."""
        if isinstance(prompt, str):
            if raw or not (self.system or self.is_chat):
                return self.tokenizer.encode(_checked(prompt, room)) or [
                    self.tokenizer.end
                ]  # what follows an end is a beginning
            prompt = [{"role": "user", "content": prompt}]
        if not (messages := [item for item in prompt if isinstance(item, dict)]):
            return [int(item) for item in prompt if not isinstance(item, dict)]
        template = self.chat_template
        text = template.render(*template.adapt(messages, tools, self.system), to_answer=True)
        return self.tokenizer.encode(_checked(text, room), opening=False)


def _checked(text: str, room: int) -> str:
    if len(text) > LONGEST_TOKEN * room:
        raise TooLongError(f"The prompt has {len(text):,} characters, and the model has room for {room:,} tokens.")
    check_unicode(text)
    return text


def check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise DataError(f"The text has half a character, {text[error.start]!a}, which is not valid Unicode.") from None
