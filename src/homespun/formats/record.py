"""homespun.json, which says what a run folder was made from and how to speak to it."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel

from homespun.errors import RunError
from homespun.formats.files import parse, read_json, write_json

RECORD = "homespun.json"
FORMAT = 1  # of the record and the checkpoints


class Base(BaseModel):
    name: str
    revision: str | None
    fingerprint: str
    overrides: dict[str, Any] = {}  # of its config


class Fingerprints(BaseModel):
    train: str
    eval: str | None = None


class Record(BaseModel):
    format: int = FORMAT
    base: Base
    continues: str | None = None  # the adapter that training started from
    settings: dict[str, Any]
    data: Fingerprints
    date: str  # on which it began, which is what a chat template takes for today
    wraps: bool  # prompts go into the chat template
    system: str | None
    result: dict[str, Any] | None = None

    @classmethod
    def read(cls, folder: Path) -> "Record | None":
        if not (path := folder / RECORD).is_file():
            return None
        content = read_json(path, RunError)
        if content.get("format") != FORMAT:
            raise RunError(
                f"{path} has format {content.get('format')!r}, and this homespun reads {FORMAT}. Upgrade it."
            )
        return parse(cls, content, path, RunError)

    def write(self, folder: Path) -> None:
        write_json(folder / RECORD, self.model_dump(mode="json"))
