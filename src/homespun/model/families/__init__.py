"""The families that the decoder can be. Each is its config's fields, the spec they make, and its weight names.

A value that a family does not list is never guessed at: such a model is left to Transformers.
"""

from homespun.model.families import fairseq, fused, gpt, llama
from homespun.model.families.base import Family

FAMILIES: dict[str, type[Family]] = {
    "llama": llama.Llama,
    "mistral": llama.Mistral,
    "qwen2": llama.Qwen2,
    "qwen3": llama.Qwen3,
    "phi3": llama.Phi3,
    "gemma3_text": llama.Gemma3,
    "gpt2": gpt.Gpt2,
    "gpt_neo": gpt.GptNeo,
    "gptj": gpt.GptJ,
    "gpt_neox": fused.GptNeoX,
    "falcon": fused.Falcon,
    "bloom": fused.Bloom,
    "opt": fairseq.Opt,
    "xglm": fairseq.Xglm,
}
