"""Brings conversations, as OpenAI and ShareGPT write them, into the form that chat templates take."""

import json
from typing import Any

from homespun.errors import DataError
from homespun.text.template import Message, to_json

_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "model", "bot", "function_call"),
    "tool": ("tool", "function", "observation", "ipython"),
}
_ROLE_OF = {name: role for role, names in _ROLES.items() for name in names}


def read_messages(value: Any, field: str) -> list[Message]:
    value = maybe_json(value)
    if not isinstance(value, list):
        raise DataError(f"{field!r} should be a list of messages.")
    return [_read_message(item, f"{field}[{index}]") for index, item in enumerate(value)]


def maybe_json(value: Any) -> Any:
    """Tables, and many exports, keep lists and objects as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    return to_json(value, default=str) if isinstance(value, dict | list | bool) else str(value)


def _read_message(item: Any, field: str) -> Message:
    if not isinstance(item, dict):
        raise DataError(f"{field} should be an object with a role and content.")
    message = {key.lower(): value for key, value in item.items() if value is not None}
    speaker = str(message.pop("role", message.pop("from", None))).lower()
    if speaker not in _ROLE_OF:
        raise DataError(f"{field} has the role {speaker!r}. It should be one of {', '.join(_ROLES)}.")
    content = message.pop("content", message.pop("value", None))
    calls = maybe_json(message.pop("tool_calls", message.pop("function_call", [])))
    if speaker == "function_call":
        content, calls = "", maybe_json(content)
    if calls:
        message["tool_calls"] = [_read_call(call, field) for call in (calls if isinstance(calls, list) else [calls])]
    elif not {"content", "value"} & {key.lower() for key in item}:
        raise DataError(f"{field} has no content.")
    return message | {"role": _ROLE_OF[speaker], "content": _read_content(content, field)}


def _read_content(content: Any, field: str) -> str:
    if not (isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)):
        return "" if content is None else as_text(content)
    if other := [part["type"] for part in content if not isinstance(part.get("text"), str)]:
        raise DataError(f"{field} has a part of type {other[0]!r}. Only text can be used.")
    return "".join(part["text"] for part in content)


def _read_call(call: Any, field: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or "name" not in function:
        raise DataError(f"{field} has a tool call without a name.")
    arguments = maybe_json(function.get("arguments", function.get("parameters")) or {})
    identity = {"id": call["id"]} if "id" in call else {}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
