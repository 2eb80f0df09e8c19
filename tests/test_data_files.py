"""Files as people save them."""

import json

import pyarrow.parquet
import pytest
import tiny

import homespun
from homespun import DataError

ROWS = [{"prompt": 'Zürich, "please"', "completion": "007"}, {"prompt": "Two\nlines; é", "completion": "NA"}]
CSV = 'prompt,completion\n"Zürich, ""please""",007\n"Two\nlines; é",NA\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
MESSAGES = [
    [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["completion"]}] for row in ROWS
]


@pytest.fixture
def read(llama, tmp_path):
    def preview(name, content, **options):
        (path := tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return homespun.preview(llama, path, rows=99, **options)

    return preview


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", CSV),
        ("a.jsonl", JSONL),
        ("a.json", json.dumps(ROWS, indent=1)),
        ("a.txt", "你好 🙂\nNext\n"),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(name, text, encoding, newline, read):
    mark = "\ufeff" * (encoding == "utf-16-be")
    assert read(name, (mark + text).replace("\n", newline).encode(encoding)) == read(name, text)


def test_a_windows_code_page_is_named_and_can_be_given(read):
    with pytest.raises(DataError, match=r"byte 20 is 0xfc.*--encoding cp1252"):
        read("a.csv", CSV.encode("cp1252"))
    assert read("a.csv", CSV.encode("cp1252"), encoding="cp1252") == read("a.csv", CSV)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CSV),
        ("a.csv", 'Prompt ;COMPLETION\n"Zürich, ""please""";007\n;\n\n"Two\nlines; é";NA'),
        ("a.csv", "My export, January\n\n" + CSV + ",\n,\n"),
        ("a.csv", "sep=,\n" + CSV),
        ("a.tsv", '\tprompt\tcompletion\n0\tZürich, "please"\t007\n1\t"Two\nlines; é"\tNA\n'),
        ("a.jsonl", "\n" + JSONL.replace("\n", "\n\n")),
        ("a.json", JSONL),
        ("a.jsonl", json.dumps(ROWS)),
        (
            "a.json",
            json.dumps(
                {
                    "type": "text2text",
                    "instances": [{"input": r["prompt"], "output": r["completion"]} for r in ROWS],
                }
            ),
        ),
        (
            "a.json",
            json.dumps(
                {
                    "type": "conversation",
                    "instances": [{"messages": m, "system": "", "tools": [""]} for m in MESSAGES],
                }
            ),
        ),
        (
            "a.json",
            json.dumps([{"instruction": r["prompt"], "input": "", "output": r["completion"]} for r in ROWS]),
        ),
        (
            "a.json",
            json.dumps([{"instruction": r["prompt"], "context": "", "response": r["completion"]} for r in ROWS]),
        ),
        ("a.json", json.dumps([{"question": r["prompt"], "answer": r["completion"]} for r in ROWS])),
        (
            "a.json",
            json.dumps(
                [
                    {
                        "conversations": [
                            {"from": "human", "value": r["prompt"]},
                            {"from": "gpt", "value": r["completion"]},
                        ]
                    }
                    for r in ROWS
                ]
            ),
        ),
    ],
)
def test_layouts(name, content, read, llama):
    assert read(name, content) == homespun.preview(llama, ROWS)


def test_parquet(llama, tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"messages": MESSAGES}), tmp_path / "a.parquet")
    assert homespun.preview(llama, tmp_path / "a.parquet") == homespun.preview(llama, ROWS)


@pytest.mark.parametrize("streaming", [False, True])
def test_a_hub_name_goes_to_datasets(streaming, llama, tmp_path, monkeypatch):
    import datasets

    load, folder = datasets.load_dataset, tmp_path / "set"
    folder.mkdir()
    tiny.write_rows(folder / "train.jsonl", tiny.PAIRS), tiny.write_rows(folder / "test.jsonl", ROWS)
    monkeypatch.setattr(
        datasets,
        "load_dataset",
        lambda name, *rest, **options: load(
            str(tmp_path / name.split("/")[1]), *rest, cache_dir=str(tmp_path), **options
        ),
    )
    assert homespun.preview(llama, "owner/set", split="test", streaming=streaming) == homespun.preview(llama, ROWS)
    with pytest.raises(DataError, match="nonesuch"):
        homespun.preview(llama, "owner/set", split="nonesuch", streaming=streaming)


def test_values_of_mixed_types_stay_as_written(read):
    result = read(
        "a.jsonl",
        '{"prompt": "a", "completion": "x"}\n{"prompt": 1, "completion": 2.50}\n'
        '{"prompt": "b", "completion": {"k": true}}\n',
    )
    assert [row[-1].text.removesuffix("<|im_end|>") for row in result.rows] == ["x", "2.50", '{"k": true}']


def test_a_prompt_from_several_columns(read):
    table = "City,Day,Weather\nOslo,Monday,rain\n"
    joined = read("a.csv", table, prompt_column=["city", "day"], completion_column="weather")
    formatted = read("a.csv", table, prompt_format="In {City} on {Day}?", completion_column="Weather")
    assert "Oslo\n\nMonday" in joined.rows[0][0].text and "In Oslo on Monday?" in formatted.rows[0][0].text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "city,weather\nOslo,rain\n", "'city', 'weather'.*--prompt-column"),
        ("a.csv", "prompt,completion\na,b\nc,d,e\n", "a.csv, line 3: the row has 3 cells"),
        ("a.csv", 'prompt,completion\n"a,b\nc,d\n', "line 2: the quotes do not pair up"),
        ("a.jsonl", JSONL + '{"prompt": "a"}\n', "a.jsonl, line 3: 'completion' is missing"),
        ("a.jsonl", JSONL + '{"prompt": \n', "a.jsonl, line 3, column"),
        (
            "a.jsonl",
            '{"messages": [{"role": "wizard", "content": "x"}]}',
            r"line 1: messages\[0\] has the role 'wizard'",
        ),
        ("a.jsonl", '{"prompt": "\\ud83d", "completion": "x"}', "line 1: The text has half a character"),
        ("a.jsonl", '{"input_ids": [1, 99999]}', "token 99999"),
        (
            "a.json",
            '[{"input": "a", "output": "b"}, {"instruction": "c", "input": "", "output": "d"}]',
            "unlike.*item 1",
        ),
        ("a.txt", "\n\n", "no examples"),
        ("a.txt", b"\x89PNG\0\0", "not in the utf-8 encoding"),
        ("a.xlsx", "PK", "save it as text, CSV or JSON"),
        ("a.npy", "no array", "array of tokens"),
    ],
)
def test_faults_are_placed(name, content, message, read):
    with pytest.raises(DataError, match=message):
        read(name, content)


def test_a_folder_is_listed_and_every_document_is_closed(llama, tmp_path, heard):
    for name, content in {
        "b.txt": b"one\ntwo",
        "more/a.txt": b"three",
        ".DS_Store": b"\0\xff",
        "cover.png": b"\0",
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    whole, by_line = (homespun.preview(llama, tmp_path, lines=lines, callbacks=heard) for lines in (False, True))
    assert [row[1].text for row in whole.rows] == ["one\ntwo</s>", "three</s>"]
    assert [row[1].text for row in by_line.rows] == ["one</s>", "two</s>", "three</s>"]
    assert heard.messages[0].endswith("reading b.txt, more/a.txt; skipping cover.png.")


def test_public_data_sets_train_as_they_are(shared_data, tmp_path):
    model = tiny.write_model(tmp_path / "model", "llama", max_position_embeddings=8192)
    files = [*shared_data.glob("corpora/*/*"), *shared_data.glob("formats/*.json")]
    files = [path for path in files if path.name not in ("categories.json", "mkultra_neuromancer_gpt2.json")]
    assert len(files) > 10
    for number, path in enumerate(files):
        options = {"completion_column": "category"} if path.suffix == ".csv" else {}
        options |= {"max_length": 8192} if "airline" in path.name else {}  # this tokenizer has few words
        assert (
            tiny.train(model, path, tmp_path / str(number), steps=1, batch_size=1, limit=20, **options).train_loss > 0
        )
