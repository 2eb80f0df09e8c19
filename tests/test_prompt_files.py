"""Whole files of prompts."""

import json

import pytest
import tiny

import homespun
from homespun import DataError, SettingsError

QUESTIONS = [pair["prompt"] for pair in tiny.PAIRS[:5]]
SAMPLED = {"max_tokens": 8, "temperature": 1, "seed": 0}


def texts(lines):
    return [line["outputs"][0]["text"] for line in lines]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\ufeff" + "\r\n\r\n".join(QUESTIONS)),
        ("a.csv", "Question;answer\n" + "".join(f"{question};no\n" for question in QUESTIONS)),
        ("a.json", json.dumps(QUESTIONS)),
        ("a.jsonl", "\n".join(json.dumps({"messages": [{"role": "user", "content": one}]}) for one in QUESTIONS)),
        ("b.jsonl", "\n".join(map(json.dumps, tiny.PAIRS[:5]))),
    ],
    ids=range(5),
)
def test_each_prompt_gets_the_answer_that_it_would_alone(name, content, int8_llama, tmp_path):
    (tmp_path / name).write_bytes(content.encode())
    wanted = [homespun.generate(int8_llama, question, max_tokens=8).text for question in QUESTIONS]
    assert texts(homespun.generate_file(int8_llama, tmp_path / name, max_tokens=8)) == wanted


def test_rows_have_their_own_settings_and_seeds(int8_llama, tmp_path):
    rows = [{"prompt": "Hi"}, {"prompt": "Hi"}, {"id": "x", "prompt": "Hi", "settings": {"choices": ["moo"], "n": 2}}]
    first, second, third = homespun.generate_file(int8_llama, tiny.write_rows(tmp_path / "a.jsonl", rows), **SAMPLED)
    assert first["outputs"] != second["outputs"]
    assert third["id"] == "x" and [output["text"] for output in third["outputs"]] == ["moo"] * 2


def test_resuming_from_any_cut(int8_llama, pairs, tmp_path):
    out = tmp_path / "out.jsonl"
    lines = list(homespun.generate_file(int8_llama, pairs, out, **SAMPLED))
    whole = out.read_bytes()
    for cut in (0, 3, 60, whole.index(b"\n"), whole.index(b"\n") + 1, len(whole) // 2, len(whole)):
        out.write_bytes(whole[:cut])
        assert list(homespun.generate_file(int8_llama, pairs, out, **SAMPLED)) == lines and out.read_bytes() == whole


def test_another_job_leaves_the_file_alone(int8_llama, adapters, pairs, tmp_path):
    pairs.write_text('{"index": 0, "prompt": "A last line need not end."}')
    out, before = tmp_path / "out.jsonl", pairs.read_bytes()
    list(homespun.generate_file(int8_llama, pairs, out, **SAMPLED))
    whole = out.read_bytes()
    for model, target, changes in [
        (int8_llama, out, {"seed": 1}),
        (adapters / "lora", out, {}),
        (int8_llama, pairs, {}),
    ]:
        with pytest.raises(SettingsError, match="Line 1 of"):
            list(homespun.generate_file(model, pairs, target, **SAMPLED | changes))
    assert (out.read_bytes(), pairs.read_bytes()) == (whole, before)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"other": "Hi"}, "--prompt-column"),
        ({"prompt": " "}, "empty"),
        ({"prompt": "a b " * 300}, "room for 256"),
        ({"prompt": "Hi", "settings": {"top_q": 1}}, "no setting 'top_q'"),
        ({"prompt": "Hi", "settings": {"ban_tokens": [999]}}, "no token 999"),
    ],
)
def test_a_bad_row_is_named_before_any_work(row, cause, int8_llama, tmp_path):
    prompts, out = tiny.write_rows(tmp_path / "a.jsonl", [{"prompt": "Hi"}, row]), tmp_path / "out.jsonl"
    with pytest.raises((DataError, SettingsError), match=f"line 2: .*{cause}"):
        list(homespun.generate_file(int8_llama, prompts, out))
    assert not out.exists()
