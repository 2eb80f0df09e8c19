"""What KoboldAI's clients send, and the settings and prompt that it comes to. Unknown fields are ignored."""

import re
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, model_validator

from homespun.generation.story import fit
from homespun.loading.model import Model
from homespun.serving.refusals import MOST_TOKENS
from homespun.settings import Sampling

DEFAULT_LENGTH = 180
_SENTENCES = re.compile(r".*[.!?]+[\"'”)*]*", re.DOTALL)


class Keyed(BaseModel):
    genkey: str = ""


class Value(BaseModel):
    value: str


class CountRequest(BaseModel):
    prompt: str = ""
    special: bool = True


class GenerateRequest(Keyed):
    """The defaults are KoboldCpp's."""

    model_config = ConfigDict(allow_inf_nan=False)

    prompt: str = ""
    memory: str = ""
    soft_prompt: str | None = None
    max_length: Annotated[int, Field(gt=0, le=MOST_TOKENS)] = DEFAULT_LENGTH
    max_context_length: Annotated[int, Field(gt=1)] = 2**31
    n: Annotated[int, Field(gt=0)] = 1

    temperature: float = 0.7
    top_k: int = 100
    top_a: Annotated[float, Field(ge=0)] = 0
    top_p: Annotated[float, Field(ge=0)] = 0.92
    min_p: Annotated[float, Field(ge=0, le=1)] = 0
    tfs: Annotated[float, Field(ge=0)] = 1
    typical: Annotated[float, Field(ge=0)] = 1
    rep_pen: float = Field(1, gt=0, validation_alias=AliasChoices("rep_pen", "repetition_penalty", "repeat_penalty"))
    rep_pen_range: Annotated[int, Field(ge=0)] = 320
    rep_pen_slope: Annotated[float, Field(ge=0)] = 1
    presence_penalty: float = 0
    sampler_order: list[int] = Field([6, 0, 1, 3, 4, 2, 5])
    sampler_seed: int = -1

    stop_sequence: list[str] = Field([])
    trim_stop: bool = False
    logit_bias: dict[int, float] = Field({})
    banned_tokens: list[str] = Field([])
    use_default_badwordsids: bool = False
    ban_eos_token: bool = False
    bypass_eos: bool = False
    grammar: str = ""

    singleline: bool = False
    frmttriminc: bool = False
    frmtrmblln: bool = False
    frmtrmspch: bool = False

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, given: Any) -> Any:
        return {name: value for name, value in given.items() if value is not None} if isinstance(given, dict) else given

    def prepare(self, model: Model) -> tuple[list[int], Sampling]:
        """The prompt is cut from the left. A quarter of the context is always left to it."""
        context = max(2, min(self.max_context_length - model.soft_length, model.context_length))
        ids = fit(model.tokenizer, self.memory, self.prompt, max(context - self.max_length, -(-context // 4)))
        bans_end = (self.use_default_badwordsids or self.ban_eos_token) and not model.tokenizer.ends_lines
        return ids, Sampling.of(
            {name: getattr(self, name) for name in ("n", "top_a", "min_p", "presence_penalty", "sampler_order")},
            {
                "raw": True,
                "max_tokens": min(self.max_length, context - len(ids)),
                "seed": self.sampler_seed % 2**64 if self.sampler_seed > 0 else None,
                "temperature": max(self.temperature, 0),
                "top_k": max(self.top_k, 0),
                "top_p": min(self.top_p, 1),
                "tail_free": min(self.tfs, 1),
                "typical": min(self.typical, 1),
                "repetition_penalty": self.rep_pen,
                "repetition_range": self.rep_pen_range,
                "repetition_slope": self.rep_pen_slope,
                "stop": [stop for stop in self.stop_sequence if stop],
                "logit_bias": {
                    token: bias for token, bias in self.logit_bias.items() if 0 <= token < len(model.tokenizer)
                },
                "ban": [phrase for phrase in self.banned_tokens if phrase],
                "ban_tokens": sorted(model.stop_tokens) if bans_end and not self.grammar else [],
                "ignore_end": self.bypass_eos,
                "grammar": self.grammar or None,
            },
        )

    def tidy(self, text: str) -> str:
        """KoboldAI's formatting options, which only a whole answer gets."""
        if self.frmttriminc and (whole := _SENTENCES.match(text)):
            text = whole[0]
        if self.frmtrmblln:
            text = re.sub(r"\n{2,}", "\n", text)
        if self.frmtrmspch:
            text = re.sub(r"[#/@%<>{}+=~|^]", "", text)
        return text.partition("\n")[0] if self.singleline else text
