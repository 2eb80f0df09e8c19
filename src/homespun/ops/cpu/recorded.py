"""Ops that are made of kernels alone, so that a whole pass through a model can go on a tape. It has no backward."""

import sys
import weakref
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from homespun.ops.cpu.cached_attention import attend_cached, scratch_for
from homespun.ops.cpu.elementwise import Stage, apply_to_row
from homespun.ops.cpu.extras import Extras
from homespun.ops.cpu.float_product import MOST_ROWS, multiply_floats
from homespun.ops.cpu.int8 import Int8Weight
from homespun.ops.cpu.jit import kernel, share
from homespun.ops.cpu.memory import NO_MATRIX, NO_VECTOR, as_array, as_stored, empty
from homespun.ops.cpu.ops import fits, linear_fits
from homespun.ops.cpu.processor import HEIGHTS, LANES, NATIVE_FP16, ROWS
from homespun.ops.cpu.project import Factor, lora_factors
from homespun.ops.cpu.rescore import rescore
from homespun.ops.cpu.retrieval import Scratch, attend_retrieved
from homespun.ops.cpu.simd import at, load, store
from homespun.ops.cpu.sweep import NO_STAGE, NO_THIN, Thin, sweep
from homespun.ops.landmarks import AnyCache, BlockCache
from homespun.ops.layers import FloatWeight, Head, Linear, LowRank, Nonlinearity, Norm, Weight
from homespun.ops.layout import Attention, Layout, Rotation
from homespun.ops.reference import Ops


class Factors(NamedTuple):
    """A LoRA as the kernels want it. Making it runs a kernel, so that is done before a recording."""

    inward: Factor
    outward: Extras

    @classmethod
    def of(cls, lora: LowRank) -> "Factors":
        inward, outward = lora_factors(lora, lora.down.detach(), lora.up.detach())
        return cls(inward, outward.widening(NO_MATRIX, Extras()))


def most_rows(holder: Linear | Head) -> int:
    """For which a pass through it can be recorded."""
    weight, readable = holder.weight, (torch.float32, torch.bfloat16, *[torch.float16] * NATIVE_FP16)
    if not (linear_fits(holder) if isinstance(holder, Linear) else fits(*weight.shape)):
        return 0
    if isinstance(weight, FloatWeight):
        return MOST_ROWS if weight.matrix.dtype in readable and weight.matrix.is_contiguous() else 0
    can_rescore = isinstance(holder, Linear) or holder.table.matrix.dtype in readable
    return sys.maxsize if isinstance(weight, Int8Weight) and weight.decoding and can_rescore else 0


def rows_to_record(tokens: int) -> int:
    """As many as cost no more than `tokens` do, so that few tapes serve all batches."""
    tiles, rest = divmod(tokens - 1, ROWS)
    return tiles * ROWS + next(height for height in HEIGHTS if height > rest)


class RecordedOps(Ops):
    """For one recording. The tensors that it returns are only filled when the tape plays."""

    def __init__(self, factors: dict[LowRank, Factors]) -> None:
        self._factors = factors
        # All layers use the same few arrays, which therefore stay in the processor's cache.
        self._idle: defaultdict[tuple[int, ...], list[np.ndarray]] = defaultdict(list)
        self._quantized: dict[tuple[type, tuple[int, ...]], Any] = {}
        self._scratch: dict[int, Any] = {}

    def _room(self, *shape: int) -> Tensor:
        idle = self._idle[shape]
        array = idle.pop() if idle else np.zeros(shape, np.float32)
        tensor = torch.from_numpy(array)
        tensor.array = array  # type: ignore[attr-defined]
        weakref.finalize(tensor, idle.append, array).atexit = False
        return tensor

    def select(self, x: Tensor, rows: Tensor) -> Tensor:
        y = self._room(len(rows), x.shape[1])
        _select(_array(x), rows.numpy(), _array(y))
        return y

    def norm(self, x: Tensor, norm: Norm, onto: Tensor | None = None) -> Tensor:
        y = self._room(*x.shape)
        _norm_rows(Stage.of(norm, _array(x)), _array(y), NO_MATRIX if onto is None else _array(onto), 1, 0, 1)
        return y

    def norm_heads(self, qkv: Tensor, shape: Attention, query_norm: Norm, key_norm: Norm) -> Tensor:
        by_head, each = _array(qkv).reshape(-1, shape.head_size), shape.heads + 2 * shape.kv_heads
        _norm_rows(Stage.of(query_norm, by_head), by_head, NO_MATRIX, each, 0, shape.heads)
        _norm_rows(Stage.of(key_norm, by_head), by_head, NO_MATRIX, each, shape.heads, each - shape.kv_heads)
        return qkv

    def project(
        self, x: Tensor, linear: Linear, first: Norm | Nonlinearity | None = None, onto: Tensor | None = None,
        unread: bool = False,
    ) -> Tensor:  # fmt: skip
        outputs, inputs = linear.weight.shape
        z, stage = (x, NO_STAGE) if first is None else (self._room(len(x), inputs), Stage.of(first, _array(x)))
        y, thin, extras = self._room(len(x), outputs), NO_THIN, Extras()
        if linear.lora:
            inward, outward = self._factors[linear.lora]
            narrowed = self._room(len(x), inward.matrix.shape[1])
            thin = inward.narrowing(_array(narrowed), linear.lora.scale)
            extras = outward._replace(thin=thin.narrowed)
        bias = NO_VECTOR if linear.bias is None else as_array(linear.bias)
        extras = extras._replace(bias=bias, onto=NO_MATRIX if onto is None else _array(onto))
        self._multiply(_array(z), stage, thin, linear.weight, extras, _array(y))
        return y

    def logits(self, x: Tensor, norm: Norm, head: Head) -> tuple[Tensor, Tensor]:
        """The final hidden states, and their logits before any adapter's change to the head."""
        hidden, out = self._room(*x.shape), empty(len(x), head.weight.shape[0])
        bias = NO_VECTOR if head.bias is None else as_array(head.bias)
        self._multiply(_array(hidden), Stage.of(norm, _array(x)), NO_THIN, head.weight, Extras(bias), out)
        if (centre := head.weight.centre) is not None:
            rescore(out, _array(hidden), as_stored(head.table.matrix), as_array(centre), bias, head.vocabulary)
        return hidden, torch.from_numpy(out)

    def _multiply(
        self, z: np.ndarray, stage: Stage, thin: Thin, weight: Weight, extras: Extras, out: np.ndarray
    ) -> None:
        if isinstance(weight, FloatWeight):
            sweep(z, stage, thin=thin)
            multiply_floats(z, as_stored(weight.matrix), extras, out)
            return
        assert isinstance(weight, Int8Weight) and weight.decoding
        if (key := (type(weight.decoding), z.shape)) not in self._quantized:
            self._quantized[key] = weight.decoding.room_for(z)
        weight.decoding.multiply(z, stage, thin, extras, out, self._quantized[key])

    def attend(
        self, qkv: Tensor, shape: Attention, layout: Layout, rotation: Rotation | None, cache: AnyCache | None
    ) -> tuple[Tensor, AnyCache | None]:
        assert cache is not None
        mixed, size = self._room(len(qkv), shape.heads * shape.head_size), shape.head_size
        if isinstance(cache, BlockCache):
            scratch = self._scratch[size] = self._scratch.get(size) or Scratch.of(len(qkv), shape, cache)
            attend_retrieved(_array(qkv), shape, layout.table, cache, _array(mixed), scratch)
            return mixed, cache
        if size not in self._scratch:
            self._scratch[size] = scratch_for(shape, cache)
        attend_cached(_array(qkv), shape, layout.table, rotation, cache, _array(mixed), self._scratch[size])
        return mixed, cache


def _array(tensor: Tensor) -> np.ndarray:
    """Unlike `tensor.numpy()`, it does not keep the tensor alive, whose end frees the array for another."""
    return tensor.array if hasattr(tensor, "array") else tensor.numpy()


@kernel
def _select(thread: int, threads: int, x: np.ndarray, rows: np.ndarray, y: np.ndarray) -> None:
    for row in share(len(y), thread, threads):
        for k in range(0, y.shape[1], LANES):
            store(at(y, row, k), load(at(x, rows[row], k)))


@kernel
def _norm_rows(
    thread: int, threads: int, stage: Stage, y: np.ndarray, onto: np.ndarray, period: int, first: int, stop: int
) -> None:
    """Of each `period` rows, only first:stop."""
    for row in share(len(y), thread, threads):
        if first <= row % period < stop:
            apply_to_row(stage, row, at(y, row), y.shape[1], thread)
            for k in range(0, onto.shape[1], LANES):
                store(at(y, row, k), load(at(onto, row, k)) + load(at(y, row, k)))
