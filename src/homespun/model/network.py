"""What training, scoring and generation need of a model, whether our decoder runs it or Transformers does."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from homespun.formats.landmarks import Landmarks
from homespun.model.batch import Batch
from homespun.model.devices import Device
from homespun.model.naming import Part
from homespun.ops.layers import LowRank, TokenTable
from homespun.ops.layout import GROUP, Layout, Segment

UNLIMITED = 2**20  # the context length of a model that has no limit of its own


class Site(NamedTuple):
    """A linear layer that can take a LoRA."""

    holder: Any  # has the attribute `lora`
    inputs: int
    parts: list[Part]
    read: Callable[[], Tensor]  # its matrix, [outputs, inputs]


class Cache(ABC):
    """What earlier tokens left for later ones, in numbered slots. It starts with none."""

    slot_bytes: int
    granule: int = GROUP  # slots
    stride: int = 1  # a prompt that takes several passes must be cut at multiples of this
    lanes_ahead = steps_ahead = 0  # how many answers `run_ahead` takes, and how many tokens it writes for each

    def whole(self, slots: int) -> int:
        return -(-slots // self.granule) * self.granule

    @abstractmethod
    def resize(self, slots: int, used: int) -> None:
        """Keeps what the first `used` slots hold. Both numbers are whole granules."""

    @abstractmethod
    def copy(self, source: int, target: int, count: int) -> None:
        """Both runs of slots start a granule, and they may overlap."""

    def run_ahead(self, batch: Batch, adapter: Hashable, counts: list[int], choose: Any, state: Any) -> Any:
        raise NotImplementedError

    def forget(self, start: int) -> None:  # noqa: B027
        """The sequence whose own slots begin here is over."""


class Network(nn.Module, ABC):
    vocabulary: int
    context_length: int
    embedding_scale: float
    table_names: tuple[str, str]  # of the embedding and the head, as Transformers has them
    product_type: torch.dtype  # where Transformers runs it
    reuses_slots: bool = True  # a sequence can go on from any slots that another one filled
    scores_through_cache: bool = False  # it has no `loss`
    landmarks: Landmarks | None = None
    transposed: bool = False  # Transformers keeps its linear layers as [inputs, outputs]

    def __init__(self, device: Device) -> None:
        super().__init__()
        self.device = device
        self.soft_prompt: nn.Parameter | None = None  # [rows, width], scaled like embedded tokens
        self.budget: int | None = None  # bytes that the process may take
        self.base_landmarks: Landmarks | None = None  # those that it has without its adapter, and before training
        self.guest: Hashable = None  # the adapter that is on for the time being, in place of its own

    @property
    @abstractmethod
    def tables(self) -> tuple[TokenTable, TokenTable]:
        """The embedding's and the head's, which are one object if they are tied."""

    @abstractmethod
    def sites(self) -> list[Site]: ...

    @abstractmethod
    def forward(self, batch: Batch, cache: Any = None) -> tuple[Tensor, Any]:
        """The logits of the scored rows, and the cache with the batch added."""

    @abstractmethod
    def loss(self, batch: Batch, recompute: float = 0) -> Tensor:
        """The summed cross-entropy of the batch's targets. `recompute` is a share of the layers."""

    @abstractmethod
    def new_cache(self) -> Cache: ...

    @abstractmethod
    def grow(self, vocabulary: int) -> None:
        """Gives the tables more rows, which start at the mean of the others."""

    @abstractmethod
    def untie(self) -> None:
        """Gives the head a table of its own."""

    @abstractmethod
    def merge(self) -> None:
        """Moves LoRA and changed rows into the weights, adding in fp32."""

    @abstractmethod
    def unfreeze(self) -> None:
        """Makes every weight trainable, in fp32."""

    def refresh(self) -> None:
        """Call it after trained weights have changed."""

    @abstractmethod
    def save(self, folder: Path, dtype: torch.dtype) -> None:
        """Writes the weights and the config, as Transformers reads them."""

    @property
    def soft_length(self) -> int:
        return 0 if self.soft_prompt is None else len(self.soft_prompt)

    @torch.no_grad()
    def logits(self, ids: Sequence[int]) -> Tensor:
        """For the token after each of `ids`, in the very arithmetic that generation has."""
        tokens, cache = torch.tensor([*range(-self.soft_length, 0), *ids]), self.new_cache()
        cache.resize(cache.whole(len(tokens)), 0)
        layout = Layout((Segment(0, len(tokens), 0, len(tokens)),))
        return self(Batch(tokens, layout, torch.arange(self.soft_length, len(tokens))), cache)[0].cpu()

    def embed(self, ids: Tensor) -> Tensor:
        x = self.tables[0](ids.clamp(min=0)) * self.embedding_scale
        if self.soft_prompt is None:
            return x
        soft = ids < 0
        rows = nn.functional.embedding((ids[soft] + len(self.soft_prompt)).to(x.device), self.soft_prompt)
        return x.index_put((soft,), rows)

    def train(self, mode: bool = True) -> Self:
        """Only LoRA has dropout, also where Transformers runs the model."""
        for module in self.modules():
            if isinstance(module, LowRank) and module.dropout:
                module.training = mode
        return self

    def free_memory(self) -> int:
        """For a cache."""
        return self.device.free_memory(self.budget)

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.named_parameters() if parameter.requires_grad}

    def fingerprint(self) -> str:
        """Of a sample of the weights, rounded so that a copy in a wider type has the same."""
        sites, digest = self.sites(), hashlib.sha256()
        for matrix in [
            self.tables[0].matrix,
            *(site.read() for site in sites[:1] + sites[len(sites) // 2 :: 5][:3] + sites[-1:]),
        ]:
            digest.update(matrix.detach()[:256].cpu().bfloat16().contiguous().view(torch.int16).numpy().tobytes())
        return digest.hexdigest()[:32]


def with_mean_rows(table: Tensor, known: int, wanted: int) -> Tensor:
    mean = table[:known].mean(dim=0, dtype=torch.float32).to(table.dtype)
    return torch.cat([table[:known], mean.expand(wanted - known, *mean.shape)])
