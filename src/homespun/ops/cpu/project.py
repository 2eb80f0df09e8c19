"""`project` as one autograd step, with LoRA folded into the passes of the frozen product."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from homespun.ops.cpu import elementwise
from homespun.ops.cpu.int8 import Extras, Int8Weight
from homespun.ops.cpu.processor import LANES
from homespun.ops.cpu.sweep import NO_MATRIX, NO_VECTOR, Thin, sweep
from homespun.ops.layers import Linear, LowRank, Nonlinearity, Norm, Weight


class _Factors(NamedTuple):
    """LoRA's factors as the kernels want them: the rank padded to sixteens, and the scale folded in."""

    down: Tensor  # [spans * rank, inputs]
    up: Tensor  # [outputs, rank]
    down_blocks: np.ndarray
    up_blocks: np.ndarray

    @classmethod
    def of(cls, lora: LowRank) -> "_Factors":
        down, up = lora.down.detach(), lora.up.detach() * lora.scale
        if spare := -up.shape[1] % LANES:
            down, up = F.pad(down, (0, 0, 0, spare)), F.pad(up, (0, spare))
        return cls(down.flatten(0, 1), up, _blocks(((0, down.shape[2]),), 0), _blocks(lora.spans, up.shape[1]))


@cache
def _blocks(spans: tuple[tuple[int, int], ...], rank: int) -> np.ndarray:
    return np.array([(start, stop, index * rank) for index, (start, stop) in enumerate(spans)])


def _array(tensor: Tensor | None, absent: np.ndarray) -> np.ndarray:
    return absent if tensor is None else tensor.detach().contiguous().numpy()


def _transposed(factor: Tensor) -> np.ndarray:
    return np.ascontiguousarray(factor.numpy().T)


def _product(weight: Weight, back: bool, x: Tensor, thin: Thin, extras: Extras) -> Tensor:
    """x times the weight, one way or the other, plus `extras`. `thin` is done first, as those may need it."""
    if isinstance(weight, Int8Weight):
        matrix = weight.back if back else weight.ahead
        assert matrix is not None
        return matrix.multiply(sweep(x, matrix.conditioning, thin), len(x), extras)
    sweep(x, thin=thin)
    y = weight.backward(x) if back else weight(x)
    for term in (extras.bias, extras.onto):
        if len(term):
            y += torch.from_numpy(term)
    narrowed, factor = torch.from_numpy(extras.thin), torch.from_numpy(extras.factor)
    for start, stop, first in extras.blocks:
        y[:, start:stop].addmm_(narrowed[:, first : first + len(factor)], factor[:, start:stop])
    return y


class Project(torch.autograd.Function):
    """Keeps only its input and LoRA's thin rows. `down` and `up` are arguments so that they get gradients."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, onto: Tensor | None, down: Tensor | None, up: Tensor | None,
        linear: Linear, first: Norm | Nonlinearity | None,
    ) -> Tensor:  # fmt: skip
        x = x.contiguous()
        z = x if first is None else elementwise.apply(x, first)
        thin, extras = Thin(), Extras(_array(linear.bias, NO_VECTOR), _array(onto, NO_MATRIX))
        narrowed = mask = None
        if lora := linear.lora:
            factors = _Factors.of(lora)
            narrowed = torch.empty(len(x), len(factors.down))
            thin = Thin(factors.down_blocks, _transposed(factors.down), narrowed.numpy())
            extras = extras._replace(blocks=factors.up_blocks, thin=thin.narrowed, factor=_transposed(factors.up))
            if (mask := lora.draw_mask(len(x))) is not None:
                sweep(lora.drop(z, mask), thin=thin)
                thin = Thin()
        ctx.linear, ctx.first = linear, first
        ctx.save_for_backward(x, narrowed, mask)
        return _product(linear.weight, False, z, thin, extras)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, narrowed, mask = ctx.saved_tensors
        linear, first, lora = ctx.linear, ctx.first, ctx.linear.lora
        dy = dy.contiguous()
        threads = torch.get_num_threads()
        thin, extras = Thin(), Extras()
        if lora:
            factors = _Factors.of(lora)
            d_narrowed, d_ups = torch.empty_like(narrowed), torch.zeros(threads, *factors.up.shape)
            thin = Thin(factors.up_blocks, factors.up.numpy(), d_narrowed.numpy(), narrowed.numpy(), d_ups.numpy())
            if mask is None:
                extras = Extras(blocks=factors.down_blocks, thin=thin.narrowed, factor=factors.down.numpy())

        if ctx.needs_input_grad[0]:
            dz = _product(linear.weight, True, dy, thin, extras)
            if mask is not None:
                dz += lora.drop(d_narrowed @ factors.down, mask)
            dx, z = (dz, x) if first is None else elementwise.apply_backward(x, first, dz)
        else:
            sweep(dy, thin=thin)
            dx, z = None, x if first is None else elementwise.apply(x, first)

        d_down = d_up = None
        if lora:
            spans, rank, inputs = lora.down.shape
            d_downs = torch.zeros(threads, inputs, len(factors.down))
            thin = Thin(factors.down_blocks, partner=thin.narrowed, gradient=d_downs.numpy())
            sweep(z if mask is None else lora.drop(z, mask), thin=thin)
            d_down = d_downs.sum(dim=0).T.unflatten(0, (spans, -1))[:, :rank]
            d_up = d_ups.sum(dim=0)[:, :rank] * lora.scale
        return dx, dy if ctx.needs_input_grad[1] else None, d_down, d_up, None, None
