"""Puts a decoder's matrices into the arithmetic that was chosen for them."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import cast

import torch
from torch import Tensor

from homespun.callbacks import QUIET, Callbacks, track
from homespun.machine import require_memory
from homespun.model.batch import Batch
from homespun.model.decoder import Decoder
from homespun.ops.cpu import memory
from homespun.ops.cpu.int8 import Calibration, Int8Weight
from homespun.ops.cpu.ops import fits
from homespun.ops.layers import FloatWeight, Head, Linear, StreamedWeight, Weight

FLOAT_TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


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

    def __init__(self, decoder: Decoder) -> None:
        """The decoder is as `build_decoder` made it."""
        self.holders: dict[str, Linear | Head] = {}
        self.sources: dict[str, StreamedWeight] = {}
        self.arithmetic: Arithmetic | None = None
        for layer, name, linear in decoder.linears():
            self.adopt(f"{layer}.{name}", linear)
        self.adopt("head", decoder.head)

    def adopt(self, name: str, holder: Linear | Head) -> None:
        self.holders[name], self.sources[name] = holder, cast(StreamedWeight, holder.weight)

    @property
    def sizes(self) -> dict[str, int]:
        return {name: source.shape[0] * source.shape[1] for name, source in self.sources.items()}

    @property
    def unfit_for_int8(self) -> frozenset[str]:
        return frozenset(name for name, source in self.sources.items() if not fits(*source.shape))

    def use(
        self, arithmetic: Arithmetic, backward: bool, callbacks: Callbacks = QUIET, ready: Mapping[str, Weight] = {}
    ) -> None:
        """`ready` are matrices that have been converted already."""
        if not ready:
            self._check_room(arithmetic, backward)
        self.arithmetic = arithmetic
        for name in track(list(reversed(self.holders)), "Loading", callbacks):  # the head is largest, so it goes first
            if name in ready:
                self.holders[name].weight = ready[name]
            else:
                self.convert(name, backward)
                memory.release()

    def _check_room(self, arithmetic: Arithmetic, backward: bool) -> None:
        if self.arithmetic or self.sources["head"].master() is not None:  # the weights are in memory already
            return
        widths = {"int8": 1 + backward} | {name: dtype.itemsize for name, dtype in FLOAT_TYPES.items()}
        needed = sum(size * widths[arithmetic.precision_of(name)] for name, size in self.sizes.items())
        mend = "Try --precision int8, or" if arithmetic.precision != "int8" else "Choose"
        require_memory(needed, f"In {arithmetic.precision} the weights need", f"{mend} a smaller model.")

    def refresh(self) -> None:
        """After an update, so that what multiplies follows what is trained. In fp32 they are one tensor."""
        for name, source in self.sources.items():
            if source.master() is not None and self.arithmetic and self.arithmetic.precision_of(name) != "fp32":
                self.convert(name, backward=True)
                memory.release()

    def convert(self, name: str, backward: bool) -> None:
        assert self.arithmetic
        holder, source, precision = self.holders[name], self.sources[name], self.arithmetic.precision_of(name)
        holder.weight = source  # frees what it replaces before more is allocated
        if precision == "int8":
            calibration = self.arithmetic.calibrations[name]
            holder.weight = Int8Weight.of(source.read(), calibration, backward, centred=name == "head")
        else:
            holder.weight = FloatWeight(source.read().to(FLOAT_TYPES[precision]).contiguous())
        holder.weight.master = source.master

    @contextmanager
    def exact(self, names: Collection[str] | None = None) -> Iterator[None]:
        """For the time being, these matrices (or all) multiply in fp32, straight from the checkpoint."""
        replaced: dict[str, Weight] = {
            name: self.holders[name].weight for name in (self.holders if names is None else names)
        }
        try:
            for name in replaced:
                self.holders[name].weight = self.sources[name]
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
                calibrations[name] = Calibration.measure(x.detach(), rows)

        hooks = [
            source.register_forward_pre_hook(lambda _, inputs, name=name: watch(name, inputs[0]))
            for name, source in self.sources.items()
        ]
        try:
            with self.exact():
                yield calibrations
        finally:
            for hook in hooks:
                hook.remove()
