"""The one generation loop. Each step is a pass through the model for all answers under way, which come and go."""

from collections import deque
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from homespun.data.packing import common_length
from homespun.errors import RunError
from homespun.generation.continuation import Continuation
from homespun.generation.slots import Block, Slots
from homespun.loading.model import Model
from homespun.model.batch import Batch
from homespun.ops.layout import GROUP, Layout

ANSWERS_AT_ONCE = 48
ROWS_AT_ONCE = 504  # whole tiles
MOST_GUESSES = 17
LEAST_SPARE = 256  # slots set aside for an answer at first. If it outgrows them, it moves.


@dataclass(eq=False)
class _Lane:
    answer: Continuation
    context: list[int]  # that the block was made for; a hook may give the answer another
    block: Block
    known: int  # tokens in the block's array, with the soft prompt
    guesses: list[int] = field(default_factory=list)

    @property
    def unread(self) -> int:
        return self.known - self.block.length


class Engine:
    """Runs the models that share some weights. Any thread may submit, and any may step."""

    def __init__(self, model: Model) -> None:
        self._network, self._lock = model.module, model.shared.lock
        self._slots = Slots(self._network)
        self._waiting: deque[Continuation] = deque()
        self._lanes: list[_Lane] = []
        self._stepping = False
        with self._lock:
            self._stamp = self._weights_stamp()

    @classmethod
    def of(cls, model: Model) -> "Engine":
        """The one that keeps this model's cache from call to call."""
        shared, in_use = model.shared, model.shared.engine
        if not shared.lock.acquire(blocking=in_use is None):
            return in_use
        try:
            if shared.engine and shared.engine._stepping:  # this very thread is, so a hook is asking
                return cls(model)
            if not shared.engine or shared.engine._stamp != shared.engine._weights_stamp():
                shared.engine = cls(model)
            return shared.engine
        finally:
            shared.lock.release()

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._lanes)

    def submit(self, answers: Iterable[Continuation]) -> None:
        """To withdraw one, stop it."""
        self._waiting.extend(answers)

    def forget(self) -> None:
        """Drops what was kept of answers that have ended."""
        with self._lock:
            while self._slots.evict():
                pass

    def run(self, answers: Sequence[Continuation]) -> Generator[None, None, None]:
        """Submits them, and yields after each step until all have ended."""
        self.submit(answers)
        try:
            while not all(answer.finish_reason for answer in answers):
                self.step()
                yield
        finally:
            for answer in answers:
                answer.stop()

    def finish(self, answers: Sequence[Continuation]) -> None:
        deque(self.run(answers), maxlen=0)

    def step(self) -> list[Continuation]:
        """Gives the answers that moved on. If another thread is stepping, that does for this one too."""
        if not self._lock.acquire(timeout=0.005):
            return []
        try:
            self._stepping = True
            self._retire()
            self._admit()
            moved = []
            for outfit in dict.fromkeys(lane.block.adapter for lane in self._lanes):
                moved += self._advance([lane for lane in self._lanes if lane.block.adapter is outfit])
            self._retire()
            return moved
        finally:
            self._stepping = False
            self._lock.release()

    def _retire(self) -> None:
        """Frees the lanes of answers that ended, and sends back to the queue those that need another block."""
        for lane in self._lanes[::-1]:
            answer = lane.answer
            if answer.finish_reason or answer.context is not lane.context or not lane.unread:
                self._lanes.remove(lane)
                self._slots.release(lane.block, keep=not answer.error)
                if not answer.finish_reason:
                    self._waiting.appendleft(answer)

    def _admit(self) -> None:
        while self._waiting and len(self._lanes) < ANSWERS_AT_ONCE:
            if not (answer := self._waiting[0]).finish_reason:
                if sum(lane.unread for lane in self._lanes) >= ROWS_AT_ONCE:
                    return
                tokens, outfit = np.array([*range(-answer.model.soft_length, 0), *answer.context]), answer.model.outfit
                if self._will_be_known(tokens, outfit):
                    return
                spare = min(max(answer.room - 1, 0), max(LEAST_SPARE, len(answer.token_ids)))
                try:
                    if not (block := self._slots.take(tokens, spare, outfit)):
                        return
                except RunError as error:  # the cache could not grow, and other answers may not need it to
                    answer.fail(error)
                    continue
                self._lanes.append(_Lane(answer, answer.context, block, len(tokens)))
            self._waiting.popleft()

    def _will_be_known(self, tokens: np.ndarray, outfit: object) -> bool:
        """Whether it pays to wait for a prompt that is being read, and opens in the same way."""
        reading = [lane for lane in self._lanes if lane.unread >= GROUP and lane.block.adapter is outfit]
        coming = max((common_length([lane.block.tokens[: lane.known], tokens]) for lane in reading), default=0)
        return (
            self._network.reuses_slots and coming > GROUP and coming > GROUP + self._slots.best_match(tokens, outfit)[1]
        )

    def _advance(self, lanes: list[_Lane]) -> list[Continuation]:
        """One pass, for lanes with the same adapter."""
        try:
            with torch.no_grad(), lanes[0].answer.model.active():
                logits, taken = self._run_ahead(lanes) if self._can_run_ahead(lanes) else self._one_pass(lanes)
        except Exception as error:  # noqa: BLE001 - each answer's owner gets it
            for lane in lanes:
                lane.answer.fail(error)
            return [lane.answer for lane in lanes]
        moved, row = [], 0
        for lane, count in taken:
            if count < lane.unread:
                lane.block.length += count
                continue
            rows = 1 + len(lane.guesses)
            self._accept(lane, logits[row : row + rows])
            moved.append(lane.answer)
            row += rows
        return moved

    def _one_pass(self, lanes: list[_Lane]) -> tuple[np.ndarray, list[tuple[_Lane, int]]]:
        batch, taken = self._plan(lanes)
        return self._network(batch, self._slots.cache)[0].cpu().numpy(), taken

    def _can_run_ahead(self, lanes: list[_Lane]) -> bool:
        is_free = len(lanes) <= self._slots.cache.lanes_ahead and not self._waiting
        return is_free and all(lane.unread == 1 and not lane.answer.is_steered for lane in lanes)

    def _run_ahead(self, lanes: list[_Lane]) -> tuple[np.ndarray, list[tuple[_Lane, int]]]:
        """The device samples for itself, for several steps. What it picks is then checked like any other guess."""
        from homespun.generation.mesh_samplers import chooser, state_of

        cache, network, answers = self._slots.cache, self._network, [lane.answer for lane in lanes]
        counts = [min(cache.steps_ahead, lane.answer.room, len(lane.block.tokens) - lane.known + 1) for lane in lanes]
        layout = Layout(tuple(lane.block.segment(row, 1) for row, lane in enumerate(lanes)))
        batch = Batch(torch.tensor([answer.context[-1] for answer in answers]), layout, torch.arange(len(lanes)))
        state = state_of(answers, cache.lanes_ahead, cache.steps_ahead, network.vocabulary)
        tokens, logits = cache.run_ahead(
            batch, network.guest, counts, chooser(answers[0].settings.sampler_order), state
        )
        for lane, own, count in zip(lanes, tokens, counts, strict=False):
            lane.guesses = own[: count - 1].tolist()
        rows = [own[:count] for own, count in zip(logits, counts, strict=True)]
        return np.concatenate(rows), list(zip(lanes, counts, strict=True))

    def _plan(self, lanes: list[_Lane]) -> tuple[Batch, list[tuple[_Lane, int]]]:
        """Answers under way go first, and prompts fill the rest. Also gives how many tokens each lane has in it."""
        # The more answers share a pass, the less of it is spent waiting for memory, and the more a guess costs.
        worthwhile = min(0.9, 0.15 + 0.1 * len(lanes))
        scored: list[int] = []
        ids, segments, taken, rows = [], [], [], 0
        for lane in sorted(lanes, key=lambda lane: lane.unread > 1):
            if rows >= ROWS_AT_ONCE:
                break
            answer, block, lane.guesses = lane.answer, lane.block, []
            if lane.unread == 1 and answer.speculator and self._network.reuses_slots:
                most = min(MOST_GUESSES, answer.room - 1, len(block.tokens) - lane.known, ROWS_AT_ONCE - rows - 1)
                lane.guesses = answer.speculator.guess(max(most, 0), worthwhile)
                block.tokens[lane.known : lane.known + len(lane.guesses)] = lane.guesses
            count = lane.unread + len(lane.guesses)
            if rows + count > 1.1 * ROWS_AT_ONCE:  # a small rest may as well come along
                count = min(
                    count, ROWS_AT_ONCE - rows + (rows - ROWS_AT_ONCE - block.length) % self._slots.cache.stride
                )
            ids.append(block.tokens[block.length : block.length + count])
            segments.append(block.segment(rows, count))
            scored += range(rows + lane.unread - 1, rows + count)
            taken.append((lane, count))
            rows += count
        batch = Batch(
            torch.from_numpy(np.concatenate(ids)), Layout(tuple(segments)), torch.tensor(scored, dtype=torch.long)
        )
        return batch, taken

    def _accept(self, lane: _Lane, logits: np.ndarray) -> None:
        """Draws a token from each row in turn, for as long as that is the token that was guessed."""
        answer, block, speculator = lane.answer, lane.block, lane.answer.speculator
        for right, (row, guess) in enumerate(zip(logits, [*lane.guesses, None], strict=True)):  # noqa: B007
            block.length = lane.known
            try:
                if not answer.finish_reason:
                    answer.advance(row)
            except Exception as error:  # noqa: BLE001 - it is this answer's alone
                answer.fail(error)
            if answer.finish_reason or answer.context is not lane.context or lane.known == len(block.tokens):
                break
            block.tokens[lane.known] = token = answer.context[-1]
            lane.known += 1
            if token != guess:
                break
        if speculator and lane.guesses:
            speculator.learn(len(lane.guesses), right)

    def _weights_stamp(self) -> list[tuple[int, int]]:
        """It changes if the caller writes to a parameter, after which the cache is stale."""
        return sorted(
            (id(tensor), 0 if tensor.is_inference() else tensor._version) for tensor in self._network.parameters()
        )
