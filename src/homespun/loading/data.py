"""Data as a given model will see it."""

from homespun.callbacks import Callbacks
from homespun.data.encoding import Encoder
from homespun.data.prepare import Prepared, prepare
from homespun.data.sources import Data, Reading, Tokenize
from homespun.loading.blueprint import Blueprint
from homespun.settings import DataSettings, HubSettings


def prepare_for(
    blueprint: Blueprint, data: Data, settings: DataSettings, callbacks: Callbacks,
    tokenize: Tokenize | None = None, soft_length: int = 0, for_training: bool = False,
) -> Prepared:  # fmt: skip
    """`soft_length` is that of a soft prompt that the model has yet to get."""
    room = blueprint.context_length - (soft_length or blueprint.soft_length)
    if fills_windows := bool(for_training and blueprint.landmarks):
        settings = DataSettings.of(settings, {"max_length": blueprint.landmarks and blueprint.landmarks.window})
    encoder = Encoder(blueprint.prompting, settings, room, blueprint.vocabulary, fills_windows)
    return prepare(data, encoder, Reading(settings, HubSettings.of(settings), tokenize), callbacks)
