"""The models that requests can name. All are opened at the start, so no request's text ever becomes a path."""

from pathlib import Path

from homespun.callbacks import Callbacks
from homespun.errors import HomespunError, ModelError
from homespun.formats import peft
from homespun.loading.model import Model
from homespun.serving.refusals import RefusalError

_SOFT_PROMPT_FILES = (".zip", ".json", ".mkusp", ".mtjsp")


class _Strict(Callbacks):
    def on_warning(self, text: str) -> None:
        raise ModelError(text)


class Catalog:
    def __init__(self, model: Model, folder: Path | None, callbacks: Callbacks) -> None:
        source, adapter = model.blueprint.base, model.blueprint.adapter
        self.base = source.name if source.revision else Path(source.name).name  # a folder's place stays private
        self.models: dict[str, Model] = {}
        if adapter:
            name = Path(adapter.origin).name
            self.models[f"{name}-tuned" if name == self.base else name] = model
        if model.blueprint.landmarks == model.blueprint.base_landmarks:
            self.models[self.base] = model.with_adapter(None) if adapter else model
        self.default = next(iter(self.models))
        for path in sorted(folder.iterdir()) if folder else ():
            is_adapter = (path / peft.CONFIG).exists() or (path.is_file() and path.suffix in _SOFT_PROMPT_FILES)
            if not is_adapter or (adapter and path.resolve() == Path(adapter.origin).resolve()):
                continue
            try:
                if path.name in self.models:
                    raise ModelError("Another model has that name.")
                self.models[path.name] = model.with_adapter(path, callbacks=_Strict())
            except HomespunError as error:
                callbacks.on_warning(f"{path.name} is not served. {error}")

    @property
    def soft_prompts(self) -> list[str]:
        return [name for name, model in self.models.items() if model.soft_length]

    def find(self, name: str | None) -> Model:
        if (name or self.default) not in self.models:
            raise RefusalError(
                404, "model_not_found", f"There is no model {name!r:.100}. Choose from {', '.join(self.models)}."
            )
        return self.models[name or self.default]
