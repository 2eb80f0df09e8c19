"""The commands."""

import atexit
import dataclasses
import gc
import io
import json as json_module
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any, NoReturn

from cyclopts import App, CycloptsError, Parameter

import homespun
from homespun import settings
from homespun.cli import display
from homespun.cli.flags import MAIN, with_flags
from homespun.errors import DataError, HomespunError, SettingsError

CHAT_TOKENS = 1024

app = App(name="homespun", help=homespun.__doc__, help_format="plaintext", result_action="return_value")

Model = Annotated[str, Parameter(help="A hub name, a model folder, or a folder that train wrote.")]
Data = Annotated[str, Parameter(help="Files, folders or hub data sets.", required=True)]
AnyData = Annotated[str, Parameter(help="Files, folders or hub data sets.")]
Quiet = Annotated[
    bool,
    Parameter(help="Show no progress, only warnings and errors.", negative=(), group=MAIN, show_default=False),
]
Json = Annotated[
    bool, Parameter(help="Print the result as one JSON object.", negative=(), group=MAIN, show_default=False)
]
Config = Annotated[Path | None, Parameter(help="A TOML or YAML file of settings. Flags win over it.", group=MAIN)]


@app.command(sort_key=1)
@with_flags(settings.TrainSettings, but=("shards",))
def train(
    model: Model, /, *data: Data, out: Annotated[Path, Parameter(help="The run folder.", group=MAIN)],
    config: Config = None, quiet: Quiet = False, json: Json = False, **flags: Any,
) -> None:  # fmt: skip
    """Tune a model on your data. The same command again resumes."""
    chosen = settings.TrainSettings.of(_from_file(config), flags)
    try:
        with display.Display(quiet) as shown:
            result = homespun.train(model, data, out, chosen, callbacks=shown)
    except KeyboardInterrupt:
        _fail(f"Stopped. The same command goes on from the last checkpoint in {out}.", 130)
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ["RANK"] != "0":
        return
    if json:
        _print_json(result.model_dump())
    else:
        display.show_training(result, out)


@app.command(sort_key=2)
@with_flags(settings.PreviewSettings, but=("shards",))
def data(
    model: Model,
    /,
    *data: Data,
    config: Config = None,
    quiet: Quiet = False,
    json: Json = False,
    **flags: Any,
) -> None:
    """Show what would be trained on: counts, lengths, and examples with their targets marked."""
    chosen = settings.PreviewSettings.of(settings.TrainSettings.of(_from_file(config)), flags)
    with display.Display(quiet) as shown:
        result = homespun.preview(model, data, chosen, callbacks=shown)
    _report(result, json, display.show_preview)


@app.command(sort_key=2.5)
@with_flags(settings.TrainSettings, but=("shards",))
def plan(
    model: Model, /, *data: AnyData,
    out: Annotated[Path | None, Parameter(show=False)] = None,  # so that a train command can be planned as it is
    config: Config = None, quiet: Quiet = False, json: Json = False, **flags: Any,
) -> None:  # fmt: skip
    """Say what memory and time train would need here, without fetching any weights."""
    chosen = settings.TrainSettings.of(_from_file(config), flags)
    with display.Display(quiet) as shown:
        result = homespun.plan(model, data or None, chosen, callbacks=shown)
    _report(result, json, display.show_plan)


@app.command(name="eval", sort_key=3)
@with_flags(settings.EvalSettings)
def evaluate(model: Model, /, *data: AnyData, quiet: Quiet = False, json: Json = False, **flags: Any) -> None:
    """Score a model on data, beside its base."""
    chosen = settings.EvalSettings.of(flags)
    with display.Display(quiet) as shown:
        result = homespun.evaluate(model, data or None, chosen, callbacks=shown)
    _report(result, json, display.show_evaluation)


@app.command(sort_key=4)
@with_flags(settings.FileSettings)
def generate(
    model: Model, prompt: Annotated[str | None, Parameter(help="By default, standard input.")] = None, /, *,
    input: Annotated[Path | None, Parameter(help="A file of prompts. Answers come as JSON Lines.", group=MAIN)] = None,
    out: Annotated[Path | None, Parameter(help="Where those go. The same command again resumes.", group=MAIN)] = None,
    quiet: Quiet = False, json: Json = False, **flags: Any,
) -> None:  # fmt: skip
    """Answer a prompt or a file of prompts, or continue a text."""
    chosen = settings.FileSettings.of(_with_files_read(flags))
    if input:
        if prompt is not None:
            raise SettingsError("Give a prompt or --input, not both.")
        with display.Display(quiet) as shown:
            _show_lines(homespun.generate_file(model, input, out, chosen, callbacks=shown), out, json, shown)
        return
    if unused := ["out"] * bool(out) + sorted(flags.keys() - settings.GenerateSettings.model_fields.keys()):
        raise SettingsError(f"{settings.flag(unused[0])} has no effect without --input.")
    if chosen.logprobs is not None and not json:
        raise SettingsError("--logprobs has no effect without --json or --input.")
    prompt = _read_prompt(chosen.raw) if prompt is None else prompt
    with display.Display(quiet) as shown:
        if chosen.n == chosen.beams == 1 and not json:
            for piece in homespun.stream(model, prompt, chosen, callbacks=shown):
                display.show_text(piece)
            print()
            return
        result = homespun.generate(model, prompt, chosen, callbacks=shown)
    _report(result, json, display.show_generation)


@app.command(sort_key=5)
@with_flags(settings.GenerateSettings, but=("raw", "n", "beams", "length_penalty", "logprobs"))
def chat(model: Model, /, *, quiet: Quiet = False, **flags: Any) -> None:
    """Talk with a model. Unless --max-tokens is given, an answer may have 1,024."""
    chosen = settings.GenerateSettings.of({"max_tokens": CHAT_TOKENS}, _with_files_read(flags))
    from homespun.cli.chat import converse

    with display.Display(quiet) as shown:
        converse(model, chosen, shown)


@app.command(sort_key=6)
@with_flags(settings.ServeSettings)
def serve(model: Model, /, *, quiet: Quiet = False, **flags: Any) -> None:
    """Serve a model to OpenAI's and KoboldAI's clients, and to a browser."""
    chosen = settings.ServeSettings.of(flags)
    with display.Display(quiet) as shown:
        homespun.serve(model, chosen, callbacks=shown)


@app.command(sort_key=7)
@with_flags(settings.ExportSettings, but=("shards",))
def export(
    model: Model, /, *,
    to: Annotated[settings.ExportForm, Parameter(help="A whole model, or a soft prompt file.", group=MAIN)],
    out: Annotated[Path, Parameter(help="The folder or file to write.", group=MAIN)],
    quiet: Quiet = False, json: Json = False, **flags: Any,
) -> None:  # fmt: skip
    """Write a tuned model for other tools."""
    with display.Display(quiet) as shown:
        written = homespun.export(model, to, out, callbacks=shown, **flags)
        shown.on_message(f"Wrote {written}.")
    if json:
        _print_json({"to": to, "out": str(written)})


@app.command(sort_key=8)
@with_flags(settings.QuantizeSettings, but=("shards",))
def quantize(
    model: Model, /, *, out: Annotated[Path, Parameter(help="The folder to write.", group=MAIN)],
    quiet: Quiet = False, json: Json = False, **flags: Any,
) -> None:  # fmt: skip
    """Write a model in 4 bits, by GPTQ."""
    with display.Display(quiet) as shown:
        written = homespun.quantize(model, out, callbacks=shown, **flags)
        shown.on_message(f"Wrote {written}.")
    if json:
        _print_json({"out": str(written)})


@app.command(sort_key=9)
def convert(
    source: Annotated[Path, Parameter(help="A file from GPTQ-for-LLaMa, or a folder from mesh-transformer-jax.")], /, *,
    out: Annotated[Path, Parameter(help="The folder to write.", group=MAIN)],
    base: Annotated[
        str | None, Parameter(help="The model whose config and tokenizer it has. By default, its folder.", group=MAIN)
    ] = None,
    quiet: Quiet = False, json: Json = False,
) -> None:  # fmt: skip
    """Make a model folder of an old checkpoint."""
    with display.Display(quiet) as shown:
        written = homespun.convert(source, out, base, callbacks=shown)
        shown.on_message(f"Wrote {written}.")
    if json:
        _print_json({"out": str(written)})


def main(arguments: Sequence[str] | None = None) -> None:
    atexit.register(_skip_last_collection)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a legacy locale cannot spell all that a model says
            stream.reconfigure(encoding="utf-8", errors="replace")
    try:
        app(arguments, exit_on_error=False, print_error=False)
    except CycloptsError as error:
        _fail(f"Error: {error}", 2)
    except HomespunError as error:
        _fail(f"Error: {error}")
    except MemoryError:
        _fail("Error: There is not enough memory. Try a lower --max-length, or a smaller model.")
    except RuntimeError as error:
        if type(error).__name__ != "OutOfMemoryError":  # torch's, which need not be imported
            raise
        _fail("Error: The GPU's memory ran out. Give a --memory below what it has free, or a lower --max-length.")
    except KeyboardInterrupt:
        _fail("Stopped.", 130)
    except BrokenPipeError:  # as after `| head`; Python would complain again while it flushes
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except OSError as error:  # of a file that a library keeps, such as its cache
        _fail(f"Error: {error}")


def _skip_last_collection() -> None:
    """Python would spend half a second on torch's objects as it ends. Triton lists all that is left as leaks."""
    if "triton" not in sys.modules:
        gc.freeze()


def _from_file(config: Path | None) -> dict[str, Any]:
    return settings.read_config(config) if config else {}


def _read_prompt(raw: bool) -> str:
    """The newline that ends a typed or echoed line is no part of a question."""
    try:
        text = sys.stdin.buffer.read().decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise DataError(f"The prompt on standard input is not UTF-8: see byte {error.start:,}.") from None
    return text if raw else text.removesuffix("\n")


def _with_files_read(flags: dict[str, Any]) -> dict[str, Any]:
    """A schema or a grammar has a colon or a brace in it, so what has neither is meant as a file."""
    for name in flags.keys() & {"json_schema", "grammar"}:
        if os.path.isfile(flags[name]) or not set(flags[name]) & set(":{"):  # noqa: PTH113 - Path fails on a long text
            from homespun.formats.files import read_text

            flags = flags | {name: read_text(Path(flags[name]), SettingsError)}
    return flags


def _show_lines(lines: Iterable[dict[str, Any]], out: Path | None, json: bool, shown: display.Display) -> None:
    if json:
        _print_json({"out": str(out), "prompts": sum(1 for _ in lines)} if out else {"results": list(lines)})
    elif out:
        shown.on_message(f"{out} has the answers to all {sum(1 for _ in lines):,} prompts.")
    else:
        for line in lines:
            _print_json(line)


def _report(result: Any, json: bool, show: Callable[[Any], None]) -> None:
    if json:
        _print_json(dataclasses.asdict(result))
    else:
        show(result)


def _print_json(result: dict[str, Any]) -> None:
    print(json_module.dumps(result, default=str), flush=True)


def _fail(message: str, status: int = 1) -> NoReturn:
    print(display.harmless(message), file=sys.stderr)
    sys.exit(status)
