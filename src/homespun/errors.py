"""Mistakes that a user can mend. Each message names the cause and, where there is one, the mend."""


class HomespunError(Exception):
    """The base of every error that the command line shows as one message, without a traceback."""


class ModelError(HomespunError):
    """A model, tokenizer or adapter is missing, damaged or of a kind that is not supported."""


class DataError(HomespunError):
    """A data file or a prompt cannot be used as it is."""


class MissingColumnsError(DataError):
    """The data lacks the columns that were asked for, or has none that can be recognised."""


class TooLongError(DataError):
    """A prompt does not fit in the model's context."""


class SettingsError(HomespunError):
    """A setting is unknown, out of range or impossible on this machine."""


class RunError(HomespunError):
    """A run folder cannot be used, or training cannot go on."""
