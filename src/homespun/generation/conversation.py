"""A chat with a history, of which the model sees as much as fits."""

from collections.abc import Generator
from contextlib import suppress
from typing import Any

from homespun.errors import SettingsError, TooLongError
from homespun.generation.generate import begin, pieces_of, seed_for, streamable
from homespun.generation.speculation import Draft
from homespun.loading.model import Model
from homespun.settings import Sampling
from homespun.text.template import Message


class Conversation:
    def __init__(self, model: Model, settings: Sampling, draft: Draft | None = None) -> None:
        self.model, self.settings, self._draft = model, streamable(settings), draft
        self.system = model.prompting.system
        self.messages: list[Message] = []  # without the system message
        self.forgotten = 0  # how many of them the model no longer sees
        self.was_cut = False
        self._answers = 0

    def change(self, **options: Any) -> None:
        self.settings = streamable(Sampling.of(self.settings, options))

    def whole(self, start: int = 0) -> list[Message]:
        return [{"role": "system", "content": self.system}] * (self.system is not None) + self.messages[start:]

    def restore(self, messages: list[Message]) -> None:
        self.messages, self.forgotten = list(messages), 0
        if messages and messages[0]["role"] == "system":
            self.system = self.messages.pop(0)["content"]

    def undo(self) -> str:
        """Takes back the user's last message, which it returns, and all after it."""
        asked = [place for place, message in enumerate(self.messages) if message["role"] == "user"]
        if not asked:
            raise SettingsError("Nothing has been said yet.")
        text, self.messages = self.messages[asked[-1]]["content"], self.messages[: asked[-1]]
        self.forgotten = min(self.forgotten, len(self.messages))
        return text

    def say(self, text: str) -> Generator[str, None, None]:
        """The answer, in pieces. If it is broken off, what there is of it goes into the history."""
        settings = Sampling.of(self.settings, {"seed": seed_for(self.settings.seed, self._answers)})
        question, self._answers = {"role": "user", "content": text}, self._answers + 1
        [answer] = begin(self.model, self._fit(question), settings, draft=self._draft)
        try:
            yield from pieces_of(answer)
        finally:
            self.messages += [question, {"role": "assistant", "content": answer.text}]
            self.was_cut = answer.finish_reason == "length"

    def _fit(self, question: Message) -> list[int]:
        """Once the context is full, a third of it is cleared, so that the cache serves the next few turns."""
        room = self.model.prompt_room(self.settings.max_tokens)
        starts = [place for place, message in enumerate(self.messages) if message["role"] == "user"]
        for start in [self.forgotten, *(place for place in starts if place > self.forgotten)]:
            with suppress(TooLongError):
                ids = self.model.encode([*self.whole(start), question])
                if len(ids) <= (room if start == self.forgotten else 2 * room // 3):
                    self.forgotten = start
                    return ids
        ids = self.model.encode([*self.whole(len(self.messages)), question])
        self.forgotten = len(self.messages)
        return ids
