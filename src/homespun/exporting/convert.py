"""Rewrites one of GPTQ-for-LLaMa's single files in the hub's layout. No weight is rounded again."""

from collections.abc import Iterator
from pathlib import Path

from torch import Tensor

from homespun.callbacks import QUIET, Callbacks, track
from homespun.errors import ModelError
from homespun.exporting.trial import new_folder, require_free
from homespun.formats.coded import Coded
from homespun.formats.quantized import Gptq, scheme_of
from homespun.loading.blueprint import find_model
from homespun.model.build import Reader
from homespun.model.native import NativeNetwork
from homespun.ops.reference import Ops
from homespun.settings import ModelSettings


def convert(
    source: str | Path, out: str | Path, base: str | Path | None = None, *, callbacks: Callbacks = QUIET
) -> Path:
    """`base` lends its config and tokenizer. By default they lie beside `source`."""
    source, out = Path(source).expanduser(), Path(out).expanduser()
    require_free(out, may_be_empty=True)
    if not source.exists():
        raise ModelError(f"There is no file {source}.")
    folder = source if source.is_dir() else source.parent
    if base is None and not (folder / "config.json").exists():
        raise ModelError(f"There is no config.json in {folder}. Name the model that it was made from, as --base.")
    blueprint = find_model(base or folder, ModelSettings(), callbacks)
    if not blueprint.family:
        raise ModelError(f"Quantised weights need our own decoder. {blueprint.why_foreign}")
    reader = Reader(blueprint.family, source, scheme_of(blueprint.config, folder))
    network, checkpoint = NativeNetwork(reader, blueprint.config, Ops()), reader.checkpoint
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
        template = blueprint.prompting.template
        blueprint.prompting.tokenizer.save(aside, template.source if template else None)
        network.save_with(aside, network.tables[0].matrix.dtype, tensors(), quantization_config=described)
    return out
