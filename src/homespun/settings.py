"""Every setting, with its default and its help. Flags, config files and Python arguments all end up here."""

import difflib
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import BeforeValidator, ByteSize, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from homespun.errors import SettingsError

Precision = Literal["auto", "int8", "bf16", "fp16", "fp32"]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
Several = BeforeValidator(lambda given: [given] if isinstance(given, str | Path) else given)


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
    """A run folder or PEFT adapter to put on the model."""
    precision: Precision = "auto"
    """The arithmetic of the frozen weights."""
    device: Literal["auto", "cpu"] = "auto"
    """Where the model runs."""
    chat_template: str | None = None
    """In place of the model's own: plain, chatml, none, a Jinja file or Jinja text."""
    system: str | None = None
    """A system message for conversations that have none."""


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


class PreviewSettings(DataSettings, ModelSettings):
    pass


class TrainSettings(DataSettings, ModelSettings):
    method: Literal["lora"] = "lora"
    """What is trained."""
    rank: Annotated[int, Field(gt=0, le=1024)] = 16
    """LoRA's rank."""
    alpha: PositiveFloat = 32
    """LoRA's change is scaled by alpha / rank."""
    dropout: Fraction = 0
    """The share of LoRA's inputs that is dropped."""
    targets: Annotated[tuple[str, ...], Several] = ("all-linear",)
    """The linear layers that get LoRA, such as q_proj,v_proj."""

    epochs: PositiveFloat | None = None
    """Passes over the data; may be a fraction. By default 1."""
    steps: PositiveInt | None = None
    """Updates to make, in place of epochs."""
    batch_size: PositiveInt = 8
    """Examples in each update."""
    lr: PositiveFloat | None = None
    """The peak learning rate. By default 5e-4."""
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

    eval: Annotated[tuple[str | Path, ...], Several] = ()
    """Held-out data. By default, a small part of the training data is set aside."""
    held_out: Fraction | None = None
    """The share to set aside; 0 turns it off. By default 5%, up to about 8,000 tokens."""
    eval_every: PositiveInt | None = None
    """Steps between held-out losses. By default, a quarter of the run."""
    keep_best: bool = False
    """End with the weights that had the lowest held-out loss."""
    patience: PositiveInt | None = None
    """Stop after this many held-out losses without a new best. Implies --keep-best."""
    save_every: PositiveInt | None = None
    """Steps between checkpoints. By default, one is saved every five minutes."""
    keep: PositiveInt = 2
    """How many checkpoints to keep."""

    micro_batch: PositiveInt | None = None
    """Tokens in one pass through the model. A longer example goes through alone."""
    recompute: bool | None = None
    """Redo each layer in the backward pass, to save memory. By default, only if memory is short."""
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
        for (choice, needed), names in _ONLY_WITH.items():
            for name in names:
                if getattr(self, name) != type(self).model_fields[name].default and getattr(self, choice) != needed:
                    raise ValueError(f"{flag(name)} has no effect without {flag(choice)} {needed}.")
        return self


_ONLY_WITH = {
    ("method", "lora"): ("rank", "alpha", "dropout", "targets"),
    ("optimizer", "adamw"): ("betas",),
    ("optimizer", "adafactor"): ("momentum", "decay_rate"),
    ("schedule", "cosine-restarts"): ("cycle_steps",),
}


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
    pattern: str | None = None
    """A regular expression that picks what to compare out of both answers: its last match, or that one's group."""
    max_tokens: PositiveInt | None = None
    """The most tokens in a generated answer. By default, enough for the longest expected one."""
    predictions: Path | None = None
    """Write each prompt, expected answer and prediction to this JSON Lines file."""
    base: bool = True
    """Also score the model without its adapter, if it has one."""

    @pydantic.model_validator(mode="after")
    def _nothing_is_ignored(self) -> Self:
        for name in ("pattern", "max_tokens", "predictions"):
            if getattr(self, name) and self.metric != "exact":
                raise ValueError(f"{flag(name)} has no effect without --metric exact.")
        return self
