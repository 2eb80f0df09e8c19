"""Shows what a model would be trained on."""

from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from homespun.callbacks import QUIET, Callbacks
from homespun.data.examples import Examples
from homespun.data.samples import Example
from homespun.data.sources import Data, Tokenize
from homespun.errors import DataError, SettingsError
from homespun.formats.files import replacing
from homespun.loading.blueprint import find_model
from homespun.loading.data import prepare_for
from homespun.settings import PreviewSettings, TrainSettings
from homespun.text.tokenizer import TextStream, Tokenizer
from homespun.training.setup import add_tokens, settle_landmarks


@dataclass(frozen=True)
class Span:
    text: str
    target: bool


@dataclass(frozen=True)
class Preview:
    examples: int
    tokens: int
    target_tokens: int
    dropped: int
    truncated: int
    lengths: dict[str, int]  # in tokens: the shortest, the median, the 95th percentile and the longest
    rows: list[list[Span]]


def preview(
    model: str | Path, data: Data, settings: PreviewSettings | None = None,
    *, callbacks: Callbacks = QUIET, tokenize: Tokenize | None = None, **options: Any,
) -> Preview:  # fmt: skip
    """Needs no weights. `options` are those of `PreviewSettings`."""
    settings = PreviewSettings.of(settings, options)
    if settings.out and settings.out.exists():
        raise SettingsError(f"{settings.out} exists already. Choose another --out, or remove it first.")
    blueprint = find_model(model, settings, callbacks)
    add_tokens(blueprint, settings.add_tokens, settings.chat_template)
    settle_landmarks(blueprint, TrainSettings.of(settings))
    examples, summary, prompting = prepare_for(blueprint, data, settings, callbacks, tokenize, for_training=True)
    if settings.out:
        _write_array(examples, settings.out, blueprint.vocabulary, callbacks)
    percentiles = np.percentile(examples.lengths, [0, 50, 95, 100], method="nearest").tolist()
    return Preview(
        examples=len(examples),
        tokens=int(examples.lengths.sum()),
        target_tokens=examples.targets,
        dropped=summary.empty + summary.too_long,
        truncated=summary.truncated,
        lengths=dict(zip(("min", "median", "p95", "max"), percentiles, strict=True)),
        rows=[_spans(example, prompting.tokenizer) for example in examples.select(slice(settings.rows))],
    )


def _spans(example: Example, tokenizer: Tokenizer) -> list[Span]:
    stream = TextStream(tokenizer, [])
    pieces = [
        (trained, stream.add(token))
        for token, trained in zip(example.ids.tolist(), example.trained.tolist(), strict=True)
    ]
    pieces.append((pieces[-1][0], stream.rest()))
    return [Span("".join(text for _, text in run), trained) for trained, run in groupby(pieces, lambda piece: piece[0])]


def _write_array(examples: Examples, path: Path, vocabulary: int, callbacks: Callbacks) -> None:
    """All tokens end to end, cut into rows of the longest example's length."""
    if (examples.index["targets"] < examples.lengths - 1).any():
        raise DataError(
            "A .npy data set trains on every token, so it cannot hold prompts and answers. Give plain text."
        )
    total, width = int(examples.lengths.sum()), int(examples.lengths.max())
    dtype = np.dtype("<u2" if vocabulary <= 2**16 else "<u4")
    with replacing(path) as aside, aside.open("wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": dtype.str, "fortran_order": False, "shape": (total // width, width)}
        )
        for example in examples:
            file.write(example.ids.astype(dtype).tobytes())
        file.truncate(file.tell() - total % width * dtype.itemsize)
    if total % width:
        callbacks.on_warning(f"The last {total % width:,} tokens do not fill a row, and are not in {path}.")
