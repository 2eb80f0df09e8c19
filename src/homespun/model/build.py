"""Between a checkpoint's tensors and a decoder. Matrices stay on disk until a precision is chosen for them."""

import re
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from homespun.errors import ModelError
from homespun.formats.coded import Coded
from homespun.formats.quantized import Scheme, WidenedCheckpoint
from homespun.model.decoder import Decoder
from homespun.model.families import Family
from homespun.model.gathering import gathered
from homespun.model.naming import Names, Part
from homespun.model.sources import StreamedWeight
from homespun.model.spec import LINEARS, Spec
from homespun.ops.layers import Head, Linear, Norm, TokenTable, frozen
from homespun.ops.reference import Ops

# Masks and frequencies that older versions of Transformers saved. They follow from the config.
_BUFFERS = re.compile(r"\.(attn|attention)\.(masked_)?bias$|\.inv_freq$|\.embed_positions(\.weights)?$")


def build_decoder(reader: "Reader", ops: Ops) -> Decoder:
    spec, names = reader.spec, reader.names
    decoder = Decoder(spec, ops)
    decoder.embedding = table = reader.token_table(names.in_root(names.embedding))
    if spec.positions == "learned":
        rows = spec.position_offset + spec.context_length
        decoder.position_embedding = frozen(reader.read(f"{names.in_root(names.positions)}.weight", rows, spec.width))
    norms: dict[str, Norm] = {}
    for owner, name, module, width in _norms(decoder, spec, names):
        setattr(owner, name, norms.setdefault(module, reader.norm(module, width)))
    for index, layer in enumerate(decoder.layers):
        for name in LINEARS:
            setattr(layer, name, reader.linear(index, name))

    head = next((name for name in (names.head, "lm_head") if f"{name}.weight" in reader.unread), None)
    if head or not spec.tied_head:
        stored = reader.token_table(head or names.head)
        table = table if spec.tied_head and torch.equal(stored.matrix, table.matrix) else stored
    bias = reader.read(f"{names.head}.bias", spec.vocabulary) if "head" in spec.biased else None
    decoder.head = build_head(table, spec.vocabulary, bias)
    reader.finish()
    return decoder.eval()


def build_head(table: TokenTable, vocabulary: int, bias: Tensor | None) -> Head:
    matrix, spare = table.matrix, -vocabulary % Head.ROW_MULTIPLE
    if len(matrix) < vocabulary + spare:
        matrix.data = F.pad(matrix, (0, 0, 0, spare))
    weight = StreamedWeight((len(matrix), matrix.shape[1]), lambda: table.matrix.data)
    return Head(table, vocabulary, weight, None if bias is None else F.pad(bias[:vocabulary], (0, spare)))


def stored_tensors(decoder: Decoder, names: Names) -> Iterator[tuple[str, Tensor]]:
    """The way back, for all but the linear layers' matrices."""
    spec, head = decoder.spec, decoder.head
    yield f"{names.in_root(names.embedding)}.weight", gathered(decoder.embedding.matrix)[: head.vocabulary]
    if head.table is not decoder.embedding:
        yield f"{names.head}.weight", gathered(head.table.matrix)[: head.vocabulary]
    if head.bias is not None:
        yield f"{names.head}.bias", head.bias[: head.vocabulary]
    if spec.positions == "learned":
        yield f"{names.in_root(names.positions)}.weight", decoder.position_embedding
    for module, norm in {
        module: getattr(owner, name) for owner, name, module, _ in _norms(decoder, spec, names)
    }.items():
        yield f"{module}.weight", norm.weight - spec.norm_offset
        if norm.bias is not None:
            yield f"{module}.bias", norm.bias
    for layer, name, linear in decoder.linears():
        if linear.bias is not None:
            for part in names.parts(spec, layer, name):
                yield f"{part.module}.bias", part.to_theirs(linear.bias[part.start : part.stop])


def _norms(decoder: Decoder, spec: Spec, names: Names) -> Iterator[tuple[torch.nn.Module, str, str, int]]:
    """Each norm's owner, our name for it, the checkpoint's, and its width."""
    if spec.embedding_norm:
        yield decoder, "embedding_norm", names.in_root(names.embedding_norm), spec.width
    for index, layer in enumerate(decoder.layers):
        for name, width in spec.norm_widths(index).items():
            yield layer, name, names.in_layer(index, names.norms[name]), width
    yield decoder, "final_norm", names.in_root(names.final_norm), spec.width


class Reader:
    """Reads tensors by name, and sees to it that checkpoint and config account for one another."""

    maps_tables = False

    def __init__(self, family: Family, folder: Path, scheme: Scheme | None, maps_tables: bool = False) -> None:
        """With `maps_tables`, a token's row is read only when it is looked at."""
        self.spec, self.names, self.folder, self.maps_tables = family.spec(), family.names(), folder, maps_tables
        self.checkpoint = WidenedCheckpoint(folder, scheme, self.spec.width, self.names.transposed)
        self.grid = self.checkpoint.scheme.grid if self.checkpoint.scheme else None
        self.unread = {name for name in self.checkpoint.shapes if not _BUFFERS.search(name)} - self.checkpoint.spare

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

    def token_table(self, module: str) -> TokenTable:
        wanted = f"{module}.weight", self.spec.vocabulary, self.spec.width
        matrix = self.checkpoint.read(self.claim(*wanted), mapped=True) if self.maps_tables else self.read(*wanted)
        return TokenTable(frozen(matrix))

    def norm(self, module: str, width: int) -> Norm:
        spec, weight = self.spec, self.read(f"{module}.weight", width)
        bias = self.read(f"{module}.bias", width) if spec.centred_norm else None
        return Norm(weight.float() + spec.norm_offset, bias, spec.norm_eps, spec.centred_norm)

    def linear(self, layer: int, name: str) -> Linear:
        parts, bias = self.names.parts(self.spec, layer, name), None
        weight = self.matrix(parts, self.spec.input_width(layer, name))
        if name in self.spec.biased:
            bias = torch.cat([part.to_ours(self.read(f"{part.module}.bias", part.stop - part.start)) for part in parts])
        return Linear(weight, bias)

    def matrix(self, parts: list[Part], inputs: int) -> StreamedWeight:
        checkpoint, transposed = self.checkpoint, self.names.transposed
        stored = {
            self.claim(f"{part.module}.weight", *(part.stop - part.start, inputs)[:: -1 if transposed else 1]): part
            for part in parts
        }

        def theirs(name: str, mapped: bool = False) -> Tensor:
            return checkpoint.read(name, mapped).T if transposed else checkpoint.read(name, mapped)

        def read(place: torch.device | None = None) -> Tensor:
            ours = [part.to_ours(theirs(name, mapped=bool(place)).to(place)) for name, part in stored.items()]
            return torch.cat(ours) if len(ours) > 1 else ours[0]

        def read_part(outputs: Tensor, columns: slice) -> Tensor:
            pieces = []
            for name, part in stored.items():
                own = outputs[(part.start <= outputs) & (outputs < part.stop)] - part.start
                pieces.append(theirs(name, mapped=True)[own if part.order is None else part.order[own], columns])
            return torch.cat(pieces)

        def coded() -> Coded | None:
            return Coded.joined([checkpoint.read_coded(name).reordered(part.order) for name, part in stored.items()])

        is_coded = all(map(checkpoint.is_coded, stored))
        return StreamedWeight((parts[-1].stop, inputs), read, coded if is_coded else None, read_part, read)

    def finish(self) -> None:
        if self.unread:
            examples = ", ".join(sorted(self.unread)[:3])
            raise ModelError(
                f"{self.folder} holds {len(self.unread)} tensor(s) that its {self.spec.family} config has no place "
                f"for, such as {examples}. The config and the weights may be from different models."
            )
