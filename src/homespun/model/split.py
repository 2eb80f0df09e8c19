"""A model whose matrices are held elsewhere. Here are only its adapter and its tables, which are read row by row."""

from abc import abstractmethod
from typing import Any

from torch import Tensor

from homespun.model.build import Reader
from homespun.model.devices import CPU
from homespun.model.native import NativeNetwork
from homespun.model.slicing import Shard
from homespun.ops.layers import TokenTable


class SplitNetwork(NativeNetwork):
    scores_through_cache = True

    def __init__(self, reader: Reader, config: dict[str, Any], count: int) -> None:
        super().__init__(reader, config, CPU)
        self.shards = [Shard(self.decoder.spec, rank, count) for rank in range(count)]
        self.has_new_tables = False  # than those that the shards have, or would read

    @abstractmethod
    def start(self) -> str:
        """Hands out the weights, and says where they are."""

    def _replace_head(self, table: TokenTable, bias: Tensor | None) -> None:
        super()._replace_head(table, bias)
        self.has_new_tables = True
