"""Every setting, with its default and its help. Flags, config files and Python arguments all end up here."""

import difflib
import json
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import (
    BeforeValidator,
    ByteSize,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from homespun.errors import SettingsError

Precision = Literal["auto", "int8", "bf16", "fp16", "fp32"]
FloatType = Literal["fp32", "bf16", "fp16"]
ExportForm = Literal["merged", "kobold", "mkultra"]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
Several = BeforeValidator(lambda given: [given] if isinstance(given, str | Path) else given)

COLUMN_SETTINGS = ("prompt_column", "prompt_format", "completion_column", "text_column")


def _as_table(given: Any) -> Any:
    """From flags such as n_layer=4. A value that is not JSON is text."""
    if not isinstance(given, list | tuple | str):
        return given
    table = {}
    for pair in [given] if isinstance(given, str) else given:
        key, equals, value = str(pair).partition("=")
        if not equals:
            raise ValueError("Write it as KEY=VALUE")
        try:
            table[key] = json.loads(value)
        except ValueError:
            table[key] = value
    return table


class Settings(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    @classmethod
    def of(cls, *layers: "Settings | dict[str, Any] | None") -> Self:
        """Later layers win. Of other settings, only those count that were given and that this class has."""
        values: dict[str, Any] = {}
        for layer in filter(None, layers):
            if isinstance(layer, Settings):
                layer = {name: getattr(layer, name) for name in layer.model_fields_set & cls.model_fields.keys()}
            if any(layer.get(name) is not None for name in ("epochs", "steps")):  # two ways to say one thing
                values = {name: value for name, value in values.items() if name not in ("epochs", "steps")}
            values |= layer
        try:
            return cls.model_validate(values)
        except pydantic.ValidationError as error:
            raise SettingsError(cls.explain(error)) from None

    @classmethod
    def explain(cls, error: pydantic.ValidationError) -> str:
        problem = error.errors()[0]
        reason = problem["msg"].removeprefix("Value error, ")
        if not problem["loc"]:
            return reason
        name = str(problem["loc"][0])
        if problem["type"] != "extra_forbidden":
            return f"{flag(name)} cannot be {problem['input']!r}. {reason}."
        if isinstance(problem["input"], dict):
            return f"There is no section {name!r}. Settings go at the top level."
        close = difflib.get_close_matches(name, cls.model_fields, n=1, cutoff=0.5)
        return f"There is no setting {name!r}." + (f" Did you mean {close[0]!r}?" if close else "")

    def _only_with(self, choice: str, needed: str, *names: str) -> None:
        for name in names:
            if (
                getattr(self, name) != type(self).model_fields[name].default
                and getattr(self, choice) not in needed.split()
            ):
                raise ValueError(f"{flag(name)} has no effect without {flag(choice)} {needed}.")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def read_config(path: Path) -> dict[str, Any]:
    """A TOML or YAML file of settings, named as in Python or as their flags."""
    import yaml

    try:
        text = path.read_text("utf-8-sig")
        content = yaml.safe_load(text) or {} if path.suffix.lower() in (".yaml", ".yml") else tomllib.loads(text)
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise SettingsError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}") from error
    if not isinstance(content, dict):
        raise SettingsError(f"{path} should be a table of settings and their values.")
    return {str(name).replace("-", "_"): value for name, value in content.items()}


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
    device: Literal["auto", "cpu"] = "auto"
    """Where the model runs."""
    chat_template: str | None = None
    """In place of the model's own: plain, chatml, none, a Jinja file or Jinja text."""
    system: str | None = None
    """A system message for conversations that have none."""
    tokenizer: str | Path | None = None
    """A hub name or folder whose tokenizer takes the place of the model's own."""
    override: Annotated[dict[str, Any], BeforeValidator(_as_table)] = {}
    """Changes the model's config, as in n_layer=4."""
    newlines: Literal["keep", "end-token"] | None = None
    """end-token writes each newline as </s>, for fairseq's models. That is the default for XGLM."""
    trust_remote_code: bool = False
    """Run the code that comes with a model which Transformers does not know."""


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


class _TuningData(DataSettings, ModelSettings):
    add_tokens: Annotated[tuple[Annotated[str, Field(min_length=1)], ...], Several] = ()
    """New tokens, whose rows are trained along with the rest."""


class PreviewSettings(_TuningData):
    rows: NonNegativeInt = 3
    """How many examples to show."""
    out: Path | None = None
    """Also write the tokens to this file, as KoboldAI's .npy data set."""


class TrainSettings(_TuningData):
    method: Literal["lora", "soft-prompt", "full"] = "lora"
    """What is trained."""
    rank: Annotated[int, Field(gt=0, le=1024)] = 16
    """LoRA's rank."""
    alpha: PositiveFloat = 32
    """LoRA's change is scaled by alpha / rank."""
    dropout: Fraction = 0
    """The share of LoRA's inputs that is dropped."""
    targets: Annotated[tuple[str, ...], Several] = ("all-linear",)
    """The linear layers that get LoRA, such as q_proj,v_proj."""
    soft_tokens: Annotated[int, Field(gt=0, lt=2048)] | None = None
    """The soft prompt's length. By default, that of its starting text, or 20."""
    soft_text: Annotated[str, Field(min_length=1)] | None = None
    """The text that the soft prompt starts from."""
    soft_ids: tuple[NonNegativeInt, ...] = ()
    """The token ids that the soft prompt starts from."""
    soft_init: Literal["vocabulary", "random"] = "vocabulary"
    """What else it starts from: a sample of the vocabulary, or random values."""
    from_scratch: bool = False
    """Start from random weights. MODEL may then also be a config file or a model type, such as llama."""
    dtype: FloatType = "fp32"
    """The type in which a fully tuned model is saved. It is trained in fp32."""

    epochs: PositiveFloat | None = None
    """Passes over the data; may be a fraction. By default 1."""
    steps: PositiveInt | None = None
    """Updates to make, in place of epochs."""
    batch_size: PositiveInt = 8
    """Examples in each update."""
    lr: PositiveFloat | None = None
    """The peak learning rate. By default 5e-4, 5e-5 for full tuning and 1e-3 from scratch.
    A soft prompt's follows the size of the model's embeddings."""
    schedule: Literal["cosine", "linear", "constant", "cosine-floor", "cosine-restarts"] = "cosine"
    """How the rate falls after the warm-up. cosine-floor ends at 10%."""
    cycle_steps: PositiveInt | None = None
    """The length of a cycle of cosine-restarts. By default, a third of the run."""
    warmup: NonNegativeInt | None = None
    """Steps over which the rate rises. By default 5% of the run, and at most 100."""
    optimizer: Literal["adamw", "adafactor"] = "adamw"
    """Adafactor keeps almost no state."""
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    """AdamW's betas."""
    momentum: Fraction = 0
    """Adafactor's momentum."""
    decay_rate: Annotated[float, Field(gt=0, le=1)] = 0.8
    """Adafactor forgets old squared gradients at the rate step ** -decay_rate."""
    weight_decay: NonNegativeFloat = 0
    """Decoupled weight decay."""
    clip: NonNegativeFloat = 1
    """The largest gradient norm; 0 turns clipping off."""
    seed: Seed = 0
    """Decides the starting weights, the order of examples and dropout."""

    eval: Annotated[tuple[str | Path | Mapping[str, Any], ...], Several] = ()
    """Held-out data. By default, a small part of the training data is set aside."""
    held_out: Fraction | None = None
    """The share to set aside; 0 turns it off. By default 5%, up to about 8,000 tokens."""
    eval_every: PositiveInt | None = None
    """Steps between held-out losses. By default a quarter of the run, or more if scoring would slow it."""
    keep_best: bool = False
    """End with the weights that had the lowest held-out loss."""
    patience: PositiveInt | None = None
    """Stop after this many held-out losses without a new best. Implies --keep-best."""
    save_every: PositiveInt | None = None
    """Steps between checkpoints. By default, one is saved every five minutes."""
    keep: PositiveInt = 2
    """How many checkpoints to keep."""
    samples: Annotated[int, Field(ge=0, le=100)] = 3
    """How many prompts to answer before and after training."""
    log_to: Annotated[tuple[Literal["tensorboard", "wandb"], ...], Several] = ()
    """Also send the metrics to TensorBoard or to Weights & Biases."""

    micro_batch: PositiveInt | None = None
    """Tokens in one pass through the model. A longer example goes through alone."""
    recompute: bool | None = None
    """Redo each layer in the backward pass, to save memory. By default, only for unusually long examples."""
    memory: ByteSize | None = None
    """A memory budget, such as 4GB. By default, what is free."""

    @pydantic.field_validator("targets")
    @classmethod
    def _split_at_commas(cls, targets: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(sorted({name.strip() for target in targets for name in target.split(",")}))

    @pydantic.model_validator(mode="after")
    def _nothing_is_ignored(self) -> Self:
        if self.epochs and self.steps:
            raise ValueError("Give --epochs or --steps, not both.")
        if self.eval and self.held_out:
            raise ValueError("Give --eval or --held-out, not both.")
        if bool(self.soft_text) + bool(self.soft_ids) + (self.soft_init == "random") > 1:
            raise ValueError("Give only one of --soft-text, --soft-ids and --soft-init.")
        if self.from_scratch and self.adapter:
            raise ValueError("A model from scratch cannot take an --adapter.")
        self._only_with("method", "lora", "rank", "alpha", "dropout", "targets")
        self._only_with("method", "soft-prompt", "soft_tokens", "soft_text", "soft_ids", "soft_init")
        self._only_with("method", "full", "from_scratch", "dtype")
        self._only_with("optimizer", "adamw", "betas")
        self._only_with("optimizer", "adafactor", "momentum", "decay_rate")
        self._only_with("schedule", "cosine-restarts", "cycle_steps")
        return self

    @pydantic.model_validator(mode="before")
    @classmethod
    def _method_follows_from_its_flags(cls, values: dict[str, Any]) -> dict[str, Any]:
        if any(values.get(name) for name in ("soft_tokens", "soft_text", "soft_ids")):
            return {"method": "soft-prompt"} | values
        return {"method": "full"} | values if values.get("from_scratch") else values


class GenerateSettings(ModelSettings):
    raw: bool = False
    """Continue the prompt as it is, with no chat template."""
    max_tokens: PositiveInt = 256
    """The most new tokens. Generation also ends where the model's context does."""
    temperature: NonNegativeFloat = 0
    """0 always takes the likeliest token."""
    n: Annotated[int, Field(gt=0, le=1024)] = 1
    """How many answers to each prompt."""
    seed: Seed | None = None
    """Makes sampling repeatable."""


class EvalSettings(DataSettings, ModelSettings):
    metric: Literal["loss", "exact"] = "loss"
    """exact also generates each answer, and compares it with the expected one."""
    pattern: re.Pattern[str] | None = None
    """A regular expression that picks what to compare out of both answers: its last match, or that one's group."""
    max_tokens: PositiveInt | None = None
    """The most tokens in a generated answer. By default, enough for the longest expected one."""
    predictions: Path | None = None
    """Write each prompt, expected answer and prediction to this JSON Lines file."""
    base: bool = True
    """Also score the model without its adapter, if it has one."""

    @pydantic.model_validator(mode="after")
    def _nothing_is_ignored(self) -> Self:
        self._only_with("metric", "exact", "pattern", "max_tokens", "predictions")
        return self


class ExportSettings(ModelSettings):
    to: ExportForm = "merged"
    """A Transformers model with the adapter merged in, or a soft prompt file."""
    dtype: FloatType = "fp32"
    """The type of a merged model's weights. A narrower one can round some of the tuning away."""
    name: str = ""
    """The soft prompt's name. By default, that of its file."""
    author: str = ""
    """The soft prompt's author."""
    supported: Annotated[tuple[str, ...], Several] = ()
    """The models that the soft prompt is for. By default, its base."""
    description: str = ""
    """What the soft prompt does."""

    @pydantic.model_validator(mode="after")
    def _nothing_is_ignored(self) -> Self:
        self._only_with("to", "merged", "dtype")
        self._only_with("to", "kobold", "author", "supported")
        self._only_with("to", "kobold or mkultra", "name", "description")
        return self
