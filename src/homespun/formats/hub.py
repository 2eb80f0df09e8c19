"""Finds a model's files: in a folder, or on the Hugging Face hub by way of its cache."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import errors, snapshot_download
from huggingface_hub.utils import tqdm

from homespun.errors import ModelError
from homespun.settings import HubSettings

_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "*.model"]
_WEIGHT_FILES = (
    ["model*.safetensors", "adapter_model.safetensors"],
    ["pytorch_model*.bin", "adapter_model.bin"],
    ["*.safetensors"],
    ["*.pt"],
)


@dataclass(frozen=True)
class Source:
    name: str  # a hub name, or a folder's absolute path
    folder: Path
    revision: str | None  # the hub's commit
    hub: HubSettings

    @classmethod
    def find(cls, name: str | Path, hub: HubSettings) -> "Source":
        """Fetches everything but the weights, so that mistakes show before a long download."""
        path = Path(name).expanduser()
        if path.is_dir():
            return cls(str(path.resolve()), path, None, hub)
        if path.exists():
            raise ModelError(f"{name} is a file. Give the folder that holds the model and its config.json.")
        folder = _download(str(name), hub.revision, hub, _SMALL_FILES)
        return cls(str(name), folder, folder.name, hub)

    def fetch_weights(self, code: bool = False) -> None:
        if self.revision is None:
            return
        for patterns in _WEIGHT_FILES:
            _download(self.name, self.revision, self.hub, patterns + ["*.py"] * code)
            if any(any(self.folder.glob(pattern)) for pattern in patterns):
                return


class _BytesOnly(tqdm):
    """Shows large downloads, but not the count of files, which would flash up on every start."""

    def __init__(self, *arguments: object, **options: object) -> None:
        super().__init__(*arguments, **options | {"delay": 1, "disable": None if options.get("unit") == "B" else True})

    def display(self, *arguments: Any, **options: Any) -> Any:
        """The client also reports that it has finished downloading nothing."""
        return super().display(*arguments, **options) if self.n else False


def _download(name: str, revision: str | None, hub: HubSettings, patterns: list[str]) -> Path:
    try:
        folder = snapshot_download(
            name,
            revision=revision,
            token=hub.token,
            cache_dir=hub.cache_dir,
            allow_patterns=patterns,
            ignore_patterns="*/*",
            tqdm_class=_BytesOnly,
        )
    except errors.HFValidationError:
        raise ModelError(f"There is no folder {name}, and it is not a hub name such as owner/model.") from None
    except (OSError, errors.HTTPError) as error:
        raise ModelError(_explain(error, name, revision)) from error
    return Path(folder)


def _explain(error: BaseException, name: str, revision: str | None) -> str:
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    log_in = "log in with `hf auth login` or pass --token"
    if isinstance(error, errors.GatedRepoError):
        return f"{name} is gated. Accept its terms at https://huggingface.co/{name}, then {log_in}."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{name} has no revision {revision!r}."
    if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403, 404):
        wanted = f"{name} at revision {revision!r}" if revision else name
        return f"There is no folder or hub model {wanted}. Check the spelling; if the model is private, {log_in}."
    reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
    return f"Could not download {name}: {reason}\nCheck the connection and the free disk space, then run this again."
