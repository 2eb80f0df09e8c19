"""mesh-transformer-jax's checkpoints of GPT-J, slim or full. They hold no names: an array is known by its place."""

import itertools
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from homespun.errors import ModelError
from homespun.formats.archives import DAMAGE, array_header, open_zip, read_array, reason_for

FILES = 16  # in each shard
_TYPES = {"|V2": torch.bfloat16, "<V2": torch.bfloat16, "<f2": torch.float16, "<f4": torch.float32}
# In file order: each array's name in Transformers, its shape in one shard, and how the shards are joined.
# D is the width and V the vocabulary; a small letter is one shard's part of that, and f its part of 4 D.
_EMBEDDING = (("bias", "D", "sum"), ("transformer.wte.weight", "vD", "rows"))
_LAYER = (
    *((f"attn.{name}_proj.weight", "Dd", "columns") for name in "qvk"),
    ("attn.out_proj.weight", "dD", "rows"),
    ("mlp.fc_in.bias", "f", "rows"),
    ("mlp.fc_in.weight", "Df", "columns"),
    ("mlp.fc_out.bias", "D", "sum"),
    ("mlp.fc_out.weight", "fD", "rows"),
    ("ln_1.bias", "D", "first"),
    ("ln_1.weight", "D", "first"),
)
_PROJECTION = (
    ("lm_head.bias", "v", "rows"),
    ("lm_head.weight", "Dv", "columns"),
    ("transformer.ln_f.bias", "D", "first"),
    ("transformer.ln_f.weight", "D", "first"),
)
_OUTSIDE_LAYERS = len(_EMBEDDING) + len(_PROJECTION)


class _Leaf(NamedTuple):
    file: Path
    member: str
    shape: tuple[int, ...]
    kind: str


def is_mesh_checkpoint(folder: Path) -> bool:
    return folder.is_dir() and any(re.fullmatch(r"shard_\d+", path.name) for path in folder.iterdir())


class MeshCheckpoint:
    def __init__(self, folder: Path) -> None:
        count = 1 + max(
            int(found[1]) for path in folder.iterdir() if (found := re.fullmatch(r"shard_(\d+)", path.name))
        )
        self._shards = [_parameters(folder / f"shard_{index}") for index in range(count)]
        first = self._shards[0]
        self.layers, (own_tokens, self.width) = (len(first) - _OUTSIDE_LAYERS) // len(_LAYER), first[1].shape
        self.vocabulary = count * own_tokens
        in_order = sorted(range(self.layers), key=str)  # the keys of its tree were sorted as text
        layers = [(f"transformer.h.{layer}.{name}", *rest) for layer in in_order for name, *rest in _LAYER]
        self._table = [*_EMBEDDING, *layers, *_PROJECTION]
        sizes = {"D": self.width, "d": self.width / count, "f": 4 * self.width / count, "v": own_tokens}
        for shard in self._shards:
            for row, leaf in itertools.zip_longest(self._table, shard):
                if not (row and leaf and leaf.shape == tuple(map(sizes.get, row[1])) and leaf.kind in _TYPES):
                    what = f"{leaf.member} in {leaf.file} is {list(leaf.shape)}" if leaf else "a shard is too short"
                    raise ModelError(f"{folder} is not a GPT-J in {count} shards: {what}. Is a shard missing?")
        self.dtype = _TYPES[first[1].kind]

    def __len__(self) -> int:
        return len(self._table) - 1

    def tensors(self, vocabulary: int) -> Iterator[tuple[str, Tensor]]:
        """As Transformers has them, one at a time. Rows beyond `vocabulary` are padding."""
        joined = ((name, self._joined(index, how)) for index, (name, _, how) in enumerate(self._table))
        (_, bias), (name, embedding) = next(joined), next(joined)
        yield name, embedding[:vocabulary].float().add_(bias)  # these sums stay in fp32, so that nothing is rounded
        del embedding
        for name, tensor in joined:
            tensor = tensor.T if tensor.ndim == 2 else tensor
            yield name, tensor[:vocabulary] if name.startswith("lm_head") else tensor

    def _joined(self, index: int, how: str) -> Tensor:
        parts = [_read(shard[index]) for shard in self._shards[: 1 if how == "first" else None]]
        return torch.stack(parts).float().sum(dim=0) if how == "sum" else torch.cat(parts, dim=int(how == "columns"))


def _parameters(shard: Path) -> list[_Leaf]:
    """They come last but for the step. Before them, a full checkpoint has two counts and Adam's two moments."""
    leaves = []
    for file in (shard / f"{number}.npz" for number in range(FILES)):
        with _opened(file) as archive:
            for member in (f"arr_{number}.npy" for number in range(len(archive.namelist()))):
                leaves.append(_Leaf(file, member, *array_header(archive, member)))
    count = len(leaves) - 1 if leaves and leaves[0].shape else sum(bool(leaf.shape) for leaf in leaves) // 3
    if count <= _OUTSIDE_LAYERS or (count - _OUTSIDE_LAYERS) % len(_LAYER) or len(leaves[-count].shape) != 2:
        raise ModelError(f"{shard} has {len(leaves)} arrays, which are not those of a GPT-J.")
    return leaves[-1 - count : -1]


def _read(leaf: _Leaf) -> Tensor:
    with _opened(leaf.file) as archive:
        array = read_array(archive, leaf.member)
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(_TYPES[leaf.kind])


@contextmanager
def _opened(file: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with open_zip(file) as archive:
            yield archive
    except DAMAGE as error:
        raise ModelError(f"Cannot read {file}: {reason_for(error)}.") from error
