"""Writes a merged model as a GGUF file, and puts what that holds back into the model."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from homespun.callbacks import Callbacks
from homespun.errors import RunError, SettingsError
from homespun.exporting.gguf_vocabulary import Vocabulary, chat_template
from homespun.exporting.gguf_weights import architecture_of, describe, pieces_of, small_tensors
from homespun.extras import import_extra
from homespun.loading.blueprint import Blueprint
from homespun.loading.model import Model
from homespun.model.native import NativeNetwork
from homespun.settings import GgufType

ROWS_AT_ONCE = 1024
_TABLES = ("token_embd.weight", "output.weight")


def require_writable(blueprint: Blueprint) -> None:
    import_extra("gguf", "gguf")
    if not blueprint.family:
        raise SettingsError(f"--to gguf needs our own decoder. {blueprint.why_foreign}")
    architecture_of(blueprint.family.spec())
    Vocabulary.of(blueprint.prompting.tokenizer)


def write_gguf(model: Model, path: Path, name: str, kind: GgufType, callbacks: Callbacks) -> None:
    gguf, network = import_extra("gguf", "gguf"), model.module
    assert isinstance(network, NativeNetwork)
    writer = gguf.GGUFWriter(path, architecture_of(network.decoder.spec), use_temp_file=True)
    writer.add_name(name)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{kind.upper()}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    describe(network.decoder.spec, writer)
    Vocabulary.of(model.tokenizer).describe(writer, network.vocabulary, model.stop_tokens)
    if template := chat_template(model.prompting):
        writer.add_chat_template(template)
    for title, tensor in small_tensors(network.decoder):
        writer.add_tensor(title, tensor.detach().float().numpy())
    done = 0
    for done, (title, matrix) in enumerate(_matrices(network), 1):
        # The token tables suffer most from 4 bits, and a block of the quantised types is 32 wide.
        own = "f16" if matrix.shape[1] % 32 else "q8_0" if kind == "q4_0" and title in _TABLES else kind
        if not matrix.abs().max() < torch.finfo(torch.float16).max:
            raise RunError(f"{title} has weights that are too large for {own}.")
        stored = gguf.GGMLQuantizationType[own.upper()]
        blocks = [gguf.quants.quantize(rows.float().numpy(), stored) for rows in matrix.split(ROWS_AT_ONCE)]
        writer.add_tensor(title, np.concatenate(blocks), raw_dtype=stored)
        callbacks.on_progress("Writing", done, None)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    callbacks.on_progress("Writing", done, done)


@contextmanager
def read_back(model: Model, path: Path) -> Iterator[None]:
    """Meanwhile the model's matrices are those of the file. Afterwards it is of no more use."""
    gguf, network = import_extra("gguf", "gguf"), model.module
    assert isinstance(network, NativeNetwork)
    stored: dict[str, Any] = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}

    def read(name: str) -> Tensor:
        return torch.tensor(gguf.quants.dequantize(stored[name].data, stored[name].tensor_type))

    def joined(layer: int, linear: str) -> Tensor:
        pieces = pieces_of(network.decoder.spec, layer, linear)
        rows = torch.cat([read(f"{piece.name}.weight") / piece.gains[:, None] for piece in pieces])
        return rows[torch.cat([piece.rows for piece in pieces]).argsort()]

    for layer, linear, _ in network.decoder.linears():
        network.weights.sources[f"{layer}.{linear}"].redirect(partial(joined, layer, linear))
    for table, name in zip(dict.fromkeys(network.tables), _TABLES, strict=False):
        table.matrix.data = torch.cat([read(name), table.matrix[network.vocabulary :]])
    yield
    stored.clear()  # Windows renames no file that is mapped


def _matrices(network: NativeNetwork) -> Iterator[tuple[str, Tensor]]:
    embedding, head = (table.matrix.detach()[: network.vocabulary] for table in network.tables)
    yield _TABLES[0], embedding
    if network.tables[0] is not network.tables[1] or network.decoder.spec.family == "gpt_neox":
        yield _TABLES[1], head
    for layer, linear, _ in network.decoder.linears():
        whole = network.weights.sources[f"{layer}.{linear}"].read()
        for piece in pieces_of(network.decoder.spec, layer, linear):
            yield f"{piece.name}.weight", whole[piece.rows] * piece.gains[:, None]
