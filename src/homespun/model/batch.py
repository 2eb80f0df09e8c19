"""A batch is one flat run of tokens, for training, scoring and generation alike."""

from dataclasses import dataclass

from torch import Tensor

from homespun.ops.layout import Layout


@dataclass(frozen=True)
class Batch:
    ids: Tensor  # [tokens]; -n to -1 stand for the n rows of a soft prompt
    layout: Layout
    scored: Tensor  # the rows, ascending, whose next token is wanted
    targets: Tensor | None = None  # the token that follows each scored row, where it is known
