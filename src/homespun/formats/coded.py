"""The one form into which every quantised format is read, without rounding or widening."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from homespun.formats.bit_packing import pack, unpack


class Grid(NamedTuple):
    """What a config says of all its matrices, which is enough to tell their size."""

    bits: int
    group_size: int  # or -1, for one group
    symmetric: bool


NF4_GRID = Grid(4, 64, symmetric=True)


class Coded(NamedTuple):
    """W[n, k] = scales[g, n] * (levels[code[k, n]] - zeros[g, n]), where g = groups[k]."""

    words: Tensor  # [inputs * bits / 32, outputs]: the codes, packed along the inputs
    scales: Tensor  # [groups, outputs], in fp32
    zeros: Tensor
    groups: Tensor  # [inputs]
    levels: Tensor  # [2 ** bits]

    @classmethod
    def on_grid(cls, words: Tensor, bits: int, scales: Tensor, zeros: Tensor, groups: Tensor) -> "Coded":
        """With evenly spaced levels. Raises `ValueError` if the parts do not fit together."""
        if int(groups.min()) < 0 or int(groups.max()) + 1 != len(scales):
            raise ValueError(f"it has scales for {len(scales)} groups, and its inputs make {int(groups.max()) + 1}")
        if words.dtype != torch.int32 or words.shape != (-(-len(groups) * bits // 32), scales.shape[1]):
            raise ValueError(f"its codes are not those of {scales.shape[1]} outputs and {len(groups)} inputs")
        return cls(words, scales.float(), zeros.float().expand_as(scales), groups.long(), torch.arange(2.0**bits))

    @property
    def bits(self) -> int:
        return len(self.levels).bit_length() - 1

    @property
    def is_on_grid(self) -> bool:
        return torch.equal(self.levels, torch.arange(float(len(self.levels))))

    def codes(self) -> Tensor:
        return unpack(self.words, self.bits)[: len(self.groups)]

    def widened(self) -> Tensor:
        """[outputs, inputs], in fp32. This is the definition that the kernels are tested against."""
        codes = self.codes()
        matrix = torch.empty(codes.shape)
        for rows, own, groups in zip(*(part.split(256) for part in (matrix, codes, self.groups)), strict=True):
            torch.mul(self.levels[own.int()] - self.zeros[groups], self.scales[groups], out=rows)
        return matrix.T

    def reordered(self, outputs: Tensor | None) -> "Coded":
        if outputs is None:
            return self
        return self._replace(words=self.words[:, outputs], scales=self.scales[:, outputs], zeros=self.zeros[:, outputs])

    def narrowed(self, inputs: slice) -> "Coded | None":
        """None unless those inputs fill whole words."""
        kept, groups = self.groups[inputs].unique(return_inverse=True)
        if len(groups) * self.bits % 32:
            return None
        words = self.words if len(groups) == len(self.groups) else pack(self.codes()[inputs], self.bits)
        return Coded(words, self.scales[kept], self.zeros[kept], groups, self.levels)

    def in_blocks(self, block: int) -> "tuple[Coded, Tensor] | None":
        """With its inputs in order of their groups and in 4 bits at least, and that order. None if a block is mixed."""
        groups, order = self.groups.sort(stable=True)
        if len(groups) % block or not torch.equal(groups[::block], groups[block - 1 :: block]):
            return None
        if self.bits >= 4 and torch.equal(groups, self.groups):
            return self, order
        bits = max(self.bits, 4)
        levels = self.levels if bits == self.bits else torch.arange(2.0**bits)
        return self._replace(words=pack(self.codes()[order], bits), groups=groups, levels=levels), order

    @classmethod
    def joined(cls, parts: Sequence["Coded"]) -> "Coded | None":
        """One matrix with all their outputs, if they have the same groups and levels."""
        first = parts[0]
        if not all(torch.equal(part.groups, first.groups) and torch.equal(part.levels, first.levels) for part in parts):
            return None
        if len(parts) == 1:
            return first
        words, scales, zeros = (torch.cat([part[index] for part in parts], dim=1) for index in range(3))
        return cls(words, scales, zeros, first.groups, first.levels)
