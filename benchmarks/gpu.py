"""Checks a GPU's results against the CPU's, and races Transformers with PEFT. It needs no network and no data.

python -m benchmarks.gpu [checks] [1B] [8B]

Weights are random, and take 23 GB of the temporary folder. Each part has a process of its own, and all end within
8 minutes. What is not timed comes first, side by side: the checks, and a rehearsal on two layers that fills the
compiler's cache. Without a GPU, `tiny` tries out the script itself.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from statistics import median

import numpy as np
import safetensors.torch
import torch

import homespun
from homespun.machine import peak_memory_mb

SECONDS, STEPS = 470, 6
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
KEYS = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"
SHAPES = {
    "tiny": (128, 256, 2, 2, 1, 512),
    "checks": (512, 1536, 3, 4, 2, 4096),
    "1B": (2048, 8192, 16, 32, 8, 128256),
    "8B": (4096, 14336, 32, 32, 8, 128256),
}
CHECKS = {  # options, and the least cosine of the first gradient with the CPU's in fp32
    "bf16": ({"precision": "bf16", "steps": 20}, 0.999),
    "int8": ({"precision": "int8", "steps": 20}, 0.99),
    "nf4 with landmarks, two layers in main memory": ({"bits": 4, "landmarks": 63, "layers": "cpu=2"}, 0.999),
    "full in fp16": ({"method": "full", "precision": "fp16"}, 0.999),
}
MOST_LOSS_GAP = 0.01


def write_model(folder, name, layers=None):
    import tokenizers
    import transformers

    config = transformers.LlamaConfig(
        **dict(zip(KEYS.split(), SHAPES[name], strict=True)), max_position_embeddings=8192
    )
    config.num_hidden_layers = layers or config.num_hidden_layers
    torch.manual_seed(0)
    with torch.device(DEVICE):
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    words = tokenizers.models.WordLevel({f"w{number}": number for number in range(config.vocab_size - 1)}, "w1")
    backend = tokenizers.Tokenizer(words)
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="w2").save_pretrained(folder)


def rows(count, length):
    return [{"input_ids": ids} for ids in (np.random.default_rng(0).zipf(1.3, (count, length)) % 500 + 3).tolist()]


def train(model, data, out, **options):
    class Steps(homespun.Callbacks):
        def on_step(self, step, total):
            steps.append(step)

    steps = []
    return homespun.train(model, data, out, callbacks=Steps(), held_out=0, samples=0, **options), steps


def check(model, name):
    """After one step, Adam's mean is a tenth of the gradient."""
    (options, least), results = CHECKS[name], []
    options = {"steps": 3, "batch_size": 2, "save_every": 1, "keep": 99, "clip": 0, "precision": "bf16"} | options
    for own in {"device": "cpu", "precision": "fp32", "layers": {}}, {"device": DEVICE}:
        with tempfile.TemporaryDirectory() as out:
            _, steps = train(model, rows(40, 150), out, **options | own)
            stored = safetensors.torch.load(Path(out, "checkpoints", "step-000000001.safetensors").read_bytes())
            gradient = torch.cat([stored[key].flatten() for key in sorted(stored) if key.startswith("mean/")])
            results.append((gradient.double(), np.array([step.loss for step in steps])))
    cosine = torch.cosine_similarity(results[0][0], results[1][0], dim=0).item()
    gap = np.abs(results[1][1] / results[0][1] - 1).max()
    return {"cosine": cosine, "loss_gap": gap, "passed": bool(cosine >= least and gap <= MOST_LOSS_GAP)}


def check_generation(model):
    """Replayed passes of several answers, against Transformers' logits for the same tokens."""
    import transformers

    reference, gaps = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32), []
    prompts = [row["input_ids"][:length] for row, length in zip(rows(3, 300), (5, 90, 300), strict=True)]
    answers = homespun.generate_all(model, prompts, device=DEVICE, max_tokens=24, ignore_end=True, logprobs=0)
    for prompt, answer in zip(prompts, answers, strict=True):
        [output] = answer.outputs
        exact = reference(torch.tensor([prompt + output.token_ids])).logits[0, len(prompt) - 1 :].log_softmax(dim=1)
        gaps += [abs(one.logprob - exact[place, one.token_id].item()) for place, one in enumerate(output.logprobs)]
    return {"logprob_gap": max(gaps), "passed": max(gaps) < 0.05}


def peak_mb():
    return torch.cuda.max_memory_allocated() / 2**20 if DEVICE == "cuda" else peak_memory_mb()


def now():
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def ours(model, length):
    with tempfile.TemporaryDirectory() as out:
        result, steps = train(model, rows(STEPS, length), out, steps=STEPS, batch_size=1, max_length=length)
    seconds = median(np.diff([step.seconds for step in steps])[1:])
    return {"tokens_per_second": length / seconds, "peak_mb": peak_mb(), "precision": result.precision}


def peer(model, length, compiled):
    import peft
    import transformers

    base = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16, device_map=DEVICE)
    tuned = peft.get_peft_model(base, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    for layer in base.model.layers if compiled else ():
        layer.compile()
    optimizer, times = torch.optim.AdamW([one for one in tuned.parameters() if one.requires_grad], fused=True), []
    for row in rows(STEPS, length):
        ids = torch.tensor([row["input_ids"]], device=DEVICE)
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = tuned(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        times.append(now())
    return {"tokens_per_second": length / median(np.diff(times)[1:]), "peak_mb": peak_mb()}


def decode(model, bits):
    """The limit is the rate at which the device sums a large tensor, over the bytes that one token needs."""
    loaded, prompt = homespun.load(model, bits=bits), rows(1, 128)[0]["input_ids"]
    spec, times = loaded.module.decoder.spec, []
    for count in 136, 8, 136:
        homespun.generate(loaded, prompt, max_tokens=count, ignore_end=True, speculate=False)
        times.append(now())
    rate = 128 / np.diff(times, 2).item()
    head = spec.vocabulary * spec.width
    needed = 2 * head + (sum(loaded.module.weights.sizes.values()) - head) * (2 if bits == 16 else 0.5625)
    large = torch.ones(2**29 if DEVICE == "cuda" else 2**24, device=DEVICE)
    sums = [(large.sum(), now())[1] for _ in range(8)]
    bandwidth = large.nbytes / min(later - earlier for earlier, later in pairwise(sums))
    return {"tokens_per_second": rate, "share_of_limit": rate * needed / bandwidth, "limit_gb_s": bandwidth / 1e9}


def races(name):
    """Each is a label, a function, and its arguments after the model."""
    length = 64 if name == "tiny" else 2048
    yield from [("LoRA", ours, length), ("PEFT", peer, length, False), ("PEFT, compiled", peer, length, True)]
    yield "one stream", decode, 16
    if name != "8B":  # rounding it would take a minute
        yield "one stream in NF4", decode, 4


class Parts:
    def __init__(self):
        self.deadline, self.failures = time.monotonic() + SECONDS, []

    def run(self, label, function, *arguments, crowded=False, shown=True):
        command = [sys.executable, "-m", "benchmarks.gpu", "--part", function.__name__, json.dumps(arguments)]
        few = dict.fromkeys(["OMP_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS"] * crowded, "1")
        started = time.monotonic()
        try:
            left = max(0, self.deadline - started)
            done = subprocess.run(command, stdout=subprocess.PIPE, env=os.environ | few, timeout=left, check=True)
            result = json.loads(done.stdout.splitlines()[-1]) or {}
        except subprocess.SubprocessError as error:
            result, shown = {"passed": False, "error": type(error).__name__}, True
        rounded = {key: float(f"{value:.5g}") if isinstance(value, float) else value for key, value in result.items()}
        print(f"{label} ({time.monotonic() - started:.0f} s)" + f": {rounded}" * (shown and bool(result)), flush=True)
        self.failures += [label] * (not result.get("passed", True))
        return result


def prepare(parts, names, folder):
    with ThreadPoolExecutor(os.cpu_count()) as pool:

        def start(*part, after=None, **options):
            return pool.submit(lambda: (after and after.result(), parts.run(*part, crowded=True, **options)))

        written = {name: start(f"{name}: writing", write_model, f"{folder}/{name}", name) for name in names}
        raced = {name: f"{folder}/short {name}" for name in names if name != "checks"}
        short = {name: start(f"{name}: writing two layers", write_model, raced[name], name, 2) for name in raced}
        for name in {"checks", "tiny"} & set(names):
            start("generation", check_generation, f"{folder}/{name}", after=written[name])
            for case in CHECKS:
                start(case, check, f"{folder}/{name}", case, after=written[name])
        for name, model in raced.items():
            for label, function, *arguments in races(name):
                if label != "PEFT":
                    start(f"{name}: rehearsing {label}", function, model, *arguments, after=short[name], shown=False)
    return list(raced)


def main(*names):
    parts = Parts()
    print(torch.cuda.get_device_name() if DEVICE == "cuda" else "No GPU", "with torch", torch.__version__, flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for name in prepare(parts, names or ("checks", "8B", "1B"), folder):
            results = {}
            for label, function, *arguments in races(name):
                results[label] = result = parts.run(f"{name}: {label}", function, f"{folder}/{name}", *arguments)
                if function is peer and "peak_mb" in result.keys() & results["LoRA"].keys():
                    speed, memory = (results["LoRA"][key] / result[key] for key in ("tokens_per_second", "peak_mb"))
                    print(f"  {speed:.2f} times its speed, in {memory:.0%} of its memory", flush=True)
    sys.exit(f"Failed: {', '.join(parts.failures)}" if parts.failures else 0)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--part"]:
        print(json.dumps(globals()[sys.argv[2]](*json.loads(sys.argv[3]))))
    else:
        main(*sys.argv[1:])
