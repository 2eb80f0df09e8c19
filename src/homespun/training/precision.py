"""`--precision auto`: the fastest arithmetic whose gradient agrees with fp32's on the user's own data."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from homespun.callbacks import Callbacks, track
from homespun.data.examples import Examples
from homespun.data.packing import micro_batches
from homespun.data.samples import Example
from homespun.loading.precision import SMALLEST_MODEL, arithmetic_for
from homespun.model.batch import Batch
from homespun.model.native import NativeNetwork
from homespun.model.network import Network
from homespun.model.weights import Arithmetic
from homespun.ops.cpu import memory
from homespun.training.memory import Fitting
from homespun.training.optimizers import Optimizer
from homespun.training.state import Progress

ACCEPTED = 0.992  # the least cosine on a sample; there is a margin, since other batches must still reach 0.99
AIMED_AT = 0.994  # when matrices are moved to fp32
# A model that starts below the first cosine magnifies small errors now and then, and needs a wider margin.
FRAGILE, AIMED_AT_IF_FRAGILE = 0.95, 0.999
CHECK_TOKENS, MORE_TOKENS, CALIBRATION_TOKENS, CROP = 256, 768, 384, 128
MOST_COMPARED = 10_000_000  # of the trained weights
CONVERTING_PAYS = 1500  # tokens in a step, from which it pays to convert trained weights after each
CHECK_EVERY = 150_000  # tokens on a CPU; a GPU trains on a hundred times as many while it checks
RETRIES = 3


class _Check(NamedTuple):
    batches: list[Batch]
    gradient: Tensor  # in fp32


def candidates(fitting: Fitting, examples: Examples) -> list[str]:
    """The precisions to try, the fastest first. The last is taken unchecked."""
    settings, footprint = fitting.settings, fitting.footprint
    if settings.precision != "auto":
        return [settings.precision]
    if settings.fsdp:
        return [footprint.device.half]
    converts_too_often = footprint.mastered and settings.batch_size * examples.lengths.mean() < CONVERTING_PAYS
    if (converts_too_often and footprint.device.is_host) or footprint.entries < SMALLEST_MODEL:
        return ["fp32"]
    return [*footprint.device.precisions(bool(footprint.grid)), "fp32"]


class AutoPrecision:
    def __init__(
        self, network: NativeNetwork, examples: Examples, fitting: Fitting, optimizer: Optimizer, callbacks: Callbacks
    ) -> None:
        self.network, self.weights, self.optimizer = network, network.weights, optimizer
        self.examples, self.fitting, self.seed, self.callbacks = examples, fitting, fitting.settings.seed, callbacks

    def choose(self, step: int) -> float | None:
        """Puts the weights in their arithmetic. Returns the gradient's cosine against fp32, unless it is fp32."""
        for precision in candidates(self.fitting, self.examples)[:-1]:
            crops = sample_crops(self.examples, self.network.soft_length, [self.seed, step])
            arithmetic = self._calibrated(precision, crops)
            check = self._new_check(crops)  # before the weights take up memory
            self._use(arithmetic)
            if cosine := self._settle(check, crops):
                return cosine
        self._use(Arithmetic("fp32"))
        return None

    @property
    def falls_short(self) -> bool:
        """Of the fastest arithmetic that there is."""
        chosen, fastest = self.weights.arithmetic, candidates(self.fitting, self.examples)[0]
        return not chosen or chosen.precision != fastest or bool(chosen.kept_in_fp32 - self.weights.unfit_for_int8)

    def is_due(self, progress: Progress) -> bool:
        """New landmarks make the first gradients rough, so a run that has them may move back up."""
        since = (progress.tokens - progress.checked_at) / (1 if self.network.device.is_host else 100)
        if progress.retries:
            return since >= CHECK_EVERY / 3
        return bool(progress.gradient_cosine) and since >= CHECK_EVERY

    def check(self, progress: Progress) -> None:
        if progress.retries:
            progress.gradient_cosine = self.choose(progress.step)
            progress.retries = (progress.retries - 1) * self.falls_short
            self.callbacks.on_message(describe(self.network, self.weights.arithmetic, progress.gradient_cosine))
        else:
            progress.gradient_cosine = self._check_again(progress.step)
        progress.checked_at = progress.tokens

    def _check_again(self, step: int) -> float | None:
        """Training moves the activations, so a failure is first answered with a new calibration."""
        before, crops = (
            self.weights.arithmetic,
            sample_crops(self.examples, self.network.soft_length, [self.seed, step]),
        )
        assert before
        check = self._new_check(crops)
        if (cosine := self._agreement(check)) >= ACCEPTED:
            return cosine
        fresh = self._calibrated(before.precision, crops)
        self._use(replace(fresh, kept_in_fp32=before.kept_in_fp32))
        if not (settled := self._settle(check, crops)):
            self._use(Arithmetic("fp32"))
        outcome = describe(self.network, self.weights.arithmetic, settled)
        self.callbacks.on_message(f"The gradient's cosine had fallen to {cosine:.4f}. {outcome}")
        return settled

    def _settle(self, first: _Check, crops: Iterator[Example]) -> float | None:
        """Moves the groups of matrices that do most harm for their size to fp32, until the gradient agrees."""
        if (cosine := self._agreement(first)) >= ACCEPTED:
            return cosine
        more = self._new_check(crops, MORE_TOKENS)  # one odd row weighs more in a small sample than in a step
        wider = _Check(first.batches + more.batches, more.gradient.add_(first.gradient))
        if (cosine := self._agreement(wider)) >= ACCEPTED:
            return cosine
        arithmetic, sizes, harm = self.weights.arithmetic, self.weights.sizes, {}
        assert arithmetic
        for group in track(self._groups(), "Finding what needs fp32", self.callbacks):
            with self.weights.exact(sizes.keys() - group):
                harm[group] = (1 - self._agreement(first)) / sum(sizes[name] for name in group)
        kept, aim = arithmetic.kept_in_fp32, AIMED_AT_IF_FRAGILE if cosine < FRAGILE else AIMED_AT
        for group in sorted(harm, key=harm.__getitem__, reverse=True):
            kept |= group
            if sum(sizes[name] for name in kept) > self.network.device.most_in_fp32 * sum(sizes.values()):
                break
            with self.weights.exact(kept):
                agrees = self._agreement(first) >= aim and (cosine := self._agreement(wider)) >= aim
            if agrees:
                self._use(replace(arithmetic, kept_in_fp32=kept))
                return cosine
        return None

    def _groups(self) -> list[frozenset[str]]:
        """The head, the first two layers, whose errors travel furthest, and each kind of matrix in each third."""
        layers, groups = self.network.decoder.spec.layers, defaultdict(set, {("head", 0): {"head"}})
        for layer, name, _ in self.network.decoder.linears():
            groups[("all", layer) if layer < 2 else (name, 3 * layer // layers)].add(f"{layer}.{name}")
        return [frozenset(group) for group in groups.values()]

    def _calibrated(self, precision: str, crops: Iterator[Example]) -> Arithmetic:
        return arithmetic_for(self.network, precision, take(crops, CALIBRATION_TOKENS), True, self.callbacks)

    def _use(self, arithmetic: Arithmetic) -> None:
        self.weights.use(arithmetic, True, self.callbacks)

    def _new_check(self, crops: Iterator[Example], tokens: int = CHECK_TOKENS) -> _Check:
        """In few passes, since each reads the checkpoint twice."""
        batches = micro_batches(take(crops, tokens), CHECK_TOKENS + CROP, for_each_shared=2)
        memory.release()
        with self.weights.exact():
            gradient = self._gradient(batches)
        memory.release()
        return _Check(batches, gradient)

    def _agreement(self, check: _Check) -> float:
        return _cosine(self._gradient(check.batches), check.gradient)

    def _gradient(self, batches: list[Batch]) -> Tensor:
        """Several copies of a large gradient would not fit, so it is sampled. An odd stride meets every kind."""
        trained = self.network.trainable()
        parameters = [trained[name] for name in trained if name.startswith("masters.")] or list(trained.values())
        parameters = parameters[:: sum(map(torch.numel, parameters)) // MOST_COMPARED | 1]
        room = self.fitting.fit(self.weights.arithmetic or Arithmetic("int8")).room
        self.optimizer.cleared_gradients()
        for batch in track(batches, "Checking precision", self.callbacks):
            self.network.loss(batch, room.share_to_recompute(2 * len(batch.ids))).backward()  # fp32 keeps more
        return torch.cat([cast(Tensor, parameter.grad).flatten() for parameter in parameters]).cpu()


def sample_crops(examples: Examples, soft_length: int, seed: Sequence[int]) -> Iterator[Example]:
    """Short pieces of random examples, without end. Each keeps its opening and some of its targets."""
    random = np.random.default_rng(seed)
    while True:
        example = examples[int(random.integers(len(examples)))]
        stop = min(len(example.ids), max(CROP, example.first_target + CROP // 2))
        kept = np.r_[:stop] if stop <= CROP else np.r_[: CROP // 4, stop - CROP * 3 // 4 : stop]
        yield Example(example.ids[kept], example.trained[kept]).after_soft_prompt(soft_length)


def take(crops: Iterator[Example], tokens: int) -> list[Example]:
    taken = [next(crops)]
    while sum(np.count_nonzero(crop.ids >= 0) for crop in taken) < tokens - CROP // 4:
        taken.append(next(crops))
    return taken


def describe(network: Network, arithmetic: Arithmetic | None, cosine: float | None) -> str:
    assert arithmetic
    matters = arithmetic.precision == "int8" or not network.device.is_host
    text = f"Precision: {arithmetic.precision}" + f" ({network.device.description})" * matters
    if arithmetic.kept_in_fp32 and isinstance(network, NativeNetwork):
        sizes = network.weights.sizes
        share = sum(sizes[name] for name in arithmetic.kept_in_fp32) / sum(sizes.values())
        text += f", with {share:.0%} of the weights in fp32"
    return text + (f"; gradient cosine against fp32 {cosine:.4f}." if cosine else ".")


def _cosine(got: Tensor, wanted: Tensor) -> float:
    pieces = zip(got.split(2**16), wanted.split(2**16), strict=True)  # one long fp32 sum would lose the last digits
    pairs = (torch.stack(pair).double() for pair in pieces)
    products = torch.stack([pair @ pair.T for pair in pairs]).sum(dim=0)
    cosine = (products[0, 1] / products.diagonal().prod().sqrt()).item()
    return 1.0 if not products.any() else cosine if math.isfinite(cosine) else 0.0
