"""Guesses the next few tokens, so that one pass can check them all.

A guess is kept only if it is the very token that the sampler then draws, so no answer ever depends on the guessing.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

LONGEST_MATCH = 12  # beyond it, a longer match is no better evidence
PLACES_TRIED = 8  # of the last two tokens' earlier occurrences
PROBE_EVERY = 24  # passes, after which a draft model that seemed not to pay gets another chance
_DRAFT = 0  # the kind of a draft model's guesses; that of a guess from the text is the length of its match


class Draft(NamedTuple):
    guess: Callable[[list[int], int], list[int]]  # from a context and a count
    cost: float  # of one of its tokens, as a share of one of the model's


class Speculator:
    """Follows one growing context, and learns how often each kind of guess is right in it."""

    def __init__(self, context: list[int], draft: Draft | None) -> None:
        self._context, self._draft = context, draft
        self._followers: defaultdict[tuple[int, int], list[int]] = defaultdict(list)  # the places after each pair
        self._indexed = 2
        # They start as two imagined tries at the rate of ordinary prose.
        self._tries = [2.0] * (LONGEST_MATCH + 1)
        self._hits = [1.4, *(2 * length / (length + 5) for length in range(1, LONGEST_MATCH + 1))]
        self._kinds: list[int] = []
        self._idle = 0

    def guess(self, most: int, worthwhile: float) -> list[int]:
        """As many tokens as each have a `worthwhile` chance to be reached and right."""
        place, length = self._longest_match()
        kinds = [min(length + ahead, LONGEST_MATCH) for ahead in range(most)] if length else []
        self._kinds = self._likely(kinds, worthwhile)
        if self._kinds or not self._draft:
            guesses = self._context[place : place + len(self._kinds)]
            return (guesses * len(self._kinds))[: len(self._kinds)]  # a match that runs into the end repeats itself
        self._idle += 1
        self._kinds = self._likely([_DRAFT] * most, worthwhile + self._draft.cost)
        if not self._kinds and most and self._idle % PROBE_EVERY == 0:
            self._kinds = [_DRAFT]
        return self._draft.guess(self._context, len(self._kinds)) if self._kinds else []

    def learn(self, guessed: int, right: int) -> None:
        for index, kind in enumerate(self._kinds[: min(guessed, right + 1)]):
            self._tries[kind] = 0.95 * self._tries[kind] + 1
            self._hits[kind] = 0.95 * self._hits[kind] + (index < right)

    def _likely(self, kinds: list[int], worthwhile: float) -> list[int]:
        chance = 1.0
        for count, kind in enumerate(kinds):
            if (chance := chance * self._hits[kind] / self._tries[kind]) < worthwhile:
                return kinds[:count]
        return kinds

    def _longest_match(self) -> tuple[int, int]:
        """The place that follows the longest earlier copy of the context's ending, and that copy's length."""
        context, best = self._context, (0, 0)
        for place in range(self._indexed, len(context)):
            self._followers[context[place - 2], context[place - 1]].append(place)
        self._indexed = max(2, len(context))
        for place in self._followers.get((context[-2], context[-1]), [])[-PLACES_TRIED:] if len(context) > 2 else ():
            length = 2
            while length < min(place, 4 * LONGEST_MATCH) and context[place - length - 1] == context[-length - 1]:
                length += 1
            best = max(best, (length, place))
        return best[1], best[0]
