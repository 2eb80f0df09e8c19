"""Puts a network into a precision: one that was asked for by name or, for inference, the fastest that is right."""

from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

from homespun.callbacks import Callbacks
from homespun.data.packing import pack
from homespun.data.samples import Example
from homespun.errors import HomespunError, SettingsError
from homespun.formats.quantized import scheme_of
from homespun.loading.blueprint import Blueprint
from homespun.loading.int8_cache import Int8Cache, Verdict
from homespun.model.native import NativeNetwork
from homespun.model.network import Network
from homespun.model.weights import Arithmetic
from homespun.ops.cpu import probe
from homespun.ops.cpu.processor import BYTE_PRODUCT
from homespun.ops.layers import FLOAT_TYPES
from homespun.settings import Precision
from homespun.text.template import ChatTemplate
from homespun.text.tokenizer import Tokenizer

# int8 needs only the rough size of each channel, and any varied text shows that.
_STORY = (
    "The ferry left at 6:40, an hour before sunrise. Mara counted the crates twice (there were 128) and wrote the "
    'number on her hand. "If the wind holds," said the pilot, "we will be in harbour by noon." It did not hold.'
)
_QUESTION = "How do I reverse a list in Python?"
_ANSWER = (
    "Use a slice, or reverse it in place:\n\n```python\nitems = [3, 1, 2]\n"
    "print(items[::-1])\nitems.reverse()\n```\nThe slice makes a copy, so it needs O(n) memory."
)
_FACTS = (
    "Photosynthesis turns light into chemical energy. In 2019, forests absorbed about 7.6 billion tonnes of CO2. "
    "La lumière du matin entrait par la fenêtre. Der Zug kommt um acht Uhr an. 今天天气很好。"
)
_CHECK_TEXT = (
    "Dear Ms Okafor,\n\nThank you for your letter of 3 March. We have looked into the leak above your kitchen, and a "
    "plumber will call on Tuesday between nine and noon. If that does not suit you, please let us know by Friday."
    "\n\nQuestion: A train covers 180 km in 2.5 hours. What is its average speed?\nAnswer: Speed is distance over "
    'time, so it is 180 / 2.5 = 72 km/h. As JSON: {"speed": 72, "unit": "km/h"}'
)
MOST_DIVERGENCE = 0.005  # KL of int8's next-token distribution from fp32's, as a mean over tokens
QUANTISED_LEEWAY = 4  # its own rounding has moved a 4-bit model ten times as far
SMALLEST_MODEL = 5_000_000  # weights; with fewer, the products are not where time goes


def use_for_inference(
    network: Network, blueprint: Blueprint, fingerprint: str, precision: Precision, callbacks: Callbacks
) -> None:
    device = network.device
    may_be_int8 = precision == "int8" or (precision == "auto" and BYTE_PRODUCT != "portable")
    if (
        may_be_int8
        and device.is_host
        and isinstance(network, NativeNetwork)
        and sum(network.weights.sizes.values()) >= SMALLEST_MODEL
        and _use_int8(network, blueprint, fingerprint, precision == "auto", callbacks)
    ):
        return
    sample = _calibration(blueprint.prompting.tokenizer, network) if precision == "int8" else []
    arithmetic = arithmetic_for(network, device.half if precision == "auto" else precision, sample, False, callbacks)
    use(network, arithmetic, False, callbacks)


def mean_divergence(close: Tensor, exact: Tensor) -> float:
    """KL for each token, from log-probabilities."""
    return torch.kl_div(close, exact, log_target=True).sum(dim=1).mean().item()


def _calibration(tokenizer: Tokenizer, network: Network) -> list[Example]:
    """One text is a chat, if the model has a template, since its markers are unlike other tokens."""
    story, chat, facts = (tokenizer.encode(text) for text in (_STORY, f"{_QUESTION}\n\n{_ANSWER}", _FACTS))
    if tokenizer.template:
        with suppress(HomespunError):
            turns = [{"role": "user", "content": _QUESTION}, {"role": "assistant", "content": _ANSWER}]
            chat = tokenizer.encode(ChatTemplate(tokenizer.template, tokenizer).render(turns), opening=False) or chat
    return [Example.of_text(ids[: network.context_length]) for ids in (story, chat, facts)]


def _use_int8(
    network: NativeNetwork, blueprint: Blueprint, fingerprint: str, only_if_close: bool, callbacks: Callbacks
) -> bool:
    def is_refused(divergence: float) -> bool:
        if not only_if_close or divergence <= MOST_DIVERGENCE * (QUANTISED_LEEWAY if network.weights.grid else 1):
            return False
        callbacks.on_message(
            f"int8 strays too far on this model (KL {divergence:.4f}), so it runs in fp32. --precision int8 is faster."
        )
        return True

    tokenizer = blueprint.prompting.tokenizer
    check = Example.of_text(tokenizer.encode(_CHECK_TEXT)[: network.context_length])
    facts = (
        blueprint.config,
        scheme_of(blueprint.config, blueprint.base.folder),
        network.weights.grid,
        network.vocabulary,
        fingerprint,
        check.ids.tolist(),
        tokenizer.template,
    )
    cache = Int8Cache(blueprint.base.folder, *facts, _STORY, _QUESTION, _ANSWER, _FACTS)
    if stored := cache.verdict():
        if not (refused := is_refused(stored.divergence)):
            network.weights.use(stored.arithmetic, False, ready=cache.weight)
        return not refused
    callbacks.on_message("Preparing int8 weights, which are kept for the next time.")
    if only_if_close and not probe.int8_is_right():
        return False
    arithmetic = arithmetic_for(network, "int8", _calibration(tokenizer, network), False, callbacks)
    use(network, arithmetic, False, callbacks)
    refused = is_refused(divergence := _divergence(network, check))
    cache.write(None if refused else network.weights, Verdict(arithmetic, divergence))
    return not refused


def _divergence(network: NativeNetwork, check: Example) -> float:
    ids = check.ids[:-1].tolist()
    with network.weights.exact(), torch.no_grad():
        exact = network.logits(ids) if network.landmarks else network(pack([check]))[0]
    return mean_divergence(network.logits(ids).log_softmax(dim=1), exact.log_softmax(dim=1))


def arithmetic_for(
    network: Network, precision: str, sample: Sequence[Example], backward: bool, callbacks: Callbacks
) -> Arithmetic:
    if precision != "int8":
        return Arithmetic(precision)
    if not isinstance(network, NativeNetwork):
        raise SettingsError("--precision int8 needs our own decoder, and this model runs through Transformers.")
    if problem := network.device.why_no_int8(bool(network.weights.grid)):
        raise SettingsError(f"--precision int8 {problem}. Use --precision {network.device.half}.")
    batch = pack(sample)
    if not network.weights.arithmetic:
        network.weights.hold(Arithmetic(precision, network.weights.unfit_for_int8), backward, callbacks)
    callbacks.on_progress("Calibrating", 0, 1)
    with torch.no_grad(), network.weights.calibrating(network.laid_out(batch)) as calibrations:
        network.loss(batch)
    callbacks.on_progress("Calibrating", 1, 1)
    return Arithmetic(precision, network.weights.unfit_for_int8, calibrations)


def use(network: Network, arithmetic: Arithmetic, backward: bool, callbacks: Callbacks) -> None:
    if isinstance(network, NativeNetwork):
        network.weights.use(arithmetic, backward, callbacks)
    else:
        network.product_type = FLOAT_TYPES[arithmetic.precision]
