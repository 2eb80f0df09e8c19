"""What `--precision auto` chooses, how its gradients agree with fp32's on batches that it never saw, and its speed.

python -m benchmarks.precision DATA [MODEL...]
"""

import sys
import time
from statistics import median

import torch

from homespun.callbacks import QUIET
from homespun.data.packing import micro_batches
from homespun.loading.blueprint import find_model
from homespun.loading.data import prepare_for
from homespun.loading.model import Model
from homespun.model.weights import Arithmetic
from homespun.settings import TrainSettings
from homespun.training.memory import Fitting
from homespun.training.optimizers import AdamW
from homespun.training.precision import AutoPrecision, describe
from homespun.training.setup import make_trainable

MODELS = ["HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2", "EleutherAI/pythia-70m"]
BATCHES = 4


def gradients(network, batches):
    results, speeds = [], []
    for batch in batches:
        started = time.perf_counter()
        parts = torch.autograd.grad(network.loss(batch), list(network.trainable().values()))
        speeds.append(len(batch.ids) / (time.perf_counter() - started))
        results.append(torch.cat([part.flatten() for part in parts]).double())
    return results, median(speeds)


def main(data, *names):
    settings = TrainSettings(max_length=512)
    for name in names or MODELS:
        blueprint = find_model(name, settings, QUIET)
        examples, held_out = prepare_for(blueprint, data, settings, QUIET).examples.hold_out(None)
        fitting = Fitting.of(blueprint, examples, 0, settings)
        model = Model(blueprint, settings, QUIET)
        make_trainable(model, examples, len(model.tokenizer), settings, QUIET)
        network, batches = model.module, micro_batches(list(held_out.select(slice(12))), 512)[:BATCHES]
        cosine = AutoPrecision(network, examples, fitting, AdamW(network.trainable(), settings), QUIET).choose()
        print(f"{name}\n  {describe(network, network.weights.arithmetic, cosine)}")
        chosen, speed = gradients(network, batches)
        network.weights.use(Arithmetic("fp32"), backward=True)
        exact, exact_speed = gradients(network, batches)
        cosines = [torch.cosine_similarity(*pair, dim=0).item() for pair in zip(chosen, exact, strict=True)]
        print(
            f"  unseen batches: cosine {min(cosines):.4f} to {max(cosines):.4f}; "
            f"{speed:.0f} tokens/s, and {exact_speed:.0f} in fp32",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
