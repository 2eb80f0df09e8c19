"""Functions that torch.compile calls as they are."""

from collections.abc import Callable
from typing import Any

import torch


def opaque(result: Callable[..., Any], writes: tuple[str, ...] = ()) -> Callable[[Callable[..., Any]], Any]:
    """`result` makes an empty one from the arguments. `custom_op` would add wrappers that take longer than a launch."""

    def register(function: Callable[..., Any]) -> Any:
        name = f"homespun::{function.__name__}"
        torch.library.define(name, torch.library.infer_schema(function, mutates_args=writes))
        torch.library.impl(name, "default", function)
        torch.library.register_fake(name, result)
        return getattr(torch.ops.homespun, function.__name__).default

    return register
