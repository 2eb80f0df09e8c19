"""Puts an adapter on a network, reads it back, and sets it aside for a while."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from homespun.errors import ModelError
from homespun.formats.adapter import Adapter
from homespun.methods.lora import attach_lora, extract_lora
from homespun.methods.tokens import attach_rows, extract_rows
from homespun.model.network import Network


def attach(network: Network, adapter: Adapter) -> None:
    unplaced = dict(adapter.lora)
    attach_rows(network, adapter, unplaced)
    attach_lora(network, adapter, unplaced)
    if (rows := adapter.soft_prompt) is not None:
        if rows.shape[1] != (width := network.tables[0].matrix.shape[1]):
            raise ModelError(f"{adapter.origin} is for another model: its rows are {rows.shape[1]} wide, not {width}.")
        network.soft_prompt = nn.Parameter(rows * (network.embedding_scale if adapter.unscaled else 1))


def extract(network: Network) -> Adapter:
    adapter = Adapter(transposed=network.transposed)
    extract_lora(network, adapter)
    extract_rows(network, adapter)
    if network.soft_prompt is not None:
        adapter.soft_prompt = network.soft_prompt.detach()
    return adapter


def is_adapted(network: Network) -> bool:
    return any(getattr(owner, name) is not None for owner, name in _places(network))


@contextmanager
def without_adapter(network: Network) -> Iterator[None]:
    parts = [(owner, name, getattr(owner, name)) for owner, name in _places(network)]
    try:
        for owner, name, _ in parts:
            setattr(owner, name, None)
        yield
    finally:
        for owner, name, part in parts:
            setattr(owner, name, part)


def _places(network: Network) -> list[tuple[Any, str]]:
    loras = [(site.holder, "lora") for site in network.sites()]
    return [(network, "soft_prompt"), *((table, "change") for table in network.tables), *loras]
