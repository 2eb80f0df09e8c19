"""Finds the files behind DATA arguments, and reads each by its kind."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from homespun.data.layouts import find_layout, read_samples
from homespun.data.rows import Recognises, hub_rows, json_rows, parquet_rows, table_rows
from homespun.data.samples import Example, Row, Sample
from homespun.data.text_files import open_text, read_lines, read_passages
from homespun.errors import DataError
from homespun.formats.archives import DAMAGE
from homespun.settings import COLUMN_SETTINGS, DataSettings, HubSettings

# Paths and hub names, or the rows themselves.
Data = str | Path | Iterable[str | Path | Mapping[str, Any]]
Source = Path | str | Iterable[Any]  # a file, a hub name, or rows
Tokenize = Callable[[Any], Mapping[str, Any]]  # from a row to input_ids and, if wanted, labels

_TEXT, _JSON, _TABLES = (".txt", ".text", ".md"), (".json", ".jsonl", ".ndjson"), (".csv", ".tsv")
_SUFFIXES = (*_TEXT, *_JSON, *_TABLES, ".parquet", ".npy")
_NOT_TEXT = (
    ".xlsx",
    ".xls",
    ".ods",
    ".docx",
    ".doc",
    ".pdf",
    ".rtf",
    ".epub",
    ".zip",
    ".gz",
    ".bz2",
    ".xz",
    ".zst",
)
_HUB_NAME = re.compile(r"[\w-][\w.-]*/[\w.-]+")


def find_sources(data: Data, note: Callable[[str], None]) -> list[Source]:
    names: Any = [data] if isinstance(data, str | Path) else data
    if not (isinstance(names, Sequence) and all(isinstance(name, str | Path) for name in names)):
        return [names]
    if not names:
        raise DataError("No data was given.")
    return [source for name in names for source in _find(name, note)]


def _find(name: str | Path, note: Callable[[str], None]) -> Sequence[Source]:
    path = Path(name).expanduser()
    if path.is_dir():
        visible = [item for item in path.rglob("*") if not any(part[0] == "." for part in item.relative_to(path).parts)]
        files = sorted((item for item in visible if item.is_file()), key=Path.as_posix)
        wanted = [file for file in files if file.suffix.lower() in _SUFFIXES and file.stem.lower() != "readme"]
        if not wanted:
            raise DataError(f"{path} has no data files. Their names end in {', '.join(_SUFFIXES)}.")
        skipped = sorted(set(files) - set(wanted))
        note(f"{path}: reading {_some(wanted, path)}" + (f"; skipping {_some(skipped, path)}." if skipped else "."))
        return wanted
    if path.suffix.lower() in _NOT_TEXT:
        raise DataError(f"{path} is a {path.suffix} file. Unpack it, or save it as text, CSV or JSON.")
    if path.is_file():
        return [path]
    if path.exists():
        raise DataError(f"{path} is not a regular file. Save the data to a file first.")
    if _HUB_NAME.fullmatch(str(name)) and path.suffix.lower() not in _SUFFIXES and not path.parent.exists():
        return [str(name)]
    raise DataError(f"There is no file or folder {name}.")


def _some(files: list[Path], folder: Path) -> str:
    more = f" and {len(files) - 8:,} more" if len(files) > 8 else ""
    return ", ".join(file.relative_to(folder).as_posix() for file in files[:8]) + more


class Reading(NamedTuple):
    settings: DataSettings
    hub: HubSettings
    tokenize: Tokenize | None = None

    def samples(self, source: Source, note: Callable[[str], None]) -> Iterator[Sample]:
        if isinstance(source, str):
            yield from self._from_rows(hub_rows(source, self.settings, self.hub), note)
        elif not isinstance(source, Path):
            yield from self._from_rows((Row(f"Example {n}", row) for n, row in enumerate(source, 1)), note)
        else:
            try:
                yield from self._from_file(source, note)
            except OSError as error:
                raise DataError(f"Cannot read {source}: {error.strerror or error}.") from error

    def _from_rows(self, rows: Iterable[Row], note: Callable[[str], None]) -> Iterator[Sample]:
        if tokenize := self.tokenize:
            rows = (Row(row.origin, tokenize(row.fields)) for row in rows)
        return read_samples(rows, self.settings, note)

    def _recognises(self, columns: Sequence[str]) -> bool:
        return len(columns) > 1 if self.tokenize else find_layout(columns, self.settings) is not None

    def _from_file(self, path: Path, note: Callable[[str], None]) -> Iterator[Sample]:
        settings, suffix = self.settings, path.suffix.lower()
        if suffix == ".npy":
            yield from _read_array(path)
        elif suffix in (*_JSON, ".parquet") or _is_table(path, settings) or settings.lines or self.tokenize:
            yield from self._from_rows(file_rows(path, settings, self._recognises, note), note)
        else:
            with open_text(path, settings.encoding) as file:
                yield from read_passages(file)


def file_rows(path: Path, settings: DataSettings, recognises: Recognises, note: Callable[[str], None]) -> Iterator[Row]:
    """Each line of a text file is a row."""
    if path.suffix.lower() == ".parquet":
        yield from parquet_rows(path)
        return
    with open_text(path, settings.encoding) as file:
        if path.suffix.lower() in _JSON:
            yield from json_rows(file, recognises)
        elif _is_table(path, settings):
            yield from table_rows(file, recognises, note)
        else:
            lines = enumerate((line.removesuffix("\n") for line in read_lines(file)), 1)
            yield from (Row(f"{path}, line {number}", {"text": line}) for number, line in lines if line.strip())


def _is_table(path: Path, settings: DataSettings) -> bool:
    return path.suffix.lower() in _TABLES or any(getattr(settings, name) for name in COLUMN_SETTINGS)


def _read_array(path: Path) -> Iterator[Example]:
    """KoboldAI's tokenized data set: a row of token ids for each example."""
    try:
        rows = np.lib.format.open_memmap(path, mode="r")
    except DAMAGE as error:
        raise DataError(f"Cannot read {path} as an array of tokens: {error}") from error
    if rows.ndim != 2 or rows.dtype.kind not in "iu":
        raise DataError(f"{path} should hold whole numbers in rows, but is {rows.dtype} of shape {rows.shape}.")
    return (Example(np.asarray(row), np.ones(len(row), bool)) for row in rows)
