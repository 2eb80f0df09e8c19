"""What a DeepSpeed config means here."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from homespun.errors import SettingsError
from homespun.limits import MOST_SETTINGS_BYTES, read_whole

_OFFLOADS = ("offload_optimizer.device", "offload_param.device", "cpu_offload")


def read_deepspeed(path: Path) -> tuple[dict[str, Any], list[str]]:
    """Our settings, and the keys that have no effect. One that says "auto" is left to us."""
    try:
        content = json.loads(read_whole(path.expanduser(), MOST_SETTINGS_BYTES))
        if not isinstance(content, dict):
            raise ValueError("it should hold a JSON object")
        given = {key: value for key, value in _flat(content) if value != "auto"}
    except (OSError, ValueError, RecursionError) as error:
        raise SettingsError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error

    def take(key: str, *allowed: object) -> Any:
        if (value := given.pop(key, None)) not in (None, *allowed):
            raise SettingsError(f"{key} in {path} is {value!r:.80}. It can be {' or '.join(map(json.dumps, allowed))}.")
        return value

    settings: dict[str, Any] = {}
    if (stage := take("zero_optimization.stage", 0, 1, 2, 3)) in (0, 3):  # 1 and 2 come to our default
        settings["fsdp"] = stage == 3
    if {"cpu", True} & {take(f"zero_optimization.{key}", "cpu", "none", True, False) for key in _OFFLOADS} and stage:
        settings["offload"] = True
    if len(narrow := [name for name in ("bf16", "fp16") if take(f"{name}.enabled", True, False)]) > 1:
        raise SettingsError(f"{path} turns on both bf16 and fp16.")
    settings |= {"precision": narrow[0]} if narrow else {}
    settings |= {"clip": given.pop("gradient_clipping")} if "gradient_clipping" in given else {}
    return settings, sorted(given)


def _flat(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        yield from _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else [(f"{prefix}{key}", value)]
