"""Times training on a miniature of the model, with made-up weights: a few layers, and as large a share of the head."""

import math
import time
from dataclasses import replace

import torch
from torch import Tensor

from homespun.callbacks import QUIET
from homespun.data.examples import Examples
from homespun.data.packing import micro_batches
from homespun.data.samples import Example
from homespun.loading.blueprint import Blueprint
from homespun.loading.precision import arithmetic_for, use
from homespun.methods.adapting import attach
from homespun.methods.lora import new_lora
from homespun.model.batch import Batch
from homespun.model.build import Reader
from homespun.model.devices import find_device
from homespun.model.naming import Names, Part
from homespun.model.native import NativeNetwork
from homespun.model.sources import StreamedWeight
from homespun.model.spec import Spec
from homespun.settings import TrainSettings
from homespun.training.memory import Fit
from homespun.training.optimizers import OPTIMIZERS
from homespun.training.schedule import examples_for

ENTRIES = 12_000_000  # in the miniature, at least, so that it does not fit in the processor's cache
SECONDS = 2.0
REDOING = 0.35  # what recomputing a layer adds to its time


class _MadeUp(Reader):
    def __init__(self, spec: Spec, names: Names) -> None:
        self.spec, self.names, self.unread, self.grid = spec, names, set(), None

    def read(self, name: str, *shape: int) -> Tensor:
        return torch.randn(shape, generator=torch.Generator().manual_seed(0)) / math.sqrt(shape[-1])

    def matrix(self, parts: list[Part], inputs: int) -> StreamedWeight:
        rows, outputs = self.read("", 64, inputs).bfloat16(), parts[-1].stop
        return StreamedWeight((outputs, inputs), lambda: rows[torch.arange(outputs) % len(rows)])


def rehearse(
    blueprint: Blueprint, examples: Examples, soft_length: int, settings: TrainSettings, precision: str, fit: Fit
) -> tuple[float, float]:
    """Seconds for each token of the examples, and for each update."""
    network, scale = _miniature(blueprint, settings)
    optimizer = OPTIMIZERS[settings.optimizer](network.trainable(), settings)

    def shrunk(example: Example) -> Example:
        return Example(example.ids % network.vocabulary, example.trained)

    first = shrunk(examples[0])
    use(
        network,
        arithmetic_for(network, precision, [Example.of_text(first.ids[:32].tolist())], True, QUIET),
        True,
        QUIET,
    )

    def timed(batch: Batch) -> float:
        started = time.perf_counter()
        _pass(network, batch)
        share = fit.room.share_to_recompute(len(batch.ids)) if settings.recompute is None else settings.recompute
        return (time.perf_counter() - started) * (1 + REDOING * share)

    seconds, tokens, updates, step = 0.0, 0.0, [], 0
    while seconds < SECONDS:
        chosen = examples_for(step, examples, settings)
        batches = micro_batches([shrunk(example).after_soft_prompt(soft_length) for example in chosen], fit.micro_batch)
        if not step:
            _pass(network, batches[0])  # kernels and buffers are made on first use
        for batch in batches:
            if seconds < 2 * SECONDS:
                seconds += timed(batch)
                tokens += chosen.lengths.sum() * len(batch.ids) / sum(len(one.ids) for one in batches)
        started, step = time.perf_counter(), step + 1
        if gradients := optimizer.cleared_gradients():
            torch.nn.utils.get_total_norm(gradients)
            optimizer.update(step, 0.0)
        network.refresh()
        network.device.synchronize()
        updates.append(time.perf_counter() - started)
    return scale * seconds / tokens, scale * min(updates)


def _miniature(blueprint: Blueprint, settings: TrainSettings) -> tuple[NativeNetwork, float]:
    """And how many times as large the model is."""
    assert blueprint.family
    footprint = blueprint.footprint(find_device(settings.device), backward=True)
    spec = footprint.spec
    layers = min(spec.layers, math.ceil(spec.layers * ENTRIES / footprint.entries))
    vocabulary = max(16, spec.vocabulary * layers // spec.layers)
    small = replace(spec, attention=spec.attention[:layers], rotary=spec.rotary[:layers], vocabulary=vocabulary)
    network = NativeNetwork(_MadeUp(small, blueprint.family.names()), {}, footprint.device)
    if settings.method == "full":
        network.unfreeze()
    elif footprint.grid:
        network.weights.round_to_nf4()
    if settings.method == "lora":
        attach(network, replace(new_lora(network, ["all-linear"], settings.rank, 1, 0), dropout=settings.dropout))
    return network.train(), spec.layers / layers


def _pass(network: NativeNetwork, batch: Batch) -> None:
    """Without the savings in the first and the last layer, which would count many times over."""
    decoder = network.decoder
    assert batch.targets is not None
    x, rotations = decoder.enter(network.embed(batch.ids.clamp(min=0)).requires_grad_(), batch.layout.positions)
    x, _ = decoder.run_layers(x, decoder.ops, batch.layout, rotations, None)
    decoder.ops.score(x[batch.scored], decoder.head, batch.targets.to(x.device)).backward()
    network.device.synchronize()
