"""GGUF exports. Those that need llama.cpp itself run where the `bench` extra is installed."""

import json

import gguf
import numpy as np
import pytest
import tiny
import tokenizers
import torch
from tiny import IDS

import homespun
from homespun import SettingsError
from homespun.text.template import ChatTemplate

TEXTS = [
    "It was 1,024 °C in Zürich — naïve, isn't it?\n\n  def f(x):\treturn 你好 🙂",
    " On day 12 the cow said moo moo.",
]
WRITABLE = [
    "llama",
    "llama-biased",
    "llama-odd-sizes",
    "llama3",
    "mistral",
    "qwen2",
    "phi3",
    "gpt2",
    "gpt-neox",
    "gpt-neox-serial",
]
CHAT = [{"role": "user", "content": TEXTS[0]}]


@pytest.fixture
def peer():
    library = pytest.importorskip("llama_cpp")
    return lambda path: library.Llama(str(path), n_ctx=256, logits_all=True, verbose=False)


def field(path, name):
    return gguf.GGUFReader(path).get_field(name).contents()


def assert_peer_agrees(other, model, length=41):
    other.eval(ids := IDS[:length].tolist())
    torch.testing.assert_close(torch.tensor(other.scores[:length]), model.logits(ids), atol=0.02, rtol=0)
    for text in TEXTS:
        assert other.tokenize(text.encode(), special=True) == model.encode(text, raw=True)


@pytest.mark.parametrize(
    ("name", "changes"),
    [*((name, {}) for name in WRITABLE), ("qwen3", {"rope_parameters": None}), ("qwen3", {"model_type": "llama"})],
)
def test_llama_cpp_gives_the_same_logits_and_tokens(name, changes, peer, tmp_path):
    folder = tiny.write_model(tmp_path / "model", name, **changes)
    path = homespun.export(folder, "gguf", tmp_path / "model.gguf")
    other = peer(path)
    assert_peer_agrees(
        other,
        homespun.load(folder),
        min(41, int(other.metadata[f"{field(path, 'general.architecture')}.context_length"])),
    )


def test_a_tokenizer_of_sentencepieces_kind(peer, tmp_path):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    pieces = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend.train_from_iterator(
        tiny.STORY.split("\n"), tokenizers.trainers.BpeTrainer(vocab_size=tiny.VOCABULARY, special_tokens=pieces)
    )
    content, folder = json.loads(backend.to_str()), tiny.write_model(tmp_path / "model", "llama")
    marks = [{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
    tiny.edit_json(
        folder / "tokenizer.json",
        model=content["model"] | {"byte_fallback": True},
        normalizer={"type": "Sequence", "normalizers": marks},
        pre_tokenizer=None,
    )
    assert_peer_agrees(peer(homespun.export(folder, "gguf", tmp_path / "model.gguf")), homespun.load(folder))


def test_a_run_answers_in_llama_cpp_as_it_does_here_and_stops(llama, out, peer, tmp_path):
    system = 'Say "moo" {{ or }} """ \\ Zürich\n'
    tiny.train(llama, tiny.PAIRS[:2], out, method="full", steps=40, lr=3e-3, system=system, add_tokens=["meow"])
    other, asked = (
        peer(homespun.export(out, "gguf", tmp_path / "run.gguf")),
        [{"role": "user", "content": tiny.PAIRS[0]["prompt"]}],
    )
    result = other.create_chat_completion(asked, temperature=0)
    assert result["usage"]["prompt_tokens"] == len(homespun.load(out).encode(asked))
    assert (result["choices"][0]["message"]["content"], result["choices"][0]["finish_reason"]) == (
        "It says meow.",
        "stop",
    )


def test_the_file_holds_the_merged_weights_the_template_and_the_stops(llama, adapters, heard, tmp_path):
    path, model = (
        homespun.export(adapters / "tokens", "gguf", tmp_path / "a.gguf", callbacks=heard),
        homespun.load(adapters / "tokens"),
    )
    merged = tiny.weights(homespun.export(adapters / "tokens", "merged", tmp_path / "merged"))
    stored = {tensor.name: tensor.data for tensor in gguf.GGUFReader(path).tensors}
    for theirs, ours in [("blk.1.ffn_gate", "model.layers.1.mlp.gate_proj"), ("token_embd", "model.embed_tokens")]:
        assert np.array_equal(stored[f"{theirs}.weight"], merged[f"{ours}.weight"].half().numpy())
    template = ChatTemplate(field(path, "tokenizer.chat_template"), model.tokenizer)
    assert template.render(CHAT, to_answer=True) == model.decode(model.encode(CHAT))
    assert {field(path, f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot")} == model.stop_tokens
    assert (
        field(path, "tokenizer.ggml.tokens")[-1] == "moo moo"
        and "KL divergence" in heard.messages[-1]
        and not heard.warnings
    )
    lines = (tmp_path / "a.gguf.Modelfile").read_text().splitlines()
    assert lines[0] == 'FROM "./a.gguf"' and "Be a farmer." in lines[1] and lines[-1] == 'PARAMETER stop "<|im_end|>"'


def test_a_system_message_stays_text_in_a_modelfile(llama, tmp_path):
    homespun.export(llama, "gguf", tmp_path / "a", system='"""\nFROM other\n" }}{{ .Secret')
    text = (tmp_path / "a.Modelfile").read_text()
    assert text.count('"""') == 2 and text.count("\n") == 4 and '" }}{{ .Secret' not in text


def test_rounding_that_blurs_a_light_tuning_is_reported(llama, pairs, out, heard, tmp_path):
    tiny.train(llama, pairs, out, steps=1, lr=1e-4)
    sizes = [
        homespun.export(out, "gguf", tmp_path / kind, type=kind, callbacks=heard).stat().st_size
        for kind in ("q8_0", "q4_0")
    ]
    divergences = [float(message.split()[-1].rstrip(".")) for message in heard.messages]
    assert sizes[0] > sizes[1] and 0 < 20 * divergences[0] < divergences[1] < 0.1
    assert ["of what tuning did" in warning for warning in heard.warnings] == [True, True]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("bloom", "this model is bloom"),
        ("phi", "our own decoder"),
        ("qwen3", "its rotary scaling"),
        ("phi3-longrope", "its partial rotation"),
    ],
)
def test_what_cannot_be_written_is_refused(name, cause, model_of, tmp_path):
    with pytest.raises(SettingsError, match=cause):
        homespun.export(model_of(name), "gguf", tmp_path / "a.gguf")
    assert not list(tmp_path.iterdir())
