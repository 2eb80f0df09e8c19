"""A model of one of the families, run by our own decoder."""

import itertools
import re
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from homespun.formats.checkpoint import write_checkpoint
from homespun.formats.files import write_json
from homespun.formats.landmarks import Landmarks
from homespun.machine import free_memory
from homespun.model.batch import Batch
from homespun.model.block_cache import Keeping, LandmarkCache
from homespun.model.build import Reader, build_decoder, build_head, stored_tensors
from homespun.model.cache import DecoderCache, KeyValueCache
from homespun.model.decoder import Decoder
from homespun.model.device_cache import DeviceCache
from homespun.model.devices import Device, Triton
from homespun.model.gathering import gathered
from homespun.model.interleaving import with_landmarks
from homespun.model.network import UNLIMITED, Network, Site, with_mean_rows
from homespun.model.weights import Weights
from homespun.ops.cpu.processor import NATIVE_FP16
from homespun.ops.landmarks import Retrieval
from homespun.ops.layers import FLOAT_TYPES, LowRank, TokenTable, frozen

NEVER = -1e4  # a logit
OUTDATED = ("torch_dtype", "auto_map", "quantization_config")  # keys of a config, once its weights are written anew
Named = Iterable[tuple[str, Tensor]]
_MASTER = re.compile(r"decoder\.layers\.(\d+)\.(\w+)\.weight\.master")


class NativeNetwork(Network):
    def __init__(self, reader: Reader, config: dict[str, Any], device: Device) -> None:
        super().__init__(device)
        self.config, self.names = config, reader.names
        self.decoder = build_decoder(reader, device.ops).to(device.place)
        self.weights = Weights(self.decoder, reader.grid, device)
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

    def forward(self, batch: Batch, cache: DecoderCache | None = None) -> tuple[Tensor, DecoderCache | None]:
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
        return self.decoder.ops.score(hidden, self.decoder.head, batch.targets.to(hidden.device))

    def new_cache(self) -> DecoderCache:
        if self.landmarks:
            return LandmarkCache(self.decoder, _host_type(self.weights), *self._reading)
        return plain_cache(self.decoder, self.weights)

    def free_memory(self) -> int:
        return free_memory(self.budget if self.device.is_host else None) if self.landmarks else super().free_memory()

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
            source.master = matrix = (
                self.tables[1].matrix if name == "head" else self.device.floats(source.read(), "fp32").matrix
            )
            self.weights.holders[name].weight, self.weights.grid = source, None
            source.redirect(matrix.detach)
        self.float().requires_grad_()

    def trainable(self) -> dict[str, nn.Parameter]:
        """By the names that checkpoints have for them."""
        return {_MASTER.sub(r"masters.\1_\2", name): parameter for name, parameter in super().trainable().items()}

    def refresh(self) -> None:
        self.weights.refresh()

    def save(self, folder: Path, dtype: torch.dtype) -> None:
        self.save_with(folder, dtype, None)

    def save_with(self, folder: Path, dtype: torch.dtype, matrices: Named | None, **more: Any) -> None:
        """`more` goes into the config."""
        write_checkpoint(folder, self.stored(dtype, matrices))
        config = {key: value for key, value in self.config.items() if key not in OUTDATED}
        tied, type_name = self.tables[0] is self.tables[1], str(dtype).removeprefix("torch.")
        changes = {"vocab_size": self.vocabulary, "tie_word_embeddings": tied, "dtype": type_name}
        write_json(folder / "config.json", config | changes | more)

    def stored(self, dtype: torch.dtype, matrices: Named | None = None) -> Named:
        """As a checkpoint has them. `matrices` stand for those of the linear layers."""
        rest = ((name, tensor.detach().to(dtype)) for name, tensor in stored_tensors(self.decoder, self.names))
        return itertools.chain(rest, matrices or ((name, tensor.to(dtype)) for name, tensor in self._matrices()))

    def _matrices(self) -> Named:
        for site in self.sites():
            whole = gathered(site.read())
            for part in site.parts:
                rows = part.to_theirs(whole[part.start : part.stop])
                yield f"{part.module}.weight", rows.T if self.transposed else rows


def plain_cache(decoder: Decoder, weights: Weights) -> DecoderCache:
    if (device := weights.device).is_host:
        return KeyValueCache(decoder, _host_type(weights))
    precision = weights.arithmetic.precision if weights.arithmetic else "fp32"
    has_kernel = isinstance(device, Triton) and all(shape.head_size <= 256 for shape in decoder.spec.attention)
    replays = has_kernel and bool(weights.arithmetic) and not weights.shelf.layers
    return DeviceCache(decoder, FLOAT_TYPES.get(precision, torch.bfloat16), device, replays)


def _host_type(weights: Weights) -> torch.dtype:
    """Of a cache in main memory. fp16 does where the products are coarser than that."""
    precision = weights.arithmetic.precision if weights.arithmetic else "fp32"
    is_coarse = precision == "int8" or (precision != "fp32" and not weights.device.is_host)
    return torch.float16 if is_coarse and NATIVE_FP16 else torch.float32
