"""Races ways of doing the same thing."""

import time
from collections.abc import Callable, Mapping

WORTHWHILE = 1.25  # the least gain that pays for converting to and fro
ROUNDS = 12


def fastest[Way](
    ways: Mapping[str, Way], work: Callable[[Way], object], wait: Callable[[], None] = lambda: None
) -> dict[str, float]:
    """Each one's best time. They take turns, so that a busy moment does not fall on one alone."""
    best = dict.fromkeys(ways, float("inf"))
    for _ in range(ROUNDS):
        for name, way in ways.items():
            start = time.perf_counter()
            work(way)
            wait()
            best[name] = min(best[name], time.perf_counter() - start)
    return best
