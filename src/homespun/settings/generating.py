"""Generating, chatting and serving."""

import json
from pathlib import Path
from typing import Annotated, Any, Self

import pydantic
from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from homespun.settings.base import Settings, Several, as_table, flag
from homespun.settings.inputs import ModelSettings

SAMPLERS = ("top-k", "top-a", "top-p", "tail-free", "typical", "temperature", "repetition")  # as KoboldAI counts
MOST_LOGPROBS, MOST_STRINGS, LONGEST_STRING = 20, 1024, 1024

Share = Annotated[float, Field(ge=0, le=1)]
Bounded = Annotated[float, Field(ge=-1e6, le=1e6)]
Strings = Annotated[
    tuple[Annotated[str, Field(min_length=1, max_length=LONGEST_STRING)], ...], Field(max_length=MOST_STRINGS), Several
]
_FILTERS = ("top_k", "top_p", "min_p", "top_a", "typical", "tail_free")
_FORMS = ("choices", "json_schema", "grammar")
_FOR_BEAMS = ("raw", "max_tokens", "n", "seed", "beams", "length_penalty", "logit_bias", "ban_tokens", "speculate")


def _as_order(given: Any) -> Any:
    """From names or KoboldAI's numbers. Like KoboldAI, it puts the repetition penalty first if that is left out."""
    if not isinstance(given, list | tuple | str):
        return given
    words = [word.strip() for item in ([given] if isinstance(given, str) else given) for word in str(item).split(",")]
    numbered = {str(number): name for number, name in enumerate(SAMPLERS)}
    order = [numbered.get(word, word.replace("_", "-")) for word in words]
    order = ["repetition"] * ("repetition" not in order) + order
    if sorted(order) != sorted(SAMPLERS):
        raise ValueError(f"Name each of these once: {', '.join(SAMPLERS)}")
    return order


def _as_schema(given: Any) -> Any:
    if isinstance(given, type) and issubclass(given, pydantic.BaseModel):
        return given.model_json_schema()
    return json.loads(given) if isinstance(given, str) else given


class Sampling(Settings):
    """How one prompt is answered."""

    raw: bool = False
    """Continue the prompt as it is, with no chat template."""
    max_tokens: PositiveInt = 256
    """The most new tokens. Generation also ends where the model's context does."""
    n: Annotated[int, Field(gt=0, le=1024)] = 1
    """How many answers to each prompt."""
    seed: Annotated[int, Field(ge=0, lt=2**64)] | None = None
    """Makes sampling repeatable."""
    stop: Strings = ()
    """End before this text. May be given several times."""
    ignore_end: bool = False
    """Go on past end tokens."""
    logprobs: Annotated[int, Field(ge=0, le=MOST_LOGPROBS)] | None = None
    """Report each token's log-probability, and those of this many likeliest tokens."""

    temperature: NonNegativeFloat = 0
    """0 always takes the likeliest token. If one of the filters below is on, the default is 1."""
    top_k: NonNegativeInt = 0
    """Keep this many likeliest tokens; 0 keeps all."""
    top_p: Share = 1
    """Keep the likeliest tokens until their probabilities reach this sum."""
    min_p: Share = 0
    """Keep tokens that are at least this share as likely as the likeliest."""
    top_a: NonNegativeFloat = 0
    """Keep tokens whose probability is at least this times the square of the highest."""
    typical: Share = 1
    """Keep the most typical tokens until their probabilities reach this sum."""
    tail_free: Share = 1
    """Cut the tail where this share of the distribution's curvature is passed."""
    repetition_penalty: Annotated[float, Field(ge=1e-3, le=1e3)] = 1
    """Divides the logits of tokens that have occurred, in the prompt too."""
    repetition_range: Annotated[int, Field(ge=0, lt=2**31)] = 0
    """How many last tokens the repetition penalty looks at; 0 means all."""
    repetition_slope: Annotated[float, Field(ge=0, le=1e6)] = 0
    """Fades the repetition penalty toward the start of its range; 0 keeps it flat."""
    presence_penalty: Bounded = 0
    """Taken from the logit of each token that the answer holds already."""
    frequency_penalty: Bounded = 0
    """The same, for each time that the answer holds it."""
    sampler_order: Annotated[tuple[str, ...], BeforeValidator(_as_order)] = (SAMPLERS[-1], *SAMPLERS[:-1])
    """The order of the samplers, by name or by KoboldAI's numbers, with commas. min-p follows top-p."""

    logit_bias: Annotated[dict[NonNegativeInt, Bounded], BeforeValidator(as_table)] = Field({})
    """Added to a token's logit, as in 504=-2.5."""
    ban_tokens: tuple[NonNegativeInt, ...] = ()
    """Token ids that are never chosen."""
    ban: Strings = ()
    """A phrase that the answer never holds. May be given several times."""
    choices: Annotated[tuple[Annotated[str, Field(min_length=1)], ...], Field(max_length=2**16), Several] = ()
    """The answer is one of these. Give it once for each."""
    json_schema: Annotated[dict[str, Any] | None, BeforeValidator(_as_schema)] = None
    """The answer is JSON that fits this schema. On the command line it may be a file."""
    grammar: Annotated[str, Field(min_length=1)] | None = None
    """The answer follows this grammar, in GBNF or Lark. On the command line it may be a file."""

    beams: Annotated[int, Field(gt=0, le=64)] = 1
    """Search for the likeliest answers with this many beams."""
    length_penalty: Annotated[float, Field(ge=-10, le=10)] = 1
    """A beam's log-probability is divided by its length to this power."""
    speculate: bool = True
    """Guess tokens ahead from the text so far. It changes the speed, never the answer."""

    @pydantic.model_validator(mode="after")
    def _nothing_is_ignored(self) -> Self:
        if sum(map(self._is_changed, _FORMS)) > 1:
            raise ValueError("Give only one of --choices, --json-schema and --grammar.")
        if self.beams == 1 and self.length_penalty != 1:
            raise ValueError("--length-penalty has no effect without --beams.")
        if self.beams > 1:
            if self.n > self.beams:
                raise ValueError("-n cannot be more than --beams.")
            for name in Sampling.model_fields:
                if name not in _FOR_BEAMS and self._is_changed(name):
                    raise ValueError(f"{flag(name)} cannot be combined with --beams.")
        return self

    @property
    def has_form(self) -> bool:
        return any(map(self._is_changed, _FORMS))

    @property
    def heat(self) -> float:
        """The temperature that is used."""
        if "temperature" not in self.model_fields_set and any(map(self._is_changed, _FILTERS)):
            return 1.0
        return self.temperature


class GenerateSettings(Sampling, ModelSettings):
    draft: str | Path | None = None
    """A smaller model with the same tokenizer, which guesses tokens ahead."""


class FileSettings(GenerateSettings):
    prompt_column: Annotated[tuple[str, ...], Several] = ()
    """The column of --input that holds prompts. Several are joined by a blank line."""
    prompt_format: str | None = None
    """Builds the prompt from columns of --input, as in 'Table: {table} Question: {question}'."""
    encoding: str | None = None
    """For an --input that is not in UTF-8 or UTF-16, such as cp1252."""


class ServeSettings(ModelSettings):
    host: str = "127.0.0.1"
    """The address to listen on. Any but this machine's own needs an API key."""
    port: Annotated[int, Field(ge=0, lt=2**16)] = 5000
    """The port to listen on; 0 takes any that is free."""
    api_key: Annotated[str, Field(min_length=1)] | None = Field(None, repr=False, exclude=True)
    """Clients must send this key. By default, HOMESPUN_API_KEY."""
    adapters: Path | None = None
    """A folder of run folders, PEFT adapters and soft prompt files, which requests can name."""
    allow_origin: Strings = ()
    """A web page that may call the server, such as https://lite.koboldai.net."""
    allow_host: Strings = ()
    """A name by which clients may reach the server, besides localhost and its addresses."""
    draft: str | Path | None = None
    """A smaller model with the same tokenizer, which guesses tokens ahead."""
    queue: PositiveInt = 256
    """The most answers that may be under way or waiting."""
