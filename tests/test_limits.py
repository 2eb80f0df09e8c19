"""Files past the stated limits are refused by name, in little memory."""

import io
import os
import shutil
import struct
import sys
import zipfile

import children
import numpy as np
import pytest

from homespun import HomespunError
from homespun.settings import TrainSettings, read_config

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these use Linux's limits on a process")
DEEP = "[" * 100_000 + "]" * 100_000


def assert_refused(cause, *job, **options):
    with pytest.raises(HomespunError, match=cause):
        children.call_limited(*job, more_memory=300 * 2**20, **options)


def write_huge(path, start):
    """Ten gigabytes that take no room."""
    path.write_text(start)
    os.truncate(path, 10**10)
    return path


@pytest.mark.parametrize(
    ("name", "start", "cause"),
    [("a.jsonl", '{"text": "', "line is longer"), ("a.csv", "text\n", "line is longer"), ("a.json", "[{", "over 1 GB")],
)
def test_a_huge_line(name, start, cause, llama, tmp_path):
    assert_refused(cause, "preview", llama, write_huge(tmp_path / name, start + "x" * 17_000_000))


def test_deep_data(llama, tmp_path):
    (path := tmp_path / "deep.jsonl").write_text(f'{{"text": {DEEP}}}\n')
    assert_refused("nested too deeply", "preview", llama, path)


@pytest.mark.parametrize("name", ["adapter_config.json", "homespun.json", "tokenizer_config.json", "tokenizer.json"])
def test_a_deep_or_huge_file_in_a_run(name, adapters, tmp_path):
    run = shutil.copytree(adapters / "lora", tmp_path / "run")
    (run / name).write_text(DEEP)
    assert_refused(name.partition(".")[0], "load", run)
    write_huge(run / name, "{")
    assert_refused("limit of 256 MB", "load", run)


def test_a_config_with_endless_layers(llama):
    assert_refused("limit is 10,000", "load", llama, override={"num_hidden_layers": 10**12})


def test_settings_that_multiply_by_aliases(tmp_path):
    levels = [f"&a{level} [{', '.join([f'*a{level - 1}'] * 10)}]" for level in range(1, 12)]
    (path := tmp_path / "settings.yaml").write_text(f"rank: [&a0 [1], {', '.join(levels)}]")
    with pytest.raises(HomespunError, match="--rank cannot be"):
        TrainSettings.of(read_config(path))


@pytest.fixture(scope="module")
def bomb():
    """A gigabyte of zeros behind a fair header."""
    np.save(header := io.BytesIO(), np.zeros((3, 64), np.float32))
    with (
        zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("tensor.npy", "w") as member,
    ):
        member.write(header.getvalue())
        for _ in range(64):
            member.write(bytes(2**24))
    return packed.getvalue()


@pytest.mark.parametrize("name", ["prompt.zip", "prompt.mkusp", "model.bin"])
def test_a_zip_that_expands(name, bomb, llama, tmp_path):
    (path := tmp_path / name).write_bytes(bomb)
    if name == "model.bin":
        folder = shutil.copytree(llama, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
        path.rename(folder / name)
        assert_refused("expands", "load", folder)
    else:
        assert_refused("expands", "load", llama, adapter=str(path))


def test_a_zip_that_lies_about_its_size(bomb, llama, tmp_path):
    (path := tmp_path / "prompt.zip").write_bytes(bomb.replace(struct.pack("<I", 2**30 + 896), struct.pack("<I", 9000)))
    assert_refused("CRC", "load", llama, adapter=str(path))
