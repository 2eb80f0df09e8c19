"""Races homespun's generation against llama.cpp in Q8_0, or NF4 against Q4_0, on the same tokens, in turn.

python -m benchmarks.generating CORPORA [MODEL...] [--bits 4]
"""

import argparse
import json
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import median

import torch

import homespun
from benchmarks.llama_peer import LlamaPeer
from homespun.generation.engine import Engine

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]
PROMPT, OPENING, ANSWER, QUOTED = 512, 32, 128, 200  # tokens
_peers = {}


def _ask_peer(path, threads, streams, flash, method, *arguments):
    if (streams, flash) not in _peers:
        _peers[streams, flash] = LlamaPeer(path, threads, streams, flash)
    return getattr(_peers[streams, flash], method)(*arguments)


class Clock(homespun.Hook):
    first = None

    def on_logits(self, answer, logits):
        self.first = self.first or time.perf_counter()


def run(model, prompts, count, speculate, **options):
    """As `LlamaPeer.run`, through the public interface, and with nothing in the cache."""
    Engine.of(model).forget()
    clocks, started = [Clock() for _ in prompts], time.perf_counter()
    requests = [homespun.Request(prompt, hooks=[clock]) for prompt, clock in zip(prompts, clocks, strict=True)]
    results = homespun.generate_all(model, requests, max_tokens=count, ignore_end=True, speculate=speculate, **options)
    answers = [result.outputs[0].token_ids for result in results]
    read = max(clock.first for clock in clocks)
    return read - started, time.perf_counter() - read, answers


def race(name, model, peer, works, count, speculate=False, peer_speculates=False):
    """The peer is the faster of llama.cpp with and without flash attention."""

    def speed(prompts, reading, writing, _):
        return len(prompts[0]) / reading if count == 1 else len(prompts) * (count - 1) / writing

    def theirs(prompts, flash):
        return speed(prompts, *peer(len(prompts), flash, "run", prompts, count, peer_speculates))

    run(model, works[0], count, speculate)
    flash = max((False, True), key=lambda flash: max(theirs(works[0], flash) for _ in range(2)))
    pairs = [(speed(prompts, *run(model, prompts, count, speculate)), theirs(prompts, flash)) for prompts in works]
    ours, other = map(median, zip(*pairs, strict=True))
    print(f"  {name:<26} {ours:7.1f} against {other:6.1f} tokens/s: {summary([a / b for a, b in pairs])}")


def summary(ratios):
    return f"{median(ratios):.2f} times ({min(ratios):.2f} to {max(ratios):.2f})"


def divergence(exact, close):
    return torch.kl_div(close.log_softmax(dim=1), exact.log_softmax(dim=1), log_target=True).sum(dim=1).mean().item()


def compare_quality(name, model, peer, texts):
    exact = homespun.load(name, precision="fp32")
    for kind, ids in texts.items():
        wanted, theirs = exact.logits(ids), torch.from_numpy(peer(1, False, "all_logits", ids))
        print(f"  KL, {kind:<22} {divergence(wanted, model.logits(ids)):7.4f} against {divergence(wanted, theirs):.4f}")


def speculation_on_free_text(model, prompts):
    ratios = []
    for seed, prompt in enumerate(prompts):
        order = seed % 2 == 0, seed % 2 == 1
        results = {flag: run(model, [prompt], ANSWER, flag, temperature=0.8, seed=seed) for flag in order}
        assert results[True][2] == results[False][2]
        ratios.append(results[False][1] / results[True][1])
    print(f"  speculation on free text, against none: {summary(ratios)}")


def compare(name, corpora, rounds, bits, pool, path):
    model = homespun.load(name, bits=bits)
    homespun.export(name, "gguf", path, type="q4_0" if bits else "q8_0")

    def peer(*arguments):
        time.sleep(0.05)  # the other side's threads spin for a while
        result = pool.submit(_ask_peer, path, torch.get_num_threads(), *arguments).result()
        time.sleep(0.05)
        return result

    book = model.encode((corpora / "books/pride_and_prejudice.txt").read_text("utf-8")[50_000:75_000], raw=True)
    rows = [json.loads(line) for line in (corpora / "dolly/train.jsonl").read_text("utf-8").splitlines()]
    passages = [row["context"] for row in rows if 1000 < len(row["context"]) < 1200][:rounds]
    questions = [model.encode(row["instruction"]) for row in rows if row["category"] == "creative_writing"]
    quoting = [
        [model.encode(f"{text}\n\nThe same text again:\n\n{' '.join(text.split()[:4])}", raw=True)] for text in passages
    ]

    def pieces(streams, length):
        return [[book[at + 64 * stream :][:length] for stream in range(streams)] for at in range(0, 512 * rounds, 512)]

    race("prompt", model, peer, pieces(1, PROMPT), 1)
    race("one stream", model, peer, pieces(1, OPENING), ANSWER)
    race("8 streams", model, peer, pieces(8, OPENING), ANSWER)
    race("quoting", model, peer, quoting, QUOTED, speculate=True)
    race("quoting, both speculating", model, peer, quoting, QUOTED, speculate=True, peer_speculates=True)
    speculation_on_free_text(model, questions[: 2 * rounds])

    def chat(question, answer):
        return model.encode([{"role": "user", "content": question}, {"role": "assistant", "content": answer}])

    answered = next(row for row in rows if 1000 < len(row["response"]) < 1200 and not row["context"])
    texts = {"book": book[:PROMPT], "chat": chat(answered["instruction"], answered["response"])}
    compare_quality(name, model, peer, texts | {"chat, unrelated answer": chat(rows[0]["instruction"], passages[0])})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpora", type=Path, help="the folder of data sets; see docs/benchmarks.md")
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--rounds", type=int, default=5, choices=range(1, 11))
    parser.add_argument("--bits", type=int, choices=[4])
    arguments = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    for name in arguments.models:
        print(name)
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, get_context("spawn")) as pool:
            compare(name, arguments.corpora, arguments.rounds, arguments.bits, pool, Path(folder) / "model.gguf")


if __name__ == "__main__":
    main()
