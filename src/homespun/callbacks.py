"""How long jobs tell their caller what is happening."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple


class Step(NamedTuple):
    """One update of the weights. `eval_loss` is set on the steps after which held-out data was scored."""

    step: int
    loss: float
    learning_rate: float
    gradient_norm: float  # before clipping
    tokens: int  # since the run began, as are the seconds spent on steps
    seconds: float
    eval_loss: float | None = None


class Callbacks:
    """Override what you need. As it is, messages go to the `homespun` logger and the rest is ignored."""

    def on_message(self, text: str) -> None:
        logging.getLogger("homespun").info(text)

    def on_warning(self, text: str) -> None:
        """Something that the user should know even if all else is quiet, such as data that was left out."""
        logging.getLogger("homespun").warning(text)

    def on_progress(self, stage: str, done: int, total: int | None) -> None:
        """Called throughout each long stage, such as loading; last with `done` equal to `total`."""

    def on_step(self, step: Step, total: int) -> None:
        pass

    def on_save(self, checkpoint: Path) -> None:
        pass

    def should_stop(self) -> bool:
        """Asked after each step. If so, the run is saved and can be resumed."""
        return False


QUIET = Callbacks()


def track[Item](items: Sequence[Item], stage: str, callbacks: Callbacks) -> Iterator[Item]:
    for done, item in enumerate(items):
        callbacks.on_progress(stage, done, len(items))
        yield item
    callbacks.on_progress(stage, len(items), len(items))
