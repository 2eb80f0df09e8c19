"""Races homespun against PEFT and TRL on the same batches, step by step in turn.

python -m benchmarks.race CORPORA [CASE...]
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import numpy as np
import peft
import torch
import transformers

from benchmarks.contenders import IGNORED, count_targets, load_base, summed_loss
from homespun.callbacks import QUIET
from homespun.loading.blueprint import find_model
from homespun.loading.data import prepare_for
from homespun.loading.model import Model
from homespun.methods.soft_prompt import starting_tokens
from homespun.ops.cpu.processor import NATIVE_BF16
from homespun.settings import TrainSettings
from homespun.training import schedule
from homespun.training.setup import peak_rate

SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
DOLLY, BOOK, AIRLINE = "dolly/train.jsonl", "books/pride_and_prejudice.txt", "chat/tau_airline.jsonl"
CASES = {
    "dolly-135m": (SMALL, DOLLY, {"max_length": 512, "steps": 14}),
    "book-135m": (SMALL, BOOK, {"batch_size": 2, "steps": 14}),
    "dolly-360m": (LARGE, DOLLY, {"max_length": 512, "steps": 6}),
    "book-360m": (LARGE, BOOK, {"batch_size": 2, "steps": 5}),
    "dolly-nf4": (LARGE, DOLLY, {"bits": 4, "max_length": 512, "steps": 5}),
    "dolly-nf4-int8": (LARGE, DOLLY, {"bits": 4, "precision": "int8", "max_length": 512, "steps": 5}),
    "book-nf4": (LARGE, BOOK, {"bits": 4, "batch_size": 2, "steps": 5}),
    "soft-prompt": (SMALL, BOOK, {"soft_tokens": 100, "max_length": 256, "batch_size": 4, "steps": 5}),
    "airline": (SMALL, AIRLINE, {"batch_size": 4, "steps": 3}),
    "full": (SMALL, BOOK, {"method": "full", "steps": 3}),
    "rows-32": (SMALL, BOOK, {"max_length": 32, "batch_size": 32, "steps": 5}),
    "rows-4096": (SMALL, BOOK, {"max_length": 4096, "batch_size": 1, "steps": 3}),
    "rank-8": (SMALL, BOOK, {"rank": 8, "batch_size": 2, "steps": 5}),
    "rank-64": (SMALL, BOOK, {"rank": 64, "batch_size": 2, "steps": 5}),
    "dropout": (SMALL, BOOK, {"dropout": 0.1, "batch_size": 2, "steps": 5}),
    "gpt2": ("openai-community/gpt2", BOOK, {"batch_size": 2, "steps": 5}),
    "neox": ("EleutherAI/pythia-70m", BOOK, {"batch_size": 2, "steps": 7}),
    "vocabulary-150k": ("vocabulary-150k", BOOK, {"batch_size": 2, "steps": 4}),
    "1b": ("1b", BOOK, {"batch_size": 1, "steps": 4}),
}
MADE_UP = {  # with random weights: how their shapes differ from SMALL's
    "vocabulary-150k": {"vocab_size": 151_936},
    "1b": {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128_256}
    | {"num_attention_heads": 32, "num_key_value_heads": 8},
}
PEERS = [name + kind for kind in ("", "-bf16") for name in ("eager", "packed", "compiled", "trl")]
WARM_UP, HEAT = 1, 4  # steps that are not timed, and steps after which the slower peers drop out
HELD_OUT_TOKENS = 1500


def as_rows(examples):
    return [
        {"input_ids": ids.tolist(), "labels": np.where(trained, ids, IGNORED).tolist()} for ids, trained in examples
    ]


def made_up(changes, folder):
    config = transformers.AutoConfig.from_pretrained(SMALL, **changes, initializer_range=0.02)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(SMALL).save_pretrained(folder)
    return str(folder)


def plan(model, data, options):
    """The very batches and rates that homespun will use."""
    settings = TrainSettings.of(options)
    blueprint = find_model(model, settings, QUIET)
    examples, held_out = prepare_for(blueprint, data, settings, QUIET).examples.hold_out(None)
    steps, peak = settings.steps, peak_rate(Model(blueprint, settings, QUIET), settings)
    return {
        "model": model,
        "data": str(data),
        "settings": options,
        "soft_ids": starting_tokens(settings, blueprint.prompting.tokenizer),
        "batches": [as_rows(schedule.examples_for(done, examples, settings)) for done in range(steps)],
        "rates": [
            peak * schedule.rate_share(done, steps, schedule.default_warmup(steps), settings) for done in range(steps)
        ],
        "held_out": as_rows(held_out.select(held_out.lengths.cumsum() - held_out.lengths < HELD_OUT_TOKENS)),
    }


class Runner:
    def __init__(self, name, folder):
        self.name, self.out, self.log = name, folder / name, folder / f"{name}.log"
        self.seconds, self.process = [], None

    def step(self):
        if self.process:
            print(file=self.process.stdin, flush=True)
        else:
            command = [
                sys.executable,
                "-m",
                "benchmarks.contenders",
                self.name,
                self.out.parent / "job.json",
                self.out,
            ]
            with self.log.open("w") as log:
                self.process = subprocess.Popen(
                    command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True
                )
        if not (line := self.process.stdout.readline()):
            sys.exit(f"{self.name} failed:\n{self.log.read_text()}")
        self.seconds.append(json.loads(line)["seconds"])
        self.memory = json.loads(line)["peak_memory_mb"]

    def speeds(self, job):
        tokens = (sum(len(row["labels"]) for row in rows) for rows in job["batches"])
        return [count / seconds for count, seconds in zip(tokens, self.seconds, strict=False)][WARM_UP:]


@torch.no_grad()
def held_out_loss(job, folder=None):
    """In fp32, by Transformers and PEFT, whoever trained it."""
    whole = folder if folder and (folder / "config.json").exists() else job["model"]
    model = load_base(whole, job)
    if folder and whole != folder:
        model = peft.PeftModel.from_pretrained(model, folder)
    return sum(summed_loss(model, [row]).item() for row in job["held_out"]) / count_targets(job["held_out"])


def race(job, peers, folder):
    (folder / "job.json").write_text(json.dumps(job))
    ours, *rivals = (Runner(name, folder) for name in ["homespun", *peers])
    for step in range(1, len(job["batches"]) + 1):
        for runner in [ours, *rivals]:
            runner.step()
        if step == min(HEAT, len(job["batches"])):
            rivals.sort(key=lambda rival: -median(rival.speeds(job)))
            print(
                "  heat: "
                + ", ".join(
                    f"{one.name} {median(one.speeds(job)):.0f} tokens/s, {one.memory:,.0f} MB" for one in rivals
                )
            )
            while len(rivals) > 1:
                rivals.pop().process.communicate("")
    print(f"  {'untrained':<14} {'':>31} held-out loss {held_out_loss(job):.4f}")
    for runner in (ours, rivals[0]):
        runner.process.communicate("\n")
        figures = f"{median(runner.speeds(job)):8.0f} tokens/s {runner.memory:10,.0f} MB"
        print(f"  {runner.name:<14} {figures} held-out loss {held_out_loss(job, runner.out):.4f}")
    ratios = [mine / theirs for mine, theirs in zip(ours.speeds(job), rivals[0].speeds(job), strict=True)]
    print(
        f"  {median(ratios):.2f} times the speed ({min(ratios):.2f} to {max(ratios):.2f}), "
        f"{ours.memory / rivals[0].memory:.2f} of the memory"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpora", type=Path, help="the folder of data sets; see docs/benchmarks.md")
    parser.add_argument("cases", nargs="*", help=f"by default all: {', '.join(CASES)}")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS[4:] if NATIVE_BF16 else PEERS[:4])
    parser.add_argument("--steps", type=int, help="in place of the case's own")
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    sys.stdout.reconfigure(line_buffering=True)
    for case in arguments.cases or CASES:
        print(case)
        model, data, options = CASES[case]
        with tempfile.TemporaryDirectory() as folder:
            model = made_up(MADE_UP[model], Path(folder) / "model") if model in MADE_UP else model
            job = plan(model, arguments.corpora / data, options | {"steps": arguments.steps or options["steps"]})
            race(job, arguments.peers, Path(folder))


if __name__ == "__main__":
    main()
