"""The reference ops on any accelerator."""

from torch import Tensor

from homespun.ops.cpu.ops import CpuOps
from homespun.ops.landmarks import AnyCache, BlockCache
from homespun.ops.layout import Attention, Layout, Rotation
from homespun.ops.reference import Ops


class PortableOps(Ops):
    def attend(
        self, qkv: Tensor, shape: Attention, layout: Layout, rotation: Rotation | None, cache: AnyCache | None
    ) -> tuple[Tensor, AnyCache | None]:
        if isinstance(cache, BlockCache):  # the blocks stay off the device, and one layer's queries come to them
            return CpuOps().attend(qkv.cpu().float(), shape, layout, None, cache)[0].to(qkv.device), cache
        with qkv.device:  # for the masks
            return super().attend(qkv.float(), shape, layout, rotation, cache)
