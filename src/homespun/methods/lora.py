"""LoRA, between PEFT's one pair of factors for each module and our one `LowRank` for each linear layer."""

import re
from collections.abc import Sequence

import torch

from homespun.errors import ModelError, SettingsError
from homespun.formats.adapter import Adapter, Factors
from homespun.formats.peft import ending_in
from homespun.model.network import Network
from homespun.ops.layers import LowRank


def new_lora(network: Network, targets: Sequence[str], rank: int, alpha: float, seed: int) -> Adapter:
    """It starts as PEFT's does: no change, from a uniform `down` and a zero `up`."""
    parts = [(part, site.inputs) for site in network.sites() for part in site.parts]
    patterns = {target: ".*" if target == "all-linear" else ending_in([target]) for target in targets}
    for target, pattern in patterns.items():
        if not any(re.fullmatch(pattern, part.module) for part, _ in parts):
            known = dict.fromkeys(part.module.rpartition(".")[2] for part, _ in parts)
            raise SettingsError(f"--targets {target} matches no linear layer. This model has {', '.join(known)}.")
    generator, adapter = torch.Generator().manual_seed(seed), Adapter(scale=alpha / rank)
    for part, inputs in parts:
        if any(re.fullmatch(pattern, part.module) for pattern in patterns.values()):
            down = torch.empty(rank, inputs).uniform_(-(inputs**-0.5), inputs**-0.5, generator=generator)
            adapter.lora[part.module] = Factors(down, torch.zeros(part.stop - part.start, rank))
    return adapter


def attach_lora(network: Network, adapter: Adapter, unplaced: dict[str, Factors]) -> None:
    """Every one of `unplaced` must find its layer, and every layer that the adapter aims at its factors."""
    lacking = []
    for site in network.sites():
        lacking += [
            part.module
            for part in site.parts
            if part.module not in unplaced and adapter.targets and re.fullmatch(adapter.targets, part.module)
        ]
        if not (found := [(part, unplaced.pop(part.module)) for part in site.parts if part.module in unplaced]):
            continue
        up = torch.zeros(site.parts[-1].stop, len(found[0][1].down))
        for part, factors in found:
            given, wanted = [len(factors.up), factors.down.shape[1]], [part.stop - part.start, site.inputs]
            if given != wanted:
                raise ModelError(f"{adapter.origin} is for another model: its {part.module} is {given}, not {wanted}.")
            up[part.start : part.stop] = part.to_ours(factors.up)
        down = torch.stack([factors.down.T for _, factors in found], dim=1)
        spans = tuple((part.start, part.stop) for part, _ in found)
        site.holder.lora = LowRank(down, up, spans, adapter.scale, adapter.dropout).to(network.device.place).eval()
    if unplaced:
        raise ModelError(f"{adapter.origin} is for another model: this one has no linear layer {next(iter(unplaced))}.")
    if lacking:
        raise ModelError(f"{adapter.origin} is incomplete, or for another model: it has no weights for {lacking[0]}.")


def extract_lora(network: Network, adapter: Adapter) -> None:
    for site in network.sites():
        if lora := site.holder.lora:
            adapter.scale, adapter.dropout = lora.scale, lora.dropout
            parts = [part for part in site.parts if (part.start, part.stop) in lora.spans]
            for part, down in zip(parts, lora.down.detach().cpu().unbind(1), strict=True):
                adapter.lora[part.module] = Factors(
                    down.T, part.to_theirs(lora.up.detach()[part.start : part.stop].cpu()).clone()
                )
