"""Fine-tune and run language models on the hardware you have."""

import importlib
from typing import TYPE_CHECKING, Any

from homespun.callbacks import Callbacks, Step
from homespun.errors import DataError, HomespunError, ModelError, RunError, SettingsError

if TYPE_CHECKING:
    from homespun.evaluation.evaluate import Evaluation, evaluate
    from homespun.exporting.convert import convert
    from homespun.exporting.export import export
    from homespun.exporting.quantize import quantize
    from homespun.generation.continuation import Continuation, Hook
    from homespun.generation.generate import Generation, Request, generate, generate_all, stream
    from homespun.generation.prompt_files import generate_file
    from homespun.generation.story import Story, WorldInfo
    from homespun.loading.model import Model, load
    from homespun.serving.server import serve
    from homespun.training.plan import Plan, plan
    from homespun.training.preview import Preview, preview
    from homespun.training.run import Training
    from homespun.training.train import train

# These import torch, which takes a second or two, and `homespun --help` should not wait for it.
_LAZY = {
    "evaluation.evaluate": ("Evaluation", "evaluate"),
    "exporting.convert": ("convert",),
    "exporting.export": ("export",),
    "exporting.quantize": ("quantize",),
    "generation.continuation": ("Continuation", "Hook"),
    "generation.generate": ("Generation", "Request", "generate", "generate_all", "stream"),
    "generation.prompt_files": ("generate_file",),
    "generation.story": ("Story", "WorldInfo"),
    "loading.model": ("Model", "load"),
    "serving.server": ("serve",),
    "training.plan": ("Plan", "plan"),
    "training.preview": ("Preview", "preview"),
    "training.run": ("Training",),
    "training.train": ("train",),
}

__all__ = [
    "Callbacks",
    "Continuation",
    "DataError",
    "Evaluation",
    "Generation",
    "HomespunError",
    "Hook",
    "Model",
    "ModelError",
    "Plan",
    "Preview",
    "Request",
    "RunError",
    "SettingsError",
    "Step",
    "Story",
    "Training",
    "WorldInfo",
    "convert",
    "evaluate",
    "export",
    "generate",
    "generate_all",
    "generate_file",
    "load",
    "plan",
    "preview",
    "quantize",
    "serve",
    "stream",
    "train",
]


def __getattr__(name: str) -> Any:
    for module, names in _LAZY.items():
        if name in names:
            return getattr(importlib.import_module(f"homespun.{module}"), name)
    raise AttributeError(f"module 'homespun' has no attribute {name!r}")
