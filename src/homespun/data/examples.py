"""Tokenized examples, in one flat array that can lie on disk, and the choice of some to hold out."""

import hashlib
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from homespun.data.samples import Example

TOKEN = np.dtype("<i4")  # a target is stored as its id, and any other token as ~id
INDEX = np.dtype([(name, "<i8") for name in ("start", "length", "targets", "first_target", "key")])

DEFAULT_SHARE, DEFAULT_TOKENS = 0.05, 8000


@dataclass(frozen=True)
class Examples:
    tokens: np.ndarray
    index: np.ndarray

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, number: int) -> Example:
        start, length, *_ = self.index[number].item()
        stored = np.asarray(self.tokens[start : start + length])
        return Example(np.where(stored < 0, ~stored, stored), stored >= 0)

    def __iter__(self) -> Iterator[Example]:
        return (self[number] for number in range(len(self)))

    def select(self, which: np.ndarray | slice) -> "Examples":
        return Examples(self.tokens, self.index[which])

    def spread(self, count: int) -> "Examples":
        """Up to `count`, evenly spaced, since files are often sorted."""
        return self.select(np.linspace(0, len(self), min(count, len(self)), endpoint=False).astype(int))

    @property
    def lengths(self) -> np.ndarray:
        return self.index["length"]

    @property
    def targets(self) -> int:
        return int(self.index["targets"].sum())

    def hold_out(self, share: float | None) -> tuple["Examples", "Examples"]:
        """The rest, and about `share` of the examples. Duplicates stay together, and no seed plays a part."""
        _, group, sizes = np.unique(self.index["key"], return_inverse=True, return_counts=True)
        wanted = int(len(self) * DEFAULT_SHARE) if share is None else int(np.ceil(len(self) * share))
        if share is None:
            wanted = min(wanted, max(8, int(DEFAULT_TOKENS / self.lengths.mean())))
        eligible = sizes <= wanted
        chosen = eligible & (np.cumsum(sizes * eligible) <= min(wanted, len(self) - 1))
        return self.select(~chosen[group]), self.select(chosen[group])

    def count_shared_with(self, other: "Examples") -> int:
        return int(np.isin(self.index["key"], other.index["key"]).sum())


def write_examples(examples: Iterable[Example], file: BinaryIO) -> tuple[np.ndarray, str]:
    """Writes the tokens. Returns their index, and a fingerprint of it all."""
    index, start, fingerprint = array("q"), 0, hashlib.sha256()
    for example in examples:
        stored = example.ids.astype(TOKEN)
        np.invert(stored, out=stored, where=~example.trained)
        file.write(stored.data)
        fingerprint.update(stored.data)
        # Examples that ask the same are duplicates, whatever they answer.
        first = example.first_target
        digest = hashlib.blake2b((stored[:first] if first > 1 else stored).data, digest_size=7).digest()
        index.extend((start, len(stored), int(example.trained.sum()), first, int.from_bytes(digest)))
        start += len(stored)
    return np.frombuffer(index, INDEX), fingerprint.hexdigest()
