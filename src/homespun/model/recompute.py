"""Activation checkpointing. torch's own would import its compiler, which takes more memory than this saves."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from homespun.machine import trim_heap

Redoable = Callable[[Tensor, bool], Tensor]  # the flag says that its result will not be read


def recomputed(function: Redoable, x: Tensor) -> Tensor:
    """`function(x)`, keeping only x. Its parameters get their gradients from `backward`, not from `autograd.grad`."""
    return _Recompute.apply(x, torch.empty(0, requires_grad=True), function)  # even if x itself needs no gradient


class _Recompute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, _: Tensor, function: Redoable) -> Tensor:
        ctx.function, ctx.random_state = function, torch.get_rng_state()
        ctx.save_for_backward(x)
        return function(x, False)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x = ctx.saved_tensors[0].detach().requires_grad_(ctx.needs_input_grad[0])
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.set_rng_state(ctx.random_state)  # for the same dropout
            y = ctx.function(x, True)
        if y.requires_grad:
            y.backward(dy)
        trim_heap()  # memory is short, or this would not be running
        return x.grad, None, None
