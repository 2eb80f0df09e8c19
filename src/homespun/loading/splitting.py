"""Opens a model that is split over processes, or over a TPU's cores."""

import os

from homespun.errors import SettingsError
from homespun.extras import import_extra
from homespun.loading.blueprint import Blueprint
from homespun.loading.shards import ShardedNetwork, Stored
from homespun.model.slicing import suitable_counts
from homespun.model.split import SplitNetwork
from homespun.settings import ModelSettings


def open_split(blueprint: Blueprint, settings: ModelSettings) -> SplitNetwork:
    how = "--device tpu" if (is_tpu := settings.device == "tpu") else "--shards"
    if not blueprint.family:
        raise SettingsError(f"{how} needs our own decoder. {blueprint.why_foreign}")
    obstacles: dict[str, object] = {"landmarks": blueprint.landmarks, "--precision int8": settings.precision == "int8"}
    obstacles |= {"--layers": is_tpu and settings.layers, "--precision fp16": is_tpu and settings.precision == "fp16"}
    if found := [name for name, applies in obstacles.items() if applies]:
        raise SettingsError(f"{how} cannot be combined with {found[0]}.")
    suitable = suitable_counts(blueprint.family.spec())
    if is_tpu:
        suitable = [count for count in suitable if count <= _count_cores()]
    if (count := settings.shards or suitable[-1]) not in suitable:
        what = "heads and the cores that there are" if is_tpu else "heads"
        raise SettingsError(
            f"--shards {count} does not suit this model's {what}. Give {' or '.join(map(str, suitable))}."
        )

    blueprint.base.fetch_weights()
    stored = Stored(blueprint.family, blueprint.base.folder, blueprint.config, blueprint.rounded)
    if not is_tpu:
        return ShardedNetwork(stored, settings, count)
    from homespun.model.mesh import MeshNetwork

    return MeshNetwork(stored.reader(), stored.config, count, "fp32" if settings.precision == "fp32" else "bf16")


def _count_cores() -> int:
    jax = import_extra("jax", "jax")
    if jax.default_backend() != "tpu" and not os.environ.get("JAX_PLATFORMS"):
        raise SettingsError("JAX finds no TPU. Install jax[tpu] or, to use another kind of device, set JAX_PLATFORMS.")
    return jax.local_device_count()
