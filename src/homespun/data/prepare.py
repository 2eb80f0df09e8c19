"""From DATA arguments to examples. Large inputs are tokenized once, into a cache that is mapped into memory."""

import contextlib
import errno
import hashlib
import io
import itertools
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import platformdirs
import pydantic

from homespun.callbacks import Callbacks
from homespun.data.encoding import Encoder
from homespun.data.examples import TOKEN, Examples, write_examples
from homespun.data.rows import LARGEST_JSON
from homespun.data.samples import Example
from homespun.data.sources import Data, Reading, Source, find_sources
from homespun.errors import DataError, RunError
from homespun.settings import DataSettings
from homespun.text.prompting import Prompting
from homespun.text.template import ChatTemplate

CACHED_FROM = 2**23  # bytes of input; less is tokenized in a few seconds
CACHE_ENTRIES = 4


class Summary(pydantic.BaseModel):
    fingerprint: str
    empty: int  # rows that were dropped because they had nothing to learn from
    too_long: int  # or because their answer starts beyond the limit
    truncated: int
    template: str | None  # that conversations were written in, if there were any
    notes: list[str]


class Prepared(NamedTuple):
    examples: Examples
    summary: Summary
    prompting: Prompting  # how to speak to a model that was trained on these


def prepare(data: Data, encoder: Encoder, reading: Reading, callbacks: Callbacks) -> Prepared:
    sources, prompting = find_sources(data, callbacks.on_message), encoder.prompting
    job = _Job(sources, encoder, reading, callbacks)
    files = [source for source in sources if isinstance(source, Path)]
    try:
        if len(files) < len(sources) or reading.settings.limit or reading.tokenize:
            examples, summary = job.in_temporary_file()
        elif sum(file.stat().st_size for file in files) < CACHED_FROM:
            examples, summary = job.in_memory()
        else:
            examples, summary = job.in_cache(files)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):  # the caller's own rows may raise others
            raise
        places = f"{platformdirs.user_cache_path('homespun')} or {tempfile.gettempdir()}"
        raise RunError(f"Cannot keep the tokens in {places}: {error.strerror}.") from error

    for note in summary.notes + _losses(summary, encoder.length):
        callbacks.on_warning(note)
    template = ChatTemplate(summary.template, prompting.tokenizer) if summary.template else prompting.template
    return Prepared(examples, summary, replace(prompting, template=template, wraps=summary.template is not None))


def _losses(summary: Summary, length: int) -> list[str]:
    counts = {
        "dropped for having no text, prompt or answer": summary.empty,
        f"dropped because the answer starts beyond {length} tokens (--max-length)": summary.too_long,
        f"cut to {length} tokens (--max-length)": summary.truncated,
    }
    return [f"{count:,} example{'s' * (count != 1)} {what}." for what, count in counts.items() if count]


class _Job(NamedTuple):
    sources: list[Source]
    encoder: Encoder
    reading: Reading
    callbacks: Callbacks

    def write(self, file: BinaryIO) -> tuple[np.ndarray, Summary]:
        encoder, notes = self.encoder, list[str]()
        samples = (sample for source in self.sources for sample in self.reading.samples(source, notes.append))
        index, fingerprint = write_examples(self._counted(encoder.encode(samples)), file)
        file.flush()
        summary = Summary(
            fingerprint=fingerprint,
            empty=encoder.empty,
            too_long=encoder.too_long,
            truncated=encoder.truncated,
            template=encoder.template.source if encoder.template and encoder.has_chats else None,
            notes=notes[:10],
        )
        if not len(index):
            names = ", ".join(str(source) for source in self.sources[:3] if isinstance(source, str | Path))
            raise DataError(
                " ".join([f"There are no examples in {names or 'the data'}.", *_losses(summary, encoder.length)])
            )
        return index, summary

    def _counted(self, examples: Iterator[Example]) -> Iterator[Example]:
        done = 0
        for done, example in enumerate(itertools.islice(examples, self.reading.settings.limit), 1):
            if done % 1000 == 0:
                self.callbacks.on_progress("Tokenizing", done, None)
            yield example
        self.callbacks.on_progress("Tokenizing", done, done)

    def in_memory(self) -> tuple[Examples, Summary]:
        index, summary = self.write(file := io.BytesIO())
        return Examples(np.frombuffer(file.getbuffer(), TOKEN), index), summary

    def in_temporary_file(self) -> tuple[Examples, Summary]:
        with tempfile.TemporaryFile() as file:
            index, summary = self.write(file)
            return Examples(np.memmap(file, TOKEN, "r"), index), summary

    def in_cache(self, files: list[Path]) -> tuple[Examples, Summary]:
        cache = platformdirs.user_cache_path("homespun") / "data"
        for path in files:
            if path.stat().st_size > LARGEST_JSON:  # a look at its start may spare hashing all of it
                next(self.reading.samples(path, lambda _: None), None)
        entry = cache / self._key(files)
        with contextlib.suppress(OSError, ValueError, EOFError):
            return _open_entry(entry)
        try:
            cache.mkdir(parents=True, exist_ok=True)
            aside = tempfile.TemporaryDirectory(dir=cache)  # only its owner can read it
        except OSError:
            return self.in_temporary_file()
        with aside as name:
            with (Path(name) / "tokens").open("wb") as file:
                index, summary = self.write(file)
            np.save(Path(name) / "index.npy", index)
            (Path(name) / "summary.json").write_text(summary.model_dump_json(), "utf-8")
            with contextlib.suppress(OSError, ValueError, EOFError):  # another process may have been quicker
                return _open_entry(entry)
            shutil.rmtree(entry, ignore_errors=True)
            Path(name).rename(entry)
        for old in sorted(cache.iterdir(), key=lambda path: -path.stat().st_mtime)[CACHE_ENTRIES:]:
            shutil.rmtree(old, ignore_errors=True)
        return _open_entry(entry)

    def _key(self, files: list[Path]) -> str:
        """Of everything that the tokens depend on, this code included."""
        encoder, key = self.encoder, hashlib.sha256()
        for path in [
            *files,
            *sorted(Path(__file__).parent.glob("*.py")),
            *sorted(Path(__file__).parents[1].glob("text/*.py")),
        ]:
            with path.open("rb") as file:
                key.update(hashlib.file_digest(file, "sha256").digest() + path.suffix.encode())
        tokenizer, template = encoder.tokenizer, encoder.template and encoder.template.source
        today = tokenizer.today if template and "strftime_now" in template else None
        limits = today, encoder.length, encoder.window, encoder.vocabulary, encoder.joins
        settings = DataSettings.of(self.reading.settings).model_dump()
        key.update(
            repr(
                (
                    tokenizer.serialized(),
                    tokenizer.special,
                    tokenizer.ends_lines,
                    template,
                    encoder.system,
                    limits,
                    settings,
                )
            ).encode()
        )
        return key.hexdigest()[:32]


def _open_entry(entry: Path) -> tuple[Examples, Summary]:
    summary = Summary.model_validate_json((entry / "summary.json").read_bytes())
    index = np.load(entry / "index.npy")
    tokens = np.memmap(entry / "tokens", TOKEN, "r", shape=int(index["length"].sum()))
    with contextlib.suppress(OSError):
        entry.touch()
    return Examples(tokens, index), summary
