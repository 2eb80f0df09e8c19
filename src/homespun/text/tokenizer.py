"""A model's tokenizer, read straight from its tokenizer.json. Importing Transformers would cost seconds."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from pydantic import BaseModel, StrictBool

from homespun.errors import ModelError
from homespun.formats.files import parse, read_json, read_text, write_bytes, write_json
from homespun.limits import read_whole

# Put before a text and taken off again, this keeps a tokenizer from treating the text as a beginning.
_ANCHOR = "\ue000"
_SPECIAL = ("bos_token", "eos_token", "pad_token", "unk_token")


class _Token(BaseModel):
    content: str
    single_word: StrictBool = False
    lstrip: StrictBool = False
    rstrip: StrictBool = False
    normalized: StrictBool | None = None
    special: StrictBool = False


class _NamedTemplate(BaseModel):
    name: str
    template: str


class _Config(BaseModel):
    """The keys of a tokenizer_config.json that matter here."""

    bos_token: str | _Token | None = None
    eos_token: str | _Token | None = None
    pad_token: str | _Token | None = None
    unk_token: str | _Token | None = None
    added_tokens_decoder: dict[int, _Token] = {}
    chat_template: str | list[_NamedTemplate] | None = None
    template_date: date | None = None


class Tokenizer:
    def __init__(self, backend: tokenizers.Tokenizer, config: dict[str, Any]) -> None:
        """`config` is a tokenizer_config.json."""
        self.backend, self.config = backend, config
        backend.no_truncation()
        backend.no_padding()
        probe = backend.encode("a")
        self.opening: list[int] = probe.ids[: probe.sequence_ids.index(0)] if 0 in probe.sequence_ids else []
        # It would add the opening to every piece of a text, and hide spaces from the offsets.
        self._post_processor, backend.post_processor = backend.post_processor, None
        self._anchor_length = len(backend.encode(_ANCHOR))

    @classmethod
    def read(cls, folder: Path, trust_remote_code: bool = False) -> "Tokenizer":
        config = _optional_json(folder / "special_tokens_map.json")
        config |= {
            key: value for key, value in _optional_json(folder / "tokenizer_config.json").items() if value is not None
        }
        if (template := folder / "chat_template.jinja").exists():
            config["chat_template"] = read_text(template)
        added = parse(_Config, config, f"the tokenizer's config in {folder}").added_tokens_decoder
        try:
            backend = _read_backend(folder, config, trust_remote_code)
        except Exception as error:  # the library raises nothing narrower
            raise ModelError(f"Cannot load the tokenizer in {folder}: {error}") from error
        for _, token in sorted(added.items()):
            if backend.token_to_id(token.content) is None:
                backend.add_tokens([tokenizers.AddedToken(**token.model_dump(exclude_none=True))])
        model_config = _optional_json(folder / "config.json")
        for name in _SPECIAL[:2]:  # GPT-2's are named nowhere else
            index = model_config.get(f"{name}_id")
            if name not in config and isinstance(index, int) and index >= 0:
                config[name] = backend.id_to_token(index)
        return cls(backend, config)

    def save(self, folder: Path, template: str | None) -> None:
        write_bytes(folder / "tokenizer.json", self.serialized().encode())
        config = {key: value for key, value in self.config.items() if key not in ("chat_template", "auto_map")}
        # This class takes tokenizer.json as it is, as we do.
        write_json(folder / "tokenizer_config.json", config | {"tokenizer_class": "PreTrainedTokenizerFast"})
        if template is not None:
            write_bytes(folder / "chat_template.jinja", template.encode())

    def serialized(self) -> str:
        whole = tokenizers.Tokenizer.from_str(self.backend.to_str())
        whole.post_processor = self._post_processor
        return whole.to_str()

    def __len__(self) -> int:
        return self.backend.get_vocab_size()

    @property
    def special(self) -> dict[str, str]:
        """The text of `bos_token`, `eos_token` and their like, where there is one."""
        named = {name: self.config.get(name) for name in _SPECIAL}
        return {name: token["content"] if isinstance(token, dict) else token for name, token in named.items() if token}

    @property
    def end(self) -> int:
        """The token that closes a document."""
        index = self.backend.token_to_id(self.special.get("eos_token", ""))
        if index is None:
            raise ModelError("The tokenizer has no end token. Name one as eos_token in its tokenizer_config.json.")
        return index

    @property
    def ends_lines(self) -> bool:
        """fairseq's models have no newline, and write their end token in its place."""
        return self.config.get("newlinemode") == "s"

    @property
    def today(self) -> str:
        """Some templates write the date. A run holds on to its own, so that its prompts never change."""
        return self.config.get("template_date") or date.today().isoformat()

    def spelling(self, token: int) -> str:
        return self.backend.id_to_token(token) or ""

    def add(self, tokens: Sequence[str], special: bool = False) -> None:
        """Those that it has already keep their ids."""
        self.backend.add_tokens([tokenizers.AddedToken(token, special=special, normalized=False) for token in tokens])

    @property
    def template(self) -> str | None:
        template = self.config.get("chat_template")
        if isinstance(template, list):
            return next((named["template"] for named in template if named["name"] == "default"), None)
        return template

    def encode(self, text: str, opening: bool = True) -> list[int]:
        """With `opening`, it starts with the model's BOS, once, if the model takes one."""
        ids = self.backend.encode(self._spelt(text)).ids
        return self.opening + ids if opening and ids[: len(self.opening)] != self.opening else ids

    def encode_pieces(self, pieces: Sequence[tuple[str, bool]]) -> Iterator[np.ndarray]:
        """In parallel. Each piece is a text, and whether it goes on from an earlier one."""
        encodings = self.backend.encode_batch_fast([_ANCHOR * goes_on + self._spelt(text) for text, goes_on in pieces])
        return (
            np.array(encoding.ids, np.int32)[self._anchor_length * goes_on :]
            for encoding, (_, goes_on) in zip(encodings, pieces, strict=True)
        )

    def encode_located(self, texts: Sequence[str], goes_on: bool = False) -> list[tuple[np.ndarray, np.ndarray]]:
        """In parallel: each text's tokens, and the characters start:stop that each token stands for."""
        skipped, located = self._anchor_length * goes_on, []
        encodings = self.backend.encode_batch([_ANCHOR * goes_on + self._spelt(text) for text in texts])
        for text, encoding in zip(texts, encodings, strict=True):
            places = np.array(encoding.offsets, np.int64).reshape(-1, 2)[skipped:] - goes_on
            if self.ends_lines:
                places = np.cumsum([0, *(len(self._spelt(character)) for character in text)]).searchsorted(places)
            located.append((np.array(encoding.ids, np.int32)[skipped:], places))
        return located

    def decode(self, ids: Iterable[int]) -> str:
        text = self.backend.decode([int(index) for index in ids], skip_special_tokens=False)
        return text.replace(self.special["eos_token"], "\n") if self.ends_lines else text

    def _spelt(self, text: str) -> str:
        return text.replace("\n", self.special["eos_token"]) if self.ends_lines else text


class TextStream:
    """Turns new tokens into text, holding back the bytes of a character until it is whole."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._shown = list(prompt[-4:])  # whether a token starts with a space can depend on those before it
        self._held: list[int] = []

    def add(self, token: int) -> str:
        self._held.append(token)
        text = self.rest()
        if text.endswith("\ufffd"):
            return ""
        self._shown, self._held = self._held, []
        return text

    def whole(self, tokens: Iterable[int]) -> str:
        return "".join(map(self.add, tokens)) + self.rest()

    def rest(self) -> str:
        return self._after_shown(self._held)

    def spelling(self, token: int) -> str:
        """The text that this token would add on its own."""
        return self._after_shown([token])

    def _after_shown(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(self._shown + tokens)[len(self._tokenizer.decode(self._shown)) :]


def _optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _read_backend(folder: Path, config: dict[str, Any], trust_remote_code: bool) -> tokenizers.Tokenizer:
    if (folder / "tokenizer.json").exists():
        return tokenizers.Tokenizer.from_buffer(read_whole(folder / "tokenizer.json"))
    if not any((folder / name).exists() for name in ("vocab.json", "tokenizer.model", "sentencepiece.bpe.model")):
        raise FileNotFoundError("there is no tokenizer.json, vocab.json or tokenizer.model")
    from transformers import AutoTokenizer

    converted: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    config |= converted.special_tokens_map
    return converted.backend_tokenizer
