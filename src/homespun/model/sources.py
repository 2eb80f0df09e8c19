"""Matrices as a checkpoint has them, which is where every form that multiplies is made from."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from homespun.formats.coded import Coded
from homespun.machine import trim_heap_if_grown
from homespun.model.packing import packed
from homespun.ops.layers import PiecewiseWeight


class StreamedWeight(PiecewiseWeight):
    """Holds nothing: the matrix is read from its checkpoint for each product."""

    def __init__(
        self, shape: tuple[int, int], read: Callable[[], Tensor], coded: Callable[[], Coded | None] | None = None,
        read_part: Callable[[Tensor, slice], Tensor] | None = None,
        read_to: Callable[[torch.device], Tensor] | None = None,
    ) -> None:  # fmt: skip
        """`coded` gives a quantised matrix in the few bits that it has. `read_part` reads no more than it must."""
        super().__init__(shape)
        self.read, self.coded, self._read_part, self._read_to = read, coded, read_part, read_to
        self.place = torch.device("cpu")  # where it is widened

    def redirect(self, read: Callable[[], Tensor], coded: Callable[[], Coded | None] | None = None) -> None:
        self.read, self.coded, self._read_part, self._read_to = read, coded, None, None

    def placed(self) -> Tensor:
        """The matrix on its device. An accelerator takes it from the file with no copy in main memory."""
        return self._read_to(self.place) if self._read_to and self.place.type != "cpu" else self.read().to(self.place)

    def part(self, outputs: Tensor, inputs: slice) -> "StreamedWeight":
        def read() -> Tensor:
            return self._read_part(outputs, inputs) if self._read_part else self.read()[outputs, inputs]

        def coded() -> Coded | None:
            whole = self.coded() if self.coded else None
            return whole and whole.reordered(outputs).narrowed(inputs)

        return StreamedWeight((len(outputs), len(range(self.shape[1])[inputs])), read, coded if self.coded else None)

    def pieces(self) -> Iterator[Tensor]:
        trim_heap_if_grown()  # or the holes that earlier matrices left would add up to the size of the model
        if self.coded and (coded := self.coded()) and (weight := packed(coded)):
            del coded
            yield from weight.pieces()
            return
        matrix = self.placed()
        widened = torch.empty(min(self.ROWS_AT_ONCE, self.shape[0]), self.shape[1], device=matrix.device)
        for piece in matrix.split(len(widened)):
            yield widened[: len(piece)].copy_(piece)
