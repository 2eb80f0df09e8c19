"""Norms and activations. Each backward kernel also redoes the forward value, which is therefore never kept."""

import math
from typing import get_args

import numpy as np
import torch
from torch import Tensor

from homespun.ops.cpu.jit import inline, kernel, share
from homespun.ops.cpu.processor import LANES
from homespun.ops.cpu.simd import Floats, Pointer, at, exp, fill, if_less, load, magnitude, store, total
from homespun.ops.cpu.sweep import NO_MATRIX, NO_VECTOR
from homespun.ops.layers import Activation, Nonlinearity, Norm

_KINDS = get_args(Activation)
_SILU, _GELU, _GELU_TANH = (_KINDS.index(name) for name in ("silu", "gelu", "gelu_tanh"))


def apply(x: Tensor, step: Norm | Nonlinearity) -> Tensor:
    z = torch.empty(len(x), x.shape[1] // 2 if isinstance(step, Nonlinearity) and step.gated else x.shape[1])
    _run(x, step, z, NO_MATRIX)
    return z


def apply_backward(x: Tensor, step: Norm | Nonlinearity, dz: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient at x, and `apply(x, step)`, which takes the place of `dz`."""
    dx = torch.empty_like(x)
    _run(x, step, dz, dx)
    return dx, dz


def _run(x: Tensor, step: Norm | Nonlinearity, z: Tensor, dx: Tensor | np.ndarray) -> None:
    if isinstance(step, Norm):
        _norm(x, z, dx, step.weight, NO_VECTOR if step.bias is None else step.bias, step.eps, int(step.centred))
    else:
        _activate(x, z, dx, _KINDS.index(step.function), int(step.gated))


@inline
def _moments(x: Pointer, width: int, eps: float, centred: int) -> tuple[float, float]:
    """The mean that a norm subtracts, and the factor that it then multiplies by."""
    sums = squares = fill(0)
    for k in range(0, width if centred else 0, LANES):
        sums += load(x + k)
    mean = total(sums) / width
    for k in range(0, width, LANES):
        deviation = load(x + k) - mean
        squares += deviation * deviation
    return mean, 1 / math.sqrt(total(squares) / width + eps)


@kernel
def _norm(
    thread: int, threads: int, x: np.ndarray, z: np.ndarray, dx: np.ndarray,
    weight: np.ndarray, bias: np.ndarray, eps: float, centred: int,
) -> None:  # fmt: skip
    """Writes z. If there is a dx, z holds the gradient at first, and dx is written too."""
    width = x.shape[1]
    for row in share(len(x), thread, threads):
        mean, factor = _moments(at(x, row), width, eps, centred)
        sums = along = fill(0)
        for k in range(0, width if len(dx) else 0, LANES):
            slope = load(at(z, row, k)) * load(at(weight, k))
            sums += slope
            along += slope * (load(at(x, row, k)) - mean)
        shift, shrink = total(sums) / width if centred else 0.0, total(along) * factor / width
        for k in range(0, width, LANES):
            normed, gain = (load(at(x, row, k)) - mean) * factor, load(at(weight, k))
            if len(dx):
                store(at(dx, row, k), (load(at(z, row, k)) * gain - shift - normed * shrink) * factor)
            store(at(z, row, k), normed * gain + load(at(bias, k)) if len(bias) else normed * gain)


@inline
def _sigmoid(x: Floats) -> Floats:
    small = exp(0 - magnitude(x))
    return if_less(x, 0, small, 1) / (1 + small)


@inline
def _value_and_slope(x: Floats, kind: int) -> tuple[Floats, Floats]:
    """Each function is x times a gate between 0 and 1."""
    if kind == _SILU:
        gate = _sigmoid(x)
        gate_slope = gate * (1 - gate)
    elif kind == _GELU_TANH:
        gate = _sigmoid(x * (1.59576912 + 0.07135482 * x * x))  # (1 + tanh u) / 2 is the sigmoid of 2u
        gate_slope = gate * (1 - gate) * (1.59576912 + 3 * 0.07135482 * x * x)
    elif kind == _GELU:
        gate_slope = 0.39894228 * exp(-0.5 * x * x)
        t = 1 / (1 + 0.2316419 * magnitude(x))  # the normal tail, by Abramowitz and Stegun 26.2.17
        tail = gate_slope * t * (0.31938153 + t * (-0.35656378 + t * (1.78147794 + t * (-1.82125598 + t * 1.33027443))))
        gate = if_less(x, 0, tail, 1 - tail)
    else:
        gate, gate_slope = if_less(0, x, 1, 0), fill(0)
    return x * gate, gate + x * gate_slope


@kernel
def _activate(thread: int, threads: int, x: np.ndarray, z: np.ndarray, dx: np.ndarray, kind: int, gated: int) -> None:
    """Writes z. If there is a dx, z holds the gradient at first, and dx is written too."""
    width = z.shape[1]
    for row in share(len(x), thread, threads):
        for k in range(0, width, LANES):
            value, slope = _value_and_slope(load(at(x, row, k)), kind)
            other = load(at(x, row, width + k)) if gated else fill(1)
            if len(dx):
                dz = load(at(z, row, k))
                store(at(dx, row, k), dz * other * slope)
                if gated:
                    store(at(dx, row, width + k), dz * value)
            store(at(z, row, k), value * other)
