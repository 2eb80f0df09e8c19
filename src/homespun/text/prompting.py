"""How a model is spoken to, which must be the same in training and afterwards."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from homespun.errors import DataError
from homespun.text.template import ChatTemplate, Message, Tools
from homespun.text.tokenizer import Tokenizer

Prompt = str | Sequence[int] | Sequence[Message]


@dataclass(frozen=True)
class Prompting:
    tokenizer: Tokenizer
    template: ChatTemplate | None
    system: str | None = None
    wraps: bool = True  # False after training on plain text: a prompt is then the start of a text

    @cached_property
    def chat_template(self) -> ChatTemplate:
        return self.template or ChatTemplate.choose("plain", self.tokenizer)

    def encode(self, prompt: Prompt, raw: bool = False, tools: Tools = None) -> list[int]:
        """Text becomes a user's turn, unless `raw`. Token ids stay as they are."""
        if isinstance(prompt, str):
            check_unicode(prompt)
            if raw or not (self.system or (self.wraps and self.template)):
                return self.tokenizer.encode(prompt) or [self.tokenizer.end]  # what follows an end is a beginning
            prompt = [{"role": "user", "content": prompt}]
        if not (messages := [item for item in prompt if isinstance(item, dict)]):
            return [int(item) for item in prompt if not isinstance(item, dict)]
        template = self.chat_template
        text = template.render(*template.adapt(messages, tools, self.system), to_answer=True)
        check_unicode(text)
        return self.tokenizer.encode(text, opening=False)


def check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise DataError(f"The text has half a character, {text[error.start]!a}, which is not valid Unicode.") from None
