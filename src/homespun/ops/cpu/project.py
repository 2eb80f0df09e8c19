"""`project` as one autograd step, with the norm or activation and LoRA folded into the product's passes."""

from functools import cache, reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from homespun.ops.cpu.elementwise import NO_BF16, Stage
from homespun.ops.cpu.extras import Extras
from homespun.ops.cpu.float_matrix import multiply_rows
from homespun.ops.cpu.int8 import Int8Weight
from homespun.ops.cpu.jit import kernel, share
from homespun.ops.cpu.matrix_gradient import add_matrix_gradient
from homespun.ops.cpu.memory import NO_MATRIX, NO_VECTOR, as_array, empty
from homespun.ops.cpu.processor import BEATS_TORCH_IN_FP32, LANES
from homespun.ops.cpu.simd import at
from homespun.ops.cpu.sweep import BLOCK, NO_STAGE, NO_THIN, Dropout, Thin, sweep
from homespun.ops.cpu.tiles import transpose_8x8
from homespun.ops.layers import FloatWeight, Linear, LowRank, Nonlinearity, Norm, Weight


class Factor(NamedTuple):
    """One of LoRA's factors as the kernels want it, with the rank padded to sixteens."""

    matrix: np.ndarray  # [channels, depth]
    blocks: np.ndarray  # as in `Thin`

    def narrowing(self, into: np.ndarray, scale: float) -> Thin:
        return Thin(self.blocks, self.matrix, into, scale)

    def widening(self, thin: np.ndarray, extras: Extras) -> Extras:
        by_tile = empty(len(self.matrix) // LANES, self.matrix.shape[1], LANES)
        _transpose_tiles(self.matrix, by_tile)
        return Extras(extras.bias, extras.onto, self.blocks, thin, by_tile)

    def with_gradient(self, thin: Thin, partner: np.ndarray) -> Thin:
        gradient = empty(torch.get_num_threads(), *self.matrix.shape)
        return Thin(self.blocks, thin.factor, thin.narrowed, thin.scale, partner, gradient)


@kernel
def _transpose_tiles(thread: int, threads: int, matrix: np.ndarray, by_tile: np.ndarray) -> None:
    depth = matrix.shape[1]
    for tile in share(len(by_tile), thread, threads):
        for row in range(0, LANES, 8):
            for k in range(0, depth, 8):
                transpose_8x8(at(matrix, tile * LANES + row, k), depth, at(by_tile, tile, k, row), LANES)


def lora_factors(lora: LowRank, down: Tensor, up: Tensor) -> tuple[Factor, Factor]:
    if spare := -up.shape[1] % LANES:
        down, up = (torch.nn.functional.pad(factor, (0, spare)) for factor in (down, up))
    inputs, _, depth = down.shape
    return Factor(as_array(down).reshape(inputs, -1), _blocks(((0, inputs),), 0)), Factor(
        as_array(up), _blocks(lora.spans, depth)
    )


@cache
def _blocks(spans: tuple[tuple[int, int], ...], depth: int) -> np.ndarray:
    return np.array([(start, stop, index * depth) for index, (start, stop) in enumerate(spans)])


def _product(weight: Weight, back: bool, x: np.ndarray, stage: Stage, thin: Thin, extras: Extras) -> np.ndarray:
    """Sweeps x, then multiplies it by the weight, one way or the other, and adds `extras`."""
    if isinstance(weight, Int8Weight):
        return weight.product(back, x, stage, thin, extras)
    sweep(x, stage, thin=thin)
    room = torch.from_numpy(empty(len(x), weight.shape[back]))  # it may be kept for long, so not on the heap
    if BEATS_TORCH_IN_FP32 and isinstance(weight, FloatWeight) and weight.product_type == torch.float32:
        matrix = np.from_dlpack(weight.matrix.detach())  # after `numpy()`, FSDP could never free its memory
        multiply_rows(x, np.ascontiguousarray(matrix), back, (y := room).numpy())
    else:
        y = (weight.backward if back else weight)(torch.from_numpy(x), room)
    for term in (extras.bias, extras.onto):
        if len(term):
            y += torch.from_numpy(term)
    narrowed, factor = (
        torch.from_numpy(extras.thin),
        torch.from_numpy(extras.factor).transpose(0, 1).flatten(1),
    )
    for start, stop, first in extras.blocks:
        y[:, start:stop].addmm_(narrowed[:, first : first + len(factor)], factor[:, start:stop])
    return y.numpy()


def _dropout(lora: LowRank, mask: Tensor) -> Dropout:
    room = empty(torch.get_num_threads(), BLOCK, mask.shape[1])
    return Dropout(mask.numpy().view(np.uint8), 1 / (1 - lora.dropout), room)


def _matrix_gradient(weight: Weight, dy: Tensor, z: Tensor) -> Tensor | None:
    """Where there is a gradient already it is added to that, which spares a pass over the whole matrix."""
    earlier = None if weight.master is None else weight.master.grad
    add_matrix_gradient(total := torch.zeros(weight.shape) if earlier is None else earlier, dy, z, weight)
    return total if earlier is None else None


class Project(torch.autograd.Function):
    """Keeps only its input and LoRA's thin rows. The parameters are arguments so that they get gradients."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, onto: Tensor | None, down: Tensor, up: Tensor, matrix: Tensor | None, bias: Tensor | None,
        norm_weight: Tensor | None, norm_bias: Tensor | None,
        linear: Linear, first: Norm | Nonlinearity | None, unread: bool,
    ) -> Tensor:  # fmt: skip
        weight, lora = linear.weight, linear.lora
        z = rows = as_array(x)
        stage, kept = NO_STAGE, x
        if first is not None:
            compact = NO_BF16
            if isinstance(weight, Int8Weight) and any(ctx.needs_input_grad):
                compact = empty(*rows.shape, dtype=np.uint16)  # int8 is coarser than that
                kept = torch.from_numpy(compact)
            z, stage = empty(len(rows), weight.shape[1]), Stage.of(first, rows, compact)

        extras = Extras(NO_VECTOR if bias is None else as_array(bias), NO_MATRIX if onto is None else as_array(onto))
        thin, narrowed, mask = NO_THIN, None, None
        if lora:
            ctx.factors = inward, outward = lora_factors(lora, down, up)
            thin = inward.narrowing(empty(len(rows), inward.matrix.shape[1]), lora.scale)
            if (mask := lora.draw_mask(len(rows))) is not None:
                thin = thin._replace(dropout=_dropout(lora, mask))
            extras, narrowed = outward.widening(thin.narrowed, extras), torch.from_numpy(thin.narrowed)
        ctx.parts = weight, lora, first
        ctx.save_for_backward(kept, narrowed, mask)
        if unread:
            sweep(z, stage, thin=thin)
            return torch.from_numpy(empty(len(rows), weight.shape[0]))
        return torch.from_numpy(_product(weight, False, z, stage, thin, extras))

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (kept, narrowed, mask), (weight, lora, first) = ctx.saved_tensors, ctx.parts
        wants_x, wants_onto, _, _, wants_matrix, wants_bias, *wants_norm = ctx.needs_input_grad
        rows, wants_dx = as_array(kept), wants_x or any(wants_norm)

        # At the outputs: the gradients of `up` and of the thin rows, and dz, the one at the product's input.
        at_outputs, at_inputs, extras = NO_THIN, NO_THIN, Extras()
        if lora:
            inward, outward = ctx.factors
            d_narrowed = empty(*narrowed.shape)
            at_outputs = outward.with_gradient(outward.narrowing(d_narrowed, lora.scale), as_array(narrowed))
            at_inputs = inward.with_gradient(NO_THIN, d_narrowed)
            extras = inward.widening(d_narrowed, extras) if mask is None else extras
        if wants_dx:
            dz = _product(weight, True, as_array(dy), NO_STAGE, at_outputs, extras)
        else:
            sweep(as_array(dy), thin=at_outputs)
            dz = empty(len(rows), weight.shape[1])

        # At the inputs: dx, and z again in the place of dz, for the gradients of `down` and the matrix.
        z, dx, stage = rows, dz, NO_STAGE
        if first is not None:
            z, dx = dz, empty(*rows.shape) if wants_dx else NO_MATRIX
            x, compact = (NO_MATRIX, rows) if rows.dtype == np.uint16 else (rows, NO_BF16)
            stage = Stage.of(first, x, compact, dx)
        if any(wants_norm):
            stage = stage._replace(slopes=np.zeros((torch.get_num_threads(), 2 * z.shape[1]), np.float32))
        if mask is not None:  # LoRA's part of dz is masked, so the product could not add it
            back = inward.matrix.T.copy() if wants_dx else NO_MATRIX
            at_inputs = at_inputs._replace(dropout=_dropout(lora, mask)._replace(back=back, slopes=dz))
        sweep(z, stage, thin=at_inputs)

        d_down, d_up = _factor_gradients(lora, at_inputs, at_outputs) if lora else (None, None)
        d_matrix = _matrix_gradient(weight, dy, torch.from_numpy(z)) if wants_matrix else None
        d_norm = torch.from_numpy(stage.slopes.sum(axis=0)).chunk(2) if any(wants_norm) else (None, None)
        return (
            torch.from_numpy(dx) if wants_x else None, dy if wants_onto else None, d_down, d_up,
            d_matrix, dy.sum(dim=0) if wants_bias else None, d_norm[0], d_norm[1] if wants_norm[1] else None,
            None, None, None,
        )  # fmt: skip


def _factor_gradients(lora: LowRank, at_inputs: Thin, at_outputs: Thin) -> tuple[Tensor, Tensor]:
    """Summed over the threads, and without the rank's padding."""
    d_down, d_up = (torch.from_numpy(reduce(np.add, thin.gradient)) for thin in (at_inputs, at_outputs))
    d_down = d_down.view(len(d_down), len(lora.spans), -1)
    return (d_down, d_up) if d_up.shape[1] == lora.rank else (d_down[..., : lora.rank], d_up[:, : lora.rank])
