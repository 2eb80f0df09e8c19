"""Answers a whole file of prompts into JSON Lines, in order, and goes on from where an earlier try ended."""

import dataclasses
import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, cast

import filelock

from homespun.callbacks import QUIET, Callbacks
from homespun.data.messages import maybe_json
from homespun.data.prompts import PromptRow, read_prompts
from homespun.data.sources import find_sources
from homespun.errors import DataError, HomespunError, MissingColumnsError, RunError, SettingsError
from homespun.generation.continuation import Continuation
from homespun.generation.generate import Request, generate_all, seed_for
from homespun.loading.blueprint import Blueprint
from homespun.loading.model import Model, blueprint_for, loaded
from homespun.methods.adapting import extract
from homespun.settings import DataSettings, FileSettings, Sampling


def generate_file(
    model: Model | str | Path, prompts: str | Path, out: str | Path | None = None, settings: FileSettings | None = None,
    *, callbacks: Callbacks = QUIET, **options: Any,
) -> Iterator[dict[str, Any]]:  # fmt: skip
    """Gives a line for each prompt, and appends it to `out`. Lines that `out` has already are not made again."""
    settings, out = FileSettings.of(settings, options), Path(out).expanduser() if out else None
    blueprint = blueprint_for(model, settings, callbacks)
    rows = _read(prompts, settings, blueprint, callbacks)
    model = loaded(model, settings, callbacks, blueprint)
    requests = [_request(model, row, index, Sampling.of(settings)) for index, row in enumerate(rows)]
    identity = _identity(model)
    digests = [_digest(identity, row, request) for row, request in zip(rows, requests, strict=True)]

    with _appending(out) as file:
        done = 0
        for done, line in enumerate(_earlier_lines(file, digests) if file else (), 1):  # noqa: B007
            yield line
        if done:
            callbacks.on_message(f"{out} has {done:,} of the {len(rows):,} answers already.")
        results = generate_all(model, requests[done:], draft=settings.draft, callbacks=callbacks)
        for index, result in enumerate(results, done):
            line = {"digest": digests[index], "index": index} | (
                {} if rows[index].id is None else {"id": rows[index].id}
            )
            line |= {"prompt": rows[index].prompt, **dataclasses.asdict(result)}
            if file:
                file.write(json.dumps(line, ensure_ascii=False, default=str).encode(errors="backslashreplace") + b"\n")
                file.flush()
            callbacks.on_progress("Answering", index + 1, len(rows))
            yield line


def _read(prompts: str | Path, settings: FileSettings, blueprint: Blueprint, callbacks: Callbacks) -> list[PromptRow]:
    """With the columns that the run was trained on, if the file has those and no others are asked for."""

    def rows(reading: DataSettings) -> list[PromptRow]:
        try:
            if found := [row for path in paths for row in read_prompts(Path(str(path)), reading, callbacks.on_warning)]:
                return found
        except OSError as error:
            raise DataError(f"Cannot read {prompts}: {error.strerror or error}.") from error
        raise DataError(f"{prompts} holds no prompts.")

    paths, stored = find_sources(prompts, callbacks.on_message), blueprint.record.settings if blueprint.record else {}
    columns = {name: stored[name] for name in ("prompt_column", "prompt_format") if stored.get(name)}
    if columns and not (settings.prompt_column or settings.prompt_format) and Path(prompts).suffix.lower() != ".txt":
        with suppress(MissingColumnsError):
            return rows(DataSettings.of(settings, columns))
    return rows(DataSettings.of(settings))


def _request(model: Model, row: PromptRow, index: int, common: Sampling) -> Request:
    try:
        settings = Sampling.of(common, {"seed": seed_for(common.seed, index)}, row.settings)
        ids = model.encode(row.prompt, settings.raw, row.tools)
        if row.settings or not index:
            Continuation(model, ids, settings)  # it checks what depends on the model, such as a schema
        return Request(ids, settings)
    except HomespunError as error:
        raise type(error)(f"{row.origin}: {error}") from None


def _identity(model: Model) -> str:
    with model.active():
        adapter = extract(model.module)
    digest = hashlib.sha256(model.fingerprint.encode())
    for tensor in [adapter.soft_prompt, *(factors.up for factors in adapter.lora.values())]:
        digest.update(b"" if tensor is None else tensor.numpy().tobytes())
    return digest.hexdigest()


def _digest(identity: str, row: PromptRow, request: Request) -> str:
    settings = cast(Sampling, request.settings)
    job = identity, row.id, request.prompt, settings.model_dump(exclude_defaults=True), settings.heat
    return hashlib.sha256(repr(job).encode()).hexdigest()[:16]


@contextmanager
def _appending(out: Path | None) -> Iterator[BinaryIO | None]:
    if out is None:
        yield None
        return
    lock = filelock.FileLock(out.with_name(f".{out.name}.lock"), blocking=False)
    try:
        with lock, out.open("a+b") as file:
            try:
                yield file
            finally:
                with suppress(OSError):
                    Path(lock.lock_file).unlink()
    except filelock.Timeout:
        raise RunError(f"Another process is writing to {out}.") from None
    except OSError as error:
        raise RunError(f"Cannot write {out}: {error.strerror or error}.") from error


def _earlier_lines(file: BinaryIO, digests: list[str]) -> Iterator[dict[str, Any]]:
    """A last line that was cut off is removed, once all the others have proved to be this job's."""
    file.seek(0)
    for index, text in enumerate(iter(file.readline, b"")):
        opening = b'{"digest": "%b"' % (digests[index].encode() if index < len(digests) else b"none is due")
        if not text.endswith(b"\n") and opening.startswith(text[: len(opening)]):
            file.truncate(file.tell() - len(text))
            break
        if not (text.startswith(opening) and isinstance(line := maybe_json(text.decode(errors="replace")), dict)):
            raise SettingsError(
                f"Line {index + 1} of {file.name} is not from this model, these prompts and these settings. "
                "Choose another --out, or remove it first."
            )
        yield line
    file.seek(0, os.SEEK_END)
