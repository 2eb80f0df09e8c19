"""The parameters that ops work on. The arithmetic itself is in `reference` and `cpu`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]
Move = Callable[[Tensor], Tensor]
STRETCHES = 2**13  # of dropout masks
FLOAT_TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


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

    product_type = torch.float32  # its products are no finer than this
    master: nn.Parameter | None  # the parameter that W stands for, if it is trained

    def __init__(self, shape: tuple[int, int]) -> None:
        super().__init__()
        self.shape = shape
        self.centre: Tensor | None = None  # if set, this row was subtracted from each row of W
        self.register_parameter("master", None)

    @abstractmethod
    def multiply(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        """It may put the result in `out`."""

    @abstractmethod
    def backward(self, dy: Tensor, out: Tensor | None = None) -> Tensor:
        """dy W, the gradient at the input."""

    def move(self, move: Move) -> None:
        """Puts each large tensor that it holds where `move` says."""

    def forward(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        return _Product.apply(x, self.master, self) if out is None else self.multiply(x, out)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, master: Tensor | None, weight: Weight) -> Tensor:
        ctx.weight = weight
        ctx.save_for_backward(None if master is None else x)
        return weight.multiply(x)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        [x] = ctx.saved_tensors
        d_master = None if x is None else _in_its_type(dy.T, x.to(ctx.weight.product_type), None)
        return ctx.weight.backward(dy), d_master, None


class FloatWeight(Weight):
    """Multiplies in the matrix's own type. Inputs and outputs are fp32 whatever that is."""

    def __init__(self, matrix: Tensor) -> None:
        super().__init__((matrix.shape[0], matrix.shape[1]))
        self.matrix = frozen(matrix.detach())

    @property
    def product_type(self) -> torch.dtype:  # type: ignore[override]
        return self.matrix.dtype

    def multiply(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        return _in_its_type(x, self.matrix.T, out)

    def backward(self, dy: Tensor, out: Tensor | None = None) -> Tensor:
        return _in_its_type(dy, self.matrix, out)

    def move(self, move: Move) -> None:
        self.matrix = frozen(move(self.matrix.data))


def _in_its_type(x: Tensor, matrix: Tensor, out: Tensor | None) -> Tensor:
    if matrix.dtype == x.dtype:
        return torch.mm(x, matrix, out=out)
    product = x.to(matrix.dtype) @ matrix
    return product.float() if out is None else out.copy_(product)


class PiecewiseWeight(Weight):
    """Multiplies in fp32, by a few rows at a time, which are widened for each product."""

    ROWS_AT_ONCE = 512

    @abstractmethod
    def pieces(self) -> Iterator[Tensor]:
        """The rows in order. Each piece is good until the next, and may be written to."""

    def multiply(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        y = x.new_empty(len(x), self.shape[0]) if out is None else out
        for piece, part in zip(self.pieces(), y.split(self.ROWS_AT_ONCE, dim=1), strict=True):
            torch.mm(x, piece.T.to(x.device), out=part)
        return y

    def backward(self, dy: Tensor, out: Tensor | None = None) -> Tensor:
        dx = dy.new_zeros(len(dy), self.shape[1]) if out is None else out.zero_()
        for piece, part in zip(self.pieces(), dy.split(self.ROWS_AT_ONCE, dim=1), strict=True):
            dx.addmm_(part, piece.to(dy.device))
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

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        """What the layer's outputs gain. `mask` is from `draw_mask`."""
        narrowed, pieces, end = self.narrow(x, mask), [], 0
        for thin, (start, stop) in zip(narrowed.split(self.rank, dim=1), self.spans, strict=True):
            pieces += [thin.new_zeros(len(x), start - end), thin @ self.up[start:stop].T]
            end = stop
        return torch.cat([*pieces, narrowed.new_zeros(len(x), len(self.up) - end)], dim=1)

    def narrow(self, x: Tensor, mask: Tensor | None) -> Tensor:
        return (x if mask is None else self.drop(x, mask)) @ self.down.flatten(1) * self.scale

    @torch.no_grad()
    def add_to(self, matrix: Tensor) -> Tensor:
        """A copy of the layer's matrix, in fp32, that does this LoRA's work as well."""
        merged = matrix.to(self.up.device, torch.float32, copy=True)
        for down, (start, stop) in zip(self.down.unbind(1), self.spans, strict=True):
            merged[start:stop].addmm_(self.up[start:stop], down.T, alpha=self.scale)
        return merged

    def draw_mask(self, tokens: int) -> Tensor | None:
        """Which inputs survive dropout, as [tokens, inputs] booleans, or None if all do."""
        if not (self.training and self.dropout):
            return None
        # Drawing for every input would take a fifth of a step, so each token gets a random stretch of one long draw.
        # It is seeded from torch's generator, whose state is then all that must be saved and put back.
        random, inputs = np.random.default_rng(int(torch.randint(2**62, ()))), len(self.down)
        words = -(-inputs // 8)  # bytes are fetched eight at a time
        draws = random.integers(2**16, size=8 * (STRETCHES + words), dtype=np.uint16) >= int(self.dropout * 2**16)
        survives, starts = (
            torch.from_numpy(part).to(self.down.device, non_blocking=True)
            for part in (draws.view(np.int64), random.integers(STRETCHES, size=tokens))
        )
        return survives.unfold(0, words, 1)[starts].view(torch.bool)[:, :inputs].contiguous()

    def drop(self, x: Tensor, mask: Tensor) -> Tensor:
        return x * mask.view(torch.uint8).float().div_(1 - self.dropout)


class Linear(nn.Module):
    def __init__(self, weight: Weight, bias: Tensor | None = None) -> None:
        super().__init__()
        self.weight = weight
        self.bias = None if bias is None else frozen(bias.float())
        self.lora: LowRank | None = None
        self.is_partial = False  # it has only some of the inputs, and other shards have the rest


class TokenTable(nn.Module):
    """A row for each token. An adapter can add a `change` to some rows and leave the matrix frozen."""

    def __init__(self, matrix: nn.Parameter) -> None:
        super().__init__()
        self.matrix = matrix  # [vocabulary and any padding, width], in the checkpoint's own type
        self.changed: Tensor = nn.Buffer(torch.empty(0, dtype=torch.long))  # ascending
        self.change: nn.Parameter | None = None  # [changed, width]

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens.to(self.matrix.device)
        adds_up = self.matrix.is_cpu and self.matrix.grad is not None  # a dense gradient would be a second table
        rows = F.embedding(tokens, self.matrix, sparse=adds_up).float()
        if self.change is None:
            return rows
        places = torch.searchsorted(self.changed, tokens).clamp(max=len(self.changed) - 1)
        return rows + F.embedding(places, self.change) * (self.changed[places] == tokens)[..., None]

    def correct(self, logits: Tensor, hidden: Tensor) -> Tensor:
        """From the logits that the matrix gives to those of the changed rows."""
        return logits if self.change is None else logits.index_add(-1, self.changed, (hidden @ self.change.T).float())

    @torch.no_grad()
    def merge(self) -> None:
        if self.change is not None:
            self.matrix.data = self.matrix.float().index_add(0, self.changed, self.change)
            self.change = None


class Head(nn.Module):
    """Turns hidden states into logits.

    The table is padded to whole sixteens of rows. `weight` multiplies by its matrix or, where rounding would
    suffer from what all rows have in common, by the rows less their centre. Softmax cannot tell.
    """

    ROW_MULTIPLE = 16

    def __init__(self, table: TokenTable, vocabulary: int, weight: Weight, bias: Tensor | None = None) -> None:
        super().__init__()
        self.table = table
        self.vocabulary = vocabulary
        self.weight = weight
        self.bias = None if bias is None else frozen(bias.float())  # padded like the table

    def forward(self, hidden: Tensor) -> Tensor:
        logits = self.centred_logits(hidden)[:, : self.vocabulary]
        return logits if self.weight.centre is None else logits + (hidden @ self.weight.centre)[:, None]

    def centred_logits(self, hidden: Tensor) -> Tensor:
        logits = self.table.correct(self.weight(hidden), hidden)
        return logits if self.bias is None else logits + self.bias

    def centred_rows(self, tokens: Tensor) -> Tensor:
        rows = self.table(tokens)
        return rows if self.weight.centre is None else rows - self.weight.centre
