"""KoboldAI's context: memory, world info and an author's note around a story, whose start is cut to fit."""

from collections.abc import Sequence
from dataclasses import dataclass

from homespun.errors import TooLongError
from homespun.generation.continuation import Continuation, Hook
from homespun.loading.model import Model
from homespun.text.prompting import LONGEST_TOKEN, check_unicode
from homespun.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class WorldInfo:
    """Enters the context when one of its keys, and one of its secondary keys if it has any, is in the recent text."""

    keys: str | Sequence[str]  # in one string, they are parted by commas
    content: str
    secondary_keys: str | Sequence[str] = ()
    constant: bool = False

    def is_active(self, text: str) -> bool:
        def mentions(keys: str | Sequence[str]) -> bool:
            words = (key.strip().casefold() for key in (keys.split(",") if isinstance(keys, str) else keys))
            return any(word in text.casefold() for word in words if word)

        return self.constant or (mentions(self.keys) and (not self.secondary_keys or mentions(self.secondary_keys)))


@dataclass(frozen=True)
class Story:
    """A prompt. If `dynamic`, what is generated can bring in world info too, and the model goes on with that."""

    chunks: str | Sequence[str]  # in one string, each line is a chunk
    memory: str = ""
    authors_note: str = ""
    world_info: Sequence[WorldInfo] = ()
    note_template: str = "[Author's note: <|>]"
    note_depth: int = 3  # chunks from the end
    scan_depth: int = 3  # last chunks in which keys are looked for
    dynamic: bool = True

    def active_entries(self, written: str = "") -> list[WorldInfo]:
        recent = "".join(self._split(self.scan_depth)[1]) + written
        return [entry for entry in self.world_info if entry.is_active(recent)]

    def encode(self, model: Model, max_tokens: int, written: str = "") -> list[int]:
        lines = [self.memory, *(entry.content for entry in self.active_entries(written))]
        head = "".join(line.removesuffix("\n") + "\n" for line in lines if line)
        early, late = map("".join, self._split(self.note_depth))
        if self.authors_note:
            early += (
                "\n" * (bool(early) and early[-1] != "\n") + self.note_template.replace("<|>", self.authors_note) + "\n"
            )
        return fit(model.tokenizer, head, early + late, model.prompt_room(max_tokens))

    def _split(self, depth: int) -> tuple[Sequence[str], Sequence[str]]:
        chunks = self.chunks.splitlines(keepends=True) if isinstance(self.chunks, str) else self.chunks
        cut = max(0, len(chunks) - depth)
        return chunks[:cut], chunks[cut:]


class Scanner(Hook):
    """Rebuilds one answer's context each time that its text brings in more world info."""

    def __init__(self, story: Story) -> None:
        self._story, self._active = story, story.active_entries()

    def on_token(self, answer: Continuation) -> None:
        if (active := self._story.active_entries(answer.text)) != self._active:
            self._active, model = active, answer.model
            opening = self._story.encode(model, answer.settings.max_tokens, answer.text)
            if len(opening) + len(answer.token_ids) <= model.context_length:
                answer.replace_context(opening + answer.token_ids)


def fit(tokenizer: Tokenizer, head: str, story: str, room: int) -> list[int]:
    """The tokens of `head` and then `story`, of which the oldest text is cut if they are more than `room`."""
    head, story = head[: LONGEST_TOKEN * room], story[-LONGEST_TOKEN * room :]  # more need not be tokenized
    check_unicode(head + story)
    if len(whole := tokenizer.encode(head + story) or [tokenizer.end]) <= room:
        return whole
    if len(kept := tokenizer.encode(head)) >= room:
        raise TooLongError(
            f"The memory and world info have {len(kept):,} tokens or more, and there is room for {room:,}."
        )
    return kept + whole[len(kept) - room :]
