"""A model's weight files, read one tensor at a time: safetensors or PyTorch's .bin, sharded or not."""

import re
from collections.abc import Iterable
from pathlib import Path

import safetensors
from pydantic import BaseModel
from torch import Tensor

from homespun.errors import ModelError
from homespun.formats.archives import DAMAGE, reason_for
from homespun.formats.files import parse, read_json, write_json, write_tensors
from homespun.formats.pickles import load_tensors

SHARD_BYTES = 2**31
# GPTQ's tools give their one file any name, so a lone file is taken unless it is plainly a shard or something else.
_NOT_WEIGHTS = re.compile(r"adapter_|training_args|optimizer|scheduler|\.|.*-\d{5}")
REMAP_BYTES = 2**28  # the pages of a mapped file count as ours until it is closed


class _Index(BaseModel):
    weight_map: dict[str, str]


class _SafetensorsFile:
    def __init__(self, path: Path) -> None:
        self._path, self._file = path, safetensors.safe_open(path, "pt", backend="pread")
        self.shapes = {name: tuple(self._file.get_slice(name).get_shape()) for name in self._file.offset_keys()}

    def read(self, name: str) -> Tensor:
        return self._file.get_tensor(name)

    def mapped(self, name: str) -> Tensor:
        with safetensors.safe_open(self._path, "pt") as file:
            return file.get_tensor(name)


class _PickleFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._open()
        self.shapes = {name: tuple(tensor.shape) for name, tensor in self._tensors.items()}

    def _open(self) -> None:
        self._tensors = load_tensors(self._path)
        if not isinstance(self._tensors, dict) or not all(isinstance(item, Tensor) for item in self._tensors.values()):
            raise ValueError("it is not a table of tensors")
        self._touched = 0

    def read(self, name: str) -> Tensor:
        return self.mapped(name).clone()

    def mapped(self, name: str) -> Tensor:
        tensor = self._tensors[name]
        self._touched += tensor.nbytes
        if self._touched > REMAP_BYTES:
            self._open()
        return tensor


class Checkpoint:
    def __init__(self, folder: Path, stems: tuple[str, str] = ("model", "pytorch_model")) -> None:
        """`stems` are the names, less their endings, of the safetensors and the .bin form. `folder` may be a file."""
        paths = [folder] if folder.is_file() else _find_files(folder, f"{stems[0]}.safetensors", f"{stems[1]}.bin")
        files = [_open(path) for path in paths]
        self._files = {name: file for file in files for name in file.shapes}
        self.shapes = {name: file.shapes[name] for name, file in self._files.items()}

    def read(self, name: str) -> Tensor:
        return self._files[name].read(name)

    def mapped(self, name: str) -> Tensor:
        """Only what is looked at is read."""
        return self._files[name].mapped(name)


def write_checkpoint(folder: Path, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """As Transformers lays it out. Only one shard is in memory at a time."""
    files: dict[str, str] = {}
    shard: dict[str, Tensor] = {}
    count = size = 0

    def write(name: str) -> None:
        write_tensors(folder / name, shard)
        files.update(dict.fromkeys(shard, name))
        shard.clear()

    for name, tensor in tensors:
        if shard and sum(held.nbytes for held in shard.values()) + tensor.nbytes > SHARD_BYTES:
            write(f"model-{(count := count + 1):05}.safetensors")
        shard[name], size = tensor.cpu(), size + tensor.nbytes
    write(f"model-{count + 1:05}.safetensors" if count else "model.safetensors")
    if count:
        write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": size}, "weight_map": files})


def _find_files(folder: Path, *names: str) -> list[Path]:
    for name in names:
        if (folder / name).exists():
            return [folder / name]
        if (index := folder / f"{name}.index.json").exists():
            return [folder / shard for shard in sorted(set(parse(_Index, read_json(index), index).weight_map.values()))]
    others = sorted(
        path
        for path in folder.iterdir()
        if path.suffix in (".safetensors", ".pt", ".bin") and not _NOT_WEIGHTS.match(path.stem)
    )
    if len(others) == 1 and names[0].startswith("model"):
        return others
    if others and names[0].startswith("model"):
        raise ModelError(
            f"{folder} has several files of weights: {', '.join(path.name for path in others)}. Keep only one there."
        )
    raise ModelError(f"{folder} has no weights: there is no {' or '.join(names)}, whole or in shards.")


def _open(path: Path) -> _SafetensorsFile | _PickleFile:
    try:
        return _SafetensorsFile(path) if path.suffix == ".safetensors" else _PickleFile(path)
    except (*DAMAGE, safetensors.SafetensorError) as error:
        raise ModelError(
            f"Cannot read {path}: {reason_for(error)}. If a download or copy was cut short, fetch that file again."
        ) from error
