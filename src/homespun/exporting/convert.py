"""Rewrites an old checkpoint in the hub's layout: GPTQ-for-LLaMa's or mesh-transformer-jax's. Nothing is rounded."""

from collections.abc import Iterator
from pathlib import Path

from torch import Tensor

from homespun.callbacks import QUIET, Callbacks, track
from homespun.errors import ModelError
from homespun.exporting.destination import new_folder, require_free
from homespun.formats.checkpoint import write_checkpoint
from homespun.formats.coded import Coded
from homespun.formats.files import write_json
from homespun.formats.mesh_jax import MeshCheckpoint, is_mesh_checkpoint
from homespun.formats.quantized import Gptq, scheme_of
from homespun.loading.blueprint import Blueprint, find_model
from homespun.model.build import Reader
from homespun.model.devices import CPU
from homespun.model.native import OUTDATED, NativeNetwork
from homespun.settings import ModelSettings

GPT_J, GPT_J_SHAPE = "EleutherAI/gpt-j-6b", {"n_layer": 28, "n_embd": 4096}


def convert(
    source: str | Path, out: str | Path, base: str | Path | None = None, *, callbacks: Callbacks = QUIET
) -> Path:
    """`base` lends its config and tokenizer. By default they lie beside `source`, or are GPT-J-6B's."""
    source, out = Path(source).expanduser(), Path(out).expanduser()
    require_free(out, may_be_empty=True)
    if not source.exists():
        raise ModelError(f"There is no file {source}.")
    if is_mesh_checkpoint(source):
        _convert_mesh(source, out, base, callbacks)
    elif steps := sorted(path.name for path in source.glob("step_*") if is_mesh_checkpoint(path)):
        raise ModelError(f"{source} is a whole training run. Give one of its folders: {', '.join(steps[:20])}.")
    else:
        _convert_gptq(source, out, base, callbacks)
    return out


def _convert_mesh(source: Path, out: Path, base: str | Path | None, callbacks: Callbacks) -> None:
    checkpoint = MeshCheckpoint(source)
    shape = {"n_layer": checkpoint.layers, "n_embd": checkpoint.width}
    if base is None and not (source / "config.json").exists():
        if shape != GPT_J_SHAPE:
            raise ModelError(
                f"{source} does not say how many heads it has, and is not of GPT-J-6B's size. "
                "Give a folder with a GPT-J's config.json and tokenizer, as --base."
            )
        base = GPT_J
    blueprint = find_model(base or source, ModelSettings(), callbacks)
    spec = blueprint.family and blueprint.family.spec()
    if not spec or spec.family != "gptj":
        raise ModelError(f"{blueprint.base.name} is not a GPT-J, so it cannot lend its config.")
    sizes = (spec.layers, spec.width, spec.inner_width), (checkpoint.layers, checkpoint.width, 4 * checkpoint.width)
    if sizes[0] != sizes[1] or spec.vocabulary > checkpoint.vocabulary:
        raise ModelError(
            f"{source} has {checkpoint.layers} layers, a width of {checkpoint.width} and {checkpoint.vocabulary:,} "
            f"tokens, and the config of {blueprint.base.name} does not fit that."
        )
    tensors = checkpoint.tensors(spec.vocabulary)
    with new_folder(out) as aside:
        _save_tokenizer(blueprint, aside)
        write_checkpoint(aside, (next(tensors) for _ in track(range(len(checkpoint)), "Converting", callbacks)))
        config = {key: value for key, value in blueprint.config.items() if key not in OUTDATED}
        changes = {"tie_word_embeddings": False, "dtype": str(checkpoint.dtype).removeprefix("torch.")}
        write_json(aside / "config.json", config | changes)


def _save_tokenizer(blueprint: Blueprint, folder: Path) -> None:
    template = blueprint.prompting.template
    blueprint.prompting.tokenizer.save(folder, template.source if template else None)


def _convert_gptq(source: Path, out: Path, base: str | Path | None, callbacks: Callbacks) -> None:
    folder = source if source.is_dir() else source.parent
    if base is None and not (folder / "config.json").exists():
        raise ModelError(f"There is no config.json in {folder}. Name the model that it was made from, as --base.")
    blueprint = find_model(base or folder, ModelSettings(), callbacks)
    if not blueprint.family:
        raise ModelError(f"Quantised weights need our own decoder. {blueprint.why_foreign}")
    reader = Reader(blueprint.family, source, scheme_of(blueprint.config, folder))
    network, checkpoint = NativeNetwork(reader, blueprint.config, CPU), reader.checkpoint
    modules = {part.module: f"{part.module}.weight" for site in network.sites() for part in site.parts}
    if not (isinstance(checkpoint.scheme, Gptq) and all(map(checkpoint.is_coded, modules.values()))):
        raise ModelError(f"{source} is not a GPTQ checkpoint, so there is nothing to convert.")

    def read(module: str) -> Coded:
        coded = checkpoint.read_coded(modules[module])
        zeros = coded.zeros.round()  # the first form has them multiplied by their scales
        if (zeros - coded.zeros).abs().max() > 0.05 or zeros.min() < 0 or zeros.max() >= 2**coded.bits:
            raise ModelError(f"The zero points of {module} in {source} are not codes, as the hub's layout needs.")
        return coded._replace(zeros=zeros)

    described = Gptq.describe(map(read, track(list(modules), "Checking", callbacks)))

    def tensors() -> Iterator[tuple[str, Tensor]]:
        scheme = Gptq.model_validate(described)
        for module in track(list(modules), "Converting", callbacks):
            yield from scheme.stored(module, read(module))

    with new_folder(out) as aside:
        _save_tokenizer(blueprint, aside)
        network.save_with(aside, network.tables[0].matrix.dtype, tensors(), quantization_config=described)
