"""Finds out which arithmetic is right and fast on this processor."""

from functools import cache

import torch

from homespun.ops.calibration import Calibration
from homespun.ops.cpu.int8 import Int8Weight
from homespun.ops.cpu.processor import NATIVE_BF16
from homespun.ops.layers import FloatWeight, Weight
from homespun.ops.timing import WORTHWHILE, fastest

_TOKENS, _INPUTS, _OUTPUTS = 192, 768, 1536


@cache
def int8_is_right() -> bool:
    """Rows that line up with the weights make the largest sums, which is where an overflow would show."""
    matrix = _random(_OUTPUTS // 8, _INPUTS)
    x = torch.cat([matrix, -matrix])
    wanted = x @ matrix.T
    return bool((_int8(matrix)(x) - wanted).abs().max() < 0.02 * wanted.max())


@cache
def speedups() -> dict[str, float]:
    """How many times faster than fp32 each precision is that is worth having, the fastest first."""
    matrix, x = _random(_OUTPUTS, _INPUTS), _random(_TOKENS, _INPUTS)
    weights: dict[str, Weight] = {"fp32": FloatWeight(matrix)}
    if int8_is_right():
        weights["int8"] = _int8(matrix)
    if NATIVE_BF16:  # emulated, it is many times slower
        weights["bf16"] = FloatWeight(matrix.bfloat16())
    best = fastest(weights, lambda weight: weight(x))
    gains = {name: best["fp32"] / best[name] for name in sorted(best, key=best.__getitem__)}
    return {name: gain for name, gain in gains.items() if gain >= WORTHWHILE}


def _random(rows: int, columns: int) -> torch.Tensor:
    return torch.randn(rows, columns, generator=torch.Generator().manual_seed(rows))


def _int8(matrix: torch.Tensor) -> Int8Weight:
    zeros = torch.zeros(matrix.shape[1])
    return Int8Weight.of(matrix, Calibration(zeros, zeros, zeros + 1), backward=False)
