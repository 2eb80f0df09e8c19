"""Small files, read with errors that name them and written so that a crash leaves the old or the new."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pydantic
import safetensors
import safetensors.torch
from torch import Tensor

from homespun.errors import HomespunError, ModelError, RunError
from homespun.limits import read_whole


def read_json(path: Path, error: type[HomespunError] = ModelError) -> dict[str, Any]:
    try:
        content = json.loads(read_whole(path))
    except (OSError, ValueError, RecursionError) as cause:
        raise error(f"Cannot read {path}: {getattr(cause, 'strerror', None) or cause}.") from cause
    if not isinstance(content, dict):
        raise error(f"{path} should hold a JSON object.")
    return content


def read_text(path: Path, error: type[HomespunError] = ModelError) -> str:
    try:
        return read_whole(path).decode("utf-8-sig").replace("\r\n", "\n")
    except (OSError, ValueError) as cause:
        raise error(f"Cannot read {path}: {getattr(cause, 'strerror', None) or cause}.") from cause


def parse[Schema: pydantic.BaseModel](
    schema: type[Schema], content: Any, origin: object, error: type[HomespunError] = ModelError
) -> Schema:
    try:
        return schema.model_validate(content)
    except pydantic.ValidationError as cause:
        problem = cause.errors()[0]
        given = "" if problem["type"] == "missing" else f" is {problem['input']!r:.80}"
        field = ".".join(map(str, problem["loc"]))
        raise error(f"Cannot use {origin}: {field}{given}. {problem['msg']}.") from None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a path to write to, which then takes the place of `path` in one step."""
    aside = path.with_name(f".{path.name}.partial")
    try:
        aside.touch()
        mode = aside.stat().st_mode
        yield aside
        aside.chmod(mode)  # safetensors would leave it readable by its owner alone
        with aside.open("r+b") as file:
            os.fsync(file.fileno())
        aside.replace(path)
    except (OSError, safetensors.SafetensorError) as cause:
        raise RunError(f"Cannot write {path}: {getattr(cause, 'strerror', None) or cause}.") from cause
    finally:
        with suppress(OSError):
            aside.unlink()


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as aside:
        aside.write_bytes(content)


def write_json(path: Path, content: Any) -> None:
    write_bytes(path, (json.dumps(content, indent=2) + "\n").encode())


def write_tensors(path: Path, tensors: Mapping[str, Tensor], **metadata: str) -> None:
    dense = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with replacing(path) as aside:
        safetensors.torch.save_file(dense, aside, metadata={"format": "pt", **metadata})
