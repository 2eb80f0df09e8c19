"""Reads rows from JSON, JSON Lines, CSV, Parquet and hub data sets. Values stay as they were written."""

import csv
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from homespun.data.samples import Row
from homespun.data.text_files import LONGEST_LINE, read_lines
from homespun.errors import DataError
from homespun.extras import import_extra
from homespun.settings import DataSettings, HubSettings

LARGEST_JSON = 2**30  # bytes; JSON Lines has no limit, since it is read a line at a time
HEADER_WITHIN = 30  # lines
_DELIMITERS = ",;\t|"

Recognises = Callable[[Sequence[str]], bool]


class _Decimal(float):
    """Remembers how it was written, so that an answer of 2.50 is not trained as 2.5."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text


def json_rows(file: TextIO, recognises: Recognises) -> Iterator[Row]:
    """One object a line, or one document: a list, or an object that holds the list."""
    if _is_one_document(file):
        if Path(file.name).stat().st_size > LARGEST_JSON:
            raise DataError(f"{file.name} is one JSON document of over 1 GB. Save it as JSON Lines.")
        content = _parse(file.read().removeprefix("\ufeff"), file.name, 1)
        if isinstance(content, dict) and not recognises(list(content)):
            lists = [value for value in content.values() if isinstance(value, list) and value]
            content = lists[0] if len(lists) == 1 and isinstance(lists[0][0], dict) else content
        for number, item in enumerate(content if isinstance(content, list) else [content], 1):
            yield Row(f"{file.name}, item {number}", item)
        return
    for number, line in enumerate(read_lines(file), 1):
        if line.strip():
            yield Row(f"{file.name}, line {number}", _parse(line.rstrip(), file.name, number))


def _is_one_document(file: TextIO) -> bool:
    lines = (line.strip("\ufeff \t\n") for line in iter(lambda: file.readline(LONGEST_LINE), ""))
    first, second = itertools.islice(itertools.chain(filter(None, lines), ["", ""]), 2)
    file.seek(0)
    if Path(file.name).suffix.lower() == ".json":
        return bool(first) and not (first.endswith("}") and second)
    return first == "{" or first.startswith(("[{", "[ {")) or first == "["


def _parse(text: str, name: str, line: int) -> Any:
    try:
        return json.loads(text, parse_float=_Decimal)
    except json.JSONDecodeError as error:
        place = f"line {line + error.lineno - 1}, column {error.colno}"
        raise DataError(f"{name}, {place}: this is not valid JSON. {error.msg.removesuffix(' at')}.") from None
    except (RecursionError, ValueError):
        raise DataError(f"{name}, line {line}: the JSON is nested too deeply, or a number is too long.") from None


def table_rows(file: TextIO, recognises: Recognises, note: Callable[[str], None]) -> Iterator[Row]:
    """The header is the first line that names usable columns, and it shows which delimiter is in use."""
    lines = read_lines(file)
    top = list(itertools.islice(lines, HEADER_WITHIN))
    if not any(line.strip() for line in top):
        return
    csv.field_size_limit(max(LONGEST_LINE, csv.field_size_limit()))
    splits = [
        (index, mark, next(csv.reader([line], delimiter=mark, skipinitialspace=True), []))
        for index, line in enumerate(top)
        for mark in _DELIMITERS
    ]
    usable = [split for split in splits if recognises(split[2])]
    if usable:
        skipped, delimiter, header = max(usable, key=lambda split: (-split[0], len(split[2])))
    else:  # only to list the columns in the error
        skipped, delimiter, header = next((split for split in splits if all(split[2]) and len(split[2]) > 1), splits[0])
        yield Row(f"{file.name}, line {skipped + 1}", dict.fromkeys(header, ""))
    if any(line.strip(_DELIMITERS + " \n") for line in top[:skipped]):
        note(f"{file.name}: the header is on line {skipped + 1}, and what is above it was skipped.")
    if repeated := [name for name in header if name and header.count(name) > 1]:
        raise DataError(f"{file.name}, line {skipped + 1}: two columns are named {repeated[0]!r}.")

    padded = f"{delimiter} " in top[skipped]
    reader = csv.reader(
        itertools.chain(top[skipped + 1 :], lines), delimiter=delimiter, strict=True, skipinitialspace=padded
    )
    while True:
        origin = f"{file.name}, line {skipped + 2 + reader.line_num}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise DataError(
                f'{origin}: the quotes do not pair up ({error}). Within a quoted cell, write " as "".'
            ) from None
        if cells is None:
            return
        if any(cell.strip() for cell in cells[len(header) :]):
            raise DataError(
                f"{origin}: the row has {len(cells)} cells, but the header has {len(header)}. "
                f"Put quotes around cells that contain {delimiter!r}."
            )
        if any(cell.strip() for cell in cells) and cells != header:
            yield Row(origin, {name: cell for name, cell in zip(header, cells, strict=False) if name})


def parquet_rows(path: Path) -> Iterator[Row]:
    arrow, parquet = import_extra("pyarrow", "data"), import_extra("pyarrow.parquet", "data")
    try:
        with parquet.ParquetFile(path) as file:
            records = (record for batch in file.iter_batches(1024) for record in batch.to_pylist())
            yield from _arrow_rows(str(path), records)
    except (arrow.ArrowException, UnicodeDecodeError) as error:
        raise DataError(f"Cannot read {path} as Parquet: {error}") from error


def hub_rows(name: str, settings: DataSettings, hub: HubSettings) -> Iterator[Row]:
    datasets, hub_errors = import_extra("datasets", "data"), import_extra("huggingface_hub.errors", "data")
    options = {"split": settings.split, "streaming": settings.streaming, "token": hub.token}
    try:
        yield from _arrow_rows(name, datasets.load_dataset(name, settings.subset, **options))
    except (
        OSError,
        ValueError,
        RuntimeError,
        hub_errors.HTTPError,
        datasets.exceptions.DatasetsError,
    ) as error:
        raise DataError(f"There is no file {name}, and the hub data set of that name did not load: {error}") from error


def _arrow_rows(name: str, records: Any) -> Iterator[Row]:
    for number, record in enumerate(records, 1):
        yield Row(f"{name}, row {number}", {key: _without_nulls(value) for key, value in record.items()})


def _without_nulls(value: Any) -> Any:
    """Arrow gives each object every key that any row has."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
