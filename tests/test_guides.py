"""Runs the guides' commands on a tiny model or, if HOMESPUN_TEST_CORPUS names a long text, just as they stand."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import tiny

ROOT, CORPUS = Path(__file__).parents[1], os.environ.get("HOMESPUN_TEST_CORPUS")
pytestmark = pytest.mark.skipif(not (shutil.which("bash") and shutil.which("curl")), reason="they need bash and curl")


def follow(guide, folder):
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/guides" / guide).read_text("utf-8"), re.DOTALL)
    script = "".join(block for block in blocks if "llama-" not in block or shutil.which("llama-completion"))
    with socket.create_server(("127.0.0.1", 0)) as free:
        script = re.sub(r"\b5000\b", str(free.getsockname()[1]), script)
    shutil.copytree(ROOT / "examples", folder / "examples")
    (folder / "corpus.txt").write_text(Path(CORPUS).read_text("utf-8") if CORPUS else tiny.STORY * 3, "utf-8")
    if not CORPUS:
        model = tiny.write_model(folder / "model", "llama", max_position_embeddings=4096)
        script = re.sub(r"--(epochs|steps) \d+", r"--\1 1", re.sub(r"HuggingFaceTB/\S+", str(model), script))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    options = {"cwd": folder, "env": os.environ | {"PATH": path, "NO_PROXY": "127.0.0.1"}, "stdin": subprocess.DEVNULL}
    with (folder / "shown").open("wb") as shown:
        shell = subprocess.Popen(
            ["bash", "-euxc", script], stdout=shown, stderr=shown, start_new_session=True, **options
        )
        try:
            shell.wait()
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)  # a server may still be running
    print(text := (folder / "shown").read_text("utf-8", "replace"))
    assert shell.returncode == 0
    return text


def test_a_classifier(tmp_path):
    shown = follow("classifier.md", tmp_path)
    assert "Exact match" in shown and re.search(r"^(billing|delivery|account|fault)$", shown, re.MULTILINE)
    assert len([*map(json.loads, (tmp_path / "runs/tickets-labelled.jsonl").read_text().splitlines())]) == 20


def test_a_style(tmp_path):
    assert '{"results":[{"text":' in follow("style.md", tmp_path)


def test_tools(tmp_path):
    assert '⟦<tool_call>\n{"name": "weather"' in follow("tools.md", tmp_path)
    assert (tmp_path / "runs/weather.gguf").read_bytes()[:4] == b"GGUF"


def test_a_long_document(tmp_path):
    assert "Passkey at depth" in follow("long-document.md", tmp_path)
