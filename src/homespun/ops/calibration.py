"""What int8 must know of a matrix's inputs, and how they are balanced against it, on any device."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Calibration(NamedTuple):
    """What a matrix's inputs look like, channel by channel."""

    centre: Tensor  # the median row
    sink: Tensor  # the direction, of length 1, in which sequences' first tokens lie from it
    spread: Tensor  # the root mean square of what remains, each row having been scaled to length 1

    @classmethod
    def measure(cls, x: Tensor, first: Tensor) -> "Calibration":
        """From inputs [tokens, channels], and booleans that mark the first tokens."""
        centre = x.median(dim=0).values
        sink = F.normalize((x[first] - centre).sum(dim=0), dim=0)
        rest = x - centre
        rest -= torch.outer(rest @ sink, sink)
        return cls(centre, sink, F.normalize(rest, dim=1).square().mean(dim=0).sqrt())

    def balance(self, blocks: Iterable[Tensor]) -> tuple[Tensor, Tensor]:
        """Each input's gain, and the matrix's products with the centre and the sink. It uses up `blocks` of rows."""
        anchors, squares, products = torch.stack([self.centre, self.sink]), torch.zeros_like(self.spread), []
        for block in blocks:
            products.append(anchors @ block.T)
            squares += block.square_().sum(dim=0)
        sizes = (_floored(squares.sqrt()) / _floored(self.spread)).sqrt()
        return random_signs(len(sizes)).to(sizes.device) * sizes, torch.cat(products, dim=1)


def random_signs(channels: int) -> Tensor:
    """They keep the rotation from piling a row of like values into one channel."""
    return torch.randint(2, (channels,), generator=torch.Generator().manual_seed(0)) * 2.0 - 1


def _floored(sizes: Tensor) -> Tensor:
    """Relative sizes. A channel that was silent in the sample may speak later, so none counts as nothing."""
    return (sizes / sizes.mean().clamp(min=1e-30)).clamp(min=0.05)
