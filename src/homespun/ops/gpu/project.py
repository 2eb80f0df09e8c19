"""The projection, written for the compiler: LoRA is added within the frozen product, and only the input is kept."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from homespun.ops.gpu.int8 import TensorCoreWeight
from homespun.ops.gpu.opaque import opaque
from homespun.ops.layers import Linear, Nonlinearity, Norm, Weight
from homespun.ops.reference import Ops


@opaque(lambda *_: None, writes=("y",))
def add_product(y: Tensor, thin: Tensor, wide: Tensor) -> None:
    """The compiler would copy `y` first."""
    y.addmm_(thin, wide.T)


class _Adapted(torch.autograd.Function):
    """`x W' + thin wide'`, where W is frozen."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, thin: Tensor, wide: Tensor, weight: Weight) -> Tensor:
        ctx.weight = weight
        ctx.save_for_backward(thin, wide)
        if isinstance(weight, TensorCoreWeight):
            return weight.multiply_plus(x, thin, wide)
        add_product(y := weight.multiply(x).to(thin.dtype), thin, wide)
        return y.float()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        thin, wide = ctx.saved_tensors
        dy = dy.to(thin.dtype)
        return ctx.weight.backward(dy).float(), dy @ wide, dy.T @ thin, None


class _Fusing(Ops):
    def multiply(self, x: Tensor, linear: Linear, mask: Tensor | None) -> Tensor:
        """All spans take one product, in which a span's columns are zero for the others' outputs."""
        if (lora := linear.lora) is None:
            return linear.weight(x)
        narrow, outputs = linear.weight.product_type, torch.arange(len(lora.up), device=x.device)[:, None]
        wide = torch.cat([lora.up * ((start <= outputs) & (outputs < stop)) for start, stop in lora.spans], dim=1)
        with torch.autocast(x.device.type, narrow, enabled=narrow != torch.float32):
            thin = lora.narrow(x, mask)
        return _Adapted.apply(x, thin, wide.to(narrow), linear.weight)


_FUSING = _Fusing()


def project(
    x: Tensor, linear: Linear, first: Norm | Nonlinearity | None, onto: Tensor | None, mask: Tensor | None
) -> Tensor:
    y = _FUSING.project_masked(x.float(), linear, first, onto, mask)
    return y.to(linear.weight.product_type) if onto is None else y


def project_keeping_input(*arguments: Any) -> Tensor:
    """The compiler redoes the norm or activation in the backward pass, and drops the product as unneeded."""
    return checkpoint(project, *arguments, use_reentrant=False)
