"""Any other causal model, run by Transformers' own module, one sequence at a time."""

import inspect
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from homespun.errors import ModelError, SettingsError
from homespun.formats.checkpoint import Checkpoint, write_checkpoint
from homespun.formats.files import replacing, write_json
from homespun.model.batch import Batch
from homespun.model.devices import Device
from homespun.model.naming import Part
from homespun.model.network import Cache, Network, Site, with_mean_rows
from homespun.ops.layers import LowRank, TokenTable, frozen


class _Cache(Cache):
    """The slots hold only ids. What the model has worked out from them belongs to one sequence, and cannot be cut."""

    def __init__(self, slot_bytes: int) -> None:
        self.slot_bytes, self.ids = slot_bytes, torch.empty(0, dtype=torch.long)
        self.pasts: dict[int, tuple[int, dict[str, Any]]] = {}  # by first slot: the tokens seen, and their state

    def resize(self, slots: int, used: int) -> None:
        self.ids = F.pad(self.ids[:used], (0, slots - used))

    def copy(self, source: int, target: int, count: int) -> None:
        self.ids[target : target + count] = self.ids[source : source + count].clone()

    def forget(self, start: int) -> None:
        self.pasts.pop(start, None)


class _Hook(nn.Module):
    """Adds its LoRA, if it has one, to the output of one linear module."""

    def __init__(self) -> None:
        super().__init__()
        self.lora: LowRank | None = None

    def forward(self, _: nn.Module, inputs: tuple[Tensor, ...], y: Tensor) -> Tensor:
        if self.lora is None:
            return y
        x = inputs[0].flatten(0, -2).float()
        return y + self.lora(x, self.lora.draw_mask(len(x))).view_as(y).to(y.dtype)


class ForeignNetwork(Network):
    reuses_slots = False

    def __init__(
        self, config: dict[str, Any], folder: Path, context_length: int, trust_remote_code: bool, device: Device
    ) -> None:
        super().__init__(device)
        self.inner = _load(config, folder, trust_remote_code).requires_grad_(False).to(device.place)
        self.product_type, self.context_length = torch.float32, context_length
        self._arguments = set(inspect.signature(self.inner.forward).parameters)
        embedding, head = self.inner.get_input_embeddings(), self.inner.get_output_embeddings()
        self.embedding_scale = float(getattr(embedding, "embed_scale", 1.0))
        names = {module: name for name, module in self.inner.named_modules()}
        self.table_names = names[embedding], names[head]
        self._linears = {
            name: module for module, name in names.items() if type(module) in (nn.Linear, Conv1D) and module is not head
        }
        self.transposed = any(isinstance(module, Conv1D) for module in self._linears.values())
        self.hooks = nn.ModuleList(_Hook() for _ in self._linears)
        for module, hook in zip(self._linears.values(), self.hooks, strict=True):
            module.register_forward_hook(hook)
        self._find_tables()

    def _find_tables(self) -> None:
        embedding, head = self.inner.get_input_embeddings(), self.inner.get_output_embeddings()
        self.embedding = TokenTable(embedding.weight)
        self.head = table = self.embedding if head.weight is embedding.weight else TokenTable(head.weight)
        self.vocabulary = len(head.weight)
        if hasattr(self, "_head_hook"):
            self._head_hook.remove()
        self._head_hook: Any = head.register_forward_hook(
            lambda _, inputs, y: table.correct(y.float(), inputs[0]).float()
        )

    @property
    def tables(self) -> tuple[TokenTable, TokenTable]:
        return self.embedding, self.head

    def sites(self) -> list[Site]:
        matrices = {name: _matrix(module) for name, module in self._linears.items()}
        return [
            Site(hook, matrix.shape[1], [Part(name, 0, len(matrix))], matrix.detach)
            for hook, (name, matrix) in zip(self.hooks, matrices.items(), strict=True)
        ]

    def forward(self, batch: Batch, cache: _Cache | None = None) -> tuple[Tensor, _Cache | None]:
        slots, logits = batch.ids, [torch.empty(0, self.vocabulary, device=self.device.place)]
        if cache is not None:
            slots = cache.ids.index_copy_(0, batch.layout.slots, batch.ids)
        for segment in batch.layout.segments:
            from_end = batch.scored[(segment.start <= batch.scored) & (batch.scored < segment.stop)] - segment.stop
            if not len(from_end):
                continue
            ids = slots[segment.seen_slots()]
            seen, past = cache.pasts.get(segment.key_start, (0, {})) if cache else (0, {})
            output = self._run(ids[seen:], -int(from_end[0]), use_cache=cache is not None, **past)
            logits.append(output.logits[0, from_end].float())
            past = self._past_in(output)
            if cache and past:
                cache.pasts[segment.key_start] = len(ids), past
        return torch.cat(logits), cache

    def _past_in(self, output: Any) -> dict[str, Any]:
        """Models, and versions of Transformers, have several names for it."""
        found = [name for name in ("cache", "past_key_values", "cache_params", "state") if name in output]
        return {"cache" if "cache" in self._arguments else name: output[name] for name in found[:1]}

    def _run(self, ids: Tensor, last: int, **options: Any) -> Any:
        plain = self.soft_prompt is None and self.embedding.change is None
        options |= {"input_ids": ids[None].to(self.device.place)} if plain else {"inputs_embeds": self.embed(ids)[None]}
        if "logits_to_keep" in self._arguments:
            options["logits_to_keep"] = last
        is_narrow = self.product_type != torch.float32
        with torch.autocast(self.device.place.type, self.product_type) if is_narrow else nullcontext():
            return self.inner(**options)

    def loss(self, batch: Batch, recompute: float = 0) -> Tensor:
        assert batch.targets is not None and not recompute
        return F.cross_entropy(self(batch)[0], batch.targets.to(self.device.place), reduction="sum")

    def new_cache(self) -> _Cache:
        layers = getattr(self.inner.config.get_text_config(), "num_hidden_layers", 1)
        return _Cache(layers * 2 * self.embedding.matrix[0].nbytes)  # at most

    def grow(self, vocabulary: int) -> None:
        with _quiet():
            self.inner.resize_token_embeddings(vocabulary, mean_resizing=False)
        head = self.inner.get_output_embeddings()
        for tensor in {self.inner.get_input_embeddings().weight, *head.parameters()}:
            tensor.requires_grad_(False).copy_(with_mean_rows(tensor, self.vocabulary, vocabulary))
        self._find_tables()

    def untie(self) -> None:
        self.inner.get_output_embeddings().weight = frozen(self.head.matrix.clone())
        self.inner.config.tie_word_embeddings = False
        self._find_tables()

    def merge(self) -> None:
        for site in self.sites():
            if site.holder.lora:
                site.read().copy_(site.holder.lora.add_to(site.read()))
                site.holder.lora = None
        for table in self.tables:
            table.merge()

    def unfreeze(self) -> None:
        self.requires_grad_()

    def save(self, folder: Path, dtype: torch.dtype) -> None:
        state = self.inner.state_dict(keep_vars=True)
        converted = {
            tensor: tensor.detach().to(dtype) if tensor.is_floating_point() else tensor for tensor in state.values()
        }
        with tempfile.TemporaryDirectory(dir=folder, prefix=".tmp") as aside, _quiet():
            self.inner.save_pretrained(aside, state_dict={name: converted[tensor] for name, tensor in state.items()})
            for file in Path(aside).iterdir():
                with replacing(folder / file.name) as target:
                    shutil.move(file, target)
        write_json(
            folder / "config.json",
            self.inner.config.to_diff_dict() | {"dtype": str(dtype).removeprefix("torch.")},
        )


def write_new_model(config: dict[str, Any], folder: Path, seed: int) -> None:
    """A model with the random weights that its family starts from."""
    with _explained("a new model"), torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        built = transformers.AutoConfig.for_model(**_without_kernels(config))
        transformers.AutoModelForCausalLM.from_config(built, dtype=torch.float32).save_pretrained(folder)


def default_config(model_type: str) -> dict[str, Any] | None:
    """Only what its class takes as arguments, so that what follows from those is worked out afresh."""
    if model_type not in transformers.CONFIG_MAPPING:
        return None
    arguments = inspect.signature(transformers.CONFIG_MAPPING[model_type]).parameters.values()
    plain = {item.name: item.default for item in arguments if isinstance(item.default, int | float | str | None)}
    return plain | {"model_type": model_type}


def _matrix(module: Any) -> Tensor:
    return module.weight.T if isinstance(module, Conv1D) else module.weight


def _without_kernels(config: dict[str, Any]) -> dict[str, Any]:
    """A config can name a hub repository as its attention's implementation, and that would be fetched and run."""
    return {
        key: _without_kernels(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if "_implementation" not in key
    }


def _load(config: dict[str, Any], folder: Path, trust_remote_code: bool) -> Any:
    kind, config = str(config.get("model_type")), _without_kernels(config)
    if kind not in transformers.CONFIG_MAPPING and not (trust_remote_code and "auto_map" in config):
        if "auto_map" in config:
            raise SettingsError(
                f"{folder} brings its own code. If you have read and trust it, pass --trust-remote-code."
            )
        raise ModelError(
            f"{folder} has model_type {kind!r}, which Transformers {transformers.__version__} does not know."
        )
    with _as_torch_reads_it(folder) as readable, _explained(folder):
        if trust_remote_code:
            built = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=True).from_dict(config)
        else:
            built = transformers.AutoConfig.for_model(**config)
        loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
            readable,
            config=built,
            dtype=torch.float32,
            trust_remote_code=trust_remote_code,
            output_loading_info=True,
        )
    model, report = loaded
    for key, problem in (("missing_keys", "are missing"), ("unexpected_keys", "have no place in it")):
        if names := sorted(report[key]):
            raise ModelError(
                f"The weights in {folder} do not fit a causal {kind} model: {', '.join(names[:3])} {problem}."
            )
    return model


@contextmanager
def _as_torch_reads_it(folder: Path) -> Iterator[Path]:
    """It refuses weights from before PyTorch 1.6, so those are copied as safetensors."""
    if any(folder.glob("*.safetensors")) or all(map(zipfile.is_zipfile, folder.glob("pytorch_model*.bin"))):
        yield folder
        return
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as copy:
        for path in [*folder.glob("*.py"), *folder.glob("*config.json")]:
            shutil.copy(path, copy)
        checkpoint = Checkpoint(folder)
        write_checkpoint(Path(copy), ((name, checkpoint.read(name)) for name in checkpoint.shapes))
        yield Path(copy)


@contextmanager
def _explained(what: object) -> Iterator[None]:
    try:
        with _quiet():
            yield
    except Exception as error:  # each model's code raises what it likes
        reason = " ".join(str(error).split("\nModel type should")[0].split())
        raise ModelError(f"Transformers cannot load {what}: {reason:.400}") from error


@contextmanager
def _quiet() -> Iterator[None]:
    logging = transformers.logging
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()
