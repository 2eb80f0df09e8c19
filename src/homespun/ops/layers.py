"""The parameters that ops work on. The arithmetic itself is in `reference` and `cpu`."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]


class Nonlinearity(NamedTuple):
    """An activation function. A gated one takes [gate, value] side by side and halves the width."""

    function: Activation
    gated: bool


def frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


class Norm(nn.Module):
    """Layer norm if `centred`, else RMS norm."""

    def __init__(self, weight: Tensor, bias: Tensor | None, eps: float, centred: bool) -> None:
        super().__init__()
        self.weight = frozen(weight.float())
        self.bias = None if bias is None else frozen(bias.float())
        self.eps = eps
        self.centred = centred


class Weight(nn.Module, ABC):
    """A matrix W of [outputs, inputs], however it is stored. Calling it gives x W', differentiably."""

    def __init__(self, shape: tuple[int, int]) -> None:
        super().__init__()
        self.shape = shape
        self.centre: Tensor | None = None  # if set, this row was subtracted from each row of W

    @abstractmethod
    def forward(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def backward(self, dy: Tensor) -> Tensor:
        """dy W, the gradient at the input."""


class FloatWeight(Weight):
    """Multiplies in the matrix's own type. Inputs and outputs are fp32 whatever that is."""

    def __init__(self, matrix: Tensor) -> None:
        super().__init__((matrix.shape[0], matrix.shape[1]))
        self.matrix = frozen(matrix)

    def forward(self, x: Tensor) -> Tensor:
        return (x.to(self.matrix.dtype) @ self.matrix.T).float()

    def backward(self, dy: Tensor) -> Tensor:
        return (dy.to(self.matrix.dtype) @ self.matrix).float()


class FrozenWeight(Weight):
    """A weight that autograd cannot see into. It supplies the two products, and nothing is kept between them."""

    @abstractmethod
    def multiply(self, x: Tensor) -> Tensor: ...

    def forward(self, x: Tensor) -> Tensor:
        return _FrozenProduct.apply(x, self)


class _FrozenProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: FrozenWeight) -> Tensor:
        ctx.weight = weight
        return weight.multiply(x)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        return ctx.weight.backward(dy), None


class StreamedWeight(FrozenWeight):
    """Multiplies in fp32 and holds nothing: the matrix is read for each product and widened piece by piece."""

    ROWS_AT_ONCE = 2048

    def __init__(self, shape: tuple[int, int], read: Callable[[], Tensor]) -> None:
        super().__init__(shape)
        self.read = read

    def multiply(self, x: Tensor) -> Tensor:
        y = x.new_empty(len(x), self.shape[0])
        for piece, part in zip(self.read().split(self.ROWS_AT_ONCE), y.split(self.ROWS_AT_ONCE, dim=1), strict=True):
            torch.mm(x, piece.float().T, out=part)
        return y

    def backward(self, dy: Tensor) -> Tensor:
        dx = dy.new_zeros(len(dy), self.shape[1])
        for piece, part in zip(self.read().split(self.ROWS_AT_ONCE), dy.split(self.ROWS_AT_ONCE, dim=1), strict=True):
            dx.addmm_(part, piece.float())
        return dx


class LowRank(nn.Module):
    """LoRA on some of a linear layer's outputs.

    Projections that share an input (query, key, value) are one layer here. Each adapted one is a span of its
    outputs with its own factors: outputs `spans[i]` gain `scale * x down[:, i] up[spans[i]]'`.
    """

    def __init__(
        self, down: Tensor, up: Tensor, spans: tuple[tuple[int, int], ...], scale: float, dropout: float = 0.0
    ) -> None:
        super().__init__()
        self.down = nn.Parameter(down)  # [inputs, spans, rank]
        self.up = nn.Parameter(up)  # [outputs, rank]; rows outside every span are unused
        self.rank = up.shape[1]
        self.spans = spans
        self.scale = float(scale)
        self.dropout = dropout

    def draw_mask(self, tokens: int) -> Tensor | None:
        """Which inputs survive dropout, as [tokens, inputs] booleans, or None if all do."""
        if not (self.training and self.dropout):
            return None
        count = tokens * len(self.down)
        # Each random word decides four inputs, since drawing is what dropout spends its time on.
        words = torch.empty(-(-count // 4), dtype=torch.int64, device=self.down.device).random_(-(2**63), None)
        return words.view(torch.int16)[:count].view(tokens, -1) >= int(self.dropout * 2**16) - 2**15

    def drop(self, x: Tensor, mask: Tensor) -> Tensor:
        return x * mask.view(torch.uint8).float().div_(1 - self.dropout)


class Linear(nn.Module):
    def __init__(self, weight: Weight, bias: Tensor | None = None) -> None:
        super().__init__()
        self.weight = weight
        self.bias = None if bias is None else frozen(bias.float())
        self.lora: LowRank | None = None


class Head(nn.Module):
    """Turns hidden states into logits.

    `matrix` is the checkpoint's, padded to whole sixteens of rows. `weight` multiplies by it or, where rounding
    would suffer from what all rows have in common, by the rows less their centre. Softmax cannot tell.
    """

    ROW_MULTIPLE = 16

    def __init__(self, matrix: nn.Parameter, vocabulary: int, weight: Weight) -> None:
        super().__init__()
        self.matrix = matrix
        self.vocabulary = vocabulary
        self.weight = weight

    def forward(self, hidden: Tensor) -> Tensor:
        logits = self.weight(hidden)[:, : self.vocabulary]
        return logits if self.weight.centre is None else logits + (hidden @ self.weight.centre)[:, None]

    def centred_rows(self, tokens: Tensor) -> Tensor:
        """The rows that `weight` stands for, in fp32."""
        rows = nn.functional.embedding(tokens, self.matrix).float()
        return rows if self.weight.centre is None else rows - self.weight.centre
