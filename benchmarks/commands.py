"""Whole commands, from the start of their process, beside a lean script on Transformers and PEFT.

python -m benchmarks.commands CORPORA
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import openai

import homespun
from benchmarks.serving import MODEL, running_server
from homespun.ops.cpu.processor import NATIVE_BF16

PROGRAM, QUESTION, ROUNDS = shutil.which("homespun", path=Path(sys.executable).parent), "Where is Lisbon?", 2
SMALL = Path(__file__).parents[1] / "examples/pirate.jsonl"
LOADING = f"""
import sys, torch, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained("{MODEL}")
def load(dtype=torch.{"bfloat16" if NATIVE_BF16 else "float32"}):
    return transformers.AutoModelForCausalLM.from_pretrained("{MODEL}", dtype=dtype)
"""
PEERS = {
    "generate": """
chat = tokenizer.apply_chat_template([dict(role="user", content=sys.argv[1])], add_generation_prompt=True)
load().generate(torch.tensor([chat["input_ids"]]), min_new_tokens=128, max_new_tokens=128, do_sample=False)
""",
    "eval": """
model, ids = load(), torch.tensor(tokenizer.encode(open(sys.argv[1], encoding="utf-8").read()))
with torch.inference_mode():
    print(sum(model(row[None], labels=row[None], use_cache=False).loss for row in ids.split(512)))
""",
    "export": """
import peft
peft.PeftModel.from_pretrained(load(torch.float32), sys.argv[1]).merge_and_unload().save_pretrained(sys.argv[2])
""",
}


def seconds_of(*command):
    started = time.perf_counter()
    subprocess.run(list(map(str, command)), check=True, capture_output=True)
    return time.perf_counter() - started


def seconds_to_first_step(data, out, **environment):
    """To its start, which is after the precision check, the held-out loss and the samples."""
    command, log = [PROGRAM, "train", MODEL, data, "--out", out, "--quiet"], out / "metrics.jsonl"
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, env=os.environ | environment) as process:
        while not (log.exists() and log.stat().st_size):
            assert process.poll() is None
            time.sleep(0.02)
        process.kill()
        return time.perf_counter() - started - json.loads(log.read_text())["seconds"]


def starting(corpora, folder):
    dolly = corpora / "dolly/train.jsonl"
    own = {"NUMBA_CACHE_DIR": str(folder / "kernels")}
    print(f"--help: {min(seconds_of(PROGRAM, '--help') for _ in range(3)):.2f} s")
    for name, data in ("first ever, 50 rows", SMALL), ("warm, 50 rows", SMALL), ("warm, Dolly", dolly):
        shutil.rmtree(folder / "run", ignore_errors=True)
        print(f"train, {name}: {seconds_to_first_step(data, folder / 'run', **own):.1f} s to the first step")


def against_peers(corpora, folder):
    (text := folder / "text.txt").write_text((corpora / "wikitext2/test.txt").read_text("utf-8")[:60_000], "utf-8")
    run, out = folder / "finished", folder / "out"
    seconds_of(PROGRAM, "train", MODEL, SMALL, "--out", run, "--steps", 1, "--samples", 0)
    cases = {
        "generate": ([MODEL, QUESTION, "--max-tokens", 128, "--ignore-end", "--no-speculate"], [QUESTION]),
        "eval": ([MODEL, text], [text]),
        "export": ([run, "--to", "merged", "--out", out], [run, out]),
    }
    for name, (ours, theirs) in cases.items():
        times = []
        for command in [[PROGRAM, name, *ours], [sys.executable, "-c", LOADING + PEERS[name], *theirs]] * ROUNDS:
            shutil.rmtree(out, ignore_errors=True)
            times.append(seconds_of(*command))
        mine, other = min(times[::2]), min(times[1::2])
        print(f"{name}: {mine:.1f} s against {other:.1f}, {other / mine:.2f} times")


def over_http():
    model, options, best = homespun.load(MODEL), {"max_tokens": 256, "temperature": 1, "seed": 1}, {}
    with running_server() as (address, _):
        chat = openai.OpenAI(base_url=f"{address}/v1", api_key="none").chat.completions
        asked = {"model": MODEL, "messages": [{"role": "user", "content": "Tell me a long story."}], **options}
        ways = {
            "Python": lambda: homespun.generate(model, asked["messages"], **options).text,
            "HTTP": lambda: chat.create(**asked).choices[0].message.content,
            "HTTP, streamed": lambda: "".join(
                one.choices[0].delta.content for one in chat.create(**asked, stream=True)
            ),
        }
        wanted = homespun.generate(model, asked["messages"], **options).outputs[0]
        for name, way in [*ways.items()] * 3:
            started = time.perf_counter()
            assert way() == wanted.text
            best[name] = max(best.get(name, 0), len(wanted.token_ids) / (time.perf_counter() - started))
    print(", ".join(f"{name} {speed:.0f} tokens/s" for name, speed in best.items()))


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as scratch:
        starting(Path(sys.argv[1]), Path(scratch))
        against_peers(Path(sys.argv[1]), Path(scratch))
    over_http()
