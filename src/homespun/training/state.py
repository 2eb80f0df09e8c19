"""All that a checkpoint holds, which is all that is needed to go on exactly as an unbroken run would."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors
import torch
from pydantic import BaseModel
from torch import Tensor

from homespun.errors import RunError
from homespun.formats.files import write_tensors
from homespun.model.gathering import gathered, own_part, part_for
from homespun.model.weights import Arithmetic
from homespun.ops.calibration import Calibration
from homespun.training.optimizers import Optimizer
from homespun.training.team import Team


class Sample(BaseModel):
    prompt: str
    expected: str
    before: str
    after: str | None = None


class Progress(BaseModel):
    step: int = 0
    tokens: int = 0
    seconds: float = 0.0
    warmup: int = 0
    micro_batch: int = 0

    precision: str = "fp32"
    kept_in_fp32: list[str] = []
    gradient_cosine: float | None = None  # at the last check, if precision is being checked
    checked_at: int = 0  # tokens
    device: str = "cpu"  # the kind that the precision was chosen for
    retries: int = 0  # of a precision that failed its check at the start
    loss_scale: float = 256.0  # in fp16, so that small gradients do not vanish

    eval_loss_before: float | None = None
    eval_loss: float | None = None
    best_loss: float | None = None
    best_step: int | None = None
    evals_since_best: int = 0
    samples: list[Sample] = []


@dataclass
class State:
    optimizer: Optimizer
    progress: Progress = field(default_factory=Progress)
    arithmetic: Arithmetic = field(default_factory=lambda: Arithmetic("fp32"))
    best: dict[str, Tensor] = field(default_factory=dict)

    def remember_as_best(self) -> None:
        self.best.clear()
        self.best |= {name: parameter.detach().clone() for name, parameter in self.optimizer.parameters.items()}

    @contextmanager
    def at_best(self) -> Iterator[None]:
        """For the time being the model has its best weights, if those are being kept."""
        latest = {name: self.optimizer.parameters[name].detach().clone() for name in self.best}
        try:
            self._copy_in(self.best)
            yield
        finally:
            self._copy_in(latest)

    def _copy_in(self, weights: dict[str, Tensor]) -> None:
        for name, tensor in weights.items():
            self.optimizer.parameters[name].detach().copy_(tensor)

    def write(self, path: Path, team: Team) -> None:
        self.progress.precision = self.arithmetic.precision
        self.progress.kept_in_fp32 = sorted(self.arithmetic.kept_in_fp32)
        tensors = {f"calibration/{name}": torch.stack(rows) for name, rows in self.arithmetic.calibrations.items()}
        for name, tensor in (self._live() | {f"best/{name}": tensor for name, tensor in self.best.items()}).items():
            whole = gathered(tensor)
            if team.leads:
                tensors[name] = whole.cpu()
        if team.leads:
            write_tensors(path, tensors, progress=self.progress.model_dump_json())

    def check(self, path: Path) -> tuple[Progress, list[str]]:
        """That a checkpoint is whole, and of this run. Also gives the names of its tensors."""
        with _opened(path) as file:
            progress, names = Progress.model_validate_json(file.metadata()["progress"]), file.keys()
            for name, tensor in self._live().items():
                if name not in names or file.get_slice(name).get_shape() != list(tensor.shape):
                    raise ValueError(f"it lacks {name}")
        return progress, names

    def read(self, path: Path, team: Team) -> None:
        """The leader reads one tensor at a time, and each process keeps its part."""
        (self.progress, names), live, measured = team.share(lambda: self.check(path)), self._live(), {}
        with _opened(path) if team.leads else nullcontext() as file:
            for name in names:
                (kind, _, own), whole = name.partition("/"), team.share(lambda name=name: file.get_tensor(name))  # type: ignore[misc,union-attr]
                if kind == "calibration":
                    measured[own] = Calibration(*whole)
                    continue
                if kind == "best":
                    live[name] = self.best[own] = torch.empty_like(live[f"weights/{own}"])
                own_part(live[name]).copy_(part_for(live[name], whole))
        self.arithmetic = Arithmetic(self.progress.precision, frozenset(self.progress.kept_in_fp32), measured)

    def _live(self) -> dict[str, Tensor]:
        weights = {f"weights/{name}": parameter.detach() for name, parameter in self.optimizer.parameters.items()}
        return weights | self.optimizer.state


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safetensors.safe_open(path, "pt", backend="pread") as file:
            yield file
    except (OSError, ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
        raise RunError(f"{path} is damaged: {str(error).splitlines()[0]}.") from error
