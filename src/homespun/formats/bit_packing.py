"""Unsigned values of a few bits, as a stream in 32-bit words with the lowest bit first, along the last axis."""

import math

import torch
from torch import Tensor


def unpack(words: Tensor, bits: int) -> Tensor:
    """As bytes. With 3 bits, some values straddle two words."""
    octets, width = words.contiguous().view(torch.uint8), math.lcm(bits, 8) // 8
    runs = torch.nn.functional.pad(octets, (0, -octets.shape[-1] % width)).unflatten(-1, (-1, width))
    joined = (
        runs[..., 0]
        if width == 1
        else (runs.int() << torch.arange(0, 8 * width, 8, dtype=torch.int32)).sum(-1, dtype=torch.int32)
    )
    values = [((joined >> shift) & (2**bits - 1)).byte() for shift in range(0, 8 * width, bits)]
    return torch.stack(values, dim=-1).flatten(-2)


def pack(values: Tensor, bits: int) -> Tensor:
    """They must fill whole words."""
    count = math.lcm(bits, 8) // bits
    shifts = torch.arange(0, count * bits, bits, dtype=torch.int32)
    joined = (values.unflatten(-1, (-1, count)).int() << shifts).sum(-1, dtype=torch.int32)
    octets = [(joined >> shift).byte() for shift in range(0, count * bits, 8)]
    return torch.stack(octets, dim=-1).flatten(-2).contiguous().view(torch.int32)
