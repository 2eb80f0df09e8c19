"""The key/value cache on an accelerator, and the small passes that are replayed from a recording."""

from collections.abc import Hashable

import torch
from torch import Tensor

from homespun.model.batch import Batch
from homespun.model.cache import DecoderCache
from homespun.model.decoder import Decoder, Layers
from homespun.model.devices import Device
from homespun.ops.layout import GROUP, LayerCache, Layout, Segment

REPLAYED_ROWS = (1, 4, 16, 64)  # a larger pass keeps the device busy while Python gives it the next op
KEPT_PASSES = 24


class _Replay:
    """A pass of a fixed shape. Spare rows belong to no segment, and write to a slot that nothing reads."""

    def __init__(self, decoder: Decoder, layers: Layers, device: Device, rows: int, spare_slot: int) -> None:
        self._rows, self._spare_slot = rows, spare_slot
        self._x = torch.zeros(rows, decoder.spec.width, device=device.place)
        # Each row has a position, a slot and room for a segment. In one tensor, they take one copy.
        self._numbers = torch.zeros(8 * rows, dtype=torch.long, device=device.place)
        positions, slots, table = self._numbers.split([rows, rows, 6 * rows])
        slots.fill_(spare_slot)

        def work() -> Tensor:
            layout = Layout((Segment(0, rows, 0, rows),))
            layout.placed[self._x.device] = layout.placed_as(table.view(rows, 6).int(), slots)
            x, rotations = decoder.enter(self._x, positions)
            x, _ = decoder.run_layers(x, decoder.ops, layout, rotations, layers)
            return decoder.logits(decoder.ops.norm(x, decoder.final_norm))

        self._play = device.replayable(work)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        numbers, layout = torch.zeros(8, self._rows, dtype=torch.long), batch.layout
        numbers[0, : len(x)], numbers[1, : len(x)], numbers[1, len(x) :] = (
            layout.positions,
            layout.slots,
            self._spare_slot,
        )
        numbers[2:].view(-1, 6)[: len(layout.segments)] = torch.from_numpy(layout.table)
        self._numbers.copy_(numbers.flatten())
        self._x[: len(x)] = x
        return self._play()[batch.scored]


class DeviceCache(DecoderCache):
    """Keys lie like values, slot by slot. `LayerCache` sees them transposed."""

    def __init__(self, decoder: Decoder, dtype: torch.dtype, device: Device, replays: bool) -> None:
        super().__init__(decoder, dtype)
        self._device, self._replays, self._slots = device, replays, 0
        self._passes: dict[tuple[Hashable, int], _Replay] = {}

    def resize(self, slots: int, used: int) -> None:
        self._passes.clear()
        earlier, self._layers, self._slots = self._layers, [], slots
        for shape in self._decoder.spec.attention:
            size = 2, shape.kv_heads, slots // GROUP + 1, GROUP, shape.head_size
            keys, values = torch.zeros(size, dtype=self._dtype, device=self._device.place)
            self._layers.append(LayerCache(keys.mT, values))
            for new, old in zip(self._layers[-1], earlier.pop(0), strict=True) if earlier else ():
                new[:, : used // GROUP] = old[:, : used // GROUP]

    def copy(self, source: int, target: int, count: int) -> None:
        source, target, groups = source // GROUP, target // GROUP, -(-count // GROUP)
        for layer in self._layers if source != target else ():
            for part in layer:
                part[:, target : target + groups] = part[:, source : source + groups].clone()

    def logits(self, x: Tensor, batch: Batch, adapter: Hashable) -> Tensor:
        if not self._replays or len(x) > REPLAYED_ROWS[-1]:
            return super().logits(x, batch, adapter)
        key = adapter, next(rows for rows in REPLAYED_ROWS if rows >= len(x))
        if key not in self._passes:
            if len(self._passes) >= KEPT_PASSES:
                del self._passes[next(iter(self._passes))]
            self._passes[key] = _Replay(self._decoder, self._layers, self._device, key[1], self._slots)
        return self._passes[key](x, batch)
