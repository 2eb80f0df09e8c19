import os
from functools import cache
from pathlib import Path

import pytest
import tiny
import transformers
from served import serving

import homespun

transformers.logging.disable_progress_bar()
if not os.environ.get("HOMESPUN_TEST_GPU"):  # the tests hold the CPU's results to the last bit
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "8"}


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    """The folder of a tiny random model, by its name in `tiny.CONFIGS`. Tests must not change it."""

    @cache
    def folder(name):
        return tiny.write_model(tmp_path_factory.mktemp("model"), name)

    return folder


@pytest.fixture
def llama(model_of):
    return model_of("llama")


@pytest.fixture
def pairs(tmp_path):
    return tiny.write_rows(tmp_path / "pairs.jsonl", tiny.PAIRS)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"


@pytest.fixture(scope="session")
def shared_data():
    """Public data sets that are not kept in the repository."""
    folder = Path(os.environ.get("HOMESPUN_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("HOMESPUN_TEST_DATA names no folder")
    return folder


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / "cache")


@pytest.fixture
def heard():
    class Listener(homespun.Callbacks):
        def __init__(self):
            self.messages, self.warnings, self.steps, self.saved, self.stages = [], [], [], [], set()
            self.stop_after = None

        def on_message(self, text):
            self.messages.append(text)

        def on_warning(self, text):
            self.warnings.append(text)

        def on_progress(self, stage, done, total):
            self.stages.add(stage)

        def on_step(self, step, total):
            self.steps.append(step)

        def on_save(self, checkpoint):
            self.saved.append(checkpoint)

        def should_stop(self):
            return self.steps[-1].step == self.stop_after

    return Listener()


@pytest.fixture(scope="session")
def adapters(model_of, tmp_path_factory):
    """A folder of runs on the tiny Llama, and a soft prompt file."""
    folder, llama = tmp_path_factory.mktemp("adapters"), model_of("llama")
    tiny.train(llama, tiny.PAIRS, folder / "lora", steps=4, lr=0.02)
    tiny.train(llama, tiny.PAIRS, folder / "soft", steps=2, soft_tokens=70)
    tiny.train(llama, tiny.PAIRS, folder / "tokens", steps=4, lr=0.02, add_tokens=["moo moo"], system="Be a farmer.")
    homespun.export(folder / "soft", "kobold", folder / "soft.zip")
    return folder


@pytest.fixture(scope="session")
def server(model_of, adapters):
    """The address of the tiny Llama with its adapters, in int8."""
    with serving(model_of("llama"), adapters=adapters, precision="int8") as address:
        yield address


@pytest.fixture(scope="session")
def int8_llama(model_of):
    return homespun.load(model_of("llama"), precision="int8")
