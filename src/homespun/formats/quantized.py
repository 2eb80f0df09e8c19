"""Quantised checkpoints, made to look like float ones: a packed module has a `weight`, to read coded or wide."""

import json
import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
from pydantic import AliasChoices, BaseModel, Field
from torch import Tensor

from homespun.errors import ModelError
from homespun.formats.bit_packing import pack, unpack
from homespun.formats.checkpoint import Checkpoint
from homespun.formats.coded import NF4_GRID, Coded, Grid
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
    def read(self, module: "_Module") -> Coded: ...

    @property
    @abstractmethod
    def grid(self) -> Grid: ...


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


def _runs(inputs: int, size: int) -> Tensor:
    """Each input's group, where groups are runs of neighbours. A size of -1 means one group."""
    return torch.arange(inputs) // (size if size > 0 else inputs)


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
    sym: bool = True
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

    def read(self, module: _Module) -> Coded:
        bits, (outputs, inputs), scales = self._bits(module), self.shape(module), module["scales"].float()
        if "zeros" in module:  # GPTQ-for-LLaMa's first form
            scales = scales.view(1, outputs)
            zeros = (module["zeros"].float().view(1, outputs) / scales).nan_to_num(0, 0, 0)
            return Coded.on_grid(module["qweight"], bits, scales, zeros, _runs(inputs, -1))
        words = module["qzeros"].T
        if self.checkpoint_format == "gptq_v2":
            zeros = unpack(words, bits)
        elif bits != 3 and "gptqmodel" in str((self.meta or {}).get("quantizer")).lower():
            # It took 1 from every field by one subtraction, so a zero point of 0 borrowed from its neighbour.
            zeros = unpack(words + sum(1 << shift for shift in range(0, 32, bits)), bits)
        else:
            zeros = (unpack(words, bits) + 1) & (2**bits - 1)
        size = self.group_size or _size_of(len(scales), inputs, _USUAL_SIZES)
        groups = module["g_idx"] if "g_idx" in module else _runs(inputs, size)
        return Coded.on_grid(module["qweight"], bits, scales, zeros[:outputs].T, groups)

    @property
    def grid(self) -> Grid:
        return Grid(self.bits, self.group_size or -1, self.sym)

    @staticmethod
    def describe(matrices: Iterable[Coded]) -> dict[str, Any]:
        """Their `quantization_config`. The `gptq` form has no place for a zero point of 0."""
        bits, size, is_symmetric, is_ordered, has_zero = 0, -1, True, True, False
        for coded in matrices:
            bits, has_zero = coded.bits, has_zero or not coded.zeros.all()
            size = int((coded.groups == 0).sum()) if len(coded.scales) > 1 else size
            is_symmetric &= bool((coded.zeros == 2 ** (bits - 1)).all())
            is_ordered &= bool((coded.groups.diff() >= 0).all())
        form = {"quant_method": "gptq", "checkpoint_format": "gptq_v2" if has_zero else "gptq"}
        return form | {"bits": bits, "group_size": size, "sym": is_symmetric, "desc_act": not is_ordered}

    def stored(self, module: str, coded: Coded) -> Iterator[tuple[str, Tensor]]:
        """The way back from `read`."""
        halved = coded.scales.half()
        yield f"{module}.qweight", coded.words
        yield f"{module}.qzeros", pack(coded.zeros.T.int() - int(self.checkpoint_format == "gptq"), coded.bits).T
        yield f"{module}.scales", halved if torch.equal(halved.float(), coded.scales) else coded.scales
        yield f"{module}.g_idx", coded.groups.int()


class Awq(Scheme):
    marker, parts = "qweight", ("qzeros", "scales")
    bits: Literal[4] = Field(4, validation_alias=AliasChoices("bits", "w_bit"))
    group_size: int = Field(128, validation_alias=AliasChoices("group_size", "q_group_size"))
    version: Literal["gemm", "GEMM"] = Field("gemm", validation_alias=AliasChoices("version", "format"))

    def shape(self, module: _Module) -> tuple[int, int]:
        inputs, words = module.shape("qweight")
        return 8 * words, inputs

    def read(self, module: _Module) -> Coded:
        def columns(words: Tensor) -> Tensor:  # each word has its even ones first
            return torch.stack([(words >> 4 * place).byte() & 15 for place in (0, 4, 1, 5, 2, 6, 3, 7)], 2).flatten(1)

        words, groups = pack(columns(module["qweight"]), 4), _runs(self.shape(module)[1], self.group_size)
        return Coded.on_grid(words, 4, module["scales"], columns(module["qzeros"]), groups)

    @property
    def grid(self) -> Grid:
        return Grid(4, self.group_size, symmetric=False)


class _Weights(BaseModel):
    num_bits: Literal[4, 8]
    type: Literal["int"] = "int"
    strategy: Literal["group", "channel"]
    group_size: int | None = None
    symmetric: bool = True


class _Group(BaseModel):
    weights: _Weights
    input_activations: None = None


class CompressedTensors(Scheme):
    marker, parts = "weight_packed", ("weight_scale", "weight_shape", "weight_zero_point", "weight_g_idx")
    format: Literal["pack-quantized"]
    config_groups: dict[str, _Group] = Field(min_length=1)
    transform_config: dict[Literal[""], None] | None = None  # rotations would change the model

    def shape(self, module: _Module) -> tuple[int, int]:
        outputs, inputs = module["weight_shape"].tolist()
        return outputs, inputs

    def read(self, module: _Module) -> Coded:
        (outputs, inputs), scales = self.shape(module), module["weight_scale"].T
        bits = 4 if module.shape("weight_packed")[1] == -(-inputs // 8) else 8
        zeros = torch.tensor(2 ** (bits - 1))
        if "weight_zero_point" in module:
            stored = module["weight_zero_point"]
            zeros = (stored.int() + zeros if stored.dtype == torch.int8 else unpack(stored, bits)[:outputs]).T
        is_ordered = "weight_g_idx" in module and bool((module["weight_g_idx"] >= 0).all())
        sizes = (size for group in self.config_groups.values() if (size := group.weights.group_size or 0) > 0)
        groups = module["weight_g_idx"] if is_ordered else _runs(inputs, _size_of(len(scales), inputs, sizes))
        return Coded.on_grid(module["weight_packed"].T, bits, scales, zeros, groups)

    @property
    def grid(self) -> Grid:
        weights = next(iter(self.config_groups.values())).weights
        return Grid(weights.num_bits, weights.group_size or -1, weights.symmetric)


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

    def read(self, module: _Module) -> Coded:
        state, (outputs, inputs), sizes = self._state(module), self.shape(module), module["weight.absmax"]
        if "weight.nested_absmax" in module:  # the blocks' sizes are quantised in turn
            outer = module["weight.nested_absmax"][torch.arange(len(sizes)) // state["nested_blocksize"]]
            sizes = module["weight.nested_quant_map"][sizes.long()] * outer + state["nested_offset"]
        octets = module["weight"].flatten().view(torch.uint8)  # the high half of each comes first
        words = (octets >> 4 | octets << 4).view(outputs, -1).view(torch.int32).T
        size = math.gcd(inputs, state["blocksize"])  # blocks run on from one row into the next
        scales = sizes.repeat_interleave(state["blocksize"] // size)[: outputs * inputs // size].view(outputs, -1).T
        levels = module["weight.quant_map"].float().view(16)
        return Coded.on_grid(words, 4, scales, torch.zeros(()), _runs(inputs, size))._replace(levels=levels)

    @property
    def grid(self) -> Grid:
        return NF4_GRID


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
        self.scheme = scheme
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

    def is_coded(self, name: str) -> bool:
        return name in self._packed

    def read_coded(self, name: str) -> Coded:
        assert self.scheme
        with self._explained(name.removesuffix(".weight")):
            coded = self.scheme.read(self._packed[name])
            if (shape := (coded.words.shape[1], len(coded.groups))) != self.scheme.shape(self._packed[name]):
                raise ValueError(f"it comes to {list(shape)}")
        return coded

    def read(self, name: str, mapped: bool = False) -> Tensor:
        if not self.is_coded(name):
            return self._stored.mapped(name) if mapped else self._stored.read(name)
        matrix = self.read_coded(name).widened()
        return matrix.T if self._transposed else matrix

    @contextmanager
    def _explained(self, module: str) -> Iterator[None]:
        try:
            yield
        except _DAMAGED as error:
            reason = str(error).splitlines()[0]
            raise ModelError(
                f"The quantised {module} in {self._folder} does not fit its settings: {reason}."
            ) from error
