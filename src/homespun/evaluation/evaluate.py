"""Scores a model on data, beside its base if it was tuned."""

import json
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from homespun.callbacks import QUIET, Callbacks
from homespun.data.prepare import Prepared
from homespun.data.sources import Data, Tokenize
from homespun.errors import DataError, MissingColumnsError, SettingsError
from homespun.evaluation.exact import Question, pick, questions_in
from homespun.evaluation.loss import mean_loss
from homespun.formats.files import write_bytes
from homespun.generation.generate import answer_all
from homespun.loading.blueprint import Blueprint
from homespun.loading.data import prepare_for
from homespun.loading.model import Model, base_of, blueprint_for, loaded
from homespun.settings import COLUMN_SETTINGS, EvalSettings, ModelSettings

SPARE_TOKENS = 8  # that an answer may run over the longest expected one
PATTERN_TOKENS = 256  # at least, where only a part of the answer is compared


@dataclass(frozen=True)
class Evaluation:
    examples: int
    target_tokens: int
    loss: float
    perplexity: float
    exact_match: float | None = None
    base: "Evaluation | None" = None


def evaluate(
    model: Model | str | Path, data: Data, settings: EvalSettings | None = None,
    *, callbacks: Callbacks = QUIET, tokenize: Tokenize | None = None, **options: Any,
) -> Evaluation:  # fmt: skip
    """`options` are those of `EvalSettings`."""
    settings = EvalSettings.of(settings, options)
    if settings.predictions and (settings.predictions.is_dir() or not settings.predictions.parent.is_dir()):
        raise SettingsError(f"--predictions {settings.predictions} should be a file in a folder that exists.")
    if settings.predictions and settings.predictions.exists() and not _holds_predictions(settings.predictions):
        raise SettingsError(f"--predictions {settings.predictions} would overwrite a file that holds something else.")
    blueprint = blueprint_for(model, settings, callbacks)
    prepared = _prepare(blueprint, data, settings, tokenize, callbacks)
    if settings.metric == "exact" and prepared.examples.index["first_target"].max() == 1:
        raise DataError(
            "--metric exact needs prompts and answers, and this is plain text. "
            "Choose them with --prompt-column and --completion-column."
        )
    model = loaded(model, settings, callbacks, blueprint)

    stops = model.stop_tokens
    examples = prepared.examples.select(slice(None if settings.metric == "exact" else 0))
    questions = [question for example in examples for question in questions_in(example, model.tokenizer, stops)]
    for question in questions:
        if pick(question.expected, settings.pattern) is None:
            raise DataError(f"--pattern matches nothing in the expected answer {question.expected!r:.200}.")
    rows: list[dict[str, Any]] = [
        {"prompt": model.decode(item.prompt), "expected": item.expected} for item in questions
    ]

    def score(scored: Model, prefix: str = "") -> Evaluation:
        with scored.active():
            loss = mean_loss(scored.module, prepared.examples, callbacks)
        answers = _answer(scored, questions, settings, callbacks)
        for row, answer in zip(rows, answers, strict=True):
            right = pick(answer, settings.pattern) == pick(row["expected"], settings.pattern)
            row |= {f"{prefix}prediction": answer, f"{prefix}correct": right}
        exact = sum(row[f"{prefix}correct"] for row in rows) / len(rows) if rows else None
        return Evaluation(len(prepared.examples), prepared.examples.targets, loss, math.exp(min(loss, 700)), exact)

    result = score(model)
    if settings.base and (base := base_of(model, ModelSettings.of(settings), callbacks)):
        result = replace(result, base=score(base, "base_"))
    if settings.predictions:
        write_bytes(settings.predictions, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode())
    return result


def _holds_predictions(path: Path) -> bool:
    with path.open("rb") as file:
        line = file.readline(2**24)
    return not line or (line.startswith(b'{"prompt": ') and b'"prediction": ' in line)


def _prepare(
    blueprint: Blueprint, data: Data, settings: EvalSettings, tokenize: Tokenize | None, callbacks: Callbacks
) -> Prepared:
    """Files are read with the columns that the run was trained on, if they have those and no others are asked for."""
    stored = blueprint.record.settings if blueprint.record else {}
    columns = {name: stored[name] for name in COLUMN_SETTINGS if stored.get(name)}
    if (
        columns
        and isinstance(data, str | Path | list | tuple)
        and not any(getattr(settings, name) for name in COLUMN_SETTINGS)
    ):
        try:
            return prepare_for(blueprint, data, EvalSettings.of(settings, columns), callbacks, tokenize)
        except MissingColumnsError:
            pass
    return prepare_for(blueprint, data, settings, callbacks, tokenize)


def _answer(model: Model, questions: list[Question], settings: EvalSettings, callbacks: Callbacks) -> list[str]:
    longest = max((question.length for question in questions), default=0) + SPARE_TOKENS
    limit = settings.max_tokens or (max(longest, PATTERN_TOKENS) if settings.pattern else longest)
    return answer_all(model, [question.prompt for question in questions], limit, callbacks)
