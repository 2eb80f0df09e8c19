"""The cache of a model with landmarks. Its blocks can lie in a file, while the landmarks' keys stay in memory."""

import mmap
import os
import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from homespun.machine import free_memory
from homespun.model.cache import KeyValueCache, layer_cache
from homespun.model.decoder import Decoder
from homespun.model.shelf import explained
from homespun.ops.cpu.memory import pages
from homespun.ops.landmarks import BlockCache, Retrieval
from homespun.ops.layout import GROUP, whole_groups


class Keeping(NamedTuple):
    on_disk: bool | None  # by default, once they would not fit in memory
    folder: Path
    budget: int | None


class LandmarkCache(KeyValueCache):
    """Its slots are those of the text alone."""

    _layers: list[BlockCache]

    def __init__(self, decoder: Decoder, dtype: torch.dtype, retrieval: Retrieval, keeping: Keeping) -> None:
        super().__init__(decoder, dtype)
        self.granule = retrieval.period - 1
        self._retrieval, self._keeping, self._groups = retrieval, keeping, whole_groups(retrieval.period) // GROUP
        self.stride = retrieval.chunk // retrieval.period * self.granule if retrieval.choice == "per-head" else 1
        self._distances = decoder.rotations(torch.arange(retrieval.chunk + (retrieval.top + 1) * retrieval.period))

    def resize(self, slots: int, used: int) -> None:
        self._passes.clear()
        blocks, on_disk = slots // self.granule, self._keeping.on_disk
        if on_disk is None:
            on_disk = slots * self.slot_bytes > free_memory(self._keeping.budget)
        spec = self._decoder.spec
        widths = [shape.kv_heads * shape.head_size * self._dtype.itemsize for shape in spec.attention]
        rooms = [(self._file if on_disk else pages)(2 * blocks * self._groups * GROUP * width) for width in widths]
        earlier, self._layers = self._layers, []
        for shape, rotary, width, room in zip(spec.attention, spec.rotary, widths, rooms, strict=True):
            marks = torch.frombuffer(pages(whole_groups(blocks) * width), dtype=self._dtype)
            if self._retrieval.choice == "random":
                marks.normal_(generator=torch.Generator().manual_seed(len(self._layers)))
            # The pages of a mapped file count as ours until the system is told that it may have them back.
            drop = partial(room.madvise, mmap.MADV_DONTNEED) if on_disk and hasattr(room, "madvise") else None
            marks = marks.view(shape.kv_heads, -1, shape.head_size, GROUP)
            new = BlockCache(
                layer_cache(room, shape, self._dtype), marks, self._distances[rotary], self._retrieval, drop
            )
            self._layers.append(new)
            if earlier:
                self._copy_blocks(earlier.pop(0), new, 0, 0, used // self.granule)

    def copy(self, source: int, target: int, count: int) -> None:
        for layer in self._layers if source != target else ():
            self._copy_blocks(layer, layer, source // self.granule, target // self.granule, -(-count // self.granule))

    def _copy_blocks(self, old: BlockCache, new: BlockCache, source: int, target: int, count: int) -> None:
        for one, other in zip(old.blocks, new.blocks, strict=True):
            origin, place = (np.asarray(part.unflatten(1, (-1, self._groups))) for part in (one, other))
            place[:, target : target + count] = origin[:, source : source + count]
        sources, targets = torch.arange(source, source + count), torch.arange(target, target + count)
        new.marks.mT[:, targets // GROUP, targets % GROUP] = old.marks.mT[:, sources // GROUP, sources % GROUP]
        if new.after_use:
            new.after_use()

    def _file(self, size: int) -> mmap.mmap:
        folder = self._keeping.folder
        with explained("blocks", folder):
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=folder) as file:
                file.truncate(size)
                if hasattr(os, "posix_fallocate"):  # or a full disk would show as a crash
                    os.posix_fallocate(file.fileno(), 0, size)
                return mmap.mmap(file.fileno(), size)
