"""What OpenAI's clients send, and the settings and prompts that it comes to. Unknown fields are ignored."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictInt

from homespun.data.messages import read_messages
from homespun.loading.model import Model
from homespun.serving.refusals import MOST_TOKENS, RefusalError
from homespun.serving.tool_calls import CallReader, call_schema
from homespun.settings import Sampling

# These go to `Sampling` as they are, whether OpenAI has them or not.
_PASSED_ON = Sampling.model_fields.keys() - {"raw", "max_tokens", "n", "seed", "logprobs", "beams", "length_penalty"}
Tokens = Annotated[int, Field(gt=0, le=MOST_TOKENS)]


class _Schema(BaseModel):
    content: dict[str, Any] = Field({"type": "object"}, alias="schema")


class _Format(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema = _Schema()


class _StreamOptions(BaseModel):
    include_usage: bool = False


class _Function(BaseModel):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None


class _Tool(BaseModel):
    type: Literal["function"] = "function"
    function: _Function


class Asking(BaseModel):
    model_config = ConfigDict(extra="allow")

    model: str | None = None
    max_tokens: Tokens | None = None
    n: Annotated[int, Field(gt=0)] | None = None
    seed: int | None = None
    stream: bool | None = False
    stream_options: _StreamOptions | None = None
    response_format: _Format | None = None

    def settings(self, **own: Any) -> Sampling:
        given = {name: value for name, value in (self.model_extra or {}).items() if name in _PASSED_ON}
        given = {name: value for name, value in given.items() if value not in (None, "")}
        if given.get("top_k") == -1:  # other servers' word for all
            del given["top_k"]
        if self.response_format and self.response_format.type != "text":
            given["json_schema"] = self.response_format.json_schema.content
        common = {"temperature": 1, "n": self.n or 1, "seed": None if self.seed is None else self.seed % 2**64}
        return Sampling.of(common, given, own)


class CompletionRequest(Asking):
    prompt: str | list[str] | list[StrictInt] | list[list[StrictInt]]
    logprobs: int | None = None
    echo: bool | None = False
    suffix: Literal[""] | None = None
    best_of: Literal[1] | None = None

    @property
    def prompts(self) -> list[Any]:
        is_one = isinstance(self.prompt, str) or all(isinstance(item, int) for item in self.prompt)
        return [self.prompt] if is_one else list(self.prompt)

    def prepare(self, model: Model) -> tuple[list[list[int]], Sampling]:
        if self.echo and self.logprobs is not None:
            raise RefusalError(400, "bad_input", "Log-probabilities of the prompt are not available.", "echo")
        settings = self.settings(raw=True, max_tokens=self.max_tokens or 16, logprobs=self.logprobs)
        return [model.encode(prompt, raw=True) for prompt in self.prompts], settings


class ChatRequest(Asking):
    messages: Annotated[list[dict[str, Any]], Field(min_length=1, max_length=2**13)]
    max_completion_tokens: Tokens | None = None
    logprobs: bool | None = False
    top_logprobs: int | None = None
    tools: list[_Tool] | None = None
    tool_choice: Literal["none", "auto", "required"] | _Tool | None = None

    @property
    def _forced(self) -> bool:
        return self.tool_choice not in (None, "none", "auto")

    @property
    def _offered(self) -> list[dict[str, Any]]:
        return [tool.model_dump(exclude_none=True) for tool in self.tools or () if self.tool_choice != "none"]

    def prepare(self, model: Model) -> tuple[list[list[int]], Sampling]:
        ids = model.encode(read_messages(self.messages, "messages"), tools=self._offered or None)
        own: dict[str, Any] = {"max_tokens": self.max_completion_tokens or self.max_tokens or MOST_TOKENS}
        if self.logprobs:
            own["logprobs"] = self.top_logprobs or 0
        if self._forced:
            named = self.tool_choice.function.name if isinstance(self.tool_choice, _Tool) else None
            if not (
                functions := [tool["function"] for tool in self._offered if named in (None, tool["function"]["name"])]
            ):
                raise RefusalError(400, "bad_input", "tool_choice asks for a tool that is not in tools.", "tool_choice")
            own["json_schema"] = call_schema(functions)
            ids = model.encode(ids + model.tokenizer.encode(model.prompting.chat_template.call_opening, opening=False))
        return [ids], self.settings(**own)

    def call_reader(self, model: Model) -> CallReader:
        names = {tool["function"]["name"] for tool in self._offered}
        return CallReader(model.prompting.chat_template.call_opening if names else "", names, self._forced)
