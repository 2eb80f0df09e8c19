"""What the commands show. Progress and messages go to standard error, and results to standard output."""

import re
import sys
import time
from types import TracebackType
from typing import TYPE_CHECKING, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn
from rich.table import Table
from rich.text import Text

from homespun.callbacks import Callbacks, Step

if TYPE_CHECKING:
    from homespun import Evaluation, Generation, Plan, Preview, Training

LINE_SECONDS = 15  # between lines of progress, where there is no terminal to draw a bar on
SHOWN_CHARACTERS = 700  # of a long span in `homespun data`
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def harmless(text: str) -> str:
    """Data and model output must not be able to steer a terminal."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


class Display(Callbacks):
    def __init__(self, quiet: bool) -> None:
        self._quiet, self._console = quiet, console(stderr=True)
        self._drawn = self._console.is_terminal and not quiet
        columns = TextColumn("{task.description}"), BarColumn(24), TextColumn("{task.fields[note]}")
        self._bars = Progress(
            *columns, console=self._console, transient=True, refresh_per_second=2, redirect_stdout=False
        )
        self._tasks: dict[str, TaskID] = {}
        self._last_line = time.monotonic()
        self._first: tuple[float, int] | None = None  # the time and number of the first step seen
        self._loss = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        if self._tasks and self._drawn:
            self._bars.stop()

    def on_message(self, text: str) -> None:
        if not self._quiet:
            self._console.print(harmless(text), soft_wrap=True)

    def on_warning(self, text: str) -> None:
        self._console.print(f"Warning: {harmless(text)}", style="yellow", soft_wrap=True)

    def on_progress(self, stage: str, done: int, total: int | None) -> None:
        self._show(stage, done, total, f"{done / total:.0%}" if total else f"{done:,}")

    def on_step(self, step: Step, total: int) -> None:
        self._loss = step.loss if self._first is None else 0.8 * self._loss + 0.2 * step.loss
        started, first = self._first = self._first or (time.monotonic(), step.step)
        pace = (time.monotonic() - started) / (step.step - first) if step.step > first else step.seconds / step.step
        speed = f"{step.tokens / step.seconds:,.0f} tokens/s"
        left = _duration(pace * (total - step.step))
        self._show(
            "Training",
            step.step,
            total,
            f"{step.step:,}/{total:,}  loss {self._loss:.3f}  {speed}  {left} left",
        )
        if step.eval_loss is not None:
            self.on_message(f"Held-out loss at step {step.step:,}: {step.eval_loss:.4f}")

    def _show(self, stage: str, done: int, total: int | None, note: str) -> None:
        if not self._drawn:
            if time.monotonic() - self._last_line > LINE_SECONDS:
                self._last_line = time.monotonic()
                self.on_message(f"{stage} {note}")
        elif done != total:
            if stage not in self._tasks:
                self._tasks[stage] = self._bars.add_task(stage, total=total, note=note)
                self._bars.start()
            self._bars.update(self._tasks[stage], completed=done, note=note)
        elif stage in self._tasks:
            self._bars.remove_task(self._tasks.pop(stage))
            if not self._tasks:
                self._bars.stop()


def show_text(text: str) -> None:
    print(harmless(text) if sys.stdout.isatty() else text, end="", flush=True)


def show_generation(result: "Generation") -> None:
    numbered = [f"--- {number} ---\n{one.text}\n" for number, one in enumerate(result.outputs, 1)]
    show_text("\n".join(numbered) if len(numbered) > 1 else result.text + "\n")


def show_training(result: "Training", out: object) -> None:
    output = console()
    for sample in result.samples:
        table = Table.grid(padding=(0, 2))
        for name, text in sample:
            table.add_row(
                Text(name.capitalize(), "dim"),
                Text(harmless(text or "").strip(), "bold" if name == "after" else ""),
            )
        output.print("", table, sep="")
    lines = [""]
    if result.eval_loss is not None:
        lines.append(f"Held-out loss: {result.eval_loss_before:.4f} before, {result.eval_loss:.4f} after.")
    lines.append(
        f"{result.steps:,} steps in {_duration(result.seconds)}, at {result.tokens_per_second:,.0f} tokens/s in "
        f"{result.precision}, with {result.peak_memory_mb:,.0f} MB at most"
        + (f", and {result.peak_device_memory_mb:,.0f} MB on the GPU." if result.peak_device_memory_mb else ".")
    )
    output.print("\n".join([*lines, f"Saved in {out}, with a report.html."]), soft_wrap=True)


def show_plan(result: "Plan") -> None:
    from homespun.loading.placement import as_table

    lines = [as_table(result.placement), ""]
    recomputed = f", with {result.recomputed_share:.0%} of the layers recomputed" * bool(result.recomputed_share)
    lines.append(f"{result.steps:,} steps on {result.tokens:,} tokens, in {result.precision}.")
    if result.seconds is not None:
        lines.append(f"Passes of {result.micro_batch:,} tokens{recomputed}.")
        lines.append(
            f"It fits: about {result.peak_memory_mb:,.0f} MB at most, and {_duration(result.seconds)} of steps."
        )
    console().print("\n".join([*lines, *filter(None, [result.advice])]), soft_wrap=True)


def show_evaluation(result: "Evaluation") -> None:
    if result.passkey and result.passkey_by_depth:
        console().print(_heat_map(result.passkey, result.passkey_by_depth))
    if result.loss is None:
        return
    scored = {"Base": result.base, "Tuned": result} if result.base else {"Model": result}
    table = Table("", *scored, box=None, pad_edge=False)
    for name, form in (("loss", ".4f"), ("perplexity", ",.2f"), ("exact_match", ".1%")):
        if getattr(result, name) is not None:
            table.add_row(
                name.replace("_", " ").capitalize(),
                *(format(getattr(one, name), form) for one in scored.values()),
            )
    for length in result.perplexity_by_length or ():
        figures = ((one.perplexity_by_length or {}).get(length) for one in scored.values())
        table.add_row(f"Perplexity at {length:,}", *(f"{figure:,.2f}" if figure else "" for figure in figures))
    console().print(table, f"{result.examples:,} examples, {result.target_tokens:,} target tokens.")


def _heat_map(overall: dict[int, float], by_depth: dict[int, dict[float, float]]) -> Table:
    def cell(share: float) -> Text:
        return Text(f"{share:6.0%} ", f"black on rgb({round(240 - 130 * share)},{round(110 + 110 * share)},120)")

    table = Table("Passkey at depth", *(f"{length:6,} " for length in overall), box=None, padding=0)
    for depth in next(iter(by_depth.values())):
        table.add_row(f"{depth:.0%}", *(cell(row[depth]) for row in by_depth.values()))
    table.add_row("All", *map(cell, overall.values()))
    return table


def show_preview(result: "Preview") -> None:
    output = console()
    for number, spans in enumerate(result.rows, 1):
        text = Text()
        for span in spans:
            half, shown = SHOWN_CHARACTERS // 2, harmless(span.text)
            shown = f"{shown[:half]} […] {shown[-half:]}" if len(shown) > SHOWN_CHARACTERS else shown
            text.append(f"⟦{shown}⟧" if span.target else shown, "green" if span.target else "dim")
        output.print(Text(f"Example {number}", "bold"), text, "", sep="\n", soft_wrap=True)
    output.print(
        f"{result.examples:,} examples, {result.tokens:,} tokens, of which {result.target_tokens:,} are ⟦targets⟧.\n"
        f"Lengths: {', '.join(f'{name} {length:,}' for name, length in result.lengths.items())}.\n"
        f"{result.dropped:,} dropped, {result.truncated:,} truncated.",
        soft_wrap=True,
    )


def _duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}" if minutes >= 60 else f"{minutes}:{seconds:02}"
