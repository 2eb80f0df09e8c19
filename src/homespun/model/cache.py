"""Our decoder's key/value cache, and the recorded passes that read and write it."""

import itertools
import mmap
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from homespun.model.batch import Batch
from homespun.model.decoder import Decoder, Layers
from homespun.model.network import Cache
from homespun.ops.cpu.jit import Tape
from homespun.ops.cpu.memory import pages
from homespun.ops.cpu.ops import CpuOps, fits
from homespun.ops.cpu.recorded import Factors, RecordedOps, most_rows, rows_to_record
from homespun.ops.layers import LowRank
from homespun.ops.layout import GROUP, Attention, LayerCache, Layout, Rotation, Segment

KEPT_PASSES, KEPT_ROWS = 48, 1024
KEPT_HEAD_ROWS = 24  # a larger pass through the head holds too many logits to be kept


class _Recordable(NamedTuple):
    most_rows: int
    factors: dict[LowRank, Factors]


class _Shape(NamedTuple):
    """Of the batches that one pass takes: how many tokens they have at most, and how many of those are scored."""

    rows: int
    scored: int

    @classmethod
    def of(cls, batch: Batch) -> "_Shape":
        rows, scored = rows_to_record(len(batch.ids)), rows_to_record(max(len(batch.scored), 1))
        return cls(rows, scored if 4 * scored < rows else rows)


class _Pass:
    """All layers on a tape."""

    def __init__(self, decoder: Decoder, layers: Layers, shape: _Shape, factors: dict[LowRank, Factors]) -> None:
        self._tape, layout = Tape(), Layout((Segment(0, 0, 0, 0),) * shape.rows)
        x, rotations = decoder.enter(torch.zeros(shape.rows, decoder.spec.width), torch.zeros(shape.rows).long())
        self._scored = torch.zeros(shape.scored).long() if shape.scored < shape.rows else None
        with self._tape.recording():
            self._y = decoder.run_layers(x, RecordedOps(factors), layout, rotations, layers, self._scored)[0].numpy()
        self._inputs, self._table = [part.numpy() for part in (x, *itertools.chain(*rotations.values()))], layout.table

    def __call__(self, x: Tensor, rotations: Iterable[Rotation], batch: Batch) -> np.ndarray:
        """The last layer's output at the scored rows."""
        for recorded, given in zip(self._inputs, [x, *itertools.chain(*rotations)], strict=True):
            recorded[: len(given)] = given.numpy()
        segments, scored = batch.layout.segments, batch.scored.numpy()
        self._table[: len(segments)], self._table[len(segments) :] = segments, 0
        if self._scored is not None:
            self._scored[: len(scored)] = batch.scored
        self._tape.play()
        return self._y[scored] if self._scored is None else self._y[: len(scored)]


class _HeadPass:
    """The final norm and the head on a tape."""

    def __init__(self, decoder: Decoder, rows: int) -> None:
        self._tape, self._x, self._head = Tape(), np.zeros((rows, decoder.spec.width), np.float32), decoder.head
        with self._tape.recording():
            self._results = RecordedOps({}).logits(torch.from_numpy(self._x), decoder.final_norm, self._head)

    def __call__(self, x: np.ndarray) -> Tensor:
        self._x[: len(x)] = x
        self._tape.play()
        hidden, logits = self._results
        return self._head.table.correct(logits, hidden)[: len(x), : self._head.vocabulary]


def layer_cache(room: mmap.mmap, shape: Attention, dtype: torch.dtype) -> LayerCache:
    keys, values = torch.frombuffer(room, dtype=dtype).view(2, shape.kv_heads, -1, GROUP * shape.head_size)
    return LayerCache(keys.unflatten(2, (-1, GROUP)), values.unflatten(2, (GROUP, -1)))


class DecoderCache(Cache):
    def __init__(self, decoder: Decoder, dtype: torch.dtype) -> None:
        self._decoder, self._dtype = decoder, dtype
        self.slot_bytes = sum(2 * shape.kv_heads * shape.head_size for shape in decoder.spec.attention) * dtype.itemsize
        self._layers: list[Any] = []

    def logits(self, x: Tensor, batch: Batch, adapter: Hashable) -> Tensor:
        """Of the scored rows, good until the next call. `adapter` tells apart the LoRAs that may be on."""
        return self._decoder.logits(self._decoder(x, batch, self._layers)[0])


class KeyValueCache(DecoderCache):
    def __init__(self, decoder: Decoder, dtype: torch.dtype) -> None:
        super().__init__(decoder, dtype)
        self._passes: dict[tuple[Hashable, _Shape], _Pass] = {}
        self._heads: dict[int, _HeadPass] = {}
        self._recordable: dict[Hashable, _Recordable] = {}

    def resize(self, slots: int, used: int) -> None:
        self._passes.clear()
        earlier, self._layers = self._layers, []
        for shape in self._decoder.spec.attention:
            room = pages(2 * shape.kv_heads * slots * shape.head_size * self._dtype.itemsize)
            self._layers.append(layer_cache(room, shape, self._dtype))
            for new, old in zip(self._layers[-1], earlier.pop(0), strict=True) if earlier else ():
                new[:, : used // GROUP] = old[:, : used // GROUP]

    def copy(self, source: int, target: int, count: int) -> None:
        source, target, groups = source // GROUP, target // GROUP, -(-count // GROUP)
        for layer in self._layers:
            for part in map(np.asarray, layer):
                part[:, target : target + groups] = part[:, source : source + groups]

    def logits(self, x: Tensor, batch: Batch, adapter: Hashable) -> Tensor:
        decoder = self._decoder
        if adapter not in self._recordable:
            self._recordable[adapter] = self._prepare()
        most, factors = self._recordable[adapter]
        if len(x) > most:
            return super().logits(x, batch, adapter)
        x, rotations = decoder.enter(x, batch.layout.positions)
        y = self._pass_for(adapter, _Shape.of(batch), factors)(x, rotations.values(), batch)
        if not len(y):
            return decoder.logits(torch.from_numpy(y))
        rows = rows_to_record(len(y))
        head = self._heads.get(rows) or _HeadPass(decoder, rows)
        if rows <= KEPT_HEAD_ROWS:
            self._heads[rows] = head
        return head(y)

    def _pass_for(self, adapter: Hashable, shape: _Shape, factors: dict[LowRank, Factors]) -> _Pass:
        if (adapter, shape) not in self._passes:
            while len(self._passes) >= KEPT_PASSES or sum(kept.rows for _, kept in self._passes) > KEPT_ROWS:
                del self._passes[max(self._passes, key=lambda key: key[1])]  # beside its work, it is cheapest to record
            self._passes[adapter, shape] = _Pass(self._decoder, self._layers, shape, factors)
        return self._passes[adapter, shape]

    def _prepare(self) -> _Recordable:
        decoder, linears = self._decoder, [linear for _, _, linear in self._decoder.linears()]
        rows = min(most_rows(decoder.head), *map(most_rows, linears))
        if not (
            rows and isinstance(decoder.ops, CpuOps) and fits(*(shape.head_size for shape in decoder.spec.attention))
        ):
            return _Recordable(0, {})
        return _Recordable(rows, {linear.lora: Factors.of(linear.lora) for linear in linears if linear.lora})
