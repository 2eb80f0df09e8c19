"""Holds what was written against the model that it was made from."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch import Tensor

from homespun.callbacks import QUIET, Callbacks
from homespun.errors import SettingsError
from homespun.exporting.destination import new_folder
from homespun.loading.blueprint import Blueprint, find_model
from homespun.loading.model import Model
from homespun.loading.precision import mean_divergence
from homespun.settings import ModelSettings

_TRIAL = "A short text shows whether the export answers as the tuned model does: 1, 2, 3."
LEAST_EFFECT = 0.99  # of the tuning that must survive the export without a warning


class Trial:
    """What the tuned model and its base make of a short text, to hold an export against."""

    def __init__(self, model: Model, length: int) -> None:
        self._ids = model.tokenizer.encode(_TRIAL)[:length]
        self._tuned = self._logprobs(model)
        self._effect = (self._logprobs(model.bare()) - self._tuned).norm()

    def compare(self, written: Model, rounding: str, mend: str, callbacks: Callbacks) -> None:
        logprobs = self._logprobs(written)
        divergence = abs(mean_divergence(logprobs, self._tuned))
        error = (logprobs - self._tuned).norm()
        callbacks.on_message(f"Read back, it differs from the model by a KL divergence of {divergence:.2g}.")
        if self._effect and error > (1 - LEAST_EFFECT) * self._effect and rounding != "fp32":
            callbacks.on_warning(
                f"Rounding to {rounding} moves the logits by {error / self._effect:.0%} of what tuning did. {mend}"
            )

    def _logprobs(self, model: Model) -> Tensor:
        return model.logits(self._ids).log_softmax(dim=1)


def require_plain_attention(blueprint: Blueprint) -> None:
    if blueprint.landmarks:
        raise SettingsError(
            "This model was trained with landmarks. Other tools would run it without them, and give wrong answers."
        )


@contextmanager
def model_folder(model: Model, out: Path, rounding: str, mend: str, callbacks: Callbacks) -> Iterator[Path]:
    """Merges the model, and gives a folder to save it in. That is read back, and only then becomes `out`."""
    trial = Trial(model, model.context_length)
    model.merge()
    with new_folder(out) as folder:
        yield folder
        if record := model.blueprint.record:  # it says how to speak to the model; its result quotes the user's data
            record.model_copy(update={"result": None}).write(folder)
        plain = ModelSettings(trust_remote_code=model.settings.trust_remote_code, device=model.settings.device)
        trial.compare(Model(find_model(folder, plain, QUIET), plain, QUIET), rounding, mend, callbacks)
