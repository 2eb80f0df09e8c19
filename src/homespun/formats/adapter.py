"""An adapter as plain tensors, whichever file it came from."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor


class Factors(NamedTuple):
    """A matrix gains `scale * up @ down`."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]


class Rows(NamedTuple):
    """Take the place of these tokens' rows in the embedding or the head."""

    tokens: Tensor
    values: Tensor


@dataclass
class Adapter:
    """Modules have the names that Transformers gives them."""

    origin: str = "The adapter"
    base: str | None = None
    revision: str | None = None

    lora: dict[str, Factors] = field(default_factory=dict)  # all of one rank
    scale: float = 1.0
    dropout: float = 0.0
    targets: str | None = None  # a regular expression for the modules that must have factors
    transposed: bool = False  # the base keeps its matrices as [inputs, outputs]

    soft_prompt: Tensor | None = None  # [rows, width]
    unscaled: bool = False  # it stands for rows of the embedding, which some models then scale

    rows: dict[str, Rows] = field(default_factory=dict)
    tables: dict[str, Tensor] = field(default_factory=dict)  # take the place of a whole embedding or head

    @property
    def method(self) -> str:
        return "lora" if self.soft_prompt is None else "soft-prompt"
