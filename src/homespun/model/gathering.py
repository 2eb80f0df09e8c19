"""Tensors that may be spread over several processes. Their class is not imported, since that takes seconds."""

from typing import Any

from torch import Tensor


def is_spread(tensor: Tensor) -> bool:
    return hasattr(tensor, "to_local")


def own_part(tensor: Any) -> Tensor:
    """Writing to it changes the tensor."""
    return tensor.detach().to_local() if is_spread(tensor) else tensor.detach()


def gathered(tensor: Any) -> Tensor:
    """If it is spread, every process must ask."""
    return tensor.detach().full_tensor() if is_spread(tensor) else tensor.detach()


def part_for(spread: Any, whole: Tensor) -> Tensor:
    """This process's rows of `whole`, on the device of its own part."""
    if is_spread(spread):
        rows = -(-len(whole) // spread.device_mesh.size())
        whole = whole[rows * spread.device_mesh.get_local_rank() :][:rows]
    return whole.to(own_part(spread).device)
