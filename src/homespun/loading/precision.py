"""Puts a network into a precision that was asked for by name."""

from collections.abc import Sequence

import numpy as np
import torch

from homespun.callbacks import Callbacks
from homespun.data.packing import pack
from homespun.data.samples import Example
from homespun.errors import SettingsError
from homespun.model.native import NativeNetwork
from homespun.model.network import Network
from homespun.model.weights import FLOAT_TYPES, Arithmetic
from homespun.ops.cpu import probe
from homespun.settings import Precision
from homespun.text.tokenizer import Tokenizer

# int8 needs only the rough size of each channel, and any varied text shows that.
_CALIBRATION_TEXTS = (
    "The ferry left at 6:40, an hour before sunrise. Mara counted the crates twice (there were 128) and wrote the "
    'number on her hand. "If the wind holds," said the pilot, "we will be in harbour by noon." It did not hold.',
    "How do I reverse a list in Python?\n\nUse a slice, or reverse it in place:\n\n```python\nitems = [3, 1, 2]\n"
    "print(items[::-1])\nitems.reverse()\n```\nThe slice makes a copy, so it needs O(n) memory.",
    "Photosynthesis turns light into chemical energy. In 2019, forests absorbed about 7.6 billion tonnes of CO2. "
    "La lumière du matin entrait par la fenêtre. Der Zug kommt um acht Uhr an. 今天天气很好。",
)


def use_for_inference(network: Network, tokenizer: Tokenizer, precision: Precision, callbacks: Callbacks) -> None:
    texts = [
        np.array(tokenizer.encode(text)[: network.context_length - network.soft_length]) for text in _CALIBRATION_TEXTS
    ]
    sample = [Example(ids, np.arange(len(ids)) > 0).after_soft_prompt(network.soft_length) for ids in texts]
    use(
        network,
        arithmetic_for(network, "fp32" if precision == "auto" else precision, sample),
        False,
        callbacks,
    )


def arithmetic_for(network: Network, precision: str, sample: Sequence[Example]) -> Arithmetic:
    if precision != "int8":
        return Arithmetic(precision)
    if not isinstance(network, NativeNetwork):
        raise SettingsError("--precision int8 needs our own decoder, and this model runs through Transformers.")
    if not probe.int8_is_right():
        raise SettingsError("--precision int8 gives wrong products on this processor. Use --precision fp32.")
    batch = pack(sample)
    with torch.no_grad(), network.weights.calibrating(batch) as calibrations:
        network.loss(batch)
    return Arithmetic(precision, network.weights.unfit_for_int8, calibrations)


def use(network: Network, arithmetic: Arithmetic, backward: bool, callbacks: Callbacks) -> None:
    if isinstance(network, NativeNetwork):
        network.weights.use(arithmetic, backward, callbacks)
    else:
        network.product_type = FLOAT_TYPES[arithmetic.precision]
