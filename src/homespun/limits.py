"""Reading a file whole, with a bound on what that can cost."""

from pathlib import Path

MOST_BYTES, MOST_SETTINGS_BYTES = 2**28, 2**20


def read_whole(path: Path, most: int = MOST_BYTES) -> bytes:
    if path.stat().st_size > most:
        raise ValueError(f"it is larger than the limit of {most // 2**20} MB")
    return path.read_bytes()
