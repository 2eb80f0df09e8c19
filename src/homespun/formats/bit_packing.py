"""Unsigned values of a few bits, as a stream in 32-bit words with the lowest bit first, along the first axis."""

import math

import torch
from torch import Tensor


def _period(bits: int) -> tuple[int, int]:
    """How many words, and how many values, there are until both end together."""
    return math.lcm(bits, 32) // 32, math.lcm(bits, 32) // bits


def unpack(words: Tensor, bits: int) -> Tensor:
    """As bytes. With 3 bits, some values straddle two words."""
    span, count = _period(bits)
    values = torch.empty(len(words) * 32 // bits, *words.shape[1:], dtype=torch.uint8)
    for index in range(count):
        (word, shift), place = divmod(index * bits, 32), values[index::count]
        field = words[word::span][: len(place)] >> shift
        if shift + bits > 32:
            field = field & (2 ** (32 - shift) - 1) | words[word + 1 :: span] << (32 - shift)
        place.copy_(field.bitwise_and_(2**bits - 1))
    return values


def pack(values: Tensor, bits: int) -> Tensor:
    """They must fill whole words."""
    span, count = _period(bits)
    words = torch.zeros(len(values) * bits // 32, *values.shape[1:], dtype=torch.int32)
    for index in range(count):
        (word, shift), field = divmod(index * bits, 32), values[index::count].int()
        words[word::span] |= field << shift
        if shift + bits > 32:
            words[word + 1 :: span] |= field >> (32 - shift)
    return words
