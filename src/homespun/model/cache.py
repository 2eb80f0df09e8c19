"""Our decoder's key/value cache, and the recorded passes that read and write it."""

from collections.abc import Hashable

import numpy as np
import torch
from torch import Tensor

from homespun.model.batch import Batch
from homespun.model.decoder import Decoder, Layers
from homespun.model.network import Cache
from homespun.ops.cpu.jit import Tape
from homespun.ops.cpu.memory import pages
from homespun.ops.cpu.ops import fits
from homespun.ops.cpu.recorded import Factors, RecordedOps, can_record, rows_to_record
from homespun.ops.layers import LowRank
from homespun.ops.layout import GROUP, LayerCache, Layout, Rotation, Segment

KEPT_PASSES, KEPT_ROWS = 48, 1024


class _Pass:
    """All layers on a tape, for batches of up to `rows` tokens."""

    def __init__(self, decoder: Decoder, layers: Layers, rows: int, factors: dict[LowRank, Factors]) -> None:
        self._tape, self._layout = Tape(), Layout((Segment(0, 0, 0, 0),) * rows)
        self._x, self._rotations = decoder.enter(torch.zeros(rows, decoder.spec.width), torch.zeros(rows).long())
        with self._tape.recording():
            self._y, _ = decoder.run_layers(self._x, RecordedOps(rows, factors), self._layout, self._rotations, layers)

    def __call__(self, x: Tensor, rotations: list[Rotation], layout: Layout) -> Tensor:
        self._x[: len(x)] = x
        for recorded, rotation in zip(self._rotations.values(), rotations, strict=True):
            recorded.cos[: len(x)], recorded.sin[: len(x)] = rotation
        self._layout.table[: len(layout.segments)] = layout.segments
        self._layout.table[len(layout.segments) :] = 0
        self._tape.play()
        return self._y


class KeyValueCache(Cache):
    def __init__(self, decoder: Decoder, dtype: torch.dtype) -> None:
        self._decoder, self._dtype = decoder, dtype
        self.slot_bytes = sum(2 * shape.kv_heads * shape.head_size for shape in decoder.spec.attention) * dtype.itemsize
        self._layers: Layers = []
        self._passes: dict[tuple[Hashable, int], _Pass] = {}
        self._factors: dict[Hashable, dict[LowRank, Factors] | None] = {}  # None where no tape can do the work

    def resize(self, slots: int, used: int) -> None:
        self._passes.clear()
        earlier, self._layers = self._layers, []
        for shape in self._decoder.spec.attention:
            heads, size = shape.kv_heads, shape.head_size
            room = torch.frombuffer(pages(2 * heads * slots * size * self._dtype.itemsize), dtype=self._dtype)
            keys, values = room.view(2, heads, -1, GROUP * size)
            self._layers.append(LayerCache(keys.unflatten(2, (size, GROUP)), values.unflatten(2, (GROUP, size))))
            for new, old in zip(self._layers[-1], earlier.pop(0), strict=True) if earlier else ():
                new[:, : used // GROUP] = old[:, : used // GROUP]

    def copy(self, source: int, target: int, count: int) -> None:
        source, target, groups = source // GROUP, target // GROUP, -(-count // GROUP)
        for layer in self._layers:
            for part in map(np.asarray, layer):
                part[:, target : target + groups] = part[:, source : source + groups]

    def hidden_states(self, x: Tensor, batch: Batch, adapter: Hashable) -> Tensor:
        """What the decoder gives for the batch. `adapter` tells apart the LoRAs that it may have on."""
        decoder, rows = self._decoder, rows_to_record(len(x))
        if adapter not in self._factors:
            self._factors[adapter] = self._prepare()
        if (factors := self._factors[adapter]) is None:
            return decoder(x, batch, self._layers)[0]
        if (adapter, rows) not in self._passes:
            while self._passes and (
                len(self._passes) >= KEPT_PASSES or sum(size for _, size in self._passes) > KEPT_ROWS
            ):
                del self._passes[max(self._passes, key=lambda key: key[1])]  # beside its work, recording it costs least
            self._passes[adapter, rows] = _Pass(decoder, self._layers, rows, factors)
        x, rotations = decoder.enter(x, batch.layout.positions)
        y = self._passes[adapter, rows](x, list(rotations.values()), batch.layout)
        return decoder.ops.norm(y[batch.scored], decoder.final_norm)

    def _prepare(self) -> dict[LowRank, Factors] | None:
        linears = [linear for _, _, linear in self._decoder.linears()]
        if not (all(map(can_record, linears)) and fits(*(shape.head_size for shape in self._decoder.spec.attention))):
            return None
        return {linear.lora: Factors.of(linear.lora) for linear in linears if linear.lora}
