"""The commands, their settings, and what a run leaves to look at."""

import io
import json
import os
import subprocess
import sys

import pytest
import tiny

import homespun
from homespun.cli.commands import main


@pytest.fixture
def run(capsys):
    def command(*arguments, status=0):
        try:
            main(list(map(str, arguments)))
            assert status == 0
        except SystemExit as stopped:
            assert stopped.code == status
        printed = capsys.readouterr()
        return printed.err if status else json.loads(printed.out) if "--json" in arguments else printed.out

    return command


def test_the_json_of_each_command(run, llama, pairs, out):
    trained = run("train", llama, pairs, "--out", out, "--held-out", 0.2, "--json")
    keys = "steps tokens seconds tokens_per_second peak_memory_mb precision train_loss eval_loss_before eval_loss"
    assert all(trained[key] for key in keys.split())
    shown = run("data", llama, pairs, "--json")
    assert (
        shown["examples"] == 12
        and shown["tokens"] > shown["target_tokens"] > shown["dropped"] == shown["truncated"] == 0
    )
    scored = run("eval", out, pairs, "--metric", "exact", "--json")
    assert scored["perplexity"] > scored["loss"] > scored["exact_match"] == 0
    generated = run("generate", out, "Hi", "-n", 2, "--max-tokens", 3, "--temperature", 1, "--seed", 0, "--json")
    assert generated["prompt_tokens"] == len(homespun.load(out).encode("Hi"))
    assert [list(output) for output in generated["outputs"]] == [["text", "token_ids", "finish_reason", "logprobs"]] * 2


def test_what_people_see(run, llama, pairs, out, tmp_path):
    assert "Before" in run("train", llama, pairs, "--out", out)
    assert "⟦It says meow.<|im_end|>⟧" in run("data", out, pairs)
    assert "Base" in run("eval", out, pairs) and "Base" not in run("eval", out, pairs, "--no-base")
    run("export", out, "--to", "merged", "--out", tmp_path / "merged")
    assert run("generate", tmp_path / "merged", "Hi", "--max-tokens", 5) == run(
        "generate", out, "Hi", "--max-tokens", 5
    )


def test_the_prompt_can_come_on_standard_input(run, llama, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("Zürich?\n".encode())))
    assert run("generate", llama, "--max-tokens", 4, "--json") == run(
        "generate", llama, "Zürich?", "--max-tokens", 4, "--json"
    )


def test_sampler_flags_equal_the_arguments(run, llama, tmp_path):
    flags = "--top-k 50 --seed 1 --max-tokens 20 --logit-bias 9=2 --logit-bias 8=-1 --ban-tokens 5 6 --stop --- --ban a"
    options = {
        "top_k": 50,
        "seed": 1,
        "max_tokens": 20,
        "logit_bias": {9: 2, 8: -1},
        "ban_tokens": [5, 6],
        "stop": "---",
        "ban": "a",
    }
    wanted = homespun.generate(llama, "Hi", sampler_order=[5, 0, 1, 2, 3, 4, 6], **options).text
    assert run("generate", llama, "Hi", *flags.split(), "--sampler-order", "temperature,0,1,2,3,4,6") == wanted + "\n"
    (schema := tmp_path / "schema.json").write_text('\ufeff{"const": [1]}', "utf-8")
    assert (
        run("generate", llama, "Hi", "--json-schema", schema)
        == run("generate", llama, "Hi", "--json-schema", '{"const": [1]}')
        == "[1]\n"
    )
    assert "Cannot read" in run("generate", llama, "Hi", "--grammar", tmp_path.name, status=1)
    assert "without --input" in run("generate", llama, "Hi", "--out", tmp_path / "a", status=1)


def test_a_file_of_prompts(run, llama, pairs, tmp_path):
    printed = run("generate", llama, "--input", pairs, "--max-tokens", 3)
    assert (
        run("generate", llama, "--input", pairs, "--max-tokens", 3, "--out", tmp_path / "a", "--json")["prompts"] == 12
    )
    assert list(map(json.loads, printed.splitlines())) == list(
        map(json.loads, (tmp_path / "a").read_bytes().splitlines())
    )


def test_chat_keeps_a_history_that_fits(run, llama, tmp_path, monkeypatch):
    questions, saved = [pair["prompt"] for pair in tiny.PAIRS], tmp_path / "chat.jsonl"
    typed = [
        "Wrong",
        "/undo",
        "/nothing",
        "/set top_q 1",
        "/system Be brief.",
        "/set max-tokens 5",
        *questions,
        "/retry",
        f"/save {saved}",
    ]
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(typed)))
    printed, messages = run("chat", llama), json.loads(saved.read_bytes())["messages"]
    assert [message["content"] for message in messages[1::2]] == questions and messages[0]["content"] == "Be brief."
    assert messages[4]["content"] == homespun.generate(llama, messages[:4], max_tokens=5).text
    assert (
        all(message["content"] in printed for message in messages[2::2])
        and run("data", llama, saved, "--json")["examples"]
    )


def test_eval_remembers_the_columns(run, llama, pairs, out, tmp_path):
    (table := tmp_path / "a.csv").write_text("text,label\nthe cat,meow\n")
    run("train", llama, table, "--out", out, "--completion-column", "label")
    assert run("eval", out, table, "--json") == run("eval", out, table, "--completion-column", "label", "--json")
    assert run("eval", out, pairs, "--json")["examples"] == 12


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.toml", 'rank = 4\nbatch-size = 2\nepochs = 9\noptimizer = "adafactor"'),
        ("a.yaml", "rank: 4\nbatch_size: 2\nepochs: 9\noptimizer: adafactor"),
    ],
)
def test_a_flag_beats_the_file_even_with_its_default_value(name, content, run, llama, pairs, out, tmp_path):
    (tmp_path / name).write_text(content)
    run(
        "train",
        llama,
        pairs,
        "--out",
        out,
        "--config",
        tmp_path / name,
        "--rank",
        16,
        "--steps",
        1,
        "--momentum",
        0.5,
    )
    stored = json.loads((out / "homespun.json").read_text())["settings"]
    assert [stored[key] for key in ("rank", "batch_size", "epochs", "steps", "alpha")] == [16, 2, None, 1, 32]


@pytest.mark.parametrize(
    ("content", "message"),
    [("rnak = 4", "Did you mean 'rank'"), ("[lora]\nrank = 4", "no section 'lora'"), ("rank =", "line 1")],
)
def test_a_faulty_config(content, message, run, out, tmp_path):
    (tmp_path / "a.toml").write_text(content + "\n")
    assert message in run("train", "unread", "unread", "--out", out, "--config", tmp_path / "a.toml", status=1)


@pytest.mark.parametrize(
    ("flags", "message", "status"),
    [
        ("--rank 0", "--rank cannot be 0", 1),
        ("--lr nan", "--lr cannot be nan", 1),
        ("--epochs 1 --steps 1", "not both", 1),
        ("--method full --rank 4", "--rank has no effect", 1),
        ("--memory lots", "--memory cannot be 'lots'", 1),
        ("--schedule cosin", "cosine", 2),
        ("--newlines s", "end-token", 2),
        ("--rnak 4", "--rank", 2),
    ],
)
def test_bad_flags_fail_before_anything_is_read(flags, message, status, run, out):
    assert message in run("train", "unread", "unread", "--out", out, *flags.split(), status=status)
    assert not out.exists()


def test_predictions_never_overwrite_data(run, llama, pairs):
    assert "would overwrite" in run("eval", llama, pairs, "--metric", "exact", "--predictions", pairs, status=1)


def test_help_does_not_import_torch():
    code = "import sys, homespun.cli.commands as c; c.main(['train', '--help']); assert 'torch' not in sys.modules"
    assert b"--soft-tokens" in subprocess.run([sys.executable, "-c", code], check=True, capture_output=True).stdout


def test_text_stays_text_in_the_report_and_the_terminal(run, llama, out, tmp_path):
    rows = tiny.write_rows(tmp_path / "a.jsonl", [{"prompt": "<script>[red]\x1b[2J", "completion": "<img src=x>"}])
    printed = run("train", llama, rows, "--out", out, "--steps", 3) + run("data", llama, rows)
    assert "\x1b" not in printed and printed.count("[red]") == 2
    page = (out / "report.html").read_text("utf-8")
    assert "&lt;script&gt;" in page and "<script" not in page and "<img" not in page and "http:" not in page
    assert page.count("<polyline") == 3


def test_the_hub_token_is_never_stored(llama, pairs, out):
    tiny.train(llama, pairs, out, token="hf_secret")
    assert not any(b"hf_secret" in content for _, content in tiny.contents(out).values())


def test_tensorboard_and_wandb(llama, pairs, out, heard, monkeypatch, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for name, value in {
        "MODE": "offline",
        "CACHE_DIR": tmp_path,
        "CONFIG_DIR": tmp_path,
        "ERROR_REPORTING": "false",
    }.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    tiny.train(llama, pairs, out, log_to=["tensorboard", "wandb"], callbacks=heard)
    events = EventAccumulator(str(out / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx([step.loss for step in heard.steps])
    [log] = out.glob("wandb/offline-run-*/*.wandb")
    assert b"gradient_norm" in log.read_bytes()
    assert {"Loading", "Tokenizing"} <= heard.stages


def test_a_legacy_locale_changes_nothing(run, llama, tmp_path):
    text = 'prompt,completion\n你好,"Zürich 🙂\nagain"\n'
    (clean := tmp_path / "clean.csv").write_bytes(text.encode())
    (saved := tmp_path / "saved.csv").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    legacy = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-m", "homespun", "data", llama, saved]
    shown = subprocess.run(command, env=legacy, capture_output=True, check=True).stdout.decode()
    assert "🙂" in shown and shown.replace("saved", "clean") == run("data", llama, clean)


def test_it_ends_quietly_where_triton_is_loaded():
    pytest.importorskip("triton")
    program = "import triton; from homespun.cli.commands import main; main(['--version'])"
    assert not subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stderr
