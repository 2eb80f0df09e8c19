"""The tuned kernels behind the reference's interface. Shapes that they cannot take go to the reference."""

import torch
from torch import Tensor

from homespun.ops.cpu.attention import Attend
from homespun.ops.cpu.cached_attention import attend_cached, scratch_for
from homespun.ops.cpu.memory import as_array, empty
from homespun.ops.cpu.processor import LANES
from homespun.ops.cpu.project import Project
from homespun.ops.cpu.retrieval import Scratch, attend_retrieved
from homespun.ops.cpu.score import LIKELIEST, Score
from homespun.ops.landmarks import AnyCache, BlockCache
from homespun.ops.layers import Head, Linear, Nonlinearity, Norm
from homespun.ops.layout import Attention, Layout, Rotation
from homespun.ops.reference import Ops


def fits(*sizes: int) -> bool:
    return all(size % LANES == 0 for size in sizes)


def linear_fits(linear: Linear) -> bool:
    return fits(*linear.weight.shape, *(edge for span in (linear.lora.spans if linear.lora else ()) for edge in span))


class CpuOps(Ops):
    def project(
        self, x: Tensor, linear: Linear, first: Norm | Nonlinearity | None = None, onto: Tensor | None = None,
        unread: bool = False,
    ) -> Tensor:  # fmt: skip
        lora = linear.lora
        if not (len(x) and linear_fits(linear)):
            return super().project(x, linear, first, onto)
        of_norm = (first.weight, first.bias) if isinstance(first, Norm) else (None, None)
        parameters = lora and lora.down, lora and lora.up, linear.weight.master, linear.bias, *of_norm
        return Project.apply(x, onto, *parameters, linear, first, unread)

    def attend(
        self,
        qkv: Tensor,
        shape: Attention,
        layout: Layout,
        rotation: Rotation | None,
        cache: AnyCache | None,
    ) -> tuple[Tensor, AnyCache | None]:
        if not fits(shape.head_size):
            return super().attend(qkv, shape, layout, rotation, cache)
        if cache is None:
            return Attend.apply(qkv, shape, layout, rotation), None
        mixed = empty(len(qkv), shape.heads * shape.head_size)
        if isinstance(cache, BlockCache):
            attend_retrieved(as_array(qkv), shape, layout.table, cache, mixed, Scratch.of(len(qkv), shape, cache))
        else:
            attend_cached(as_array(qkv), shape, layout.table, rotation, cache, mixed, scratch_for(shape, cache))
        return torch.from_numpy(mixed), cache

    def score(self, hidden: Tensor, head: Head, targets: Tensor) -> Tensor:
        if head.vocabulary <= LIKELIEST:
            return super().score(hidden, head, targets)
        parameters = head.weight.master, head.table.change, head.bias
        return Score.apply(hidden, *parameters, head, targets, torch.is_grad_enabled())
