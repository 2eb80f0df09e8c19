"""How much memory this process has used, and how much more it can have."""

import ctypes
import sys
from pathlib import Path

import psutil

from homespun.errors import SettingsError

MB = 2**20
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def used_memory() -> int:
    return psutil.Process().memory_info().rss


def free_memory() -> int:
    """A container may be allowed less than the machine has."""
    free, limit = psutil.virtual_memory().available, Path("/sys/fs/cgroup/memory.max")
    if limit.exists() and (allowed := limit.read_text().strip()).isdigit():
        free = min(free, int(allowed) - used_memory())
    return free


def require_memory(needed: int, subject: str, mend: str) -> None:
    """Refuses what the system would answer by killing the process, with no word of why."""
    if needed > (free := free_memory()) + psutil.swap_memory().free:
        raise SettingsError(f"{subject} {needed / MB:,.0f} MB of memory, and {free / MB:,.0f} MB are free. {mend}")


def trim_heap() -> None:
    """glibc holds on to what was freed in the middle of its heap, until it is asked."""
    if _malloc_trim:
        _malloc_trim(0)


def peak_memory_mb() -> float:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset / MB
    if sys.platform == "linux":  # getrusage would count the parent's peak too
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / MB
