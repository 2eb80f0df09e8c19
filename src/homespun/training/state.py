"""All that a checkpoint holds, which is all that is needed to go on exactly as an unbroken run would."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import safetensors
import torch
from pydantic import BaseModel
from torch import Tensor

from homespun.errors import RunError
from homespun.formats.files import write_tensors
from homespun.model.weights import Arithmetic
from homespun.ops.cpu.int8_matrix import Calibration
from homespun.training.optimizers import Optimizer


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

    def write(self, path: Path) -> None:
        self.progress.precision = self.arithmetic.precision
        self.progress.kept_in_fp32 = sorted(self.arithmetic.kept_in_fp32)
        tensors = self._live() | {f"best/{name}": tensor for name, tensor in self.best.items()}
        tensors |= {f"calibration/{name}": torch.stack(rows) for name, rows in self.arithmetic.calibrations.items()}
        write_tensors(path, tensors, progress=self.progress.model_dump_json())

    def read(self, path: Path) -> None:
        """Nothing changes unless the file is whole."""
        live = self._live()
        try:
            with safetensors.safe_open(path, "pt", backend="pread") as file:
                progress, names = Progress.model_validate_json(file.metadata()["progress"]), file.keys()
                if wrong := [
                    name
                    for name in live
                    if name not in names or file.get_slice(name).get_shape() != list(live[name].shape)
                ]:
                    raise ValueError(f"it lacks {wrong[0]}")
                for name, tensor in live.items():
                    tensor.copy_(file.get_tensor(name))
                best, calibrations = (
                    {name.removeprefix(kind): file.get_tensor(name) for name in names if name.startswith(kind)}
                    for kind in ("best/", "calibration/")
                )
        except (OSError, ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
            raise RunError(f"{path} is damaged: {str(error).splitlines()[0]}.") from error
        self.progress, self.best = progress, best
        measured = {name: Calibration(*rows) for name, rows in calibrations.items()}
        self.arithmetic = Arithmetic(progress.precision, frozenset(progress.kept_in_fp32), measured)

    def _live(self) -> dict[str, Tensor]:
        weights = {f"weights/{name}": parameter.detach() for name, parameter in self.optimizer.parameters.items()}
        return weights | self.optimizer.state
