"""The package as users get it, away from the checkout. Its dependencies are this environment's."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_it_trains_and_generates_elsewhere(way, llama, pairs, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for name in call("git", "ls-files", cwd=ROOT).splitlines():
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, source / name)
    if way == "wheel":
        call(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", source)
        [package] = (tmp_path / "dist").glob("*.whl")
    else:
        for step in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "All"],
        ):
            call("git", *step, cwd=source)
        package = f"git+{source.as_uri()}"
    call(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, package)
    shutil.rmtree(source / "src")

    elsewhere = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert call(sys.executable, "-c", "import homespun; print(homespun.__file__)", **elsewhere).startswith(str(site))
    assert all((site / "homespun" / name).exists() for name in ("py.typed", "serving/page/page.js"))
    program = shutil.which("homespun", path=site / "bin")
    assert json.loads(call(program, "train", llama, pairs, "--out", "run", "--json", **elsewhere))["steps"] == 2
    assert json.loads(call(program, "generate", "run", "Hi", "--max-tokens", 2, "--json", **elsewhere))["outputs"]
