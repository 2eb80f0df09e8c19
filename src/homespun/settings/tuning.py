"""Training, and what comes before and after it."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from homespun.settings.base import FloatType, Fraction, Seed, Several
from homespun.settings.inputs import DataSettings, ModelSettings

ExportForm = Literal["merged", "gguf", "kobold", "mkultra"]
GgufType = Literal["f16", "q8_0", "q4_0"]


def _as_lengths(given: Any) -> Any:
    words = ",".join(map(str, given if isinstance(given, list | tuple) else [given])).replace(",", " ").split()
    return [1024 * int(word[:-1]) if word[-1] in "kK" else word for word in words]


Lengths = Annotated[tuple[Annotated[int, Field(ge=2)], ...], BeforeValidator(_as_lengths)]


class _TuningData(DataSettings, ModelSettings):
    add_tokens: Annotated[tuple[Annotated[str, Field(min_length=1)], ...], Several] = ()
    """New tokens, whose rows are trained along with the rest."""
    landmarks: Annotated[int, Field(gt=0, le=255)] | None = None
    """Train with a landmark after every so many tokens, such as 63, to read far beyond the window."""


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
    """How the rate falls after the warm-up. cosine-floor ends at 10%, and is the default with landmarks."""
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
    devices: Annotated[int, Field(gt=0, le=4096)] | None = None
    """How many GPUs, or processes on a CPU, share each batch. Under torchrun, as many as that has started."""
    fsdp: bool | None = None
    """Spread the weights over the devices. By default, for full tuning and for a base that does not fit on one."""
    offload: bool = False
    """Keep spread weights, with their gradients and optimizer state, in main memory. Implies --fsdp."""
    deepspeed: Path | None = None
    """A DeepSpeed config, for its ZeRO stage, offload, precision and clipping. Flags win over it."""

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
        if self.offload and not self.fsdp:
            raise ValueError("--offload cannot be combined with --no-fsdp.")
        self._refuse_splitting("To train on several devices, give --devices.")
        self._only_with("method", "lora", "rank", "alpha", "dropout", "targets")
        self._only_with("method", "soft-prompt", "soft_tokens", "soft_text", "soft_ids", "soft_init")
        self._only_with("method", "lora or soft-prompt", "bits", "layers")
        self._only_with("method", "lora or full", "landmarks")
        self._only_with("method", "full", "from_scratch", "dtype")
        self._only_with("optimizer", "adamw", "betas")
        self._only_with("optimizer", "adafactor", "momentum", "decay_rate")
        self._only_with("schedule", "cosine-restarts", "cycle_steps")
        return self

    @pydantic.model_validator(mode="before")
    @classmethod
    def _method_follows_from_its_flags(cls, values: dict[str, Any]) -> dict[str, Any]:
        if values.get("offload") and values.get("fsdp") is None:
            values = values | {"fsdp": True}
        if any(values.get(name) for name in ("soft_tokens", "soft_text", "soft_ids")):
            return {"method": "soft-prompt"} | values
        return {"method": "full"} | values if values.get("from_scratch") else values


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
    context_lengths: Lengths = ()
    """Also give the perplexity with the text cut to each of these lengths, as in 512,2048."""
    passkey: Lengths = ()
    """Hide a key in texts of these lengths, as in 1024,16384, and ask for it."""
    trials: Annotated[int, Field(gt=0, le=1000)] = 10
    """Of --passkey, for each length."""

    @pydantic.model_validator(mode="after")
    def _nothing_is_ignored(self) -> Self:
        self._only_with("metric", "exact", "pattern", "max_tokens", "predictions")
        if self._is_changed("trials") and not self.passkey:
            raise ValueError("--trials has no effect without --passkey.")
        return self


class ExportSettings(ModelSettings):
    to: ExportForm = "merged"
    """A Transformers model or a GGUF file with the adapter merged in, or a soft prompt file."""
    dtype: FloatType = "fp32"
    """The type of a merged model's weights. A narrower one can round some of the tuning away."""
    type: GgufType = "f16"
    """The type of a GGUF file's matrices."""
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
        self._refuse_splitting("Leave it out.")
        self._only_with("to", "merged", "dtype")
        self._only_with("to", "gguf", "type")
        self._only_with("to", "kobold", "author", "supported")
        self._only_with("to", "kobold or mkultra", "name", "description")
        return self


class QuantizeSettings(DataSettings, ModelSettings):
    bits: Literal[2, 3, 4, 8] = 4  # type: ignore[assignment]
    """For each weight of the linear layers."""
    group_size: Annotated[int, Field(gt=0, le=2**16, multiple_of=16)] | None = None
    """How many inputs share a scale. By default the largest of 128, 64 and 32 that divides the model's sizes."""
    calibration: Annotated[tuple[str | Path | Mapping[str, Any], ...], Several] = ()
    """Data like that which the model will see. By default, the model writes its own."""
    calibration_tokens: Annotated[int, Field(ge=256, le=2**22)] = 16384
    """About how much of it is used."""

    @pydantic.model_validator(mode="after")
    def _nothing_is_ignored(self) -> Self:
        self._refuse_splitting("Leave it out.")
        return self
