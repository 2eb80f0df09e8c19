"""Keeps some layers' weights off the device, in main memory or a scratch file, and fetches each for its turn."""

import tempfile
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor, nn

from homespun.errors import RunError
from homespun.model.devices import Device, Packed
from homespun.ops.cpu.jit import in_turn
from homespun.ops.cpu.memory import pages
from homespun.ops.layers import Weight

SLOTS = 2  # one layer is at work while the next is read


class Shelving(NamedTuple):
    """How many layers are off the device. An accelerator's can be in main memory, and the others are on disk."""

    layers: int = 0
    in_host: int = 0

    @property
    def on_disk(self) -> int:
        return self.layers - self.in_host


class _Piece(NamedTuple):
    origin: int | Tensor  # its offset in the file, or its bytes in main memory
    buffer: Tensor  # of bytes


def spread(count: int, layers: int) -> list[int]:
    """Evenly, so that the layers in memory give the disk time to read."""
    return [(2 * turn + 1) * layers // (2 * count) for turn in range(count)]


@contextmanager
def explained(what: str, folder: Path) -> Iterator[None]:
    """Around any use of a scratch file."""
    try:
        yield
    except OSError as error:
        reason = error.strerror or error
        raise RunError(f"Cannot keep {what} in {folder}: {reason}. Choose another --scratch.") from error


class Shelf:
    """A shelved weight points into the buffers of a slot, which it shares with every second layer on the shelf.

    No address ever changes, so recorded passes stay valid. The file has no name, and goes when the process does.
    """

    def __init__(self, layers: Sequence[nn.Module], shelving: Shelving, folder: Path, device: Device) -> None:
        self.shelving, self.folder, self._device = shelving, folder, device
        self.layers = spread(shelving.layers, len(layers))
        self._on_disk = {self.layers[turn] for turn in spread(shelving.on_disk, shelving.layers)}
        self._stages: dict[int, Tensor] = {}  # between the file and an accelerator, by their size
        self._pieces: dict[int, dict[str, list[_Piece]]] = {layer: {} for layer in self.layers}
        self._buffers = weakref.WeakValueDictionary[tuple[Any, ...], Tensor]()
        self._offsets: dict[tuple[Any, ...], int] = {}
        self._size = 0
        self._slots: dict[int, tuple[int, Future[None]]] = {}  # the layer that each holds, once it has been read
        self._reader = ThreadPoolExecutor(1, "homespun-shelf")
        self._hooks = []
        for turn, layer in enumerate(self.layers):
            self._hooks.append(layers[layer].register_forward_pre_hook(partial(self._before_forward, turn)))
            self._hooks.append(layers[layer].register_forward_hook(partial(self._after_forward, turn)))
        if shelving.on_disk:
            with explained("layers", self.folder):
                folder.mkdir(parents=True, exist_ok=True)
                self._file: IO[bytes] = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
            weakref.finalize(self, self._file.close)

    def unhook(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def put(self, layer: int, name: str, weight: Weight | Packed) -> None:
        """If the layer belongs here, the weight moves off the device, in place of any earlier one of that name."""
        if layer not in self._pieces:
            return
        pieces, slot = list[_Piece](), self.layers.index(layer) % SLOTS

        def move(tensor: Tensor) -> Tensor:
            role, content = (name, len(pieces), tensor.nbytes), tensor.contiguous().view(-1).view(torch.uint8)
            if (buffer := self._buffers.get((slot, role))) is None:
                is_host = self._device.is_host
                buffer = torch.frombuffer(pages(len(content)), dtype=torch.uint8) if is_host else content.clone()
                self._buffers[slot, role] = buffer
            origin = self._write((layer, role), content) if layer in self._on_disk else self._device.pinned(content)
            pieces.append(_Piece(origin, buffer))
            return buffer.view(tensor.dtype).view(tensor.shape)

        self._slots.pop(slot, None)
        weight.move(move)
        self._pieces[layer][name] = pieces

    def fetch(self, layer: int) -> None:
        """For using a layer's weights other than by running it."""
        if layer in self._pieces:
            self._request(self.layers.index(layer)).result()

    def _before_forward(self, turn: int, *_: object) -> None:
        in_turn(partial(self._enter, turn, (turn + 1) % len(self.layers)))

    def _after_forward(self, turn: int, _: object, __: object, output: tuple[Tensor, object]) -> None:
        if output[0].requires_grad:
            output[0].register_hook(lambda _: self._enter(turn, max(0, turn - 1)))

    def _enter(self, turn: int, upcoming: int) -> None:
        reading = self._request(turn)
        if upcoming % SLOTS != turn % SLOTS:
            self._request(upcoming)
        reading.result()

    def _request(self, turn: int) -> Future[None]:
        layer, slot = self.layers[turn], turn % SLOTS
        if slot not in self._slots or self._slots[slot][0] != layer:
            pieces = [piece for own in self._pieces[layer].values() for piece in own]
            self._slots[slot] = layer, self._reader.submit(self._load, pieces, self._device.copying())
        return self._slots[slot][1]

    def _write(self, key: tuple[Any, ...], content: Tensor) -> int:
        if key not in self._offsets:
            self._offsets[key], self._size = self._size, self._size + len(content)
        self._reader.submit(self._transfer, self._file.write, self._offsets[key], content.cpu()).result()
        return self._offsets[key]

    def _load(self, pieces: list[_Piece], copying: AbstractContextManager[None]) -> None:
        with copying:
            for origin, buffer in pieces:
                if isinstance(origin, Tensor):
                    buffer.copy_(origin, non_blocking=True)
                    continue
                if not self._device.is_host and len(buffer) not in self._stages:
                    self._stages[len(buffer)] = self._device.pinned(torch.empty(len(buffer), dtype=torch.uint8))
                stage = self._stages.get(len(buffer), buffer)
                self._transfer(self._file.readinto, origin, stage)  # type: ignore[attr-defined]
                if stage is not buffer:
                    buffer.copy_(stage)

    def _transfer(self, read_or_write: Any, offset: int, content: Tensor) -> None:
        with explained("layers", self.folder):
            self._file.seek(offset)
            rest = content.numpy().data
            while rest:
                if not (count := read_or_write(rest)):
                    raise OSError("it ends too early")
                rest = rest[count:]
