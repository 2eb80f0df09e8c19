"""What all settings have in common: how they are layered, read and explained."""

import difflib
import json
import reprlib
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import (
    BeforeValidator,
    Field,
)

from homespun.errors import SettingsError
from homespun.limits import MOST_SETTINGS_BYTES, read_whole

Precision = Literal["auto", "int8", "bf16", "fp16", "fp32"]
FloatType = Literal["fp32", "bf16", "fp16"]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
Several = BeforeValidator(lambda given: [given] if isinstance(given, str | Path) else given)
_SHORT = reprlib.Repr()  # YAML's aliases can make a small file's value too large to spell out
_SHORT.maxlevel, _SHORT.maxstring, _SHORT.maxother = 2, 200, 200


def as_table(given: Any) -> Any:
    """From flags such as n_layer=4. A value that is not JSON is text."""
    if not isinstance(given, list | tuple | str):
        return given
    table = {}
    for pair in [given] if isinstance(given, str) else given:
        if not (isinstance(pair, str) and "=" in pair):
            raise ValueError("Write it as KEY=VALUE")
        key, _, value = pair.partition("=")
        try:
            table[key] = json.loads(value)
        except (ValueError, RecursionError):
            table[key] = value
    return table


class Settings(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )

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
            return f"{flag(name)} cannot be {_SHORT.repr(problem['input'])}. {reason}."
        if isinstance(problem["input"], dict):
            return f"There is no section {name!r}. Settings go at the top level."
        close = difflib.get_close_matches(name, cls.model_fields, n=1, cutoff=0.5)
        return f"There is no setting {name!r}." + (f" Did you mean {close[0]!r}?" if close else "")

    def _is_changed(self, name: str) -> bool:
        return getattr(self, name) != type(self).model_fields[name].default

    def _only_with(self, choice: str, needed: str, *names: str) -> None:
        for name in names:
            if self._is_changed(name) and getattr(self, choice) not in needed.split():
                raise ValueError(f"{flag(name)} has no effect without {flag(choice)} {needed}.")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def read_config(path: Path) -> dict[str, Any]:
    """A TOML or YAML file of settings, named as in Python or as their flags."""
    import yaml

    try:
        text = read_whole(path, MOST_SETTINGS_BYTES).decode("utf-8-sig")
        content = yaml.safe_load(text) or {} if path.suffix.lower() in (".yaml", ".yml") else tomllib.loads(text)
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise SettingsError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}") from error
    if not isinstance(content, dict):
        raise SettingsError(f"{path} should be a table of settings and their values.")
    return {str(name).replace("-", "_"): value for name, value in content.items()}
