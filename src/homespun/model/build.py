"""Attaches a checkpoint to an empty decoder. Matrices stay on disk until a precision is chosen for them."""

import re
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from homespun.errors import ModelError
from homespun.formats.checkpoint import Checkpoint
from homespun.model.decoder import Decoder
from homespun.model.families import Family
from homespun.model.spec import LINEARS
from homespun.ops.layers import Head, Linear, Norm, StreamedWeight, frozen
from homespun.ops.reference import Ops

# Masks and frequencies that older versions of Transformers saved. They follow from the config.
_BUFFERS = re.compile(r"\.(attn|attention)\.(masked_)?bias$|\.inv_freq$")


def build_decoder(family: Family, folder: Path, ops: Ops) -> Decoder:
    spec, names, reader = family.spec(), family.names, _Reader(family, folder)
    decoder = Decoder(spec, ops)
    decoder.embedding = reader.token_table(f"{names.root}.{names.embedding}")
    if spec.rotary is None:
        table = reader.read(f"{names.root}.{names.positions}.weight", spec.context_length, spec.width)
        decoder.position_embedding = frozen(table)
    for index, layer in enumerate(decoder.layers):
        for name, width in spec.norm_widths(index).items():
            setattr(layer, name, reader.norm(names.in_layer(index, names.norms[name]), width))
        for name in LINEARS:
            setattr(layer, name, reader.linear(index, name))
    decoder.final_norm = reader.norm(f"{names.root}.{names.final_norm}", spec.width)

    matrix = decoder.embedding
    if not spec.tied_head or f"{names.head}.weight" in reader.unread:
        stored = reader.token_table(names.head)
        matrix = matrix if torch.equal(stored, matrix) else stored
    decoder.head = Head(matrix, spec.vocabulary, StreamedWeight((len(matrix), spec.width), lambda: matrix.data))
    reader.finish()
    return decoder.eval()


class _Reader:
    """Reads tensors by name, and sees to it that checkpoint and config account for one another."""

    def __init__(self, family: Family, folder: Path) -> None:
        self.spec, self.names, self.folder = family.spec(), family.names, folder
        self.checkpoint = Checkpoint(folder)
        self.unread = {name for name in self.checkpoint.shapes if not _BUFFERS.search(name)}

    def claim(self, name: str, *shape: int) -> str:
        """The name under which a tensor is stored, which leaves out the root if no head was saved."""
        stored = name if name in self.checkpoint.shapes else name.removeprefix(f"{self.names.root}.")
        found = self.checkpoint.shapes.get(stored)
        if found != shape:
            problem = f"{name} is missing" if found is None else f"{name} is {list(found)} and should be {list(shape)}"
            raise ModelError(f"The weights in {self.folder} do not fit its {self.spec.family} config: {problem}.")
        self.unread.discard(stored)
        return stored

    def read(self, name: str, *shape: int) -> Tensor:
        return self.checkpoint.read(self.claim(name, *shape))

    def token_table(self, module: str) -> torch.nn.Parameter:
        table = self.read(f"{module}.weight", self.spec.vocabulary, self.spec.width)
        spare = -len(table) % Head.ROW_MULTIPLE
        return frozen(F.pad(table, (0, 0, 0, spare)) if spare else table)

    def norm(self, module: str, width: int) -> Norm:
        bias = self.read(f"{module}.bias", width) if self.spec.centred_norm else None
        return Norm(self.read(f"{module}.weight", width), bias, self.spec.norm_eps, self.spec.centred_norm)

    def linear(self, layer: int, name: str) -> Linear:
        parts, inputs = self.names.parts(self.spec, layer, name), self.spec.input_width(layer, name)
        checkpoint, transposed = self.checkpoint, self.names.transposed
        stored = [
            self.claim(f"{part.module}.weight", *(part.stop - part.start, inputs)[:: -1 if transposed else 1])
            for part in parts
        ]

        def read_matrix() -> Tensor:
            pieces = (checkpoint.read(name).T if transposed else checkpoint.read(name) for name in stored)
            ours = [part.to_ours(piece) for part, piece in zip(parts, pieces, strict=True)]
            return torch.cat(ours) if len(ours) > 1 else ours[0]

        bias = None
        if name in self.spec.biased:
            bias = torch.cat([part.to_ours(self.read(f"{part.module}.bias", part.stop - part.start)) for part in parts])
        return Linear(StreamedWeight((parts[-1].stop, inputs), read_matrix), bias)

    def finish(self) -> None:
        if self.unread:
            examples = ", ".join(sorted(self.unread)[:3])
            raise ModelError(
                f"{self.folder} holds {len(self.unread)} tensor(s) that its {self.spec.family} config has no place "
                f"for, such as {examples}. The config and the weights may be from different models."
            )
