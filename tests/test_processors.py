"""The kernels as other processors get them, as far as that can be seen on this one."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from homespun.ops.cpu.processor import FEATURES

pytestmark = pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="these are x86 processors")
AVX2 = "+avx,+avx2,+fma"
AVX512 = f"{AVX2},+avx512f,+avx512bw,+avx512dq,+avx512vl"


def on(name, features, how, cache):
    processor = {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features, "NUMBA_CACHE_DIR": str(cache)}
    command = [sys.executable, Path(__file__).with_name("other_processor.py"), how]
    done = subprocess.run(command, env=os.environ | processor, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


@pytest.mark.parametrize(
    ("name", "features", "how"), [("x86-64", "", "run"), ("haswell", AVX2, "run"), ("haswell", AVX2, "imitate")]
)
def test_the_kernels_are_right(name, features, how, tmp_path):
    if features and "avx2" not in FEATURES:
        pytest.skip("this processor has no AVX2")
    assert " passed" in on(name, features, how, tmp_path)


@pytest.mark.parametrize(
    ("name", "features", "instruction"),
    [
        ("skylake-avx512", AVX512, "vpmaddubsw\t%zmm"),
        ("icelake-server", f"{AVX512},+avx512vnni", "vpdpbusd\t%zmm"),
        ("alderlake", f"{AVX2},+avxvnni", "vpdpbusd\t%ymm"),
    ],
)
def test_the_kernels_compile_to_the_fast_instruction(name, features, instruction, tmp_path):
    assert on(name, features, "compile", tmp_path).count(instruction) >= 12


def test_kernels_keep_to_the_number_of_threads_that_torch_was_given():
    """In a new process, since it is Numba's start that would change it."""
    script = (
        "import numba, torch; from homespun.ops.cpu import probe; torch.set_num_threads(1); probe.int8_is_right();"
        "print(torch.get_num_threads(), numba.get_num_threads())"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["1", "1"]
