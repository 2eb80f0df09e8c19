"""What the families' configs have in common."""

from abc import abstractmethod
from functools import partial
from typing import Literal

from pydantic import BaseModel, PositiveInt

from homespun.model.naming import Names
from homespun.model.rotary import RopeConfig
from homespun.model.spec import Spec
from homespun.ops.layers import Activation, Nonlinearity

ActivationName = Literal["silu", "swish", "relu", "gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh"]
_ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "swish": "silu", "relu": "relu", "gelu": "gelu"}


def nonlinearity(name: ActivationName, gated: bool = False) -> Nonlinearity:
    return Nonlinearity(_ACTIVATIONS.get(name, "gelu_tanh"), gated)  # the other three are one function


class Family(BaseModel):
    """The fields of a config. Defaults are those of Transformers, on which published configs rely."""

    model_type: str
    vocab_size: PositiveInt
    tie_word_embeddings: bool = True

    @abstractmethod
    def spec(self) -> Spec: ...

    @abstractmethod
    def names(self) -> Names: ...

    @property
    def spec_with(self) -> partial[Spec]:
        return partial(Spec, family=self.model_type, vocabulary=self.vocab_size, tied_head=self.tie_word_embeddings)


class RotaryFamily(Family):
    hidden_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    max_position_embeddings: PositiveInt = 2048
    rope_theta: float = 10000.0
    rope_scaling: RopeConfig | None = None
    rope_parameters: RopeConfig | None = None

    @property
    def rope(self) -> RopeConfig:
        return self.rope_scaling or self.rope_parameters or RopeConfig()
