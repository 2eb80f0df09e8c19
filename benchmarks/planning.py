"""Holds `homespun plan` against the runs that it predicts.

python -m benchmarks.planning CORPORA [CASE...]
"""

import json
import subprocess
import sys
import tempfile

SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
GPT2, BOOK = "openai-community/gpt2", "books/pride_and_prejudice.txt"
CASES = {
    "lora": (SMALL, "dolly/train.jsonl", "--max-length 512 --steps 8"),
    "short-rows": (SMALL, "banking77/train.csv", "--prompt-column text --completion-column category --steps 30"),
    "4-bit": (LARGE, BOOK, "--bits 4 --batch-size 2 --steps 3"),
    "soft-prompt": (GPT2, BOOK, "--soft-tokens 40 --max-length 256 --batch-size 4 --steps 6"),
    "full": (SMALL, BOOK, "--method full --batch-size 4 --steps 2"),
    "budget": (LARGE, BOOK, "--memory 1.2GB --batch-size 2 --steps 3"),
    "long-fp32": (SMALL, BOOK, "--precision fp32 --rank 64 --max-length 2048 --batch-size 1 --steps 2"),
}


def homespun(*arguments):
    command = [sys.executable, "-m", "homespun", *arguments, "--json", "--quiet"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def main(corpora, *cases):
    for case in cases or CASES:
        model, data, flags = CASES[case]
        given = model, f"{corpora}/{data}", *flags.split(), "--held-out", "0.004"
        with tempfile.TemporaryDirectory() as out:
            planned, measured = homespun("plan", *given), homespun("train", *given, "--out", out)
        figures = (
            f"{planned[key]:,.1f} for {measured[key]:,.1f} {unit} ({planned[key] / measured[key] - 1:+.0%})"
            for key, unit in (("peak_memory_mb", "MB"), ("seconds", "s"))
        )
        print(f"{case:<12}", *figures, sep="  ", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
