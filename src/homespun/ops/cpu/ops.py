"""The tuned kernels behind the reference's interface. Shapes that they cannot take go to the reference."""

import torch
from torch import Tensor

from homespun.ops.cpu.attention import Attend
from homespun.ops.cpu.processor import LANES
from homespun.ops.cpu.project import Project
from homespun.ops.cpu.score import LIKELIEST, Score
from homespun.ops.layers import Head, Linear, Nonlinearity, Norm
from homespun.ops.layout import Attention, LayerCache, Layout, Rotation
from homespun.ops.reference import Ops


def fits(*sizes: int) -> bool:
    return all(size % LANES == 0 for size in sizes)


class CpuOps(Ops):
    def project(
        self, x: Tensor, linear: Linear, first: Norm | Nonlinearity | None = None, onto: Tensor | None = None
    ) -> Tensor:
        lora = linear.lora
        edges = [edge for span in lora.spans for edge in span] if lora else []
        if not (len(x) and fits(*linear.weight.shape, *edges)):
            return super().project(x, linear, first, onto)
        if isinstance(first, Norm) and first.weight.requires_grad:
            x, first = self.norm(x, first), None
        parameters = lora and lora.down, lora and lora.up, linear.weight.master(), linear.bias
        return Project.apply(x, onto, *parameters, linear, first)

    def attend(
        self,
        qkv: Tensor,
        shape: Attention,
        layout: Layout,
        rotation: Rotation | None,
        cache: LayerCache | None,
    ) -> tuple[Tensor, LayerCache | None]:
        if not fits(shape.head_size):
            return super().attend(qkv, shape, layout, rotation, cache)
        return Attend.apply(qkv, shape, layout, rotation, cache), cache

    def score(self, hidden: Tensor, head: Head, targets: Tensor) -> Tensor:
        if head.vocabulary <= LIKELIEST:
            return super().score(hidden, head, targets)
        parameters = head.weight.master(), head.table.change, head.bias
        return Score.apply(hidden, *parameters, head, targets, torch.is_grad_enabled())
