"""Fine-tune and run language models on the hardware you have."""

import importlib
from typing import TYPE_CHECKING, Any

from homespun.callbacks import Callbacks, Step
from homespun.errors import DataError, HomespunError, ModelError, RunError, SettingsError

if TYPE_CHECKING:
    from homespun.evaluation.evaluate import Evaluation, evaluate
    from homespun.exporting import export
    from homespun.generation.generate import Generation, generate, stream
    from homespun.loading.model import Model, load
    from homespun.training.preview import Preview, preview
    from homespun.training.run import Training
    from homespun.training.train import train

# These import torch, which takes a second or two, and `homespun --help` should not wait for it.
_LAZY = {
    "evaluation.evaluate": ("Evaluation", "evaluate"),
    "exporting": ("export",),
    "generation.generate": ("Generation", "generate", "stream"),
    "loading.model": ("Model", "load"),
    "training.preview": ("Preview", "preview"),
    "training.run": ("Training",),
    "training.train": ("train",),
}

__all__ = [
    "Callbacks",
    "DataError",
    "Evaluation",
    "Generation",
    "HomespunError",
    "Model",
    "ModelError",
    "Preview",
    "RunError",
    "SettingsError",
    "Step",
    "Training",
    "evaluate",
    "export",
    "generate",
    "load",
    "preview",
    "stream",
    "train",
]


def __getattr__(name: str) -> Any:
    for module, names in _LAZY.items():
        if name in names:
            return getattr(importlib.import_module(f"homespun.{module}"), name)
    raise AttributeError(f"module 'homespun' has no attribute {name!r}")
