"""Fine-tune and run language models on the hardware you have."""

# These import torch, which takes a second or two, and `homespun --help` should not wait for it.
__lazy_modules__ = [
    "homespun.evaluation.evaluate",
    "homespun.exporting.convert",
    "homespun.exporting.export",
    "homespun.exporting.quantize",
    "homespun.generation.continuation",
    "homespun.generation.generate",
    "homespun.generation.prompt_files",
    "homespun.generation.story",
    "homespun.loading.model",
    "homespun.serving.server",
    "homespun.training.plan",
    "homespun.training.preview",
    "homespun.training.run",
    "homespun.training.train",
]

from homespun.callbacks import Callbacks, Step
from homespun.errors import DataError, HomespunError, ModelError, RunError, SettingsError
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
