"""An Ollama Modelfile. Its template is Go's, so it is worked out from what the Jinja one writes around each message."""

import json
import re
from collections.abc import Iterable

from homespun.errors import DataError
from homespun.text.prompting import Prompting

_MARK = "\ue000message\ue000"


def modelfile(weights: str, prompting: Prompting, stops: Iterable[int]) -> str:
    spellings = (prompting.tokenizer.spelling(token) for token in sorted(stops))
    lines = [f'FROM "./{weights}"', f'TEMPLATE """{_template(prompting)}"""']
    return (
        "\n".join([*lines, *(f'PARAMETER stop "{stop}"' for stop in spellings if re.fullmatch(r'[^\s"]+', stop))])
        + "\n"
    )


def _template(prompting: Prompting) -> str:
    if not (prompting.system or prompting.is_chat):
        return "{{ .Prompt }}"
    opening, asking, between, _ = _around(prompting, "user", "assistant", "user")
    [_, last] = _around(prompting, "user")
    try:
        before_system, after_system, _ = _around(prompting, "system", "user")
        opening = (
            f"{{{{ if .System }}}}{before_system}{{{{ .System }}}}{after_system}{{{{ else }}}}{opening}{{{{ end }}}}"
        )
    except (DataError, ValueError):  # the template takes no system message
        pass
    return "".join(
        [
            opening,
            "{{ $later := false }}{{ range $index, $_ := .Messages }}",
            '{{ if eq .Role "user" }}{{ if $later }}' + between + "{{ end }}{{ $later = true }}{{ .Content }}",
            "{{ if eq (len (slice $.Messages $index)) 1 }}" + last + "{{ else }}" + asking + "{{ end }}",
            '{{ else if eq .Role "assistant" }}{{ .Content }}{{ end }}{{ end }}',
        ]
    )


def _around(prompting: Prompting, *roles: str) -> list[str]:
    """What goes before, between and after such messages. Ollama adds the first token itself."""
    template, messages = prompting.chat_template, [{"role": role, "content": _MARK} for role in roles]
    text = template.render(*template.adapt(messages, None, prompting.system), to_answer=True)
    return list(map(_literal, text.removeprefix(prompting.tokenizer.decode(prompting.tokenizer.opening)).split(_MARK)))


def _literal(text: str) -> str:
    """As a Go string with no quote in it, so that it can end neither itself nor the template."""
    inner = "".join("\\x22" if letter == '"' else json.dumps(letter, ensure_ascii=False)[1:-1] for letter in text)
    return '{{ "' + inner + '" }}' if text else ""
