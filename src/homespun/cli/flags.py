"""Gives a command one flag for each field of its settings, so that each is written down once."""

import inspect
import re
import types
from collections.abc import Callable, Collection
from typing import Annotated, Any, Union, get_args, get_origin

from cyclopts import Group, Parameter
from pydantic import ByteSize

from homespun.settings import DataSettings, HubSettings, ModelSettings, Settings, flag

MAIN = Group("Options", sort_key=0)
_GROUPS: dict[type[Settings], Group] = {
    HubSettings: Group("Hub", sort_key=3),
    ModelSettings: Group("Model", sort_key=2),
    DataSettings: Group("Data", sort_key=1),
}


def with_flags[Command: Callable[..., None]](
    settings: type[Settings], but: Collection[str] = ()
) -> Callable[[Command], Command]:
    """The command's `**flags` gets those that were given. The settings check them."""

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        parameters = [item for item in signature.parameters.values() if item.kind != item.VAR_KEYWORD]
        for name, field in settings.model_fields.items():
            if name in signature.parameters or name in but:
                continue
            default = () if field.default == {} else field.default
            kind = (
                str
                if name == "json_schema"
                else tuple[str, ...]
                if name in ("passkey", "context_lengths")
                else _flag_type(field.annotation)
            )
            kind = kind | None if default is None else kind
            about = Parameter(
                name=[flag(name), "-n"] if name == "n" else flag(name),
                help=field.description,
                group=next((group for owner, group in _GROUPS.items() if name in owner.model_fields), MAIN),
                negative=None if default is True or name in ("recompute", "blocks_on_disk", "fsdp") else (),
                show_default=default not in (None, (), "") and default is not False,
                consume_multiple=name in ("soft_ids", "ban_tokens"),
                allow_leading_hyphen=name in ("stop", "ban", "choices"),
            )
            parameters.append(
                inspect.Parameter(
                    name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, about]
                )
            )
        command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {item.name: item.annotation for item in parameters}
        return command

    return decorate


def _flag_type(annotation: Any) -> Any:
    """What the parser should make of the words. Anything intricate stays text, for the settings to read."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Annotated, Union, types.UnionType):
        return _flag_type(arguments[0])
    if origin is tuple:
        return types.GenericAlias(tuple, tuple(map(_flag_type, arguments)))
    if origin is dict:
        return tuple[str, ...]
    return str if annotation is ByteSize or origin is re.Pattern else annotation
