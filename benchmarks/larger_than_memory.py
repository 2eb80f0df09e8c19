"""Tunes a 4-bit model of Llama 7B's shape, with random weights, under several budgets.

python -m benchmarks.larger_than_memory CORPORA FOLDER [CASE...]

The model, of 4 GB, is written to FOLDER unless it is there.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import torch
import transformers

from homespun.formats.checkpoint import write_checkpoint

WIDTH, INNER, LAYERS, VOCABULARY, GROUP = 4096, 11008, 32, 32000, 128
CASES = {
    "default": [],
    "3GB": ["--memory", "3GB"],
    "3GB-evicted": ["--memory", "3GB"],
}


def random_weights():
    """Each block adds little to the residual stream, as in a trained model."""
    torch.manual_seed(0)
    yield "model.embed_tokens.weight", torch.randn(VOCABULARY, WIDTH).half()
    yield "lm_head.weight", (torch.randn(VOCABULARY, WIDTH) / 50).half()
    yield "model.norm.weight", torch.ones(WIDTH).half()
    shapes = {f"self_attn.{name}": (WIDTH, WIDTH) for name in "qkvo"}
    shapes |= {"mlp.gate": (WIDTH, INNER), "mlp.up": (WIDTH, INNER), "mlp.down": (INNER, WIDTH)}
    for layer in range(LAYERS):
        for name in "input", "post_attention":
            yield f"model.layers.{layer}.{name}_layernorm.weight", torch.ones(WIDTH).half()
        for name, (inputs, outputs) in shapes.items():
            module, groups = f"model.layers.{layer}.{name}_proj", inputs // GROUP
            signs = torch.randint(2, (groups, outputs)) * 2 - 1  # or the codes' mean of -0.5 would add up
            yield f"{module}.qweight", torch.randint(-(2**31), 2**31, (inputs // 8, outputs), dtype=torch.int32)
            yield f"{module}.qzeros", torch.full((groups, outputs // 8), 0x77777777, dtype=torch.int32)
            yield f"{module}.scales", (signs * (1 + torch.rand(groups, outputs)) / 12 / inputs**0.5).half()


def write_model(folder):
    described = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": True}
    transformers.LlamaConfig(dtype="float16", quantization_config=described).save_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M")
    words = [" ".join(tokenizer.decode([token]) for token in range(len(tokenizer)))]
    tokenizer.train_new_from_iterator(words, VOCABULARY).save_pretrained(folder)
    write_checkpoint(folder, random_weights())


def evict(process):
    """Drops the files that a process has open from the page cache, unnamed ones too. Only for Linux."""
    for link in Path(f"/proc/{process.pid}/fd").glob("*"):
        with suppress(OSError):
            if link.is_file() and link.stat().st_size > 2**26:
                with link.open("rb") as file:
                    os.fsync(file.fileno())
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main(corpora, folder, *cases):
    if not Path(folder).exists():
        write_model(Path(folder))
    for case in cases or CASES:
        with tempfile.TemporaryDirectory() as out:
            command = [sys.executable, "-m", "homespun", "train", folder, f"{corpora}/books/pride_and_prejudice.txt"]
            command += ["--out", out, "--json", "--steps", "3", "--batch-size", "1", "--held-out", "0", *CASES[case]]
            started, process = time.monotonic(), subprocess.Popen(command, stdout=subprocess.PIPE)
            while case.endswith("evicted") and process.poll() is None:
                evict(process)
                time.sleep(0.5)
            result = json.loads(process.communicate()[0])
        print(
            f"{case}: {result['tokens_per_second']:.2f} tokens/s, {result['peak_memory_mb'] * 2**20 / 1e9:.2f} GB, "
            f"loss {result['train_loss']:.6f}, {time.monotonic() - started:.0f} s in all",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
