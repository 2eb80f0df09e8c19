"""How a model was trained with landmarks. It runs right in no other way, so this goes wherever its weights go."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt

from homespun.formats.files import parse, read_json, write_json

FILE = "landmarks.json"
AUTHORS_TYPE = "llama_with_landmark"  # the model_type of the method's authors


class Landmarks(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    block: int = Field(gt=0, le=255)  # text tokens before each landmark
    blocks: int = Field(ge=3, le=2**12)  # in a training window
    token: NonNegativeInt
    in_loss: bool = False  # a block's last token was trained to predict the landmark, and that the next token

    @property
    def window(self) -> int:
        """In text tokens."""
        return self.block * self.blocks

    @classmethod
    def read(cls, folder: Path, config: dict[str, Any]) -> "Landmarks | None":
        if (path := folder / FILE).exists():
            return parse(cls, read_json(path), path)
        if config.get("mem_freq") is None:
            return None
        theirs = parse(_AuthorsConfig, config, f"the config in {folder}")
        content = {"block": theirs.mem_freq, "blocks": theirs.train_context_length // theirs.mem_freq}
        content |= {"token": theirs.mem_id, "in_loss": theirs.include_landmark_in_loss}
        return parse(cls, content, f"the landmark settings in {folder}")

    def write(self, folder: Path) -> None:
        write_json(folder / FILE, self.model_dump())


class _AuthorsConfig(BaseModel):
    mem_id: int
    mem_freq: int = Field(gt=0)
    train_context_length: int = 512
    include_landmark_in_loss: bool = True
