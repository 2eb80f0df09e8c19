"""Hands out the cache's slots to sequences, and finds what earlier ones have already worked out."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from homespun.data.packing import common_length
from homespun.model.network import Network
from homespun.ops.layout import Segment

FIRST_SLOTS = 4096
IDLE_BLOCKS, IDLE_SLOTS = 48, 8192  # kept for later prompts, besides the one that ended last
LEAST_SHARED = 64  # tokens; a shorter opening is copied
LOST_IN_TAKING = 32  # tokens at the end of an idle block, for which it is not worth keeping


@dataclass(eq=False)
class Block:
    """The slots of one sequence. Its first `shared` tokens lie in its root, which has no root itself."""

    adapter: Hashable
    start: int
    size: int
    tokens: np.ndarray  # with room for all that the block can take
    length: int  # how many of them have been worked out
    root: "Block | None" = None
    shared: int = 0
    busy: bool = True

    def segment(self, row: int, count: int) -> Segment:
        """For its next `count` tokens, at this row of a batch."""
        prefix = self.root.start if self.root else 0
        stop = self.start + self.length - self.shared + count
        return Segment(row, row + count, self.start, stop, prefix, prefix + self.shared)


class Slots:
    def __init__(self, network: Network) -> None:
        self.cache, self._reuses = network.new_cache(), network.reuses_slots
        self._blocks: list[Block] = []  # of the idle ones, the last to end comes last
        self._size = self._used = 0
        self._most = network.free_memory() // 2 // self.cache.slot_bytes  # unless one sequence needs more

    def best_match(self, tokens: np.ndarray, adapter: Hashable) -> tuple[Block | None, int]:
        """The block that knows most of `tokens`, and how many. The last one is always left to be worked out."""
        best: tuple[Block | None, int] = None, 0
        for block in self._blocks if self._reuses else ():
            if block.adapter is adapter and block.length >= max(best[1], 1):
                known = common_length([block.tokens[: block.length], tokens[:-1]])
                if known > best[1] or (known == best[1] > 0 and not block.root):
                    best = block, known
        return best

    def take(self, tokens: np.ndarray, spare: int, adapter: Hashable) -> Block | None:
        """A block for `tokens` and `spare` more, which holds what is known of them. None if there is no room yet."""
        source, known = self.best_match(tokens, adapter)
        root = source and (source.root or source)
        shared = min(known, source.shared if source and source.root else known)
        shared -= shared % self.cache.granule
        if source and not source.busy and source.length - known <= LOST_IN_TAKING and not self._children(source):
            self._blocks.remove(source)
        if root not in self._blocks or shared < max(LEAST_SHARED, len(tokens) - shared):
            shared = 0
        size = self.cache.whole(len(tokens) + spare - shared)
        if (start := self._find_room(size, root)) is None:
            if any(block.busy for block in self._blocks):
                return None
            self._blocks.clear()
            source, known, shared, start = None, 0, 0, 0
            size = self.cache.whole(len(tokens) + spare)
            self._grow(size)

        # The source's own slots go first, since the new block may lie on them.
        if source and known > (own := max(shared, source.shared)):
            self.cache.copy(source.start + own - source.shared, start + own - shared, known - own)
        if source and source.root and (end := min(known, source.shared)) > shared:
            self.cache.copy(source.root.start + shared, start, end - shared)
        room = np.resize(tokens, shared + size)
        self._blocks.append(block := Block(adapter, start, size, room, known, root if shared else None, shared))
        self._used = max(self._used, start + size)
        return block

    def release(self, block: Block, keep: bool = True) -> None:
        self.cache.forget(block.start)
        self._blocks.remove(block)
        block.busy, block.size = False, self.cache.whole(block.length - block.shared)
        if (keep and self._reuses and block.size) or self._children(block):
            self._blocks.append(block)
        while sum(idle := [one.size for one in self._blocks if not one.busy and one is not block]) > IDLE_SLOTS or (
            len(idle) > IDLE_BLOCKS
        ):
            if not self.evict(block):
                break

    def _children(self, block: Block) -> bool:
        return any(other.root is block for other in self._blocks)

    def evict(self, spared: Block | None = None) -> bool:
        """Drops the idle block that ended first, if there is one that no other needs."""
        roots = {block.root for block in self._blocks}
        for block in self._blocks:
            if not block.busy and block not in roots and block is not spared:
                self._blocks.remove(block)
                return True
        return False

    def _find_room(self, size: int, spared: Block | None) -> int | None:
        while True:
            start = 0
            for block in sorted(self._blocks, key=lambda block: block.start):
                if block.start - start >= size:
                    break
                start = block.start + block.size
            if start + size <= max(self._size, self._most):
                self._grow(start + size)
                return start
            if not self.evict(spared):
                return None

    def _grow(self, needed: int) -> None:
        if needed > self._size:
            size = self.cache.whole(max(needed, min(self._most, max(FIRST_SLOTS, 2 * needed))))
            self.cache.resize(size, self._used)
            self._size = size
