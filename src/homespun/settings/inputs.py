"""Which model, and which data."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import AfterValidator, BeforeValidator, ByteSize, Field, NonNegativeInt, PositiveInt

from homespun.settings.base import Precision, Settings, Several, as_table

COLUMN_SETTINGS = ("prompt_column", "prompt_format", "completion_column", "text_column")


def _as_counts(given: Any) -> Any:
    pairs = [given] if isinstance(given, str) else given
    return as_table(",".join(map(str, pairs)).replace(",", " ").split() if isinstance(pairs, list | tuple) else pairs)


def _known_device(name: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9][0-9]?))?|mps|tpu", name):
        raise ValueError("Give auto, cpu, cuda, cuda:N, mps or tpu")
    return name


class HubSettings(Settings):
    revision: str | None = None
    """The branch, tag or commit of a hub model."""
    token: str | None = Field(None, repr=False, exclude=True)
    """A hub access token. By default, the one from `hf auth login` or HF_TOKEN."""
    cache_dir: Path | None = None
    """Where downloads are kept. By default, the hub client's own cache."""


class ModelSettings(HubSettings):
    adapter: str | Path | None = None
    """A run folder, a PEFT adapter or a soft prompt file to put on the model."""
    precision: Precision = "auto"
    """The arithmetic of the matrix products."""
    device: Annotated[str, AfterValidator(_known_device)] = "auto"
    """cpu, cuda, cuda:1, mps or tpu. By default an NVIDIA GPU, if there is one."""
    shards: Annotated[int, Field(gt=0, le=1024)] | None = None
    """Split each layer over so many GPUs, processes or TPU cores, to generate and score."""
    bits: Literal[4, 16] | None = None
    """4 rounds a float model to NF4 as it is loaded, and 16 does not. By default, as its adapter was trained."""
    memory: ByteSize | None = None
    """A memory budget, such as 4GB, for each device. By default, what is free."""
    layers: Annotated[dict[Literal["gpu", "cpu", "disk"], NonNegativeInt], BeforeValidator(_as_counts)] = Field({})
    """How many layers go where, as in gpu=20,cpu=8,disk=4. By default, as many as fit in each, in that order."""
    scratch: Path | None = None
    """The folder for layers and blocks on disk. By default, homespun's cache."""
    top_blocks: PositiveInt | None = None
    """With landmarks: how many earlier blocks a token retrieves. By default half of a training window, up to 5."""
    retrieve: Literal["per-token-head", "per-head", "per-token", "random"] | None = None
    """With landmarks: who chooses blocks. By default each token, for each head. random is for comparison."""
    blocks_on_disk: bool | None = None
    """With landmarks: keep what has been read in a scratch file. By default, only what would not fit in memory."""
    chat_template: str | None = None
    """In place of the model's own: plain, chatml, none, a Jinja file or Jinja text."""
    system: str | None = None
    """A system message for conversations that have none."""
    tokenizer: str | Path | None = None
    """A hub name or folder whose tokenizer takes the place of the model's own."""
    override: Annotated[dict[str, Any], BeforeValidator(as_table)] = Field({})
    """Changes the model's config, as in n_layer=4."""
    newlines: Literal["keep", "end-token"] | None = None
    """end-token writes each newline as </s>, for fairseq's models. That is the default for XGLM."""
    trust_remote_code: bool = False
    """Run the code that comes with a model which Transformers does not know."""

    @property
    def is_split(self) -> bool:
        """Whether the matrices are held by others than this process's PyTorch."""
        return (self.shards or 1) > 1 or self.device == "tpu"

    def _refuse_splitting(self, mend: str) -> None:
        if self.is_split:
            raise ValueError(
                f"{'--device tpu' if self.device == 'tpu' else '--shards'} only generates and scores. {mend}"
            )


class DataSettings(Settings):
    prompt_column: Annotated[tuple[str, ...], Several] = ()
    """The column that holds prompts. Several are joined by a blank line."""
    prompt_format: str | None = None
    """Builds the prompt from columns, as in 'Table: {table} Question: {question}'."""
    completion_column: str | None = None
    """The column that holds answers."""
    text_column: str | None = None
    """The column that holds text to train on whole."""
    lines: bool = False
    """Each line of a text file is an example of its own."""
    encoding: str | None = None
    """For files that are not in UTF-8 or UTF-16, such as cp1252."""
    fix_text: bool = False
    """Repair mangled characters, with ftfy."""
    split: str = "train"
    """The split of a hub data set."""
    subset: str | None = None
    """The configuration of a hub data set."""
    streaming: bool = False
    """Read a hub data set as it arrives, without keeping the download."""
    limit: PositiveInt | None = None
    """Use only this many examples, from the start."""
    max_length: Annotated[int, Field(ge=2)] | None = None
    """The most tokens in an example. By default 2048, and 512 for running text, or the model's limit."""

    @pydantic.model_validator(mode="after")
    def _one_kind_of_column(self) -> Self:
        if self.text_column and (self.prompt_column or self.prompt_format or self.completion_column):
            raise ValueError("--text-column cannot be combined with prompt or completion columns.")
        if self.prompt_column and self.prompt_format:
            raise ValueError("Give --prompt-column or --prompt-format, not both.")
        return self
