"""Spreads a model's matrices over a team with FSDP2. Norms, biases and adapters are small, and stay whole."""

from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from homespun.callbacks import Callbacks, track
from homespun.model.native import NativeNetwork
from homespun.model.spec import LINEARS
from homespun.model.weights import Arithmetic
from homespun.ops.cpu import memory
from homespun.ops.layers import FLOAT_TYPES, FloatWeight
from homespun.training.team import Team


def spread(
    network: NativeNetwork, precision: str, trained: bool, offload: bool, team: Team, callbacks: Callbacks
) -> None:
    """One layer is read and split at a time. If they are `trained`, all weights are, and the tables are spread too."""
    from torch.distributed import fsdp
    from torch.distributed.device_mesh import init_device_mesh

    device, weights, narrow = network.device, network.weights, FLOAT_TYPES[precision]
    options: dict[str, Any] = {"mesh": init_device_mesh(device.place.type, (team.size,)), "reshard_after_forward": True}
    options["mp_policy"] = fsdp.MixedPrecisionPolicy(narrow, torch.float32, cast_forward_inputs=False)
    if offload:
        options["offload_policy"] = fsdp.CPUOffloadPolicy(pin_memory=not device.is_host)

    def shard(module: nn.Module, own: Collection[nn.Parameter]) -> None:
        sharded: Any = fsdp.fully_shard(module, ignored_params=set(module.parameters()) - set(own), **options)
        sharded.set_gradient_divide_factor(1.0)  # the loop divides by the number of targets
        sharded.set_force_sum_reduction_for_comms(True)

    def hold(name: str, weight: FloatWeight) -> nn.Parameter:
        weights.holders[name].weight = weight
        if trained:
            weight.master = weight.matrix
            weight.matrix.requires_grad_()
            weights.sources[name].redirect(partial(_matrix_of, weight))
        return weight.matrix

    if trained:
        network.float().requires_grad_()
        weights.grid = None
    for index, layer in enumerate(track(list(network.decoder.layers), "Loading", callbacks)):
        names = [f"{index}.{name}" for name in LINEARS]
        stored = "fp32" if trained else precision
        shard(layer, [hold(name, device.floats(weights.sources[name].read(), stored)) for name in names])
        memory.release()
    head = device.floats(network.tables[1].matrix, "fp32" if trained else precision)
    if trained:
        head.matrix = network.tables[1].matrix
    hold("head", head)
    shard(network, [table.matrix for table in network.tables] * trained)
    fsdp.register_fsdp_forward_method(network, "loss")
    weights.arithmetic, weights.is_spread = Arithmetic(precision), True


def _matrix_of(weight: FloatWeight) -> Tensor:
    """FSDP puts another parameter there from time to time."""
    return weight.matrix
