"""Sends metrics to TensorBoard and to Weights & Biases."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from homespun.callbacks import Step
from homespun.errors import SettingsError
from homespun.extras import import_extra
from homespun.settings import TrainSettings

Tracker = Callable[[int, dict[str, float]], None]


def check_trackers(settings: TrainSettings) -> None:
    for name in settings.log_to:
        import_extra(name, name)


@contextmanager
def tracking(settings: TrainSettings, folder: Path, done: int) -> Iterator[Callable[[Step], None]]:
    """`done` steps were logged by an earlier start."""
    with ExitStack() as stack:
        trackers = [stack.enter_context(_TRACKERS[name](settings, folder, done)) for name in settings.log_to]

        def send(step: Step) -> None:
            values: dict[str, Any] = {name: value for name, value in step._asdict().items() if value is not None}
            number = values.pop("step")
            for tracker in trackers:
                tracker(number, values)

        yield send


@contextmanager
def _tensorboard(settings: TrainSettings, folder: Path, done: int) -> Iterator[Tracker]:
    from torch.utils.tensorboard import SummaryWriter

    def send(step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            writer.add_scalar(name, value, step)

    with SummaryWriter(str(folder / "tensorboard"), purge_step=done + 1) as writer:
        yield send


@contextmanager
def _wandb(settings: TrainSettings, folder: Path, done: int) -> Iterator[Tracker]:
    wandb = import_extra("wandb", "wandb")
    shown = settings.model_dump(
        mode="json", exclude={"system", "soft_text", "chat_template"}
    )  # the user's text stays here
    try:
        run = wandb.init(name=folder.name, dir=folder, config=shown)
    except wandb.Error as error:
        raise SettingsError(f"Weights & Biases did not start: {error}") from error
    with run:
        yield lambda step, values: run.log(values, step=step)


_TRACKERS = {"tensorboard": _tensorboard, "wandb": _wandb}
