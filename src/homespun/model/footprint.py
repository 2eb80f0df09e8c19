"""How much memory a decoder's weights take, from its spec alone."""

from collections.abc import Iterator
from dataclasses import dataclass

from homespun.formats.coded import Grid
from homespun.model.devices import Device
from homespun.model.packing import packed_bytes
from homespun.model.shelf import SLOTS, spread
from homespun.model.spec import LINEARS, Spec
from homespun.model.weights import Arithmetic
from homespun.ops.layers import FLOAT_TYPES


@dataclass(frozen=True)
class Footprint:
    """In bytes."""

    spec: Spec
    device: Device
    grid: Grid | None  # if it is quantised
    stored_size: int  # of one float in the checkpoint
    backward: bool
    mastered: bool = False  # it is being fully tuned, so all weights are there in fp32 besides
    share: float | None = None  # of the layers that this device holds, if they are spread over several

    def shapes(self, layer: int) -> Iterator[tuple[str, tuple[int, int]]]:
        for name in LINEARS:
            yield name, (sum(self.spec.output_widths(layer, name)), self.spec.input_width(layer, name))

    @property
    def table_entries(self) -> int:
        spec = self.spec
        return spec.width * (
            spec.vocabulary * (2 - spec.tied_head) + spec.context_length * (spec.positions == "learned")
        )

    @property
    def entries(self) -> int:
        matrices = (shape for layer in range(self.spec.layers) for _, shape in self.shapes(layer))
        return self.table_entries + sum(outputs * inputs for outputs, inputs in matrices)

    @property
    def trained_here(self) -> int:
        """Entries of the model's own weights that this device has in fp32, each with a gradient."""
        return int(self.entries * self.mastered * (1 if self.share is None else self.share))

    def layers(self, arithmetic: Arithmetic) -> list[int]:
        return [
            sum(self._matrix(shape, arithmetic.precision_of(f"{layer}.{name}")) for name, shape in self.shapes(layer))
            for layer in range(self.spec.layers)
        ]

    def rest(self, arithmetic: Arithmetic) -> int:
        """The token tables, the head's copy, and the one matrix at a time that is widened."""
        precision, spec = arithmetic.precision_of("head"), self.spec
        shares_table = precision == "fp32" and self.stored_size == 4
        head = 0 if shares_table else spec.vocabulary * spec.width * self._size(precision)
        widened = max(outputs * inputs for _, (outputs, inputs) in self.shapes(0)) if self.grid and self.backward else 0
        widened *= 1 if self.device.is_host else 2
        return head + widened + (0 if self.mastered else self.table_entries * self.stored_size)

    def in_memory(self, arithmetic: Arithmetic, shelved: int) -> int:
        sizes = self.layers(arithmetic)
        if self.share is not None:  # one layer is whole while it works, and so is the next
            whole = 2 * 4 * (self.entries - self.table_entries) // len(sizes) if self.mastered else max(sizes)
            return self.rest(arithmetic) + int(self.share * sum(sizes)) * (not self.mastered) + SLOTS * whole
        away = sorted(sizes[layer] for layer in spread(shelved, len(sizes)))
        return self.rest(arithmetic) + sum(sizes) - sum(away[:-SLOTS])

    def layers_beyond(self, arithmetic: Arithmetic, room: float) -> int:
        """The fewest that must be shelved for the weights to fit in `room`, or else all."""
        counts = range(self.spec.layers)
        return next((count for count in counts if self.in_memory(arithmetic, count) <= room), self.spec.layers)

    def _matrix(self, shape: tuple[int, int], precision: str) -> int:
        if self.grid and self.device.stays_packed(self.grid, shape, precision, self.backward):
            return int(shape[0] * shape[1] * packed_bytes(self.grid))
        return shape[0] * shape[1] * self._size(precision)

    def _size(self, precision: str) -> int:
        if precision == "int8":
            return 1 + self.backward
        return 0 if self.mastered and precision == "fp32" else FLOAT_TYPES[precision].itemsize
