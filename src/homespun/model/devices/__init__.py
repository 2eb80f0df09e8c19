"""Where a network runs."""

import importlib.util
from functools import cache

import torch

from homespun.errors import SettingsError
from homespun.model.devices.accelerators import Cuda, PlainCuda, Portable, Triton
from homespun.model.devices.base import Device, Packed
from homespun.model.devices.cpu import CPU

__all__ = ["CPU", "Device", "Packed", "Triton", "find_device", "find_place"]


def find_place(name: str) -> torch.device:
    """Without starting it, which takes memory. A TPU is reached through JAX, so to PyTorch it is the host."""
    if name == "auto":  # a Mac's GPU has only the reference ops, and would widen a quantised model
        name = "cuda" if torch.cuda.is_available() else "cpu"
    place = torch.device("cpu" if name == "tpu" else name)
    if place.type == "mps" and not torch.backends.mps.is_available():
        raise SettingsError("--device mps needs a Mac with Apple's GPU, and PyTorch finds none here.")
    if place.type != "cuda":
        return place
    if (index := place.index or 0) >= (count := torch.cuda.device_count()):
        cause = f"PyTorch finds {count}" if torch.version.cuda else f"torch {torch.__version__} was built without CUDA"
        raise SettingsError(f"--device {name} needs {'another' if count else 'a'} GPU: {cause}.")
    return torch.device("cuda", index)


def find_device(name: str) -> Device:
    return _device_at(find_place(name))


@cache
def _device_at(place: torch.device) -> Device:
    if place.type != "cuda":
        return CPU if place.type == "cpu" else Portable(place)
    has_triton = importlib.util.find_spec("triton") and torch.cuda.get_device_capability(place) >= (8, 0)
    return Cuda(place) if has_triton else PlainCuda(place)
