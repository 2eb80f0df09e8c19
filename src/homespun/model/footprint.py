"""How much memory a decoder's weights take, from its spec alone."""

from collections.abc import Iterator
from dataclasses import dataclass

from homespun.formats.coded import Grid
from homespun.model.packing import packed_bytes, stays_packed
from homespun.model.shelf import SLOTS, spread
from homespun.model.spec import LINEARS, Spec
from homespun.model.weights import FLOAT_TYPES, Arithmetic


@dataclass(frozen=True)
class Footprint:
    """In bytes."""

    spec: Spec
    grid: Grid | None  # if it is quantised
    stored_size: int  # of one float in the checkpoint
    backward: bool
    mastered: bool = False  # it is being fully tuned, so all weights are there in fp32 besides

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
        return head + widened + (0 if self.mastered else self.table_entries * self.stored_size)

    def in_memory(self, arithmetic: Arithmetic, on_disk: int) -> int:
        sizes = self.layers(arithmetic)
        shelved = sorted(sizes[layer] for layer in spread(on_disk, len(sizes)))
        return self.rest(arithmetic) + sum(sizes) - sum(shelved[:-SLOTS])

    def layers_beyond(self, arithmetic: Arithmetic, room: float) -> int:
        """The fewest that must be on disk for the weights to fit in `room`, or else all."""
        counts = range(self.spec.layers)
        return next((count for count in counts if self.in_memory(arithmetic, count) <= room), self.spec.layers)

    def _matrix(self, shape: tuple[int, int], precision: str) -> int:
        if self.grid and stays_packed(self.grid, shape, precision, self.backward):
            return int(shape[0] * shape[1] * packed_bytes(self.grid))
        return shape[0] * shape[1] * self._size(precision)

    def _size(self, precision: str) -> int:
        if precision == "int8":
            return 1 + self.backward
        return 0 if self.mastered and precision == "fp32" else FLOAT_TYPES[precision].itemsize
