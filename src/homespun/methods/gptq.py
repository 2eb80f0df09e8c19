"""GPTQ (Frantar et al., 2022): rounds a matrix column by column, and later columns make up for each error."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

DAMPING = 0.05  # of the mean of the inputs' second moments; a small sample needs more than the paper's 0.01
BLOCK = 128  # columns whose errors are passed on to the rest in one product
_SHRINKS = torch.linspace(1, 0.6, 11).tolist()


class Rounded(NamedTuple):
    """A symmetric grid: a weight is its step times its group's scale."""

    steps: Tensor  # [outputs, inputs], from -2 ** (bits - 1) up
    scales: Tensor  # [outputs, groups], in fp16
    groups: Tensor  # [inputs]

    def widened(self) -> Tensor:
        return self.steps * self.scales.float()[:, self.groups]


def round_to_nearest(matrix: Tensor, importance: Tensor, bits: int, group_size: int) -> Rounded:
    """Each group gets the scale with the least squared error, each input weighed by its `importance`."""
    half, groups = 2 ** (bits - 1), torch.arange(matrix.shape[1], device=matrix.device) // group_size
    blocks, weights = (
        F.pad(part, (0, -len(groups) % group_size)).unflatten(-1, (-1, group_size)) for part in (matrix, importance)
    )
    widest = torch.maximum(blocks.amax(dim=2) / (half - 1), blocks.amin(dim=2) / -half)
    scales, least = widest, torch.full_like(widest, torch.inf)
    for shrink in _SHRINKS:
        tried = (widest * shrink).clamp(min=1e-7).half().float()
        errors = (blocks / tried[..., None]).round_().clamp_(-half, half - 1).mul_(tried[..., None]).sub_(blocks)
        errors = errors.square_().mul_(weights).sum(dim=2)
        scales, least = torch.where(errors < least, tried, scales), torch.minimum(errors, least)
    return Rounded((matrix / scales[:, groups]).round_().clamp_(-half, half - 1).to(torch.int8), scales.half(), groups)


def round_with_feedback(matrix: Tensor, moments: Tensor, bits: int, group_size: int) -> Rounded:
    """`moments` are x'x of the inputs. The busiest columns go first, but groups stay runs of neighbours."""
    half, importance = 2 ** (bits - 1), moments.diagonal() / moments.diagonal().mean().clamp(min=1e-30) + DAMPING
    _, scales, groups = round_to_nearest(matrix, importance, bits, group_size)
    order = importance.argsort(descending=True, stable=True)
    damped = moments[order][:, order] / moments.diagonal().mean().clamp(min=1e-30)
    damped.diagonal().add_(DAMPING)
    # Row i of the inverse's Cholesky factor says how the later columns best take up column i's error.
    spread = torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(damped)), upper=True)
    spread /= spread.diagonal().clone()[:, None]
    columns, own_scales = matrix.T[order].contiguous(), scales.float().T.contiguous()
    steps = torch.empty_like(columns, dtype=torch.int8)
    group_of = groups[order].tolist()
    for start in range(0, len(order), BLOCK):
        stop = min(start + BLOCK, len(order))
        for index in range(start, stop):
            scale = own_scales[group_of[index]]
            column = columns[index].addmv_(columns[start:index].T, spread[start:index, index], alpha=-1)
            steps[index] = rounded = (column / scale).round_().clamp_(-half, half - 1)
            column.sub_(rounded * scale)  # from now on it is the error
        columns[stop:].addmm_(spread[start:stop, stop:].T, columns[start:stop], alpha=-1)
    return Rounded(steps[order.argsort()].T, scales, groups)
