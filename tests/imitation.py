"""An accelerator in all but speed: its tensors lie in main memory, and are refused wherever a GPU's would be."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

PLACE = torch.device("cpu", 1)
_TAKES_BOTH = ("copy_", "__set__", "_has_compatible_shallow_copy_type", "view_as", "expand_as")
_INDEXES = ("__getitem__", "__setitem__", "index_put")


def is_there(tensor):
    return getattr(tensor.untyped_storage(), "is_there", False)


class Imitation(TorchFunctionMode):
    """Backward passes are not watched, since autograd makes tensors where it cannot see them."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        options, name = options or {}, function.__name__
        tensors = [leaf for leaf in tree_leaves((arguments, options)) if isinstance(leaf, Tensor)]
        there = [tensor for tensor in tensors if is_there(tensor)]
        if name == "__get__" and there and function.__self__.__name__ in ("device", "is_cpu"):
            return PLACE if function.__self__.__name__ == "device" else False
        if there and name in ("numpy", "__array__"):
            raise TypeError("A tensor on the device cannot be an array")
        if name in _INDEXES:  # indices may stay on the host, but the host cannot take the device's
            indexed = arguments[0]
            assert is_there(indexed) or not any(
                is_there(one) for one in tree_leaves(arguments[1]) if torch.is_tensor(one)
            )
            assert name != "index_put" or is_there(indexed) == is_there(arguments[2])
        elif there and name not in _TAKES_BOTH:
            assert all(is_there(tensor) or not tensor.ndim for tensor in tensors), f"{name} was given two devices"

        named = [one for one in (*arguments, options.get("device")) if isinstance(one, torch.device)]
        if name == "cpu" or options.get("device") == "cpu":
            named = [torch.device("cpu")]
        goes_there = named[0] == PLACE if named else is_there(tensors[0]) or name not in _TAKES_BOTH if there else False
        if not tensors and not named:
            goes_there = torch.utils._device.CURRENT_DEVICE == PLACE
        if name == "to" and len(arguments) == 2 and named and goes_there == is_there(arguments[0]):
            return arguments[0]  # as on a GPU, where a trained weight and what multiplies are then one tensor
        result = function(*arguments, **options)
        if name in ("to", "cpu") and goes_there != is_there(arguments[0]):
            result = result.clone()
        for leaf in tree_leaves(result) if goes_there else ():
            if isinstance(leaf, Tensor):
                leaf.untyped_storage().is_there = True
        return result
