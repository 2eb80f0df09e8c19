"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopFinder:
    """Passes text on, but holds back an ending that could still become a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stops, self.held = stops, ""
        self.found: str | None = None

    def add(self, piece: str) -> str:
        """The text that is now certain to come before any stop string. From one that is found on, all is held."""
        text = self.held + piece
        if self.found:
            cut = 0
        elif hits := [(start + len(stop), start, stop) for stop in self.stops if (start := text.find(stop)) >= 0]:
            _, cut, self.found = min(hits)  # the first to be complete, so that the pieces' bounds make no difference
        else:
            begun = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self.stops))
            cut = next(begun, len(text))
        self.held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        """At the end of the text: what was held back in vain."""
        return "" if self.found else self.held
