"""Run folders as released versions wrote them. They are never made afresh: a new format adds its own."""

import json
import shutil
from pathlib import Path

import pytest
import tiny

import homespun

RUNS = {
    "lora": {"rank": 2, "precision": "int8", "add_tokens": "moo", "eval": tiny.PAIRS[:2], "keep_best": True},
    "soft-prompt": {"soft_tokens": 3, "lr": 0.02, "optimizer": "adafactor", "momentum": 0.5},
    "full": {"method": "full", "optimizer": "adafactor", "lr": 0.01},
}


@pytest.mark.parametrize("stored", sorted(Path(__file__).with_name("stored").iterdir()), ids=lambda path: path.name)
@pytest.mark.parametrize("run", RUNS)
def test_it_opens_and_resumes(stored, run, tmp_path, monkeypatch, heard):
    """Each was stopped after two steps of four. expected.json has its loss then, and that of the steps to come."""
    monkeypatch.chdir(shutil.copytree(stored, tmp_path / "copy"))
    expected = json.loads(Path("expected.json").read_text())[run]
    assert homespun.evaluate(run, tiny.PAIRS, base=False).loss == pytest.approx(expected["loss"], rel=1e-5)
    tiny.train("base", tiny.PAIRS, run, steps=4, callbacks=heard, **RUNS[run])
    assert [step.loss for step in heard.steps] == pytest.approx(expected["steps"], rel=1e-3)
