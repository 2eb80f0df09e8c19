"""Libraries that only some features need."""

import importlib
from types import ModuleType

from homespun.errors import SettingsError


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise SettingsError(f"This needs {module}. Install homespun with its [{extra}] extra.") from error
