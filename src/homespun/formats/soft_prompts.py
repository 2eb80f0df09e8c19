"""Soft prompts as KoboldAI and mkultra keep them. Some are pickles, of which only tensors are ever built."""

import base64
import io
import json
import pickle
import time
import uuid
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from homespun.errors import ModelError
from homespun.formats.adapter import Adapter
from homespun.formats.archives import DAMAGE, array_header, open_zip, read_array, reason_for
from homespun.formats.files import replacing, write_json
from homespun.formats.pickles import load_tensors, unpickle_tensor
from homespun.limits import read_whole

MOST_ROWS, MOST_WIDTH = 2047, 2**15  # KoboldAI refuses more rows


def read_soft_prompt(path: Path) -> Adapter:
    if (read := _READERS.get(path.suffix.lower())) is None:
        raise ModelError(f"{path} is not an adapter. Give a folder, or a file that ends in {', '.join(_READERS)}.")
    try:
        tensor = read(path)
        tensor = tensor[0] if tensor.ndim == 3 and len(tensor) == 1 else tensor
        _check_shape(tuple(tensor.shape))
        if not (tensor.is_floating_point() and tensor.isfinite().all()):
            raise ValueError("its values are not all finite floats")
    except DAMAGE as error:
        reason = f"it has no {error}" if isinstance(error, KeyError) else reason_for(error)
        raise ModelError(f"Cannot read {path} as a soft prompt: {reason}.") from error
    # mkultra's rows go in where embedded tokens do, and KoboldAI's stand for rows of the table.
    return Adapter(str(path), soft_prompt=tensor.detach().float().clone(), unscaled=read is not _read_mkultra)


def write_kobold(path: Path, rows: Tensor, name: str, author: str, supported: list[str], description: str) -> None:
    meta = {
        "name": name,
        **({"author": author} if author else {}),
        "supported": supported,
        "description": description,
    }
    np.save(array := io.BytesIO(), rows.numpy())
    with replacing(path) as aside, zipfile.ZipFile(aside, "w") as archive:
        archive.writestr("tensor.npy", array.getvalue(), zipfile.ZIP_LZMA)
        archive.writestr("meta.json", json.dumps(meta, indent=2))


def write_mkultra(path: Path, rows: Tensor, name: str, description: str, **more: Any) -> None:
    metadata = {
        "name": name,
        "description": description,
        "uuid": str(uuid.uuid4()),
        "epoch": time.time(),
        **more,
    }
    write_json(
        path,
        {"metadata": metadata, "tensor": base64.b64encode(pickle.dumps(rows.clone(), protocol=4)).decode()},
    )


def _check_shape(shape: tuple[int, ...]) -> None:
    if len(shape) != 2 or not (0 < shape[0] <= MOST_ROWS and 0 < shape[1] <= MOST_WIDTH):
        raise ValueError(f"its shape is {list(shape)}, and should be [rows, width] with at most {MOST_ROWS} rows")


def _read_zipped_array(path: Path) -> Tensor:
    """Both KoboldAI's zip and a .mtjsp checkpoint are a zip that holds tensor.npy."""
    with open_zip(path, allowance=4 * MOST_ROWS * MOST_WIDTH) as archive:
        if "tensor.npy" not in archive.namelist():
            raise KeyError("tensor.npy")
        shape, kind = array_header(archive, "tensor.npy")
        _check_shape(shape)
        if kind not in ("<f4", "<f2", "|V2"):
            raise ValueError(f"its type is {np.dtype(kind)}, and should be float32, float16 or bfloat16")
        array = read_array(archive, "tensor.npy")
    return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16) if kind == "|V2" else torch.from_numpy(array)


def _read_mkultra(path: Path) -> Tensor:
    return unpickle_tensor(base64.b64decode(json.loads(read_whole(path))["tensor"]))


_READERS: dict[str, Callable[[Path], Tensor]] = {
    ".zip": _read_zipped_array,
    ".json": _read_mkultra,
    ".mkusp": lambda path: load_tensors(path)["tensor"],
    ".mtjsp": _read_zipped_array,
}
