"""Perplexity of a model in 4 bits: by `quantize`, by plain rounding to the same grid, and in bitsandbytes' NF4.

python -m benchmarks.quantizing CORPORA [MODEL] [--tokens N]
"""

import argparse
import math
import tempfile
import time
from pathlib import Path

import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit

import homespun
from homespun.machine import peak_memory_mb

WINDOW = 1024


def to_nearest(matrix, size):
    """GPTQ's own baseline: each group's range, mirrored, on 16 levels."""
    groups = matrix.unflatten(1, (-1, size))
    scales = groups.abs().amax(dim=2, keepdim=True).clamp(min=1e-12) / 7.5
    return ((groups / scales).round().clamp(-8, 7) * scales).flatten(1)


def to_nf4(matrix, _):
    return dequantize_4bit(*quantize_4bit(matrix, blocksize=64, quant_type="nf4"))


def perplexity(model, windows):
    losses = [torch.nn.functional.cross_entropy(model.logits(ids[:-1]), torch.tensor(ids[1:])) for ids in windows]
    return math.exp(sum(losses) / len(losses))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpora", type=Path, help="the folder of data sets; see docs/benchmarks.md")
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--tokens", type=int, default=12 * WINDOW)
    parser.add_argument("--group-size", type=int, default=64)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        homespun.quantize(arguments.model, folder, group_size=arguments.group_size)
        print(f"quantize took {time.perf_counter() - started:.0f} s and {peak_memory_mb():,.0f} MB", flush=True)
        model = homespun.load(folder, precision="fp32")
    ids = model.tokenizer.encode((arguments.corpora / "wikitext2/test.txt").read_text("utf-8"))
    starts = torch.linspace(0, len(ids) - WINDOW, arguments.tokens // WINDOW).long()
    windows = [ids[start : start + WINDOW] for start in starts]
    print(f"GPTQ    {perplexity(model, windows):.2f}", flush=True)
    for name, rounding in {"float": None, "nearest": to_nearest, "NF4": to_nf4}.items():
        model = homespun.load(arguments.model, precision="fp32")
        for _, _, linear in model.module.decoder.linears() if rounding else ():
            linear.weight.matrix.copy_(rounding(linear.weight.matrix.data, arguments.group_size))
        print(f"{name:<7} {perplexity(model, windows):.2f}", flush=True)


if __name__ == "__main__":
    main()
