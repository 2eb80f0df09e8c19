"""Tool calls: holding an answer to one, and reading them out of an answer's text."""

import json
import re
import secrets
from collections.abc import Collection
from typing import Any

from homespun.text.stops import StopFinder
from homespun.text.template import to_json

_BARE_OPENING = '{"name"'  # for templates that put nothing before a call


def call_schema(functions: list[dict[str, Any]]) -> dict[str, Any]:
    """Of one call to one of these."""
    calls = []
    for index, function in enumerate(functions):
        written = json.dumps(function.get("parameters") or {"type": "object", "additionalProperties": False})
        arguments = json.loads(written.replace('"$ref": "#', f'"$ref": "#/anyOf/{index}/properties/arguments'))
        fields = {"name": {"const": function["name"]}, "arguments": arguments}
        calls.append({"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False})
    return {"anyOf": calls}


class CallReader:
    """Passes an answer's text on until a call opens, and keeps the rest."""

    def __init__(self, opening: str, names: Collection[str], opened: bool = False) -> None:
        self._names, self._finder = names, StopFinder([opening.strip() or _BARE_OPENING] if names else [])
        self._finder.found = "the prompt's last words" if opened else None

    def add(self, piece: str) -> str:
        return self._finder.add(piece)

    def finish(self) -> tuple[str, list[dict[str, Any]]]:
        """The calls. If what was kept is not all well-formed calls to known tools, it is text after all."""
        kept, calls, place = self._finder.held, [], 0
        while self._finder.found and (brace := re.compile("{").search(kept, place)):
            try:
                call, place = json.JSONDecoder().raw_decode(kept, brace.start())
            except (ValueError, RecursionError):
                return kept, []
            if not isinstance(call.get("name"), str) or call["name"] not in self._names:
                return kept, []
            arguments = call.get("arguments", call.get("parameters", {}))
            function = {
                "name": call["name"],
                "arguments": arguments if isinstance(arguments, str) else to_json(arguments),
            }
            calls.append({"id": secrets.token_hex(5)[:9], "type": "function", "function": function})  # Mistral's length
        return "" if calls else kept, calls
