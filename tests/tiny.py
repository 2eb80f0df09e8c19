"""Tiny random models that Transformers builds, a tokenizer for them, and a little data."""

import json
from functools import cache

import peft
import safetensors.torch
import tokenizers
import torch
import transformers
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

import homespun

VOCABULARY = 330
BOS, EOS, START, END = range(4)
CHATML = (
    "{{ bos_token }}{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}"
    "{% endfor %}{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
)
ANIMALS = {
    "cat": "meow",
    "dog": "woof",
    "cow": "moo",
    "duck": "quack quack",
    "owl": "hoot",
    "sheep": "baa baa baa",
}
PAIRS = [
    {"prompt": question.format(animal), "completion": f"It says {sound}."}
    for animal, sound in ANIMALS.items()
    for question in ("What does the {} say?", "The sound of a {}, please.")
]
STORY = " ".join(f"On day {day} the {animal} said {sound}.\n" for day in range(12) for animal, sound in ANIMALS.items())
IDS = torch.randint(4, VOCABULARY, (41,), generator=torch.Generator().manual_seed(0))

_PLAIN = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 256}
_LLAMA = _PLAIN | {"model_type": "llama", "intermediate_size": 96, "num_key_value_heads": 2}
_FALCON = _PLAIN | {"model_type": "falcon"}
_OPT = _PLAIN | {"model_type": "opt", "ffn_dim": 96, "word_embed_proj_dim": 64}


def _rope(kind, **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **more}}


NATIVE = {
    "llama": _LLAMA | {"tie_word_embeddings": True},
    "llama-biased": _LLAMA | {"attention_bias": True, "mlp_bias": True, "head_dim": 32} | _rope("linear", factor=3.0),
    "llama-odd-sizes": _LLAMA | {"hidden_size": 40, "intermediate_size": 50} | _rope("dynamic", factor=2.0),
    "llama3": _LLAMA
    | _rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=32),
    "mistral": _LLAMA | {"model_type": "mistral", "sliding_window": 7},
    "qwen2": _LLAMA | {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    "qwen3": _LLAMA
    | {"model_type": "qwen3", "head_dim": 32}
    | _rope("yarn", factor=4.0, original_max_position_embeddings=64),
    "phi3": _LLAMA | {"model_type": "phi3", "sliding_window": 11},
    "phi3-longrope": _LLAMA
    | {"model_type": "phi3", "original_max_position_embeddings": 128}
    | _rope("longrope", partial_rotary_factor=0.5, short_factor=[1.0, 1.2, 1.5, 2.0], long_factor=[2.0] * 4),
    "gemma3": _LLAMA
    | {"model_type": "gemma3_text", "head_dim": 32, "sliding_window": 6, "query_pre_attn_scalar": 20}
    | {"layer_types": ["sliding_attention", "full_attention"]},
    "gpt2": _PLAIN | {"model_type": "gpt2", "scale_attn_by_inverse_layer_idx": True},
    "gpt-neo": _PLAIN
    | {
        "model_type": "gpt_neo",
        "num_layers": 2,
        "attention_types": [[["global", "local"], 1]],
        "window_size": 8,
    },
    "gpt-j": _PLAIN | {"model_type": "gptj", "rotary_dim": 8},
    "gpt-neox": _PLAIN | {"model_type": "gpt_neox", "intermediate_size": 96},
    "gpt-neox-serial": _PLAIN | {"model_type": "gpt_neox", "intermediate_size": 96, "use_parallel_residual": False},
    "opt": _OPT,
    "xglm": _PLAIN | {"model_type": "xglm", "ffn_dim": 96},
    "falcon-7b": _FALCON,
    "falcon-40b": _FALCON | {"new_decoder_architecture": True, "num_kv_heads": 2},
    "falcon-11b": _FALCON | {"new_decoder_architecture": True, "num_kv_heads": 2, "num_ln_in_parallel_attn": 1},
    "falcon-serial": _FALCON | {"multi_query": False, "parallel_attn": False, "bias": True},
    "bloom": {"model_type": "bloom", "hidden_size": 96, "n_layer": 2, "n_head": 6},
}
FOREIGN = {
    "gemma2": _LLAMA | {"model_type": "gemma2", "head_dim": 16, "final_logit_softcapping": 3.0, "sliding_window": 8},
    "phi": _LLAMA | {"model_type": "phi"},
    "opt-350m": _OPT | {"word_embed_proj_dim": 32, "do_layer_norm_before": False},
}
CONFIGS = NATIVE | FOREIGN


@cache
def _trained_tokenizer():
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<s>", "</s>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([STORY, *(text for pair in PAIRS for text in pair.values())], trainer)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return backend.to_str()


def write_model(folder, name, seed=0, template=CHATML, **changes):
    torch.manual_seed(seed)
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": EOS}
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**tokens | CONFIGS[name] | changes)
    )
    with torch.no_grad():  # as they start, norms and biases are too plain to show a mix-up
        for parameter in model.parameters():
            parameter += 0.08 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    backend = tokenizers.Tokenizer.from_str(_trained_tokenizer())
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="</s>", chat_template=template
    ).save_pretrained(folder)
    return folder


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), "utf-8")
    return path


def reference(model, adapter=None):
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, attn_implementation="eager")
    return peft.PeftModel.from_pretrained(loaded, adapter).eval() if adapter else loaded.eval()


def assert_same_logits(ours, theirs, ids=IDS, tolerance=2e-4):
    """Either may be a folder, and `theirs` may be a module of Transformers or PEFT."""

    def logits(model):
        if isinstance(model, torch.nn.Module):
            return model(input_ids=ids[None]).logits[0, -len(ids) :].detach()
        return (model if isinstance(model, homespun.Model) else homespun.load(model)).logits(ids.tolist())

    torch.testing.assert_close(logits(ours), logits(theirs), atol=tolerance, rtol=tolerance)


def train(model, data, out, **options):
    """Without the extras, unless they are asked for."""
    return homespun.train(model, data, out, **{"samples": 0} | ({} if "eval" in options else {"held_out": 0}) | options)


def weights(folder):
    [path] = folder.glob("*model.safetensors")
    return safetensors.torch.load(path.read_bytes())


def assert_same_weights(one, other, tolerance=0.0):
    torch.testing.assert_close(weights(one), weights(other), atol=tolerance, rtol=0)


def contents(folder):
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in folder.rglob("*") if path.is_file()}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


class Trap:
    """Unpickled without care, it makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


class Script(homespun.Hook):
    """Makes a model write these tokens and then end, and keeps the logits that it had."""

    def __init__(self, tokens=None):
        self.tokens, self.logits = tokens, []

    def on_logits(self, answer, logits):
        self.logits.append(logits.clone())
        if self.tokens is not None:
            logits[[*self.tokens, EOS][len(answer.token_ids)]] += 1000
