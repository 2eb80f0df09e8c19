"""Rotary frequencies, with the scalings that stretch them over a longer context."""

import math
from typing import Literal

import torch
from pydantic import AliasChoices, BaseModel, Field

from homespun.model.spec import Rotary


class RopeConfig(BaseModel):
    """A config's `rope_parameters`, or its older `rope_scaling`."""

    kind: Literal["default", "linear", "dynamic", "llama3", "yarn", "longrope"] = Field(
        "default", validation_alias=AliasChoices("rope_type", "type")
    )
    rope_theta: float | None = None
    partial_rotary_factor: float | None = None
    factor: float = 1.0
    original_max_position_embeddings: int | None = None
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    beta_slow: float = 1.0
    beta_fast: float = 32.0
    attention_factor: float | None = None
    short_factor: list[float] = []
    truncate: bool = True
    mscale_all_dim: None = None  # only DeepSeek's own attention has a use for it

    def reach(self, context_length: int) -> int:
        """Beyond its trained length LongRoPE changes the frequencies of earlier tokens, which a cache cannot follow."""
        return (self.kind == "longrope" and self.original_max_position_embeddings) or context_length

    def rotary(self, head_size: int, context_length: int, theta: float, share: float = 1.0) -> Rotary:
        """`theta` and `share`, the part of a head that rotates, apply unless this config has its own."""
        theta = self.rope_theta or theta
        size = int(head_size * (self.partial_rotary_factor or share))
        frequencies = 1.0 / theta ** (torch.arange(0, size, 2).float() / size)
        trained_length = self.original_max_position_embeddings or context_length
        gain = 1.0
        # How far each frequency is slowed: 0 leaves it, and 1 divides it by the whole factor.
        match self.kind:
            case "default" | "dynamic":  # dynamic scaling only sets in beyond the context length
                slowing = torch.tensor(0.0)
            case "linear":
                slowing = torch.tensor(1.0)
            case "llama3":
                turns = frequencies * trained_length / (2 * math.pi)
                slowing = (self.high_freq_factor - turns) / (self.high_freq_factor - self.low_freq_factor)
            case "yarn":
                first, last = (
                    size / 2 * math.log(trained_length / (2 * math.pi * turns), theta)
                    for turns in (self.beta_fast, self.beta_slow)
                )
                if self.truncate:
                    first, last = math.floor(first), math.ceil(last)
                first, last = max(first, 0), min(last, size - 1)
                slowing = (torch.arange(size // 2) - first) / (last - first or 0.001)
                gain = self.attention_factor or 1 + 0.1 * math.log(max(self.factor, 1))
            case "longrope":  # as it is within the trained length
                stretch = self.factor if "factor" in self.model_fields_set else context_length / trained_length
                gain = self.attention_factor or math.sqrt(1 + math.log(max(stretch, 1), trained_length))
                return Rotary(tuple((frequencies / torch.tensor(self.short_factor)).tolist()), theta, gain)
        slowed = torch.lerp(frequencies, frequencies / self.factor, slowing.clamp(0, 1))
        return Rotary(tuple(slowed.tolist()), theta, gain)
