"""From settings to landmarks, and to the way in which blocks are retrieved."""

from homespun.errors import SettingsError
from homespun.formats.landmarks import Landmarks
from homespun.model.families import Family
from homespun.model.spec import Spec
from homespun.ops.landmarks import Retrieval
from homespun.settings import ModelSettings, flag

WINDOW = 512
LEAST_BLOCKS = 3  # one that is retrieved, the empty place, and one of a chunk
MOST_TOP = 5  # by default
NO_RETRIEVAL = dict.fromkeys(("top_blocks", "retrieve", "blocks_on_disk"))


def new_landmarks(block: int, length: int | None, token: int, spec: Spec) -> Landmarks:
    """As many whole blocks as fit in `length` with their landmarks."""
    length = length or min(WINDOW, spec.context_length)
    if length > spec.context_length:
        raise SettingsError(f"--max-length {length} is more than the model's {spec.context_length} tokens.")
    if (blocks := length // (block + 1)) < LEAST_BLOCKS:
        raise SettingsError(
            f"{length} tokens hold {blocks} whole blocks with their landmarks, and {LEAST_BLOCKS} are needed. "
            f"Lower --landmarks, or give a --max-length of at least {LEAST_BLOCKS * (block + 1)}."
        )
    return Landmarks(block=block, blocks=min(blocks, 2**12), token=token)


def require_suitable(family: Family | None, landmarks: Landmarks | None = None) -> Spec:
    spec = family.spec() if family else None
    if not spec or not spec.rotary:
        reason = f"{spec.family} has none" if spec else "this model runs through Transformers"
        raise SettingsError(f"Landmarks need our own decoder and rotary positions, and {reason}.")
    narrowest = min((shape.window for shape in spec.attention if shape.window), default=None)
    if landmarks and narrowest and narrowest < landmarks.blocks * (landmarks.block + 1):
        raise SettingsError(f"Landmarks must fit in this model's sliding window. Give --max-length {narrowest}.")
    return spec


def retrieval_for(landmarks: Landmarks | None, settings: ModelSettings) -> Retrieval | None:
    """The blocks that a token sees, with an empty place, come to a training window at most."""
    if not landmarks:
        if given := [name for name in NO_RETRIEVAL if getattr(settings, name) is not None]:
            raise SettingsError(f"{flag(given[0])} has no effect on a model that was not trained with --landmarks.")
        return None
    period, top = landmarks.block + 1, settings.top_blocks or min(MOST_TOP, landmarks.blocks // 2)
    if top > landmarks.blocks - 2:
        raise SettingsError(
            f"--top-blocks can be {landmarks.blocks - 2} at most, since the model was trained on {landmarks.blocks}."
        )
    return Retrieval(period, top, (landmarks.blocks - top - 1) * period, settings.retrieve or "per-token-head")
