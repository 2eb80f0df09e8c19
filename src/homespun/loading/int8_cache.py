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
from homespun.ops.cpu import jit, processor
from homespun.ops.cpu.int8 import Calibration, Int8Matrix, Int8Weight
from homespun.ops.cpu.int8_product import Packed
from homespun.ops.cpu.quantize import Conditioning

ENTRIES = 6
_PARTS = {"mean", *Calibration._fields, *Conditioning._fields, *Packed._fields}
_UNREADABLE = (OSError, ValueError, KeyError, safetensors.SafetensorError)


class Converted(NamedTuple):
    arithmetic: Arithmetic
    weights: dict[str, Int8Weight]


class Int8Cache:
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

    def divergence(self) -> float | None:
        with contextlib.suppress(*_UNREADABLE), safetensors.safe_open(self._path, "np", backend="pread") as file:
            return float(file.metadata()["divergence"])
        return None

    def read(self) -> Converted | None:
        with contextlib.suppress(*_UNREADABLE), safetensors.safe_open(self._path, "np", backend="pread") as file:
            self._path.touch()
            names, kept_in_fp32 = json.loads(file.metadata()["names"])
            weights, calibrations = {}, {}
            for name in names:
                parts = {part: file.get_tensor(f"{name}/{part}") for part in _PARTS}
                matrix = Int8Matrix(
                    Conditioning(*map(parts.__getitem__, Conditioning._fields)),
                    Packed(*map(parts.__getitem__, Packed._fields)),
                )
                weights[name] = Int8Weight(matrix, None, torch.tensor(parts["mean"]) if parts["mean"].size else None)
                calibrations[name] = Calibration(*(torch.tensor(parts[part]) for part in Calibration._fields))
            return Converted(Arithmetic("int8", frozenset(kept_in_fp32), calibrations), weights)
        return None

    def write(self, weights: Weights | None, divergence: float) -> None:
        """Without `weights`, only the verdict is kept. A cache that cannot be written is done without."""
        arrays: dict[str, np.ndarray] = {}
        notes = {"divergence": repr(divergence)}
        if weights and (arithmetic := weights.arithmetic):
            held = {name: holder.weight for name, holder in weights.holders.items()}
            converted = {name: weight for name, weight in held.items() if isinstance(weight, Int8Weight)}
            notes["names"] = json.dumps([list(converted), sorted(arithmetic.kept_in_fp32)])
            for name, weight in converted.items():
                mean = torch.empty(0) if weight.centre is None else weight.centre
                parts = {"mean": mean, "spread": arithmetic.calibrations[name].spread}
                parts |= weight.ahead.conditioning._asdict() | weight.ahead.packed._asdict()
                arrays |= {f"{name}/{part}": np.ascontiguousarray(array) for part, array in parts.items()}
        cache = self._path.parent
        with contextlib.suppress(*_UNREADABLE):
            cache.mkdir(mode=0o700, parents=True, exist_ok=True)
            for old in sorted(cache.iterdir(), key=lambda path: -path.stat().st_mtime)[ENTRIES - 1 :]:
                shutil.rmtree(old) if old.is_dir() else old.unlink()
            if shutil.disk_usage(cache).free > 4 * sum(array.nbytes for array in arrays.values()):
                with tempfile.TemporaryDirectory(dir=cache) as aside:
                    safetensors.numpy.save_file(arrays, Path(aside) / "entry", notes)
                    (Path(aside) / "entry").replace(self._path)
