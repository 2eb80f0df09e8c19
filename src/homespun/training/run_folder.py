"""The folder that a run writes: who may use it, its checkpoints and its metrics."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import filelock

from homespun.callbacks import Callbacks, Step
from homespun.errors import RunError
from homespun.formats.files import read_text, write_bytes
from homespun.formats.record import RECORD, Record
from homespun.settings import DataSettings, HubSettings, TrainSettings, flag
from homespun.training.state import State
from homespun.training.team import Team

LOCK = ".lock"
_HALF_WRITTEN = ("checkpoints/.*", ".*.partial", ".tmp*")
# These change how long a run is, what it costs or what it shows. The data's are covered by its fingerprint.
_MAY_CHANGE = {
    *("epochs", "steps", "patience", "memory", "micro_batch", "recompute", "device", "layers", "scratch"),
    *("devices", "fsdp", "offload", "deepspeed", "shards"),
    *("top_blocks", "retrieve", "blocks_on_disk"),
    *("eval", "eval_every", "save_every", "keep", "samples", "log_to"),
    *("adapter", "tokenizer", "chat_template", "system", "trust_remote_code"),
    *HubSettings.model_fields,
    *DataSettings.model_fields,
}


class RunFolder:
    """Only a team's leader touches it, so the other machines need not see it."""

    def __init__(self, path: Path, team: Team) -> None:
        self.path, self._metrics, self._team = path, path / "metrics.jsonl", team
        self.stored = team.share(self._inspect)

    def _inspect(self) -> Record | None:
        path = self.path
        if path.exists() and not path.is_dir():
            raise RunError(f"--out {path} is a file. Give a folder.")
        # A merged export has a record too, but is no run.
        stored = Record.read(path) if (path / "checkpoints").is_dir() else None
        leftovers = {LOCK, "checkpoints", f".{RECORD}.partial", ".DS_Store"}
        if (
            not stored
            and path.exists()
            and ({item.name for item in path.iterdir()} - leftovers or any(path.glob("checkpoints/*")))
        ):
            raise RunError(f"{path} is not empty, and is not a run that can be resumed. Choose another --out.")
        return stored

    @property
    def checkpoints(self) -> list[Path]:
        """The newest first."""
        return sorted(self.path.glob("checkpoints/step-*.safetensors"), reverse=True)

    @property
    def has_progress(self) -> bool:
        """Until it has, a mistaken first try is simply replaced."""
        trained = any(path != self._checkpoint(0) for path in self.checkpoints)
        return bool(self.stored) and (trained or any(self.path.glob("*.safetensors")))

    def difference(self, record: Record) -> str | None:
        if not (stored := self.stored):
            return None
        if stored.base.fingerprint != record.base.fingerprint or stored.continues != record.continues:
            return f"another model ({stored.continues or stored.base.name})"
        defaults = TrainSettings().model_dump(mode="json")
        for name in sorted(record.settings.keys() - _MAY_CHANGE):
            if (was := stored.settings.get(name, defaults[name])) != record.settings[name]:
                return f"{flag(name)} {'left out' if was is None else json.dumps(was)}"
        return "other data, or with another template or length limit" if stored.data != record.data else None

    @contextmanager
    def claim(self, record: Record) -> Iterator[None]:
        with self._locked(record) if self._team.leads else nullcontext():
            self.stored = self._team.share(lambda: self.stored)
            yield

    @contextmanager
    def _locked(self, record: Record) -> Iterator[None]:
        self._refuse_another_run(record)
        try:
            (self.path / "checkpoints").mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(self.path / LOCK).acquire(timeout=0)
        except filelock.Timeout:
            raise RunError(f"Another run is writing to {self.path} just now.") from None
        except OSError as error:
            raise RunError(f"Cannot write to {self.path}: {error.strerror}.") from error
        with lock:
            self.stored = Record.read(self.path)  # another run may have come and gone
            self._refuse_another_run(record)
            if not self.stored or self.difference(record):
                self._checkpoint(0).unlink(missing_ok=True)
                record.write(self.path)
            for leftover in [path for pattern in _HALF_WRITTEN for path in self.path.glob(pattern)]:
                shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()
            yield

    def _refuse_another_run(self, record: Record) -> None:
        if self.has_progress and (difference := self.difference(record)):
            raise RunError(
                f"{self.path} holds a run that was trained on or with {difference}. Choose another --out, or remove it."
            )

    def resume(self, state: State, callbacks: Callbacks) -> bool:
        if path := self._team.share(lambda: self._last_whole(state, callbacks)):
            state.read(path, self._team)
        return bool(path)

    def _last_whole(self, state: State, callbacks: Callbacks) -> Path | None:
        for path in self.checkpoints:
            try:
                state.check(path)
            except RunError as error:
                callbacks.on_warning(f"{error} Looking for an earlier checkpoint.")
                continue
            return path
        if self.has_progress:
            raise RunError(
                f"{self.path} has no checkpoint to resume from. "
                "To train on from its weights, give it as the model, with another --out."
            )
        return None

    def save(self, state: State, keep: int) -> Path:
        state.write(path := self._checkpoint(state.progress.step), self._team)
        if not self._team.leads:
            return path
        earlier = [other for other in self.checkpoints if other < path and other != self._checkpoint(0)]
        for other in set(self.checkpoints) - {path, *earlier[: keep - 1]}:
            other.unlink()
        return path

    def read_history(self, steps: int) -> list[Step]:
        """What was logged after the checkpoint is about to be done again, and is dropped."""
        lines = read_text(self._metrics, RunError).split("\n")[:-1][:steps] if self._metrics.exists() else []
        try:
            history = [Step(**json.loads(line)) for line in lines]
        except (ValueError, TypeError) as error:
            raise RunError(
                f"{self._metrics} is damaged: {error}. Remove it to go on without the earlier metrics."
            ) from None
        history = [step for step in history if step.step <= steps]
        write_bytes(self._metrics, "".join(map(_line, history)).encode())
        return history

    def log(self, step: Step) -> None:
        try:
            with self._metrics.open("a", encoding="utf-8") as file:
                file.write(_line(step))
        except OSError as error:
            raise RunError(f"Cannot write {self._metrics}: {error.strerror}.") from error

    def _checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step:09}.safetensors"


def _line(step: Step) -> str:
    return json.dumps({name: value for name, value in step._asdict().items() if value is not None}) + "\n"
