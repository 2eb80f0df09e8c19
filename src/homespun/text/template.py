"""Chat templates, rendered in Jinja's sandbox with the helpers that Transformers gives them."""

import json
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox

from homespun.errors import DataError, SettingsError
from homespun.formats.files import read_text
from homespun.text.tokenizer import Tokenizer

Message = dict[str, Any]
Tools = list[Any] | None

BUILT_IN = {
    "plain": (
        "{% for message in messages %}{{ '### ' + message.role | capitalize + ':\\n' + message.content }}"
        "{{ eos_token if message.role == 'assistant' else '\\n\\n' }}{% endfor %}"
        "{{ '### Assistant:\\n' if add_generation_prompt }}"
    ),
    "chatml": (
        "{% for message in messages %}"
        "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}{% endfor %}"
        "{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
    ),
    "none": (
        "{% for message in messages %}{{ message.content }}"
        "{{ eos_token if message.role == 'assistant' }}{{ '\\n\\n' if message.role == 'system' }}{% endfor %}"
    ),
}

_MARK = "probe7x2q"  # nine characters, as Mistral's templates demand of a call's id
_QUESTION: Message = {"role": "user", "content": "?"}
_CALL = {"id": "123456789", "type": "function", "function": {"name": _MARK, "arguments": {"a": 1}}}


class ChatTemplate:
    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        self.source, self._tokenizer, self._special = source, tokenizer, tokenizer.special
        try:
            self._compiled = _environment(tokenizer).from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise SettingsError(
                f"The chat template is not valid Jinja: line {error.lineno}: {error.message}"
            ) from error

    @classmethod
    def choose(cls, choice: str, tokenizer: Tokenizer) -> "ChatTemplate":
        """By a built-in name, a file's path, or the Jinja itself."""
        if choice in BUILT_IN:
            return cls("{{ bos_token }}" * bool(tokenizer.opening) + BUILT_IN[choice], tokenizer)
        if "{{" in choice or "{%" in choice:
            return cls(choice, tokenizer)
        if not Path(choice).is_file():
            raise SettingsError(
                f"--chat-template {choice!r} is not a file, Jinja text, or one of {', '.join(BUILT_IN)}."
            )
        return cls(read_text(Path(choice), SettingsError), tokenizer)

    def render(self, messages: list[Message], tools: Tools = None, to_answer: bool = False) -> str:
        """If `to_answer`, the text ends where the assistant's next words go."""
        try:
            return self._compiled.render(
                messages=messages,
                tools=tools,
                documents=None,
                add_generation_prompt=to_answer,
                **self._special,
            )
        except (
            jinja2.TemplateError,
            TypeError,
            ValueError,
            LookupError,
            ArithmeticError,
            RecursionError,
        ) as error:
            raise DataError(f"The chat template cannot take this conversation: {error}") from error

    def adapt(self, messages: list[Message], tools: Tools, system: str | None) -> tuple[list[Message], Tools]:
        """Adds `system` if there is none, and writes into the text whatever the template has no place for."""
        if system is not None and not (messages and messages[0]["role"] == "system"):
            messages = [{"role": "system", "content": system}, *messages]
        if tools and not self._shows_tools:
            listed = "\n".join(["<tools>", *map(to_json, tools), "</tools>"])
            own = [messages[0]["content"]] if messages[0]["role"] == "system" else []
            messages, tools = (
                [{"role": "system", "content": "\n\n".join([*own, listed])}, *messages[len(own) :]],
                None,
            )
        if (
            any(message.get("tool_calls") or message["role"] == "tool" for message in messages)
            and not self._shows_calls
        ):
            messages = _calls_as_text(messages)
        return messages, tools

    @cached_property
    def end_of_turn(self) -> str | None:
        """The special token that the template writes after an answer, if it writes one."""
        after = self.render([_QUESTION, {"role": "assistant", "content": _MARK}]).rpartition(_MARK)[2]
        added = self._tokenizer.backend.get_added_tokens_decoder()
        tokens = (added[index].content for index in self._tokenizer.encode(after, opening=False) if index in added)
        return next((token for token in tokens if token.strip()), None)

    @cached_property
    def call_opening(self) -> str:
        """What an answer that calls a tool has before the call's JSON, such as <tool_call>."""
        messages, _ = self.adapt([_QUESTION, {"role": "assistant", "content": "", "tool_calls": [_CALL]}], None, None)
        asked, answered = self.render([_QUESTION], to_answer=True), self.render(messages).partition(_MARK)[0]
        return answered.removeprefix(asked).rpartition("{")[0] if answered.startswith(asked) else ""

    def last_question(self, prompt: str) -> str:
        """The user's last words in a rendered prompt, as far as they can be told from the template's own."""
        before, _, after = self.render([{"role": "user", "content": _MARK}], to_answer=True).partition(_MARK)
        header = before.splitlines(keepends=True)[-1:]
        prompt = prompt.removesuffix(after)
        return prompt.rpartition(header[0])[2] if header and header[0].strip() else prompt

    @cached_property
    def _shows_tools(self) -> bool:
        schema = {"name": _MARK, "description": "", "parameters": {"type": "object", "properties": {}}}
        return self._count_marks([_QUESTION], [{"type": "function", "function": schema}]) > 0

    @cached_property
    def _shows_calls(self) -> bool:
        call = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
        result = {"role": "tool", "content": _MARK, "tool_call_id": _CALL["id"]}
        return self._count_marks([_QUESTION, call, result]) > 1

    def _count_marks(self, messages: list[Message], tools: Tools = None) -> int:
        try:
            return self.render(messages, tools).count(_MARK)
        except DataError:
            return 0


def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _calls_as_text(messages: list[Message]) -> list[Message]:
    """The form that Hermes and Qwen models use. Results that follow one another make one user turn."""
    written: list[Message] = []
    for index, message in enumerate(messages):
        if message["role"] == "tool":
            earlier = [written.pop()["content"]] if index and messages[index - 1]["role"] == "tool" else []
            result = f"<tool_response>\n{message['content']}\n</tool_response>"
            written.append({"role": "user", "content": "\n".join([*earlier, result])})
            continue
        calls = [f"<tool_call>\n{to_json(call['function'])}\n</tool_call>" for call in message.get("tool_calls", ())]
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        written.append(rest | {"content": "\n".join(filter(None, [message["content"], *calls]))})
    return written


class _GenerationTag(jinja2.ext.Extension):
    """Some templates mark answers with this tag. Answers are found without it, so it only has to parse."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _environment(tokenizer: Tokenizer) -> jinja2.Environment:
    def strftime_now(form: str) -> str:
        return date.fromisoformat(tokenizer.today).strftime(form)

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = to_json
    environment.globals |= {"raise_exception": _refuse, "strftime_now": strftime_now}
    return environment
