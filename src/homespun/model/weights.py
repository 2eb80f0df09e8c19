"""Puts a decoder's matrices into the arithmetic that was chosen for them."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import cast

from torch import Tensor

from homespun.callbacks import QUIET, Callbacks, track
from homespun.formats.coded import NF4_GRID, Coded, Grid
from homespun.machine import trim_heap_if_grown
from homespun.model.batch import Batch
from homespun.model.decoder import Decoder
from homespun.model.devices import Device, Packed
from homespun.model.packing import can_pack, in_nf4
from homespun.model.shelf import Shelf, Shelving
from homespun.model.sources import StreamedWeight
from homespun.ops.calibration import Calibration
from homespun.ops.cpu import memory
from homespun.ops.layers import Head, Linear, Weight

Ready = Callable[[str], Weight | None]  # gives a matrix that is in int8 already


@dataclass(frozen=True)
class Arithmetic:
    """With the checkpoint, this decides every bit of every product."""

    precision: str
    kept_in_fp32: frozenset[str] = frozenset()
    calibrations: dict[str, Calibration] = field(default_factory=dict)  # for int8

    def precision_of(self, name: str) -> str:
        return "fp32" if name in self.kept_in_fp32 else self.precision


class Weights:
    """A decoder's matrices, by names such as `3.qkv` and `head`. What is in memory is a cache of the checkpoint."""

    def __init__(self, decoder: Decoder, grid: Grid | None, device: Device) -> None:
        """The decoder is as `build_decoder` made it."""
        self.holders: dict[str, Linear | Head] = {}
        self.sources: dict[str, StreamedWeight] = {}
        self.arithmetic: Arithmetic | None = None
        self.is_spread = False  # over several processes, so that none can be converted
        self.grid, self.device = grid, device
        self._layers, self._packed = list(decoder.layers), dict[str, Packed | None]()
        self.shelf = Shelf(self._layers, Shelving(), Path(), device)
        self.place_by(lambda _: Shelving(), Path())
        for layer, name, linear in decoder.linears():
            self.adopt(f"{layer}.{name}", linear)
        self.adopt("head", decoder.head)

    def adopt(self, name: str, holder: Linear | Head) -> None:
        self.holders[name], self.sources[name] = holder, cast(StreamedWeight, holder.weight)
        self.sources[name].place = self.device.place

    def place_by(self, shelving: Callable[[Arithmetic], Shelving], scratch: Path) -> None:
        self._shelving, self._scratch = shelving, scratch

    def round_to_nf4(self) -> None:
        """From now on, the layers are what NF4 makes of the checkpoint."""

        def coded(read: Callable[[], Tensor]) -> Coded:
            return in_nf4(read())

        self.grid = NF4_GRID
        for name, source in self.sources.items():
            if name != "head" and can_pack(source.shape):
                source.redirect(lambda read=source.read: coded(read).widened(), partial(coded, source.read))  # type: ignore[misc]

    @property
    def sizes(self) -> dict[str, int]:
        return {name: source.shape[0] * source.shape[1] for name, source in self.sources.items()}

    @property
    def unfit_for_int8(self) -> frozenset[str]:
        return frozenset(name for name, source in self.sources.items() if not self.device.fits_int8(source.shape))

    def hold(self, arithmetic: Arithmetic, backward: bool, callbacks: Callbacks = QUIET) -> None:
        """Places the layers, and loads what stays packed. That needs no calibration, and makes one faster."""
        if (shelving := self._shelving(arithmetic)) != self.shelf.shelving:
            self.shelf.unhook()
            self._packed.clear()
            for name, holder in self.holders.items():
                holder.weight = self.sources[name]
            self.shelf = Shelf(self._layers, shelving, self._scratch, self.device)
        wanted = {
            name: source.coded
            for name, source in self.sources.items()
            if self.grid
            and source.coded
            and self.device.stays_packed(self.grid, source.shape, arithmetic.precision, backward)
        }
        self._packed = {name: weight for name, weight in self._packed.items() if name in wanted}
        missing = [name for name in wanted if name not in self._packed]
        for name in track(missing, "Packing", callbacks) if missing else ():
            self._packed[name] = weight = self.device.packed(coded) if (coded := wanted[name]()) else None
            del coded
            if weight:
                self.shelf.put(*_site_of(name), weight)
            memory.release()

    def use(
        self, arithmetic: Arithmetic, backward: bool, callbacks: Callbacks = QUIET, ready: Ready = lambda _: None
    ) -> None:
        assert not self.is_spread
        self.hold(arithmetic, backward, callbacks)
        self.arithmetic = arithmetic
        for name in track(list(reversed(self.holders)), "Loading", callbacks):  # the head is largest, so it goes first
            self.convert(name, backward, ready)
            if name == "head":
                memory.release()
            trim_heap_if_grown()
        memory.release()

    def fetch(self, name: str) -> None:
        """Brings it from the disk, if it is there, until another layer is used."""
        self.shelf.fetch(_site_of(name)[0])

    def refresh(self) -> None:
        """After an update, so that what multiplies follows what is trained. In fp32 they are one tensor."""
        for name, source in self.sources.items():
            if source.master is not None and self.arithmetic and self.arithmetic.precision_of(name) != "fp32":
                self.convert(name, backward=True)

    def convert(self, name: str, backward: bool, ready: Ready = lambda _: None) -> None:
        assert self.arithmetic
        holder, source, precision = self.holders[name], self.sources[name], self.arithmetic.precision_of(name)
        holder.weight = source  # frees what it replaces before more is allocated
        if packed := self._packed.get(name):
            self.fetch(name)
            holder.weight = packed.multiplying_in(precision, self.arithmetic.calibrations.get(name), backward)
            return
        if precision == "int8":
            calibration = self.arithmetic.calibrations[name]
            holder.weight = ready(name) or self.device.int8(source.placed(), calibration, backward, name == "head")
        else:
            holder.weight = self.device.floats(source.placed(), precision)
        holder.weight.master = source.master
        self.shelf.put(*_site_of(name), holder.weight)

    @contextmanager
    def exact(self, names: Collection[str] | None = None) -> Iterator[None]:
        """For the time being, these matrices (or all) multiply in fp32, straight from their codes or the checkpoint."""
        replaced: dict[str, Weight] = {
            name: self.holders[name].weight for name in (self.holders if names is None else names)
        }
        try:
            for name in replaced:
                self.holders[name].weight = self._exact(name)
            yield
        finally:
            for name, weight in replaced.items():
                self.holders[name].weight = weight

    @contextmanager
    def calibrating(self, batch: Batch) -> Iterator[dict[str, Calibration]]:
        """Gives a table that fills up when the caller takes the loss of `batch`, in exact arithmetic."""
        calibrations: dict[str, Calibration] = {}
        first = batch.layout.positions == 0

        def watch(name: str, x: Tensor) -> None:
            if name not in calibrations:  # the head is called once for each tile, and the first will do
                rows = first if len(x) == len(first) else first[batch.scored[: len(x)]]
                calibrations[name] = Calibration.measure(x.detach().cpu(), rows)

        hooks = [
            self._exact(name).register_forward_pre_hook(lambda _, inputs, name=name: watch(name, inputs[0]))
            for name in self.sources
        ]
        try:
            with self.exact():
                yield calibrations
        finally:
            for hook in hooks:
                hook.remove()

    def _exact(self, name: str) -> Weight:
        return cast(Weight, self._packed.get(name) or self.sources[name])


def _site_of(name: str) -> tuple[int, str]:
    layer, _, linear = name.rpartition(".")
    return int(layer or -1), linear
