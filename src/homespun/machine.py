"""How much memory this process has used, and how much more it can have."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

MB = 2**20
_GROUPS, _OWN_GROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def used_memory() -> int:
    return psutil.Process().memory_info().rss


def free_memory(budget: int | None = None) -> int:
    """A container, or the user's `budget`, may allow less than the machine has."""
    limits = [*_container_limits(), *filter(None, [budget])]
    return max(0, min([psutil.virtual_memory().available, *(limit - used_memory() for limit in limits)]))


def _container_limits() -> Iterator[int]:
    """Of this process's control group and those above it, in either version."""
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers in ("", "memory"):
            group, name = Path(path.lstrip("/")), "memory.limit_in_bytes" if controllers else "memory.max"
            for folder in group, *group.parents:
                with suppress(OSError, ValueError):  # it may be out of sight, or say "max"
                    yield int((_GROUPS / controllers / folder / name).read_text())


def trim_heap() -> None:
    """glibc holds on to what was freed in the middle of its heap, until it is asked."""
    if _malloc_trim:
        _malloc_trim(0)


class _LazyTrimmer:
    """`trim_heap`, for a loop that needs the same memory again and again and would only have to fault it back in."""

    SLACK = 32 * MB
    _lowest = 0  # since the last trim

    def __call__(self) -> None:
        self._lowest = min(self._lowest, used := used_memory())
        if used > self._lowest + self.SLACK:
            trim_heap()
            self._lowest = used_memory()


trim_heap_if_grown = _LazyTrimmer()


def peak_memory_mb() -> float:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset / MB
    if sys.platform == "linux":  # getrusage would count the parent's peak too
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / MB
