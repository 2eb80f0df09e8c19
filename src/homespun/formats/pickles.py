"""PyTorch's pickles. Only tensors and plain containers are ever built from them."""

import collections
import io
import mmap
import pickle
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from homespun.formats.archives import open_zip

_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGE_TYPES = {
    **{"Double": torch.float64, "Float": torch.float32, "Half": torch.float16, "BFloat16": torch.bfloat16},
    **{"Long": torch.int64, "Int": torch.int32, "Short": torch.int16, "Char": torch.int8},
    **{"Byte": torch.uint8, "Bool": torch.bool},
}
_REFUSAL = "it is damaged or holds more than tensors, and code in a file is never run"


def load_tensors(path: Path) -> Any:
    """What `torch.save` wrote. The file is mapped, not read."""
    try:
        if zipfile.is_zipfile(path):
            open_zip(path).close()
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        with path.open("rb") as file:
            return _load_unzipped(file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
    except pickle.UnpicklingError:
        raise ValueError(_REFUSAL) from None


def unpickle_tensor(content: bytes) -> Any:
    """What `pickle.dumps` wrote."""
    try:
        return _Unpickler(io.BytesIO(content)).load()
    except pickle.UnpicklingError:
        raise ValueError(_REFUSAL) from None


class _Unpickler(pickle.Unpickler):
    """A storage is a flat tensor here, which `storage` gives for a key, a type and a count."""

    def __init__(
        self, file: io.BufferedIOBase, storage: Callable[[str, torch.dtype, int], Tensor] | None = None
    ) -> None:
        super().__init__(file, encoding="utf-8")
        self._storage = storage

    def persistent_load(self, described: Any) -> Tensor:
        _, dtype, key, _, count, part_of = described
        if not self._storage or part_of:
            raise pickle.UnpicklingError
        return self._storage(key, dtype, count)

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda storage, offset, shape, strides, *_: storage.as_strided(shape, strides, offset)
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "torch.storage", "_load_from_bytes":  # the real one would run whatever its bytes say
                return lambda content: _load_unzipped(io.BytesIO(content), bytearray(memoryview(content)))
            case "collections", "OrderedDict":
                return collections.OrderedDict
            case "torch" | "torch.cuda", _ if name.removesuffix("Storage") in _STORAGE_TYPES:
                return _STORAGE_TYPES[name.removesuffix("Storage")]
        raise pickle.UnpicklingError


def _load_unzipped(file: io.BufferedIOBase, content: mmap.mmap | bytearray) -> Any:
    """The format from before PyTorch 1.6, which torch itself reads only by trusting it.

    Five pickles come first: three of header, the object, and its storages' keys. Then each storage follows its count.
    """
    magic, _, system = (_Unpickler(file).load() for _ in range(3))
    if magic != _MAGIC or not system["little_endian"]:
        raise pickle.UnpicklingError
    start, outlines, storages = file.tell(), dict[str, Tensor](), {}
    # Where a storage lies is known only once all have been met, so the object is built twice.
    _Unpickler(
        file, lambda key, dtype, count: outlines.setdefault(key, torch.empty(count, dtype=dtype, device="meta"))
    ).load()
    keys, end = _Unpickler(file).load(), file.tell()
    for key in keys:
        dtype, count, offset = outlines[key].dtype, len(outlines[key]), end + 8
        if (end := offset + outlines[key].nbytes) > len(content):
            raise EOFError
        if count != int.from_bytes(content[offset - 8 : offset], "little"):
            raise pickle.UnpicklingError
        storages[key] = (
            torch.frombuffer(content, dtype=dtype, count=count, offset=offset) if count else torch.empty(0, dtype=dtype)
        )
    file.seek(start)
    return _Unpickler(file, lambda key, *_: storages[key]).load()
