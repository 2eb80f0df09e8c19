"""Joins this process to PyTorch's distributed layer."""

from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from homespun.errors import SettingsError
from homespun.model.devices import Device, find_place

# One process may download or tokenize while the others wait. One that dies is noticed by its sockets.
PATIENCE = timedelta(days=1)


def device_names(asked: str, count: int, flag: str) -> list[str]:
    """For `count` processes on this machine. GPUs are counted from the one that was asked for."""
    place = find_place(asked)
    if place.type == "cpu":
        return ["cpu"] * count
    if place.type != "cuda" or not dist.is_nccl_available():
        raise SettingsError(f"{flag} needs NVIDIA's GPUs on Linux, or --device cpu.")
    if place.index + count > (there := torch.cuda.device_count()):
        raise SettingsError(f"{flag} {count} needs {place.index + count} GPUs, and there are {there}.")
    return [f"cuda:{place.index + rank}" for rank in range(count)]


def join(device: Device, rank: int, size: int, meeting: Path | None) -> None:
    """Without a file to meet in, it follows torchrun's variables."""
    backend = "gloo" if device.is_host else "cpu:gloo,cuda:nccl"
    store = dist.FileStore(str(meeting), size) if meeting else None
    dist.init_process_group(backend, rank=rank, world_size=size, store=store, timeout=PATIENCE)


def threads_for(count: int) -> int:
    """For each of so many processes."""
    return max(1, torch.get_num_threads() // count)
