"""Keeps a model's int8 weights on disk, with the verdict of their check, so that the next start only reads them."""

import contextlib
import hashlib
import json
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import platformdirs
import safetensors
import safetensors.numpy
import torch

from homespun.model.weights import Arithmetic, Weights
from homespun.ops.calibration import Calibration
from homespun.ops.cpu import jit, processor
from homespun.ops.cpu.int8 import Int8Weight
from homespun.ops.cpu.int8_matrix import Int8Matrix, Panels
from homespun.ops.cpu.quantize import Conditioning

ENTRIES = 6
_UNREADABLE = (OSError, ValueError, KeyError, safetensors.SafetensorError)


class Verdict(NamedTuple):
    arithmetic: Arithmetic
    divergence: float


class Int8Cache:
    """An entry is a folder with a file for each matrix, so that no more than one need be in memory."""

    def __init__(self, folder: Path, *facts: object) -> None:
        """`facts` are whatever decides the weights, besides the files in `folder`."""
        paths = sorted(
            path for path in folder.iterdir() if path.suffix in (".safetensors", ".bin", ".pt") and path.exists()
        )
        files = [
            (path.resolve(), (found := path.stat()).st_size, found.st_mtime_ns, found.st_ctime_ns) for path in paths
        ]
        key = repr([files, facts, jit.VERSION, processor.BYTE_PRODUCT, processor.PANEL])
        self._path = platformdirs.user_cache_path("homespun") / "int8" / hashlib.sha256(key.encode()).hexdigest()[:32]

    def verdict(self) -> Verdict | None:
        with contextlib.suppress(*_UNREADABLE), _open(self._path / "verdict") as file:
            self._path.touch()
            (divergence, kept_in_fp32), names = json.loads(file.metadata()["verdict"]), file.keys()
            calibrations = {name: Calibration(*torch.tensor(file.get_tensor(name))) for name in names}
            return Verdict(Arithmetic("int8", frozenset(kept_in_fp32), calibrations), divergence)
        self._discard()
        return None

    def weight(self, name: str) -> Int8Weight | None:
        with contextlib.suppress(*_UNREADABLE), _open(self._path / name) as file:
            conditioning, panels = (map(file.get_tensor, kind._fields) for kind in (Conditioning, Panels))
            matrix, mean = Int8Matrix(Conditioning(*conditioning), Panels(*panels)), file.get_tensor("mean")
            weight = Int8Weight((len(matrix.panels.at_centre), len(matrix.conditioning.gains)), matrix, None)
            weight.centre = torch.tensor(mean) if mean.size else None
            return weight
        self._discard()
        return None

    def write(self, weights: Weights | None, verdict: Verdict) -> None:
        """Without `weights`, only the verdict is kept. A cache that cannot be written is done without."""
        cache, (arithmetic, divergence) = self._path.parent, verdict
        with contextlib.suppress(*_UNREADABLE):
            cache.mkdir(mode=0o700, parents=True, exist_ok=True)
            for old in sorted(cache.iterdir(), key=lambda path: -path.stat().st_mtime)[ENTRIES - 1 :]:
                shutil.rmtree(old) if old.is_dir() else old.unlink()
            with tempfile.TemporaryDirectory(dir=cache) as aside:
                (entry := Path(aside) / "entry").mkdir()
                if weights and not _write_weights(weights, entry):
                    return
                calibrations = {name: torch.stack(rows).numpy() for name, rows in arithmetic.calibrations.items()}
                notes = {"verdict": json.dumps([divergence, sorted(arithmetic.kept_in_fp32)])}
                safetensors.numpy.save_file(calibrations, entry / "verdict", notes)
                entry.replace(self._path)

    def _discard(self) -> None:
        shutil.rmtree(self._path, ignore_errors=True)


def _open(path: Path) -> safetensors.safe_open:
    return safetensors.safe_open(path, "np", backend="pread")


def _write_weights(weights: Weights, entry: Path) -> bool:
    """If there is ample room."""
    plain = {
        name: (weight.ahead, weight.centre)
        for name, holder in weights.holders.items()
        if isinstance(weight := holder.weight, Int8Weight) and isinstance(weight.ahead, Int8Matrix)
    }
    if shutil.disk_usage(entry).free < 4 * sum(matrix.panels.values.nbytes for matrix, _ in plain.values()):
        return False
    for name, (matrix, mean) in plain.items():
        weights.fetch(name)
        parts = {"mean": torch.empty(0) if mean is None else mean}
        parts |= matrix.conditioning._asdict() | matrix.panels._asdict()
        safetensors.numpy.save_file({part: np.ascontiguousarray(array) for part, array in parts.items()}, entry / name)
    return True
