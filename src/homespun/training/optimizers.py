"""Optimizers whose whole state is a table of named tensors. torch's classes would import its compiler, for seconds."""

from abc import ABC, abstractmethod
from collections import defaultdict

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from homespun.model.gathering import gathered, own_part, part_for
from homespun.settings import TrainSettings


class Optimizer(ABC):
    def __init__(self, parameters: dict[str, nn.Parameter], settings: TrainSettings) -> None:
        self.parameters, self.settings = parameters, settings
        self.state = {
            f"{kind}/{name}": tensor
            for name, parameter in parameters.items()
            for kind, tensor in self._new_state(parameter.detach()).items()
        }

    def cleared_gradients(self) -> list[Tensor]:
        """They are reused: made afresh among each step's short-lived arrays, they would fragment the heap."""
        gradients = []
        for parameter in self.parameters.values():
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            gradients.append(parameter.grad)
        if gradients:
            torch._foreach_zero_(list(map(own_part, gradients)))
        return gradients

    @torch.no_grad()
    def update(self, step: int, rate: float) -> None:
        """`step` counts from 1. Norms and biases do not decay."""
        if decay := self.settings.weight_decay:
            for parameter in self.parameters.values():
                own_part(parameter).mul_(1 - rate * decay * (parameter.ndim > 1))
        self._update(step, rate)

    @abstractmethod
    def _new_state(self, parameter: Tensor) -> dict[str, Tensor]: ...

    @abstractmethod
    def _update(self, step: int, rate: float) -> None: ...


class AdamW(Optimizer):
    def _new_state(self, parameter: Tensor) -> dict[str, Tensor]:
        return {"mean": torch.zeros_like(parameter), "square": torch.zeros_like(parameter)}

    def _update(self, step: int, rate: float) -> None:
        """With offload, some weights are on the CPU. One call takes those of one device."""
        by_device = defaultdict(list)
        for name, weight in self.parameters.items():
            parts = [*map(own_part, (weight, weight.grad, self.state[f"mean/{name}"], self.state[f"square/{name}"]))]
            by_device[parts[0].device].append(parts)
        beta1, beta2 = self.settings.betas
        for device, rows in by_device.items():
            weights, gradients, means, squares = map(list, zip(*rows, strict=True))
            adamw(
                weights, gradients, means, squares, [], list(torch.full((len(rows),), step - 1.0, device=device)),
                fused=True, amsgrad=False, maximize=False,
                beta1=beta1, beta2=beta2, lr=rate, weight_decay=0.0, eps=1e-8,
            )  # fmt: skip


class Adafactor(Optimizer):
    """Shazeer and Stern (2018), with the rate from outside. A matrix keeps only its rows' and columns' mean squares."""

    def _new_state(self, parameter: Tensor) -> dict[str, Tensor]:
        state = {"mean": torch.zeros_like(parameter)} if self.settings.momentum else {}
        if parameter.ndim == 1:
            return state | {"square": torch.zeros_like(parameter)}
        zeros = own_part(parameter).new_zeros
        return state | {"rows": zeros(len(parameter), 1), "columns": zeros(parameter.shape[1:].numel())}

    def _update(self, step: int, rate: float) -> None:
        news = step**-self.settings.decay_rate
        for name, parameter in self.parameters.items():
            assert parameter.grad is not None
            if parameter.ndim == 1:
                change = parameter.grad * self.state[f"square/{name}"].lerp_(parameter.grad**2 + 1e-30, news).rsqrt()
            else:
                gradient = gathered(parameter.grad).flatten(1)
                squares = [gradient.norm(dim=axis).square() / gradient.shape[axis] + 1e-30 for axis in (1, 0)]
                rows = self.state[f"rows/{name}"].lerp_(squares[0][:, None], news)
                columns = self.state[f"columns/{name}"].lerp_(squares[1], news)
                change = gradient.mul_((rows / rows.mean()).rsqrt()).mul_(columns.rsqrt()).view(parameter.shape)
            change /= (change.norm() / change.numel() ** 0.5).clamp(min=1)
            change = part_for(parameter, change).mul_(rate)
            if self.settings.momentum:
                change = own_part(self.state[f"mean/{name}"]).lerp_(change, 1 - self.settings.momentum)
            own_part(parameter).sub_(change)


OPTIMIZERS: dict[str, type[Optimizer]] = {"adamw": AdamW, "adafactor": Adafactor}
