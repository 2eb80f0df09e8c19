"""Small files, read with errors that name them and written so that a crash leaves the old or the new."""

import json
import os
from pathlib import Path
from typing import Any, TypeVar

import pydantic
import safetensors
import safetensors.torch
from torch import Tensor

from homespun.errors import HomespunError, ModelError

Schema = TypeVar("Schema", bound=pydantic.BaseModel)


def read_json(path: Path, error: type[HomespunError] = ModelError) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as cause:
        raise error(f"Cannot read {path}: {getattr(cause, 'strerror', None) or cause}.") from cause
    if not isinstance(content, dict):
        raise error(f"{path} should hold a JSON object.")
    return content


def parse(schema: type[Schema], content: Any, origin: object, error: type[HomespunError] = ModelError) -> Schema:
    try:
        return schema.model_validate(content)
    except pydantic.ValidationError as cause:
        problem = cause.errors()[0]
        given = "" if problem["type"] == "missing" else f" is {problem['input']!r:.80}"
        field = ".".join(map(str, problem["loc"]))
        raise error(f"Cannot use {origin}: {field}{given}. {problem['msg']}.") from None


def read_tensors(path: Path, error: type[HomespunError] = ModelError) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load_file(path, backend="pread")
    except (OSError, safetensors.SafetensorError) as cause:
        raise error(f"Cannot read {path}, which is missing or damaged: {cause}") from cause


def write_bytes(path: Path, content: bytes) -> None:
    aside = path.with_name(f".{path.name}.partial")
    try:
        with aside.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        aside.replace(path)
    finally:
        aside.unlink(missing_ok=True)


def write_json(path: Path, content: Any) -> None:
    write_bytes(path, (json.dumps(content, indent=2, ensure_ascii=False) + "\n").encode())


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    dense = {name: tensor.detach().contiguous() for name, tensor in tensors.items()}
    write_bytes(path, safetensors.torch.save(dense, metadata={"format": "pt"}))
