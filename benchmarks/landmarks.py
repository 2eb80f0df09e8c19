"""What landmarks cost, and whether a tiny model learns to retrieve.

python -m benchmarks.landmarks CORPORA [training] [reading] [recall]
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean, median

import numpy as np

import homespun
from homespun.machine import peak_memory_mb

MODEL, BOOK = "HuggingFaceTB/SmolLM2-135M", "books/pride_and_prejudice.txt"


class Steps(homespun.Callbacks):
    def __init__(self):
        self.seconds = [0.0]

    def on_step(self, step, total):
        self.seconds.append(step.seconds)


def training(book, folder):
    """On the same text: the landmarks come on top."""
    for length in 512, 2048:
        seconds = []
        for options in {"max_length": length, "landmarks": 63}, {"max_length": length // 64 * 63}:
            options |= {"steps": 5, "batch_size": 1, "held_out": 0, "samples": 0, "precision": "int8"}
            homespun.train(MODEL, book, folder / f"{length}-{len(seconds)}", callbacks=(steps := Steps()), **options)
            seconds.append(median(np.diff(steps.seconds)[1:]))
        print(f"A step at {length}: {seconds[0]:.2f} s against {seconds[1]:.2f}, {seconds[0] / seconds[1]:.2f} times")


def read(model, book, length, options):
    """In a process of its own, for the peak."""
    loaded = homespun.load(model, **json.loads(options))
    ids = loaded.tokenizer.encode(Path(book).read_text("utf-8")[:400_000])
    homespun.generate(loaded, ids[-600:], max_tokens=2)
    started = time.perf_counter()
    homespun.generate(loaded, ids[: int(length)], max_tokens=1)
    print(f"{time.perf_counter() - started:.1f} s, {peak_memory_mb():,.0f} MB")


def reading(book, folder):
    homespun.train(MODEL, book, run := folder / "run", landmarks=63, steps=10, batch_size=1, held_out=0, samples=0)
    homespun.load(run)  # fills the cache of int8 weights
    full = {"override": {"max_position_embeddings": 2**16}}
    cases = [(run, length, {}) for length in (8, 32)] + [(run, length, {"blocks_on_disk": True}) for length in (8, 64)]
    for model, length, options in [*cases, (MODEL, 32, full)]:
        print(f"Reading {length}k with {options or 'defaults'}: ", end="")
        command = ["-m", "benchmarks.landmarks", "read", model, book, 1024 * length, json.dumps(options)]
        subprocess.run([sys.executable, *map(str, command)], check=True)


KEYS, VALUES = range(2, 10), range(10, 26)  # tokens
BLOCK, WINDOW, ASKED, REPEATS = 7, 56, 4, 4


def recall_example(random, length):
    """A fact is a key and its value, said several times over. A few keys have only one, and are asked for at the end.

    The other keys' facts fill the text. With plain noise there, a wrong block would add nothing, and a model would
    have no need to learn its landmarks.
    """
    (keys, others), count = np.split(random.permutation(KEYS), [ASKED]), (length - 2 * ASKED) // (2 * REPEATS)
    facts = np.stack([random.choice(others, count), random.choice(VALUES, count)], axis=1)
    facts[places := random.choice(count, ASKED, replace=False), 0] = keys
    text, ending = np.repeat(facts, REPEATS, axis=0).flatten()[random.integers(REPEATS) :], facts[places]
    labels = [-100] * len(text) + np.where([False, True], ending, -100).flatten().tolist()
    return {"input_ids": text.tolist() + ending.flatten().tolist(), "labels": labels}


def recall_accuracy(model, length, trials=100):
    """Of the first question, which no earlier answer can help with."""
    random, first = np.random.default_rng(length), 1 - 2 * ASKED
    rows = [recall_example(random, length)["input_ids"] for _ in range(trials)]
    answers = homespun.generate_all(model, [ids[:first] for ids in rows], max_tokens=1, ignore_end=True)
    return fmean(answer.outputs[0].token_ids == [ids[first]] for ids, answer in zip(rows, answers, strict=True))


def recall(_, folder, steps=1200):
    import tokenizers
    import transformers

    words = tokenizers.models.WordLevel({f"w{number}": number for number in range(VALUES.stop)}, "w1")
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words), eos_token="w0").save_pretrained(
        folder / "words"
    )
    random = np.random.default_rng(0)
    data = [recall_example(random, WINDOW) for _ in range(16 * steps)]
    shape = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    shape |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
    options = {"from_scratch": True, "tokenizer": folder / "words", "override": shape, "max_length": 64, "samples": 0}
    options |= {"steps": steps, "batch_size": 16, "lr": 3e-3, "schedule": "cosine-floor", "micro_batch": 2048}
    for name, block in ("landmarks", BLOCK), ("plain", None):
        result = homespun.train("llama", data, folder / name, landmarks=block, **options)
        print(f"{name}: held-out loss {result.eval_loss:.3f} after {result.seconds:.0f} s")
    ways = {way: ("landmarks", {"retrieve": way}) for way in ("per-token-head", "per-head", "per-token", "random")}
    for way, (name, options) in (
        ways | {"no landmarks": ("plain", {"override": {"max_position_embeddings": 4096}})}
    ).items():
        model = homespun.load(folder / name, **options)
        print(
            f"{way:<15}",
            *(f"{times}x {recall_accuracy(model, times * WINDOW):.0%}" for times in (1, 8, 32)),
            sep="  ",
        )


def main(corpora, *parts):
    sys.stdout.reconfigure(line_buffering=True, write_through=True)
    for part in parts or ("training", "reading", "recall"):
        with tempfile.TemporaryDirectory() as folder:
            {"training": training, "reading": reading, "recall": recall}[part](Path(corpora) / BOOK, Path(folder))


if __name__ == "__main__":
    read(*sys.argv[2:]) if sys.argv[1] == "read" else main(*sys.argv[1:])
