"""Between two ops, a tensor has the type of the products. Only the residual stream stays in fp32."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from homespun.ops.gpu import attention
from homespun.ops.gpu.project import project, project_keeping_input
from homespun.ops.landmarks import AnyCache, BlockCache
from homespun.ops.layers import Head, Linear, Nonlinearity, Norm, PiecewiseWeight
from homespun.ops.layout import Attention, Layout, Rotation
from homespun.ops.portable import PortableOps
from homespun.ops.reference import Ops, summed_loss

LOGITS_AT_ONCE = 2**28
MOST_GRAPHS = 256  # for one function; each shape and kind of weight has its own

_REFERENCE = Ops()


def _norm(x: Tensor, norm: Norm, onto: Tensor | None) -> Tensor:
    return _REFERENCE.norm(x.float(), norm, onto)


def _norm_heads(qkv: Tensor, counts: tuple[int, int, int], *norms: Norm) -> Tensor:
    return _REFERENCE.norm_heads(qkv.float(), Attention(*counts, scale=1.0), *norms).to(qkv.dtype)


def _for_any_rows(compiled: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Only the number of rows may vary. With `dynamic=True` each float would become a tensor, and take CPU code."""

    def call(*arguments: Any) -> Tensor:
        for argument in arguments:
            if isinstance(argument, Tensor):
                torch._dynamo.maybe_mark_dynamic(argument, 0)
        return compiled(*arguments)

    return call


class GpuOps(PortableOps):
    def __init__(self, **compiling: Any) -> None:
        """`compiling` goes to torch.compile. A shape is passed without its scale, which may differ by layer."""

        def compiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
            return _for_any_rows(torch.compile(function, dynamic=False, **compiling))

        self._project, self._project_keeping_input = compiled(project), compiled(project_keeping_input)
        self._norm, self._norm_heads = compiled(_norm), compiled(_norm_heads)
        self._summed_loss = compiled(summed_loss)
        config = torch._dynamo.config
        config.recompile_limit = max(config.recompile_limit, MOST_GRAPHS)

    def norm(self, x: Tensor, norm: Norm, onto: Tensor | None = None) -> Tensor:
        return self._norm(x, norm, onto)

    def norm_heads(self, qkv: Tensor, shape: Attention, query_norm: Norm, key_norm: Norm) -> Tensor:
        return self._norm_heads(qkv, shape[:3], query_norm, key_norm)

    def project(
        self, x: Tensor, linear: Linear, first: Norm | Nonlinearity | None = None, onto: Tensor | None = None,
        unread: bool = False,
    ) -> Tensor:  # fmt: skip
        if isinstance(linear.weight, PiecewiseWeight) or not len(x):
            return _REFERENCE.project(x.float(), linear, first, onto)
        compiled = self._project_keeping_input if torch.is_grad_enabled() else self._project
        return compiled(x, linear, first, onto, linear.lora.draw_mask(len(x)) if linear.lora else None)

    def attend(
        self, qkv: Tensor, shape: Attention, layout: Layout, rotation: Rotation | None, cache: AnyCache | None
    ) -> tuple[Tensor, AnyCache | None]:
        if isinstance(cache, BlockCache) or not attention.fits(shape, layout.period, qkv.dtype):
            return super().attend(qkv, shape, layout, rotation, cache)
        return attention.attend(qkv, shape, layout, rotation, cache), cache

    def score(self, hidden: Tensor, head: Head, targets: Tensor) -> Tensor:
        """The last tile's logits are kept, so a usual batch needs them only once."""
        if isinstance(head.weight, PiecewiseWeight):
            return super().score(hidden, head, targets)
        size = LOGITS_AT_ONCE // head.vocabulary
        *tiles, last = zip(hidden.split(size), targets.split(size), strict=True)
        losses = [checkpoint(self._summed_loss, head, *tile, use_reentrant=False) for tile in tiles]
        return sum(losses, self._summed_loss(head, *last))
