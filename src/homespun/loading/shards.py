"""Tensor parallelism: each shard is a process, and the caller's own only tells them what to work out."""

import itertools
import weakref
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from homespun.formats.quantized import scheme_of
from homespun.loading.placement import Budget, scratch_folder, shelving_for_inference
from homespun.model import group
from homespun.model.batch import Batch
from homespun.model.build import Reader
from homespun.model.cache import DecoderCache
from homespun.model.decoder import Decoder
from homespun.model.devices import CPU, find_device
from homespun.model.families import Family
from homespun.model.footprint import Footprint
from homespun.model.native import NativeNetwork, plain_cache
from homespun.model.slicing import Shard, head_of
from homespun.model.split import SplitNetwork
from homespun.model.weights import Arithmetic, Weights
from homespun.ops.cpu.jit import in_turn
from homespun.ops.layers import Linear, LowRank, Nonlinearity, Norm, frozen
from homespun.ops.layout import Layout, Segment
from homespun.ops.reference import Ops
from homespun.processes import Crew
from homespun.settings import ModelSettings


class Stored(NamedTuple):
    """Enough for another process to open a model."""

    family: Family
    folder: Path
    config: dict[str, Any]
    rounded: bool

    def reader(self) -> Reader:
        return Reader(self.family, self.folder, scheme_of(self.config, self.folder), maps_tables=True)


class _Outfit(NamedTuple):
    loras: list[LowRank | None]
    rows: tuple[Tensor, Tensor] | None  # of the head: which are changed, and by how much


class ShardedNetwork(SplitNetwork):
    def __init__(self, stored: Stored, settings: ModelSettings, count: int) -> None:
        names = group.device_names(settings.device, count, "--shards")
        super().__init__(stored.reader(), stored.config, count)
        self.crew = Crew(range(count), group.threads_for(count))
        self.numbers, self.dropped = itertools.count(), list[int]()  # of caches
        self.crew.start(_Worker, stored, ModelSettings.of(settings), names)
        self._messenger = ThreadPoolExecutor(1, "homespun-shards")

    def start(self) -> str:
        self.crew.results()
        sizes = ", ".join(f"{size / 2**20:,.0f}" for size in self.ask("count_bytes"))
        return f"{len(self.shards)} shards hold {sizes} MB of weights."

    def ask(self, method: str, *arguments: Any, each: Sequence[Any] = ()) -> list[Any]:
        """From another thread, so that Ctrl-C cannot leave some shards asked and others not."""

        def exchange() -> list[Any]:
            self.crew.tell(method, *arguments, each=each)
            return self.crew.results()

        return self._messenger.submit(exchange).result()

    def new_cache(self) -> DecoderCache:
        if self.has_new_tables:
            self.ask("set_head", each=[shard.head(self.decoder.head) for shard in self.shards])
            self.has_new_tables = False
        return _RemoteCache(self)

    def free_memory(self) -> int:
        return min(self.ask("free_memory"))


class _RemoteCache(DecoderCache):
    def __init__(self, network: ShardedNetwork) -> None:
        self._network, self._number, self._adapters = network, next(network.numbers), dict[Hashable, int]()
        dropped = [network.dropped.pop() for _ in range(len(network.dropped))]
        self.slot_bytes = network.ask("open_cache", self._number, dropped)[0]
        weakref.finalize(self, network.dropped.append, self._number)

    def resize(self, slots: int, used: int) -> None:
        self._network.ask("on_cache", self._number, "resize", slots, used)

    def copy(self, source: int, target: int, count: int) -> None:
        self._network.ask("on_cache", self._number, "copy", source, target, count)

    def logits(self, x: Tensor, batch: Batch, adapter: Hashable) -> Tensor:
        network, whole = self._network, self._network.decoder
        if adapter not in self._adapters:
            outfits = [_Outfit(shard.loras(whole), shard.changed_rows(whole.head)) for shard in network.shards]
            self._adapters[adapter] = network.ask("add_outfit", self._number, each=outfits)[0]
        given = x.numpy(), batch.layout.segments, batch.scored.numpy()
        parts = network.ask("logits", self._number, self._adapters[adapter], *given)
        return torch.from_numpy(np.concatenate(parts, axis=1)[:, : network.vocabulary])


class _Joining:
    """Any ops, with each partial sum completed."""

    def __init__(self, ops: Ops) -> None:
        self._ops = ops

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def project(
        self, x: Tensor, linear: Linear, first: Norm | Nonlinearity | None = None, onto: Tensor | None = None,
        unread: bool = False,
    ) -> Tensor:  # fmt: skip
        if not linear.is_partial:
            return self._ops.project(x, linear, first, onto)
        y = self._ops.project(x, linear, first, None if dist.get_rank() else onto).float()
        in_turn(partial(dist.all_reduce, y))
        return y


class _JoinedDecoder(Decoder):
    def run_layers(self, x: Tensor, ops: Ops, *rest: Any) -> Any:
        return super().run_layers(x, _Joining(ops), *rest)  # type: ignore[arg-type]


class _Worker:
    def __init__(self, rank: int, meeting: Path, stored: Stored, settings: ModelSettings, names: list[str]) -> None:
        torch.set_grad_enabled(False)
        self._settings = settings = ModelSettings.of(settings, {"device": names[rank]})
        self._device = device = find_device(settings.device)
        self._sharing, budget = len(names) if device.is_host else 1, Budget.measure(settings, len(names))
        whole = NativeNetwork(stored.reader(), stored.config, CPU)
        if stored.rounded:
            whole.weights.round_to_nf4()
        shard = Shard(whole.decoder.spec, rank, len(names))
        self._decoder = decoder = shard.of(whole.decoder, _JoinedDecoder(shard.spec, device.ops))
        decoder.head = head_of(*shard.head(whole.decoder.head))
        self._weights = weights = Weights(decoder.to(device.place), whole.weights.grid, device)
        footprint = Footprint(shard.spec, device, weights.grid, decoder.head.table.matrix.itemsize, backward=False)
        weights.place_by(partial(shelving_for_inference, footprint, budget, settings), scratch_folder(settings))
        weights.use(Arithmetic(device.half if settings.precision == "auto" else settings.precision), backward=False)
        self._caches: dict[int, tuple[DecoderCache, list[_Outfit]]] = {}
        self._worn: _Outfit | None = None
        group.join(device, rank, len(names), meeting)

    def count_bytes(self) -> int:
        """Of its matrices, as they multiply."""
        spec, weights = self._decoder.spec, self._weights
        assert weights.arithmetic
        footprint = Footprint(spec, self._device, weights.grid, 0, backward=False)
        return sum(footprint.layers(weights.arithmetic)) + footprint.rest(weights.arithmetic)

    def free_memory(self) -> int:
        return self._device.free_memory(self._settings.memory) // self._sharing

    def set_head(self, parts: tuple[Tensor, Tensor | None]) -> None:
        self._decoder.head, self._worn = head_of(*parts).to(self._device.place), None
        self._weights.adopt("head", self._decoder.head)
        self._weights.convert("head", backward=False)

    def open_cache(self, number: int, dropped: list[int]) -> int:
        for earlier in dropped:
            del self._caches[earlier]
        self._caches[number] = plain_cache(self._decoder, self._weights), []
        return self._caches[number][0].slot_bytes

    def on_cache(self, number: int, method: str, *arguments: int) -> None:
        getattr(self._caches[number][0], method)(*arguments)

    def add_outfit(self, number: int, outfit: _Outfit) -> int:
        place, outfits = self._device.place, self._caches[number][1]
        rows = outfit.rows and (outfit.rows[0].to(place), frozen(outfit.rows[1].to(place)))
        outfits.append(_Outfit([lora and lora.to(place) for lora in outfit.loras], rows))
        return len(outfits) - 1

    def logits(
        self, number: int, adapter: int, x: np.ndarray, segments: tuple[Segment, ...], scored: np.ndarray
    ) -> Any:
        cache, outfits = self._caches[number]
        if (outfit := outfits[adapter]) is not self._worn:
            for (*_, linear), lora in zip(self._decoder.linears(), outfit.loras, strict=True):
                linear.lora = lora
            table, self._worn = self._decoder.head.table, outfit
            table.changed, table.change = outfit.rows or (table.changed[:0], None)  # type: ignore[assignment]
        batch = Batch(torch.empty(len(x)), Layout(segments), torch.tensor(scored))
        return cache.logits(torch.tensor(x).to(self._device.place), batch, adapter).cpu().numpy()
