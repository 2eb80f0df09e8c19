"""Puts an adapter on a network, reads it back, and sets it aside for a while."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from homespun.errors import ModelError
from homespun.formats.adapter import Adapter
from homespun.methods.lora import attach_lora, extract_lora
from homespun.methods.tokens import attach_rows, extract_rows
from homespun.model.network import Network
from homespun.ops.layers import LowRank


def attach(network: Network, adapter: Adapter) -> None:
    unplaced = dict(adapter.lora)
    attach_rows(network, adapter, unplaced)
    attach_lora(network, adapter, unplaced)
    if (rows := adapter.soft_prompt) is not None:
        if rows.shape[1] != (width := network.tables[0].matrix.shape[1]):
            raise ModelError(f"{adapter.origin} is for another model: its rows are {rows.shape[1]} wide, not {width}.")
        network.soft_prompt = nn.Parameter(
            rows.to(network.device.place) * (network.embedding_scale if adapter.unscaled else 1)
        )


def extract(network: Network) -> Adapter:
    adapter = Adapter(transposed=network.transposed)
    extract_lora(network, adapter)
    extract_rows(network, adapter)
    if network.soft_prompt is not None:
        adapter.soft_prompt = network.soft_prompt.detach().cpu()
    return adapter


@dataclass(frozen=True, eq=False)
class Outfit:
    """An adapter as a network wears it. Several can take turns on one network."""

    loras: dict[Any, LowRank | None]  # by the holder of each site
    soft_prompt: nn.Parameter | None
    rows: list[tuple[Tensor, nn.Parameter | None]]  # of each table, which are changed and by how much

    @classmethod
    def of(cls, network: Network, holders: Iterable[Any] = ()) -> "Outfit":
        loras = {holder: holder.lora for holder in holders or (site.holder for site in network.sites())}
        return cls(loras, network.soft_prompt, [(table.changed, table.change) for table in network.tables])

    @classmethod
    def bare(cls, network: Network) -> "Outfit":
        return cls(
            {site.holder: None for site in network.sites()}, None, [(torch.empty(0, dtype=torch.long), None)] * 2
        )

    def put_on(self, network: Network) -> None:
        for holder, lora in self.loras.items():
            if holder.lora is not lora:
                holder.lora = lora
        network.soft_prompt = self.soft_prompt
        for table, rows in zip(network.tables, self.rows, strict=True):
            table.changed, table.change = rows


def is_adapted(network: Network) -> bool:
    worn = Outfit.of(network)
    return any(part is not None for part in [worn.soft_prompt, *worn.loras.values(), *(rows[1] for rows in worn.rows)])


@contextmanager
def wearing(network: Network, outfit: Outfit) -> Iterator[None]:
    before, guest = Outfit.of(network, outfit.loras), network.guest
    try:
        outfit.put_on(network)
        network.guest = outfit
        yield
    finally:
        before.put_on(network)
        network.guest = guest


@contextmanager
def without_adapter(network: Network) -> Iterator[None]:
    landmarks, network.landmarks = network.landmarks, network.base_landmarks
    try:
        with wearing(network, Outfit.bare(network)):
            yield
    finally:
        network.landmarks = landmarks
