"""Opens text files of any kind, and cuts long documents into passages that tokenize as the whole would."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TextIO, cast

from homespun.data.samples import Passage
from homespun.errors import DataError

SEPARATOR = "<|endoftext|>"
LONGEST_LINE = 2**24  # characters
PASSAGE = 2**15

# No tokenizer joins a word to the space after it. Scripts without spaces are cut before punctuation.
_LAST_SEAM = [re.compile(rf"(?s).*\w(?={after})") for after in (r" \w", r"[^\w'<|]")]


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[TextIO]:
    with path.open("rb") as head:
        encoding = encoding or json.detect_encoding(head.read(4))
    try:
        file = path.open(encoding=encoding)
    except LookupError:
        raise DataError(f"--encoding {encoding!r} is not known. Examples are utf-8, cp1252 and shift_jis.") from None
    with file:
        try:
            yield file
        except UnicodeDecodeError as error:
            position = cast(BinaryIO, file.buffer).tell() - len(error.object) + error.start
            raise DataError(
                f"{path} is not in the {encoding} encoding: byte {position:,} is 0x{error.object[error.start]:02x}. "
                "Save it as UTF-8, or name its encoding, as in --encoding cp1252 for Western Windows."
            ) from None


def read_lines(file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(LONGEST_LINE + 1), ""), 1):
        if len(line) > LONGEST_LINE:
            raise DataError(f"{file.name}, line {number}: the line is longer than {LONGEST_LINE:,} characters.")
        yield _checked(line, file).removeprefix("\ufeff")  # files that were joined keep each one's mark


def read_passages(file: TextIO) -> Iterator[Passage]:
    chunks = iter(lambda: _checked(file.read(PASSAGE), file).replace("\ufeff", ""), "")
    return split_documents(chunks)


def passages_of(text: str) -> Iterable[Passage]:
    if not text.strip() or (len(text) <= PASSAGE and SEPARATOR not in text):
        return [Passage(text)]
    return split_documents(text[start : start + PASSAGE] for start in range(0, len(text), PASSAGE))


def split_documents(chunks: Iterable[str]) -> Iterator[Passage]:
    rest, goes_on = "", False
    for chunk in chunks:
        *finished, rest = (rest + chunk).split(SEPARATOR)
        for text in finished:
            if goes_on or text.strip():
                yield Passage(text, goes_on)
            goes_on = False
        if len(rest) > PASSAGE:
            end = len(rest) - len(SEPARATOR)  # the start of a separator may lie beyond
            seam = next((found.end() for seam in _LAST_SEAM if (found := seam.match(rest, PASSAGE // 2, end))), end)
            yield Passage(rest[:seam], goes_on, closes=False)
            rest, goes_on = rest[seam:], True
    if goes_on or rest.strip():
        yield Passage(rest, goes_on)


def _checked(text: str, file: TextIO) -> str:
    if "\0" in text:
        raise DataError(f"{file.name} is not text: it holds zero bytes. If it is UTF-16, pass --encoding utf-16-le.")
    return text
