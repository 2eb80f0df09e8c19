"""PEFT's adapter folders: LoRA and prompt tuning."""

import math
import re
from pathlib import Path
from typing import Any, Literal

import torch
import torch.nn.functional as F
from pydantic import BaseModel, PositiveInt
from torch import Tensor

from homespun.errors import ModelError
from homespun.formats.adapter import Adapter, Factors, Rows
from homespun.formats.checkpoint import Checkpoint
from homespun.formats.files import parse, read_json, write_json, write_tensors

CONFIG = "adapter_config.json"
_PREFIX, _PROMPT, _ROWS = "base_model.model.", "prompt_embeddings", "token_adapter.trainable_tokens_delta"
_KEY = re.compile(
    rf"{_PREFIX}((?:(?!lora_).)+?)\.(lora_[AB]\.weight|lora_embedding_[AB]|{_ROWS}|(?:token_adapter\.)?(?:base_layer\.)?weight)"
)
# Any other setting that is turned on makes another kind of adapter.
_HARMLESS = {
    *(
        "auto_mapping",
        "inference_mode",
        "peft_version",
        "fan_in_fan_out",
        "layers_pattern",
        "modules_to_save",
    ),
    *("megatron_core", "qalora_group_size", "eva_config", "ensure_weight_tying", "runtime_config"),
}


class _Config(BaseModel):
    peft_type: Literal["LORA", "PROMPT_TUNING"]
    task_type: Literal["CAUSAL_LM"] | None = None
    base_model_name_or_path: str | None = None
    revision: str | None = None
    trainable_token_indices: list[int] | dict[str, list[int]] | None = None

    r: PositiveInt = 8
    lora_alpha: float = 8
    lora_dropout: float = 0
    use_rslora: bool = False
    bias: Literal["none"] = "none"
    init_lora_weights: bool | Literal["gaussian", "eva", "orthogonal"] = True  # the others change the base
    target_modules: list[str] | str | None = None
    exclude_modules: list[str] | str | None = None
    layers_to_transform: list[int] | int | None = None
    rank_pattern: dict[str, int] | None = None
    alpha_pattern: dict[str, float] | None = None

    def scale(self, module: str, rank: int) -> float:
        patterns = (self.alpha_pattern or {}).items()
        alpha = next((alpha for end, alpha in patterns if re.fullmatch(rf"(.*\.)?({end})", module)), self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def targets(self) -> str | None:
        if not self.target_modules:
            return None
        pattern = f"(?:{ending_in(self.target_modules)})"
        if self.exclude_modules:
            pattern = f"(?!(?:{ending_in(self.exclude_modules)})$){pattern}"
        if (layers := self.layers_to_transform) not in (None, []):
            numbers = "|".join(map(str, layers if isinstance(layers, list) else [layers]))
            pattern = rf"(?=\D*\.(?:{numbers})\.){pattern}"
        return pattern


def ending_in(names: list[str] | str) -> str:
    """PEFT's way to name modules, as a regular expression. A lone string already is one."""
    return names if isinstance(names, str) else rf"(?:.*\.)?(?:{'|'.join(map(re.escape, names))})"


def read_peft(folder: Path) -> Adapter:
    content = read_json(folder / CONFIG)
    config = parse(_Config, content, folder / CONFIG)
    other = [key for key, value in content.items() if value and key not in _HARMLESS | _Config.model_fields.keys()]
    if config.peft_type == "LORA" and other:
        raise ModelError(f"{folder} uses {other[0]}. Only plain and rank-stabilised LoRA can be opened.")
    file = Checkpoint(folder, ("adapter_model", "adapter_model"))
    adapter = Adapter(str(folder), config.base_model_name_or_path, config.revision, dropout=config.lora_dropout)
    try:
        _fill(adapter, config, {name: file.read(name).float() for name in file.shapes})
    except re.error as error:
        raise ModelError(f"{folder / CONFIG} names modules with a faulty regular expression: {error}.") from None
    if not adapter.lora if config.peft_type == "LORA" else adapter.soft_prompt is None:
        raise ModelError(f"{folder} is an empty adapter: its weights hold no {config.peft_type} tensors.")
    return adapter


def _fill(adapter: Adapter, config: _Config, tensors: dict[str, Tensor]) -> None:
    halves: dict[str, dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        found = _KEY.fullmatch(name)
        if tensor.ndim != 2 or not (found or name == _PROMPT):
            raise ModelError(f"{adapter.origin} holds {name}, which is no part of a plain LoRA or a soft prompt.")
        if not tensor.isfinite().all():
            raise ModelError(f"{adapter.origin} holds values that are not finite, in {name}.")
        if not found:
            adapter.soft_prompt = tensor
        elif (kind := found[2]) == _ROWS:
            adapter.rows[found[1]] = Rows(_token_indices(config, found[1], len(tensor), adapter.origin), tensor)
        elif "embedding" in kind:  # an embedding's factors are those of its transpose
            halves.setdefault(found[1], {})["up" if "_A" in kind else "down"] = tensor.T
        elif "lora" in kind:
            halves.setdefault(found[1], {})["down" if "_A" in kind else "up"] = tensor
        else:
            adapter.tables[found[1]] = tensor

    adapter.scale, adapter.targets = config.scale("", config.r) or 1.0, config.targets()
    re.compile(adapter.targets or "")
    rank = max((len(pair["down"]) for pair in halves.values() if "down" in pair), default=0)
    for module, pair in halves.items():
        if len(pair) < 2 or len(pair["down"]) != pair["up"].shape[1]:
            raise ModelError(f"{adapter.origin} is incomplete: lora_A or lora_B of {module} is missing or misshapen.")
        spare, gain = rank - len(pair["down"]), config.scale(module, len(pair["down"])) / adapter.scale
        adapter.lora[module] = Factors(F.pad(pair["down"], (0, 0, 0, spare)), F.pad(pair["up"] * gain, (0, spare)))


def _token_indices(config: _Config, module: str, count: int, origin: str) -> Tensor:
    indices = config.trainable_token_indices or []
    if isinstance(indices, dict):  # a tied head goes unnamed, and has the embedding's
        indices = next((ids for end, ids in indices.items() if module.endswith(end)), next(iter(indices.values())))
    if len(indices) != count or min(indices) < 0:
        raise ModelError(f"{origin} has {count} rows for {module}, which its trainable_token_indices do not match.")
    return torch.tensor(indices)


def write_peft(adapter: Adapter, folder: Path) -> None:
    config: dict[str, Any] = {
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": adapter.base,
        "revision": adapter.revision,
    }
    tensors = {f"{_PREFIX}{module}.{_ROWS}": rows.values for module, rows in adapter.rows.items()}
    tensors |= {f"{_PREFIX}{module}.weight": table for module, table in adapter.tables.items()}
    if adapter.rows:
        config["trainable_token_indices"] = {module: rows.tokens.tolist() for module, rows in adapter.rows.items()}
    if adapter.tables:
        config["modules_to_save"] = list(adapter.tables)
    if adapter.soft_prompt is not None:
        rows, width = adapter.soft_prompt.shape
        config |= {
            "peft_type": "PROMPT_TUNING",
            "num_virtual_tokens": rows,
            "token_dim": width,
            "num_transformer_submodules": 1,
        }
        config |= {"num_layers": 1, "num_attention_heads": 1}  # unused, but PEFT fails where it cannot find them
        tensors[_PROMPT] = adapter.soft_prompt
    else:
        rank = len(next(iter(adapter.lora.values())).down)
        alpha = round(adapter.scale * rank, 12)
        config |= {
            "peft_type": "LORA",
            "r": rank,
            "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
            "lora_dropout": adapter.dropout,
            "target_modules": list(adapter.lora),
            "fan_in_fan_out": adapter.transposed,
        }
        for module, factors in adapter.lora.items():
            tensors |= {
                f"{_PREFIX}{module}.lora_{half}.weight": factor for half, factor in zip("AB", factors, strict=True)
            }
    write_tensors(folder / "adapter_model.safetensors", tensors)
    write_json(folder / CONFIG, config)
