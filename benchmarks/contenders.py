"""Each contender trains in a process of its own, one step whenever the race tells it to.

It prints a line of JSON after each step, and waits for a line on standard input before the next.
"""

import json
import sys
import time
from functools import partial
from pathlib import Path

import torch

from homespun.machine import peak_memory_mb

IGNORED = -100
REPORTS = sys.stdout


def report(seconds):
    print(json.dumps({"seconds": seconds, "peak_memory_mb": peak_memory_mb()}), file=REPORTS, flush=True)
    if not sys.stdin.readline():
        sys.exit()


def run_homespun(job, out, _):
    import homespun

    class Reporter(homespun.Callbacks):
        before = 0.0

        def on_step(self, step, total):
            report(step.seconds - self.before)
            self.before = step.seconds

    homespun.train(job["model"], job["data"], out, callbacks=Reporter(), **job["settings"])


def load_base(name, job, dtype=torch.float32):
    import transformers

    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
    options = {"quantization_config": nf4, "device_map": "cpu"} if job["settings"].get("bits") == 4 else {}
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype, **options)


def peer_model(job, bf16):
    """What is trained stays in fp32, and the base's own dropout is off, as they are in homespun."""
    import peft

    torch.manual_seed(0)
    settings = job["settings"]
    is_full = settings.get("method") == "full"
    model = load_base(job["model"], job, torch.bfloat16 if bf16 and not is_full else torch.float32)
    model.config.use_cache = False
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    if is_full:
        return model
    if rows := settings.get("soft_tokens"):
        config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=rows)
        model = peft.get_peft_model(model, config)
        with torch.no_grad():
            start = model.get_input_embeddings().weight[job["soft_ids"]]
            model.prompt_encoder["default"].embedding.weight.copy_(start)
        return model
    shape = {"r": settings.get("rank", 16), "lora_alpha": 32, "lora_dropout": settings.get("dropout", 0.0)}
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", **shape))


def summed_loss(model, rows):
    """Of rows laid end to end with no padding. Logits are made only where there is a target."""
    ids, labels = (torch.tensor([item for row in rows for item in row[key]]) for key in ("input_ids", "labels"))
    scored, inputs = (labels[1:] != IGNORED).nonzero().flatten(), {"input_ids": ids[None]}
    if len(rows) > 1:  # Transformers keeps them apart where positions restart
        inputs["position_ids"] = torch.cat([torch.arange(len(row["labels"])) for row in rows])[None]
    soft = getattr(getattr(model, "active_peft_config", None), "num_virtual_tokens", 0)
    logits = model(**inputs, logits_to_keep=scored + soft).logits[0]
    return torch.nn.functional.cross_entropy(logits.float(), labels[scored + 1], reduction="sum")


def count_targets(rows):
    return sum(label != IGNORED for row in rows for label in row["labels"])


def packed(rows, tokens):
    groups = []
    for row in sorted(rows, key=lambda row: -len(row["labels"])):
        roomy = (group for group in groups if sum(len(one["labels"]) for one in [*group, row]) <= tokens)
        if group := next(roomy, None):
            group.append(row)
        else:
            groups.append([row])
    return groups


def run_loop(job, out, bf16, pack=False, compiled=False):
    import transformers

    model = peer_model(job, bf16).train()
    for layer in model.modules():
        if compiled and isinstance(layer, transformers.GradientCheckpointingLayer):
            layer.compile()
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, weight_decay=0, fused=True)
    for rows, rate in zip(job["batches"], job["rates"], strict=True):
        started = time.perf_counter()
        for group in packed(rows, 512 if pack and "soft_tokens" not in job["settings"] else 0):
            with torch.autocast("cpu", enabled=bf16):
                loss = summed_loss(model, group)
            (loss / count_targets(rows)).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
        report(time.perf_counter() - started)
    model.save_pretrained(out)


def run_trl(job, out, bf16):
    import datasets
    import transformers
    import trl

    class Reporter(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            self.started = time.perf_counter()

        def on_step_end(self, *_, **__):
            report(time.perf_counter() - self.started)

    model = peer_model(job, bf16)
    optimizer = torch.optim.AdamW(
        [one for one in model.parameters() if one.requires_grad], 1, weight_decay=0, fused=True
    )
    rates = torch.optim.lr_scheduler.LambdaLR(optimizer, [*job["rates"], 0].__getitem__)
    config = trl.SFTConfig(
        out,
        use_cpu=True,
        bf16=bf16,
        gradient_checkpointing=False,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=len(job["batches"][0]),
        max_steps=len(job["batches"]),
        max_length=None,
        train_sampling_strategy="sequential",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    rows = datasets.Dataset.from_list([row for rows in job["batches"] for row in rows])
    trl.SFTTrainer(model, config, train_dataset=rows, optimizers=(optimizer, rates), callbacks=[Reporter()]).train()
    model.save_pretrained(out)


CONTENDERS = {
    "homespun": run_homespun,
    "eager": run_loop,
    "packed": partial(run_loop, pack=True),
    "compiled": partial(run_loop, pack=True, compiled=True),
    "trl": run_trl,
}

if __name__ == "__main__":
    sys.stdout = sys.stderr  # libraries print too
    name, job_file, folder = sys.argv[1:]
    CONTENDERS[name.removesuffix("-bf16")](json.loads(Path(job_file).read_text()), folder, name.endswith("-bf16"))
