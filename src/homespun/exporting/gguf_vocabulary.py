"""A tokenizer, its template and its stop tokens, as llama.cpp takes them."""

import json
from collections.abc import Collection
from typing import Any, NamedTuple

from homespun.errors import SettingsError
from homespun.text.prompting import Prompting
from homespun.text.template import to_json
from homespun.text.tokenizer import Tokenizer

# llama.cpp knows each way of splitting text into words by a name.
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_SPLITTERS: dict[tuple[str, ...], str] = {
    ("words",): "gpt-2",
    ("digits", "words"): "smollm",
    (_WORDS % r"\p{N}{1,3}", "bytes"): "llama-bpe",
    (_WORDS % r"\p{N}", "bytes"): "qwen2",
}
_NORMAL, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = 1, 3, 4, 5, 6


class Vocabulary(NamedTuple):
    tokenizer: Tokenizer
    merges: list[tuple[str, str]]
    splitter: str | None  # None for SentencePiece's kind, which does not split

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "Vocabulary":
        """Refuses one with which llama.cpp would make other tokens."""
        content = json.loads(tokenizer.serialized())
        model, stage = content["model"], content["pre_tokenizer"] or {"pretokenizers": []}
        splitter = _SPLITTERS.get(tuple(map(_name_of, stage.get("pretokenizers", [stage]))))
        if model["type"] != "BPE" or not (splitter or model["byte_fallback"]) or tokenizer.ends_lines:
            raise SettingsError(
                "--to gguf knows the tokenizers of GPT-2, SmolLM, Qwen and Llama, and this is of another kind."
            )
        return cls(tokenizer, model["merges"], splitter)

    def describe(self, writer: Any, rows: int, stops: Collection[int]) -> None:
        tokenizer = self.tokenizer
        tokens = [tokenizer.spelling(token) or f"[PAD{token}]" for token in range(rows)]
        writer.add_tokenizer_model("gpt2" if self.splitter else "llama")
        writer.add_tokenizer_pre(self.splitter or "default")
        writer.add_token_list(tokens)
        writer.add_token_types(self._kinds(tokens))
        if self.splitter:
            writer.add_token_merges([" ".join(pair) for pair in self.merges])
        else:  # it joins the pair whose result scores highest
            ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(self.merges)))}
            writer.add_token_scores([-float(ranks.get(token, len(self.merges))) for token in tokens])
            writer.add_add_space_prefix(tokenizer.backend.encode("a").tokens[0].startswith("▁"))
        writer.add_add_bos_token(bool(tokenizer.opening))
        writer.add_bos_token_id(
            [*tokenizer.opening, *tokenizer.encode(tokenizer.special.get("bos_token", "")), tokenizer.end][0]
        )
        writer.add_eos_token_id(tokenizer.end)
        for add, token in zip(
            (writer.add_eot_token_id, writer.add_eom_token_id), sorted({*stops} - {tokenizer.end}), strict=False
        ):
            add(token)

    def _kinds(self, tokens: list[str]) -> list[int]:
        kinds = [_NORMAL if token < len(self.tokenizer) else _UNUSED for token in range(len(tokens))]
        for token, added in self.tokenizer.backend.get_added_tokens_decoder().items():
            kinds[token] = _CONTROL if added.special else _USER_DEFINED
        for byte in range(0 if self.splitter else 256):
            if (found := self.tokenizer.backend.token_to_id(f"<0x{byte:02X}>")) is not None:
                kinds[found] = _BYTE
        return kinds


def chat_template(prompting: Prompting) -> str | None:
    """With the run's system message built in, since GGUF has no other place for it."""
    if prompting.system is None:
        return prompting.chat_template.source if prompting.is_chat else None
    system = to_json([{"role": "system", "content": prompting.system}])
    default = f"{{% if messages[0]['role'] != 'system' %}}{{% set messages = {system} + messages %}}{{% endif %}}"
    return default + prompting.chat_template.source


def _name_of(stage: dict[str, Any]) -> str:
    if stage["type"] == "ByteLevel" and not stage["add_prefix_space"]:
        return "words" if stage.get("use_regex", True) else "bytes"
    if stage["type"] == "Split":
        return stage["pattern"].get("Regex", "")
    return "digits" if stage.get("individual_digits") else stage["type"]
