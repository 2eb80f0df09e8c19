"""Keeps a real server busy with many clients, some of which leave, and checks every answer and the server's memory.

python -m benchmarks.serving CORPORA [--clients 32] [--seconds 300]
"""

import argparse
import asyncio
import json
import random
import re
import subprocess
import sys
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import openai
import psutil

import homespun

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS, LEAVING = 48, 0.25


@contextmanager
def running_server():
    command = [sys.executable, "-m", "homespun", "serve", MODEL, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield next(found[0] for line in server.stderr if (found := re.search(r"http://\S+\d", line))), server
        finally:
            server.terminate()
        print(server.stderr.read(), end="")


def prepare(corpora):
    """Requests, each with the answer that the library gives to it alone."""
    model, chance, cases = homespun.load(MODEL), random.Random(0), []
    rows = [json.loads(line) for line in (corpora / "dolly/train.jsonl").read_text("utf-8").splitlines()]
    for seed, row in enumerate([row for row in rows if len(row["context"]) < 1000][:QUESTIONS]):
        messages = [{"role": "user", "content": f"{row['context']}\n\n{row['instruction']}".strip()}]
        options = {
            "seed": seed,
            "max_tokens": chance.choice([16, 64, 128]),
            "temperature": chance.choice([0, 0.8]),
            "top_p": 0.9,
        }
        cases.append(
            (options | {"messages": messages}, homespun.generate(model, messages, speculate=False, **options).text)
        )
    return cases


async def be_a_client(client, cases, until, chance, counts):
    while time.monotonic() < until:
        (request, wanted), text = chance.choice(cases), ""
        patience = chance.uniform(0, 3) if chance.random() < LEAVING else None
        try:
            async with asyncio.timeout(patience):
                if chance.random() < 0.5:
                    text = (await client.chat.completions.create(model=MODEL, **request)).choices[0].message.content
                else:
                    async with await client.chat.completions.create(model=MODEL, stream=True, **request) as chunks:
                        async for chunk in chunks:
                            text += chunk.choices[0].delta.content
            counts["right" if text == wanted else "wrong"] += 1
        except TimeoutError:
            counts["left" if wanted.startswith(text) else "wrong"] += 1


async def load(address, server, cases, arguments):
    client, counts = openai.AsyncOpenAI(base_url=f"{address}/v1", api_key="none", max_retries=0), Counter()
    until, memory = time.monotonic() + arguments.seconds, []
    clients = asyncio.gather(
        *(be_a_client(client, cases, until, random.Random(n), counts) for n in range(arguments.clients))
    )
    for _ in range(10):
        await asyncio.sleep(arguments.seconds / 10)
        memory.append(psutil.Process(server.pid).memory_info().rss / 2**20)
    await clients
    print(f"{counts['right']:,} answers right, {counts['wrong']:,} wrong, {counts['left']:,} left by their clients")
    print("The server's MB over time: " + ", ".join(f"{one:,.0f}" for one in memory))
    return counts["wrong"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpora", type=Path, help="the folder of data sets; see docs/benchmarks.md")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--seconds", type=float, default=300)
    arguments = parser.parse_args()
    cases = prepare(arguments.corpora)
    with running_server() as (address, server):
        wrong = asyncio.run(load(address, server, cases, arguments))
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()
