"""From text and conversations to tokens and targets."""

import json

import numpy as np
import pytest
import tiny
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import BOS, END, EOS

import homespun
from homespun import DataError
from homespun.callbacks import QUIET
from homespun.loading.blueprint import find_model
from homespun.loading.data import prepare_for
from homespun.settings import TrainSettings

GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"


def prepared(model, data, **options):
    chosen = TrainSettings.of(options)
    return prepare_for(find_model(model, chosen, QUIET), data, chosen, QUIET)


def targets(model, data, **options):
    return [
        [span.text for span in row if span.target] for row in homespun.preview(model, data, rows=99, **options).rows
    ]


def chat(*turns):
    return {"messages": [{"role": ("user", "assistant")[n % 2], "content": turn} for n, turn in enumerate(turns)]}


@pytest.mark.parametrize(("template", "end"), [(None, END), ("plain", EOS), ("none", EOS)])
def test_one_bos_and_one_trained_end_although_pad_is_eos(template, end, llama):
    rows = [
        {"prompt": "Hi", "completion": "Hello there, duck"},
        {"prompt": "A longer one", "completion": "No</s>"},
    ]
    examples, _, prompting = prepared(llama, rows, chat_template=template)
    for row, (ids, trained) in zip(rows, examples, strict=True):
        assert np.flatnonzero(ids == BOS).tolist() == [0]
        assert ids[-1] == end and np.isin(ids[trained], [END, EOS]).tolist() == [False] * (trained.sum() - 1) + [True]
        assert ids[~trained].tolist() == prompting.encode(row["prompt"])


def test_template_and_system_message_travel_with_the_run(llama, pairs, out):
    options = {"chat_template": "plain", "system": "Be an animal."}
    tiny.train(llama, pairs, out, **options)
    example = prepared(llama, pairs, **options).examples[0]
    assert homespun.load(out).encode(tiny.PAIRS[0]["prompt"]) == example.ids[: example.first_target].tolist()
    messages = [
        {"role": "system", "content": "Be an animal."},
        {"role": "user", "content": tiny.PAIRS[0]["prompt"]},
    ]
    theirs = transformers.AutoTokenizer.from_pretrained(out).apply_chat_template(messages, add_generation_prompt=True)
    assert theirs["input_ids"] == example.ids[: example.first_target].tolist()


def test_a_run_on_plain_text_continues_its_prompts(llama, out):
    tiny.train(llama, [{"text": tiny.STORY}], out)
    model = homespun.load(out)
    assert model.decode(model.encode("On day")) == "<s>On day"


@pytest.mark.parametrize(
    ("prompt", "answer"), [("Say: ", "hello"), ("Say\n", "\nthis"), ("Wait.", ".. no"), ("hel", "lo 你好")]
)
def test_a_token_never_straddles_the_start_of_an_answer(prompt, answer):
    examples, _, prompting = prepared(GPT2, [{"prompt": prompt, "completion": answer}])
    ids, trained = examples[0]
    assert ids[~trained].tolist() == prompting.encode(prompt)
    assert prompting.tokenizer.decode(ids[trained]) == answer + "<|endoftext|>"


def test_conversations_have_the_tokens_that_transformers_gives_them():
    row = chat("Hi", "Hello!", "Count.", "1, 2, 3 🙂")
    wanted = transformers.AutoTokenizer.from_pretrained(SMOL).apply_chat_template(row["messages"])["input_ids"]
    assert prepared(SMOL, [row]).examples[0].ids.tolist() == wanted[:-1]  # less the newline after the end
    assert targets(SMOL, [row]) == [["Hello!<|im_end|>", "1, 2, 3 🙂<|im_end|>"]]


def test_a_template_that_rewrites_earlier_turns_is_split_by_turn(llama):
    forgetful = tiny.CHATML.replace("m.content", "(m.content if loop.last else m.content.split('</think>')[-1])")
    row = chat("One?", "<think>a</think>1", "Two?", "<think>b</think>2")
    assert targets(llama, [row], chat_template=forgetful) == [
        ["<think>a</think>1<|im_end|>"],
        ["<think>b</think>2<|im_end|>"],
    ]


def test_the_limit_covers_the_whole_example_and_all_losses_are_counted(llama, heard):
    long, half = "x" * 200, "x" * 30
    rows = [chat(long, "a"), chat(half, half), chat("Hi", "Ho"), chat("Hi", " ")]
    result = homespun.preview(llama, rows, max_length=64, callbacks=heard)
    assert (result.examples, result.dropped, result.truncated, result.lengths["max"]) == (2, 2, 1, 64)
    assert len(heard.warnings) == 3
    assert (
        len({prepared(llama, rows, max_length=64, method=method).summary.fingerprint for method in ("lora", "full")})
        == 1
    )
    with pytest.raises(DataError, match=r"no examples.*beyond 64 tokens"):
        homespun.preview(llama, rows[:1], max_length=64)


def test_the_context_length_is_the_models_own(tmp_path):
    short, long = (tiny.write_model(tmp_path / str(n), "llama", max_position_embeddings=n) for n in (48, 32768))
    assert homespun.preview(short, [{"text": tiny.STORY}]).lengths["max"] == 48
    assert homespun.preview(long, [{"text": tiny.STORY * 9}], max_length=3000).lengths["max"] == 3000


def test_large_token_ids_survive(tmp_path):
    model, ids = (
        tiny.write_model(tmp_path / "model", "llama", vocab_size=150_000, hidden_size=16),
        [5, 70_000, 149_999],
    )
    homespun.preview(model, [{"input_ids": ids}], out=tmp_path / "tokens.npy")
    assert prepared(model, tmp_path / "tokens.npy").examples[0].ids.tolist() == ids


def test_the_array_goes_to_the_name_that_was_given(llama, tmp_path, heard):
    result = homespun.preview(llama, [{"text": tiny.STORY}], max_length=50, out=tmp_path / "tokens", callbacks=heard)
    array = np.load(tmp_path / "tokens")
    assert array.dtype == np.uint16 and array.shape == (result.tokens // 50, 50)
    assert f"last {result.tokens % 50} tokens" in heard.warnings[0]
    assert [path.name for path in tmp_path.iterdir()] == ["tokens"]


@pytest.mark.parametrize("model", [GPT2, SMOL])
def test_a_long_text_loses_and_changes_nothing(model, tmp_path):
    documents = ["“Tom &amp; Jerry” ﬁnd cafÃ© " * 4000, "日本語の文。" * 9000, "Last one"]
    (path := tmp_path / "book.txt").write_text("<|endoftext|>".join(documents), "utf-8")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    wanted = [token for document in documents for token in [*tokenizer.encode(document), tokenizer.eos_token_id]]
    assert np.concatenate([example.ids for example in prepared(model, path).examples]).tolist() == wanted
    assert targets(model, [{"text": "A cafÃ©"}], fix_text=True)[0][0].startswith(" café")


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.text(min_size=1).filter(str.strip), st.text(min_size=1).filter(str.strip))
def test_any_answer_is_trained_as_it_was_written(model_of, prompt, answer):
    assert targets(model_of("llama"), [chat(prompt, answer)], max_length=256) == [[answer + "<|im_end|>"]]


def call(arguments):
    asked = {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"function": {"name": "add", "arguments": arguments}}],
    }
    return {
        "messages": [
            {"role": "user", "content": "Sum"},
            asked,
            {"role": "tool", "content": 3},
            {"role": "assistant", "content": "3"},
        ]
    }


def test_tool_calls_are_written_out_and_encoded_once(llama):
    as_object, as_text, other = targets(llama, [call({"a": "é"}), call('{"a": "é"}'), call({"b": [1]})])
    assert (
        as_object
        == as_text
        == ['<tool_call>\n{"name": "add", "arguments": {"a": "é"}}\n</tool_call><|im_end|>', "3<|im_end|>"]
    )
    assert '"arguments": {"b": [1]}}' in other[0]


def test_a_template_with_its_own_place_for_calls_keeps_it(llama):
    own = tiny.CHATML.replace(
        "m.content",
        "m.content + (m.tool_calls | map(attribute='function') | list | tojson if m.tool_calls else '')",
    )
    assert (
        targets(llama, [call('{"a": 1}')], chat_template=own)[0][0]
        == '[{"name": "add", "arguments": {"a": 1}}]<|im_end|>'
    )


def test_fairseq_writes_newlines_as_its_end_token(model_of, llama):
    model = homespun.load(model_of("xglm"))
    ids = model.encode("a\nb", raw=True)
    assert ids[2] == EOS and model.decode(ids[1:]) == "a\nb"
    assert ids == homespun.load(llama, newlines="end-token").encode("a\nb", raw=True)
    assert EOS not in homespun.load(model_of("xglm"), newlines="keep").encode("a\nb", raw=True)
    assert targets(model_of("xglm"), [chat("a\nb\n", "c\nd")]) == [["c\nd<|im_end|>"]]


def test_held_out_examples_have_no_duplicate_in_training(llama, out, heard):
    rows = [chat(f"Question {n % 70}", f"Answer {n % 3}") for n in range(200)]
    rest, held_out = prepared(llama, rows).examples.hold_out(None)
    asked = [{tuple(one.ids[: one.first_target]) for one in part} for part in (rest, held_out)]
    assert len(rest) + len(held_out) == 200 and 5 < len(held_out) <= 10 and not asked[0] & asked[1]
    tiny.train(llama, rows, out, eval=rows[:4], steps=1, callbacks=heard)
    assert heard.warnings == ["4 of the 4 --eval examples are in the training data too."]


def test_own_batches_and_tokenizing_function(llama, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    texts, path = ["the cat", "the duck said quack"], tmp_path / "rows.csv"
    path.write_text("id,body\n" + "".join(f"{n},{text}\n" for n, text in enumerate(texts)))
    from_batch = homespun.preview(llama, [tokenizer(texts, padding=True, return_tensors="pt")])
    assert from_batch == homespun.preview(llama, path, tokenize=lambda row: tokenizer(row["body"]))
    assert [row[1].text for row in from_batch.rows] == texts


def test_large_inputs_are_cached_by_content(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("homespun.data.prepare.CACHED_FROM", 100)
    (path := tmp_path / "rows.json").write_text(json.dumps(tiny.PAIRS))
    first = prepared(llama, path)
    assert isinstance(first.examples.tokens, np.memmap)
    with monkeypatch.context() as patch:
        patch.delattr("homespun.data.encoding.Encoder.encode")
        assert prepared(llama, path.rename(tmp_path / "moved.json")).summary == first.summary
    path.write_text(json.dumps(tiny.PAIRS).replace("meow", "purr"))
    assert first.summary != prepared(llama, path).summary != prepared(llama, path, system="Hi").summary
