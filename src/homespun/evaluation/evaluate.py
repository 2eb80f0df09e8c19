"""Scores a model on data, beside its base if it was tuned."""

import json
import math
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any

from homespun.callbacks import QUIET, Callbacks
from homespun.data.prepare import Prepared
from homespun.data.sources import Data, Tokenize
from homespun.errors import DataError, MissingColumnsError, SettingsError
from homespun.evaluation.exact import Question, pick, questions_in
from homespun.evaluation.loss import mean_loss
from homespun.evaluation.passkey import passkey_trials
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
    examples: int = 0
    target_tokens: int = 0
    loss: float | None = None  # without data, only the passkey is tried
    perplexity: float | None = None
    exact_match: float | None = None
    base: "Evaluation | None" = None
    perplexity_by_length: dict[int, float] | None = None
    passkey: dict[int, float] | None = None  # accuracy by length
    passkey_by_depth: dict[int, dict[float, float]] | None = None


def evaluate(
    model: Model | str | Path, data: Data | None = None, settings: EvalSettings | None = None,
    *, callbacks: Callbacks = QUIET, tokenize: Tokenize | None = None, **options: Any,
) -> Evaluation:  # fmt: skip
    """`options` are those of `EvalSettings`."""
    settings = EvalSettings.of(settings, options)
    if settings.predictions and (settings.predictions.is_dir() or not settings.predictions.parent.is_dir()):
        raise SettingsError(f"--predictions {settings.predictions} should be a file in a folder that exists.")
    if settings.predictions and settings.predictions.exists() and not _holds_predictions(settings.predictions):
        raise SettingsError(f"--predictions {settings.predictions} would overwrite a file that holds something else.")
    blueprint = blueprint_for(model, settings, callbacks)
    if (longest := max(settings.passkey + settings.context_lengths, default=0)) > blueprint.context_length:
        raise SettingsError(
            f"{longest:,} tokens are more than the {blueprint.context_length:,} that the model can read."
        )
    if data is None:
        if not settings.passkey or settings.context_lengths or settings.metric == "exact":
            raise SettingsError("Give data to score the model on. Only --passkey needs none.")
        return _with_passkey(Evaluation(), loaded(model, settings, callbacks, blueprint), settings, callbacks)
    prepared = _prepare(blueprint, data, settings, tokenize, callbacks)
    by_length = {
        length: _prepare(
            blueprint, data, EvalSettings.of(settings, {"max_length": length}), tokenize, callbacks
        ).examples
        for length in settings.context_lengths
    }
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
            perplexities = {
                length: _perplexity(mean_loss(scored.module, cut, callbacks))
                for length, cut in by_length.items()
                if length <= scored.context_length
            }
        answers = _answer(scored, questions, settings, callbacks)
        for row, answer in zip(rows, answers, strict=True):
            right = pick(answer, settings.pattern) == pick(row["expected"], settings.pattern)
            row |= {f"{prefix}prediction": answer, f"{prefix}correct": right}
        exact = sum(row[f"{prefix}correct"] for row in rows) / len(rows) if rows else None
        counts = len(prepared.examples), prepared.examples.targets
        return Evaluation(*counts, loss, _perplexity(loss), exact, perplexity_by_length=perplexities or None)

    result = _with_passkey(score(model), model, settings, callbacks)
    base = base_of(model, ModelSettings.of(settings), callbacks) if settings.base else None
    if base and prepared.examples.lengths.max() > base.context_length:
        callbacks.on_warning(f"The base is left out, since it reads only {base.context_length:,} tokens.")
    elif base:
        result = replace(result, base=score(base, "base_"))
    if settings.predictions:
        write_bytes(settings.predictions, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode())
    return result


def _perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))


def _with_passkey(result: Evaluation, model: Model, settings: EvalSettings, callbacks: Callbacks) -> Evaluation:
    if not settings.passkey:
        return result
    trials = passkey_trials(model, settings.passkey, settings.trials, callbacks)
    return replace(
        result,
        passkey={length: fmean(chain(*row.values())) for length, row in trials.items()},
        passkey_by_depth={length: {depth: fmean(row[depth]) for depth in row} for length, row in trials.items()},
    )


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
