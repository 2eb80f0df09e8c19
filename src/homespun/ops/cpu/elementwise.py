"""Norms and activations, a row at a time. The backward pass redoes the forward value, so it is never kept."""

import math
from typing import NamedTuple, get_args

import numpy as np

from homespun.ops.cpu.jit import inline, routine
from homespun.ops.cpu.memory import NO_MATRIX, NO_VECTOR, as_array
from homespun.ops.cpu.processor import LANES
from homespun.ops.cpu.simd import (
    Floats,
    Pointer,
    at,
    exp,
    fill,
    if_less,
    load,
    load_bf16,
    magnitude,
    store,
    store_bf16,
    total,
)
from homespun.ops.layers import Activation, Nonlinearity, Norm

_KINDS = (None, "norm", *get_args(Activation))
_NORM, _SILU, _GELU, _GELU_TANH = (_KINDS.index(name) for name in ("norm", "silu", "gelu", "gelu_tanh"))
NO_BF16 = np.empty((0, 0), np.uint16)


class Stage(NamedTuple):
    """Makes rows z from rows x. If there is a `dx`, z holds the gradient at first, and `dx` is written too."""

    kind: int = 0  # none
    variant: int = 0  # whether the norm is centred, or the activation gated
    eps: float = 0.0
    weight: np.ndarray = NO_VECTOR
    bias: np.ndarray = NO_VECTOR
    x: np.ndarray = NO_MATRIX
    compact: np.ndarray = NO_BF16  # x in bf16: written if there is an x, and else read
    dx: np.ndarray = NO_MATRIX
    slopes: np.ndarray = NO_MATRIX  # [threads, 2 * width]: gains the gradients of a norm's weight and bias

    @classmethod
    def of(
        cls,
        step: Norm | Nonlinearity,
        x: np.ndarray,
        compact: np.ndarray = NO_BF16,
        dx: np.ndarray = NO_MATRIX,
    ) -> "Stage":
        if isinstance(step, Norm):
            bias = NO_VECTOR if step.bias is None else as_array(step.bias)
            return cls(_NORM, int(step.centred), step.eps, as_array(step.weight), bias, x, compact, dx)
        return cls(_KINDS.index(step.function), int(step.gated), x=x, compact=compact, dx=dx)


@inline
def apply_to_row(stage: Stage, row: int, z: Pointer, width: int, thread: int) -> None:
    if stage.kind == _NORM:
        _norm(stage, row, z, width, at(stage.slopes, thread))
    elif stage.kind:
        _activate(stage, row, z, width)


@inline
def _input(stage: Stage, row: int, k: int) -> Floats:
    return load(at(stage.x, row, k)) if len(stage.x) else load_bf16(at(stage.compact, row, k))


@inline
def _kept_input(stage: Stage, row: int, k: int) -> Floats:
    x = _input(stage, row, k)
    if len(stage.x) and len(stage.compact):
        store_bf16(at(stage.compact, row, k), x)
    return x


@routine
def _norm(stage: Stage, row: int, z: Pointer, width: int, d_own: Pointer) -> None:
    dx, weight, bias = at(stage.dx, row), at(stage.weight), at(stage.bias)
    centred, backward = stage.variant, len(stage.dx)
    sums = squares = slopes = along = fill(0)
    for k in range(0, width if centred else 0, LANES):
        sums += _input(stage, row, k)
    mean = total(sums) / width
    for k in range(0, width, LANES):
        deviation = _input(stage, row, k) - mean
        squares += deviation * deviation
        if backward:
            slope = load(z + k) * load(weight + k)
            slopes += slope
            along += slope * deviation
    factor = 1 / math.sqrt(total(squares) / width + stage.eps)
    shift, shrink = total(slopes) / width if centred else 0.0, total(along) * factor / width
    for k in range(0, width, LANES):
        normed, gain = (_kept_input(stage, row, k) - mean) * factor, load(weight + k)
        if backward:
            store(dx + k, (load(z + k) * gain - shift - normed * shrink) * factor)
        if len(stage.slopes):
            store(d_own + k, load(d_own + k) + load(z + k) * normed)
            store(d_own + (width + k), load(d_own + (width + k)) + load(z + k))
        store(z + k, normed * gain + load(bias + k) if len(stage.bias) else normed * gain)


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
        series = 0.31938153 + t * (-0.35656378 + t * (1.78147794 + t * (-1.82125598 + t * 1.33027443)))
        gate = if_less(x, 0, gate_slope * t * series, 1 - gate_slope * t * series)
    else:
        gate, gate_slope = if_less(0, x, 1, 0), fill(0)
    return x * gate, gate + x * gate_slope


@routine
def _activate(stage: Stage, row: int, z: Pointer, width: int) -> None:
    gated, dx = stage.variant, at(stage.dx, row)
    for k in range(0, width, LANES):
        value, slope = _value_and_slope(_kept_input(stage, row, k), stage.kind)
        other = _kept_input(stage, row, width + k) if gated else fill(1)
        if len(stage.dx):
            store(dx + k, load(z + k) * other * slope)
            if gated:
                store(dx + (width + k), load(z + k) * value)
        store(z + k, value * other)
