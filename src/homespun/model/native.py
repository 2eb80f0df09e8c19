"""A model of one of the families, run by our own decoder."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from homespun.formats.checkpoint import write_checkpoint
from homespun.formats.files import write_json
from homespun.formats.landmarks import Landmarks
from homespun.model.batch import Batch
from homespun.model.block_cache import Keeping, LandmarkCache
from homespun.model.build import Reader, build_decoder, build_head, stored_tensors
from homespun.model.cache import KeyValueCache
from homespun.model.interleaving import with_landmarks
from homespun.model.network import UNLIMITED, Network, Site, with_mean_rows
from homespun.model.weights import Weights
from homespun.ops.cpu.processor import NATIVE_FP16
from homespun.ops.landmarks import Retrieval
from homespun.ops.layers import LowRank, TokenTable, frozen
from homespun.ops.reference import Ops

NEVER = -1e4  # a logit


class NativeNetwork(Network):
    def __init__(self, reader: Reader, config: dict[str, Any], ops: Ops) -> None:
        super().__init__()
        self.config, self.names = config, reader.names
        self.decoder = build_decoder(reader, ops)
        self.weights = Weights(self.decoder, reader.grid)
        self.masters = nn.ParameterDict()  # the matrices in fp32, once they are trained
        spec = self.decoder.spec
        self.vocabulary, self.context_length = spec.vocabulary, spec.context_length
        self.embedding_scale, self.transposed = spec.embedding_scale, self.names.transposed
        self.table_names = self.names.in_root(self.names.embedding), "lm_head"

    @property
    def tables(self) -> tuple[TokenTable, TokenTable]:
        return self.decoder.embedding, self.decoder.head.table

    def sites(self) -> list[Site]:
        spec, sources = self.decoder.spec, self.weights.sources
        return [
            Site(
                linear,
                linear.weight.shape[1],
                self.names.parts(spec, layer, name),
                sources[f"{layer}.{name}"].read,
            )
            for layer, name, linear in self.decoder.linears()
        ]

    def forward(self, batch: Batch, cache: KeyValueCache | None = None) -> tuple[Tensor, KeyValueCache | None]:
        batch = self.laid_out(batch, cached=cache is not None)
        x = self.embed(batch.ids)
        logits = cache.logits(x, batch, self.guest) if cache else self.decoder.logits(self.decoder(x, batch)[0])
        if self.landmarks and cache:
            logits[:, self.landmarks.token] = NEVER
        return logits, cache

    def laid_out(self, batch: Batch, cached: bool = False) -> Batch:
        """As the decoder gets it."""
        return with_landmarks(batch, self.landmarks, cached) if self.landmarks else batch

    def use_landmarks(self, landmarks: Landmarks, retrieval: Retrieval, keeping: Keeping) -> None:
        self.landmarks, self._reading = landmarks, (retrieval, keeping)
        self.context_length, self.reuses_slots = UNLIMITED, retrieval.choice != "per-head"

    def loss(self, batch: Batch, recompute: float = 0) -> Tensor:
        batch = self.laid_out(batch)
        assert batch.targets is not None
        hidden, _ = self.decoder(self.embed(batch.ids), batch, recompute=recompute)
        return self.decoder.ops.score(hidden, self.decoder.head, batch.targets)

    def new_cache(self) -> KeyValueCache:
        coarse = self.weights.arithmetic and self.weights.arithmetic.precision == "int8"  # far more so than fp16
        dtype = torch.float16 if coarse and NATIVE_FP16 else torch.float32
        return (
            LandmarkCache(self.decoder, dtype, *self._reading) if self.landmarks else KeyValueCache(self.decoder, dtype)
        )

    def grow(self, vocabulary: int) -> None:
        bias = self.decoder.head.bias
        for table in set(self.tables):
            table.matrix.data = with_mean_rows(table.matrix, self.vocabulary, vocabulary)
        grown = None if bias is None else with_mean_rows(bias, self.vocabulary, vocabulary)
        self.vocabulary = vocabulary
        self._replace_head(self.tables[1], grown)

    def untie(self) -> None:
        self._replace_head(TokenTable(frozen(self.tables[1].matrix.clone())), self.decoder.head.bias)

    def _replace_head(self, table: TokenTable, bias: Tensor | None) -> None:
        self.decoder.head = build_head(table, self.vocabulary, bias)
        self.weights.adopt("head", self.decoder.head)
        if self.weights.arithmetic:
            self.weights.convert("head", backward=False)

    def merge(self) -> None:
        def merged(read: Callable[[], Tensor], lora: LowRank) -> Tensor:
            return lora.add_to(read())

        for layer, name, linear in self.decoder.linears():
            if linear.lora:
                source = self.weights.sources[f"{layer}.{name}"]
                source.redirect(partial(merged, source.read, linear.lora))
                linear.lora, self.weights.grid = None, None
        for table in self.tables:
            table.merge()
        if self.weights.arithmetic:
            self.weights.use(self.weights.arithmetic, backward=False)

    def unfreeze(self) -> None:
        for name, source in self.weights.sources.items():
            matrix = self.tables[1].matrix if name == "head" else nn.Parameter(source.read().float().contiguous())
            self.masters[name.replace(".", "_")] = matrix
            self.weights.holders[name].weight = source
            source.redirect(matrix.detach)
            source.master, self.weights.grid = partial(self.masters.get, name.replace(".", "_")), None
        self.float().requires_grad_()

    def refresh(self) -> None:
        self.weights.refresh()

    def save(self, folder: Path, dtype: torch.dtype) -> None:
        self.save_with(folder, dtype, ((name, tensor.to(dtype)) for name, tensor in self._matrices()))

    def save_with(self, folder: Path, dtype: torch.dtype, matrices: Iterable[tuple[str, Tensor]], **more: Any) -> None:
        """`matrices` stand for those of the linear layers, and `more` goes into the config."""
        rest = ((name, tensor.detach().to(dtype)) for name, tensor in stored_tensors(self.decoder, self.names))
        write_checkpoint(folder, itertools.chain(rest, matrices))
        outdated = ("torch_dtype", "auto_map", "quantization_config")
        config = {key: value for key, value in self.config.items() if key not in outdated}
        tied, type_name = self.tables[0] is self.tables[1], str(dtype).removeprefix("torch.")
        changes = {"vocab_size": self.vocabulary, "tie_word_embeddings": tied, "dtype": type_name}
        write_json(folder / "config.json", config | changes | more)

    def _matrices(self) -> Iterator[tuple[str, Tensor]]:
        for site in self.sites():
            whole = site.read().detach()
            for part in site.parts:
                rows = part.to_theirs(whole[part.start : part.stop])
                yield f"{part.module}.weight", rows.T if self.transposed else rows
