"""Every setting, with its default and its help. Flags, config files and Python arguments all end up here."""

from homespun.settings.base import FloatType, Precision, Settings, flag, read_config
from homespun.settings.generating import FileSettings, GenerateSettings, Sampling, ServeSettings
from homespun.settings.inputs import COLUMN_SETTINGS, DataSettings, HubSettings, ModelSettings
from homespun.settings.tuning import (
    EvalSettings,
    ExportForm,
    ExportSettings,
    GgufType,
    PreviewSettings,
    QuantizeSettings,
    TrainSettings,
)

__all__ = [
    "COLUMN_SETTINGS",
    "DataSettings",
    "EvalSettings",
    "ExportForm",
    "ExportSettings",
    "FileSettings",
    "FloatType",
    "GenerateSettings",
    "GgufType",
    "HubSettings",
    "ModelSettings",
    "Precision",
    "PreviewSettings",
    "QuantizeSettings",
    "Sampling",
    "ServeSettings",
    "Settings",
    "TrainSettings",
    "flag",
    "read_config",
]
