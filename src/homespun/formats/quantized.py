"""Quantised checkpoints, made to look like float ones: a packed module has a `weight`, widened when read."""

import json
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
from pydantic import AliasChoices, BaseModel, Field
from torch import Tensor

from homespun.errors import ModelError
from homespun.formats.bit_packing import unpack
from homespun.formats.checkpoint import Checkpoint
from homespun.formats.files import parse, read_json

_USUAL_SIZES = [2**power for power in range(4, 13)]


class Scheme(BaseModel):
    """A `quantization_config`, and how to read the modules that it describes."""

    marker: ClassVar[str]  # the tensor by which a packed module is known
    parts: ClassVar[tuple[str, ...]]  # the others that it may have

    @abstractmethod
    def shape(self, module: "_Module") -> tuple[int, int]:
        """Outputs and inputs."""

    @abstractmethod
    def widen(self, module: "_Module") -> Tensor: ...


class _Module:
    def __init__(self, checkpoint: Checkpoint, name: str) -> None:
        self._checkpoint, self._name = checkpoint, name

    def __contains__(self, part: str) -> bool:
        return f"{self._name}.{part}" in self._checkpoint.shapes

    def __getitem__(self, part: str) -> Tensor:
        self.shape(part)
        return self._checkpoint.read(f"{self._name}.{part}")

    def shape(self, part: str) -> tuple[int, ...]:
        if part not in self:
            raise ValueError(f"it has no {part}")
        return self._checkpoint.shapes[f"{self._name}.{part}"]


def _on_grid(codes: Tensor, zeros: Tensor, scales: Tensor, groups: Tensor | int) -> Tensor:
    """`codes` are [outputs, inputs], and the next two [outputs, groups]. `groups` is each input's, or their size."""
    if isinstance(groups, int):
        groups = torch.arange(codes.shape[1]) // (groups if groups > 0 else codes.shape[1])
    if int(groups.min()) < 0 or int(groups.max()) + 1 != scales.shape[1]:
        raise ValueError(f"it has scales for {scales.shape[1]} groups, and its inputs make {int(groups.max()) + 1}")
    groups = groups.long()
    return codes.float().sub_(zeros.float().expand_as(scales)[:, groups]).mul_(scales.float()[:, groups])


def _size_of(groups: int, inputs: int, candidates: Iterable[int]) -> int:
    """The last group may be short, so its size does not follow from the two counts alone."""
    return next((size for size in candidates if -(-inputs // size) == groups), inputs)


class Gptq(Scheme):
    marker, parts = "qweight", ("qzeros", "zeros", "scales", "g_idx")
    bits: Literal[2, 3, 4, 8] = Field(4, validation_alias=AliasChoices("bits", "w_bit"))
    group_size: int | None = Field(None, validation_alias=AliasChoices("group_size", "q_group_size"))
    checkpoint_format: Literal["gptq", "gptq_v2"] = Field(
        "gptq", validation_alias=AliasChoices("checkpoint_format", "format")
    )
    pack_dtype: Literal["int32"] = "int32"
    meta: dict[str, Any] | None = None

    def _bits(self, module: _Module) -> int:
        """A module may have its own."""
        if "g_idx" in module:
            return 32 * module.shape("qweight")[0] // module.shape("g_idx")[0]
        return 32 * module.shape("qzeros")[1] // module.shape("qweight")[1] if "qzeros" in module else self.bits

    def shape(self, module: _Module) -> tuple[int, int]:
        words, outputs = module.shape("qweight")
        if (bits := self._bits(module)) not in (2, 3, 4, 8):
            raise ValueError(f"its shapes come to {bits} bits")
        return outputs, 32 * words // bits

    def widen(self, module: _Module) -> Tensor:
        bits, (outputs, inputs) = self._bits(module), self.shape(module)
        codes = unpack(module["qweight"].T, bits)[:, :inputs]
        if "zeros" in module:  # GPTQ-for-LLaMa's first form
            return codes * module["scales"].float().view(outputs, 1) - module["zeros"].float().view(outputs, 1)
        words, scales = module["qzeros"], module["scales"].T
        if self.checkpoint_format == "gptq_v2":
            zeros = unpack(words, bits)
        elif bits != 3 and "gptqmodel" in str((self.meta or {}).get("quantizer")).lower():
            # It took 1 from every field by one subtraction, so a zero point of 0 borrowed from its neighbour.
            zeros = unpack(words + sum(1 << shift for shift in range(0, 32, bits)), bits)
        else:
            zeros = (unpack(words, bits) + 1) & (2**bits - 1)
        groups = (
            module["g_idx"] if "g_idx" in module else self.group_size or _size_of(scales.shape[1], inputs, _USUAL_SIZES)
        )
        return _on_grid(codes, zeros[:, :outputs].T, scales, groups)


class Awq(Scheme):
    marker, parts = "qweight", ("qzeros", "scales")
    bits: Literal[4] = Field(4, validation_alias=AliasChoices("bits", "w_bit"))
    group_size: int = Field(128, validation_alias=AliasChoices("group_size", "q_group_size"))
    version: Literal["gemm", "GEMM"] = Field("gemm", validation_alias=AliasChoices("version", "format"))

    def shape(self, module: _Module) -> tuple[int, int]:
        inputs, words = module.shape("qweight")
        return 8 * words, inputs

    def widen(self, module: _Module) -> Tensor:
        def columns(words: Tensor) -> Tensor:  # each word has its even ones first
            return unpack(words, 4).unflatten(1, (-1, 2, 4)).mT.flatten(1).T

        return _on_grid(
            columns(module["qweight"]).contiguous(), columns(module["qzeros"]), module["scales"].T, self.group_size
        )


class _Weights(BaseModel):
    num_bits: Literal[4, 8]
    type: Literal["int"] = "int"
    strategy: Literal["group", "channel"]
    group_size: int | None = None


class _Group(BaseModel):
    weights: _Weights
    input_activations: None = None


class CompressedTensors(Scheme):
    marker, parts = "weight_packed", ("weight_scale", "weight_shape", "weight_zero_point", "weight_g_idx")
    format: Literal["pack-quantized"]
    config_groups: dict[str, _Group]
    transform_config: dict[Literal[""], None] | None = None  # rotations would change the model

    def shape(self, module: _Module) -> tuple[int, int]:
        outputs, inputs = module["weight_shape"].tolist()
        return outputs, inputs

    def widen(self, module: _Module) -> Tensor:
        (outputs, inputs), scales = self.shape(module), module["weight_scale"]
        bits = 4 if module.shape("weight_packed")[1] == -(-inputs // 8) else 8
        zeros = torch.tensor(2 ** (bits - 1))
        if "weight_zero_point" in module:
            stored = module["weight_zero_point"]
            zeros = stored.int() + zeros if stored.dtype == torch.int8 else unpack(stored.T, bits)[:, :outputs].T
        is_ordered = "weight_g_idx" in module and bool((module["weight_g_idx"] >= 0).all())
        sizes = (size for group in self.config_groups.values() if (size := group.weights.group_size or 0) > 0)
        groups = module["weight_g_idx"] if is_ordered else _size_of(scales.shape[1], inputs, sizes)
        return _on_grid(unpack(module["weight_packed"], bits)[:, :inputs], zeros, scales, groups)


class Nf4(Scheme):
    marker = "weight.quant_state.bitsandbytes__nf4"
    parts = ("weight", "weight.absmax", "weight.quant_map", "weight.nested_absmax", "weight.nested_quant_map")
    load_in_4bit: Literal[True]
    bnb_4bit_quant_type: Literal["nf4"]

    def _state(self, module: _Module) -> dict[str, Any]:
        return json.loads(module[self.marker].numpy().tobytes())

    def shape(self, module: _Module) -> tuple[int, int]:
        outputs, inputs = self._state(module)["shape"]
        return outputs, inputs

    def widen(self, module: _Module) -> Tensor:
        state, (outputs, inputs), sizes = self._state(module), self.shape(module), module["weight.absmax"]
        if "weight.nested_absmax" in module:  # the blocks' sizes are quantised in turn
            outer = module["weight.nested_absmax"][torch.arange(len(sizes)) // state["nested_blocksize"]]
            sizes = module["weight.nested_quant_map"][sizes.long()] * outer + state["nested_offset"]
        octets = module["weight"].flatten().view(torch.uint8)
        values = module["weight.quant_map"].float()[torch.stack([octets >> 4, octets & 15], dim=1).flatten().int()]
        blocks = torch.nn.functional.pad(values, (0, -len(values) % state["blocksize"])).view(len(sizes), -1)
        return (blocks * sizes[:, None]).flatten()[: outputs * inputs].view(outputs, inputs)


_SCHEMES: dict[str, type[Scheme]] = {
    "gptq": Gptq,
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "bitsandbytes": Nf4,
}
_DAMAGED = (ValueError, RuntimeError, LookupError, TypeError, ZeroDivisionError)


def scheme_of(config: dict[str, Any], folder: Path) -> Scheme | None:
    """From a model's config, and from the file that AutoGPTQ writes beside it."""
    beside = read_json(path) if (path := folder / "quantize_config.json").exists() else {}
    if not isinstance(stated := config.get("quantization_config") or {}, dict):
        raise ModelError(f"The quantization_config in {folder} should be a JSON object.")
    if not (content := beside | stated):
        return None
    method = str(content.get("quant_method", content.get("method", "gptq")))
    if method not in _SCHEMES:
        raise ModelError(f"{folder} is quantised by {method}. These can be read: {', '.join(_SCHEMES)}.")
    return parse(_SCHEMES[method], content, f"the {method} settings in {folder}")


class WidenedCheckpoint:
    """Like a `Checkpoint`. The tensors of one that is not quantised pass through."""

    def __init__(self, folder: Path, scheme: Scheme | None, width: int, transposed: bool) -> None:
        """`width` is the model's. If `transposed`, its float matrices are [inputs, outputs]; packed ones never are."""
        self._stored, self._folder, self._transposed = Checkpoint(folder), folder, transposed
        self.shapes, self._packed = dict(self._stored.shapes), dict[str, _Module]()
        self.spare: set[str] = set()  # biases of zeros, which some tools write whether the model has any or not
        if scheme is None and (words := [shape[0] for name, shape in self.shapes.items() if name.endswith(".qweight")]):
            scheme = parse(Gptq, {"bits": 32 * min(words) // width}, f"the GPTQ weights in {folder}")  # no config says
        self._scheme = scheme
        for name in [name for name in self.shapes if scheme and name.endswith(f".{scheme.marker}")]:
            assert scheme
            path = name.removesuffix(f".{scheme.marker}")
            for part in (scheme.marker, *scheme.parts):
                self.shapes.pop(f"{path}.{part}", None)
            self._packed[f"{path}.weight"] = module = _Module(self._stored, path)
            with self._explained(path):
                self.shapes[f"{path}.weight"] = scheme.shape(module)[:: -1 if transposed else 1]
            if "bias" in module and not module["bias"].any():
                self.spare.add(f"{path}.bias")

    def read(self, name: str) -> Tensor:
        if not (self._scheme and name in self._packed):
            return self._stored.read(name)
        with self._explained(name.removesuffix(".weight")):
            matrix = self._scheme.widen(self._packed[name])
            matrix = matrix.T if self._transposed else matrix
            if matrix.shape != self.shapes[name]:
                raise ValueError(f"it comes to {list(matrix.shape)}")
        return matrix

    @contextmanager
    def _explained(self, module: str) -> Iterator[None]:
        try:
            yield
        except _DAMAGED as error:
            reason = str(error).splitlines()[0]
            raise ModelError(
                f"The quantised {module} in {self._folder} does not fit its settings: {reason}."
            ) from error
