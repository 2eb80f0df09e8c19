"""The parameters that ops work on. The arithmetic itself is in `reference` and `cpu`."""

from abc import ABC, abstractmethod
from typing import Literal, NamedTuple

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

    shape: tuple[int, int]

    @abstractmethod
    def forward(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def backward(self, dy: Tensor) -> Tensor:
        """dy W, the gradient at the input."""


class FloatWeight(Weight):
    """Multiplies in the matrix's own type. Inputs and outputs are fp32 whatever that is."""

    def __init__(self, matrix: Tensor) -> None:
        super().__init__()
        self.shape = (matrix.shape[0], matrix.shape[1])
        self.matrix = frozen(matrix)

    def forward(self, x: Tensor) -> Tensor:
        return (x.to(self.matrix.dtype) @ self.matrix.T).float()

    def backward(self, dy: Tensor) -> Tensor:
        return (dy.to(self.matrix.dtype) @ self.matrix).float()


class LowRank(nn.Module):
    """LoRA on some of a linear layer's outputs.

    Projections that share an input (query, key, value) are one layer here. Each adapted one is a span of its
    outputs with its own factors: outputs `spans[i]` gain `scale * x down[i]' up[spans[i]]'`.
    """

    def __init__(
        self, down: Tensor, up: Tensor, spans: tuple[tuple[int, int], ...], scale: float, dropout: float = 0.0
    ) -> None:
        super().__init__()
        self.down = nn.Parameter(down)  # [spans, rank, inputs]
        self.up = nn.Parameter(up)  # [outputs, rank]; rows outside every span are unused
        self.spans = spans
        self.scale = scale
        self.dropout = dropout

    def draw_mask(self, tokens: int) -> Tensor | None:
        """Which inputs survive dropout, as [tokens, inputs] booleans, or None if all do."""
        if not (self.training and self.dropout):
            return None
        return torch.rand(tokens, self.down.shape[2], device=self.down.device) >= self.dropout


class Linear(nn.Module):
    def __init__(self, weight: Weight, bias: Tensor | None = None) -> None:
        super().__init__()
        self.weight = weight
        self.bias = None if bias is None else frozen(bias.float())
        self.lora: LowRank | None = None
