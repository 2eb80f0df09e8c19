"""report.html: one page, with no scripts and no outside requests."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np

from homespun.callbacks import Step
from homespun.formats.files import write_bytes
from homespun.formats.record import Record

WIDTH, HEIGHT = 600, 160  # of a plot's inside
MOST_POINTS = 300  # more steps are averaged in groups

Series = Sequence[tuple[float, float]]


class Plot(NamedTuple):
    title: str
    lines: dict[str, list[tuple[float, float]]]  # by name, in the plot's own coordinates
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def write_report(folder: Path, record: Record, history: Sequence[Step]) -> None:
    result: dict[str, Any] = record.result or {}
    held_out = [(0, result["eval_loss_before"])] if result["eval_loss_before"] is not None else []
    held_out += [(step.step, step.eval_loss) for step in history if step.eval_loss is not None]
    plots = [
        _plot("Loss", training=[(step.step, step.loss) for step in history], held_out=held_out),
        _plot("Learning rate", training=[(step.step, step.learning_rate) for step in history]),
        _plot("Gradient norm, before clipping", training=[(step.step, step.gradient_norm) for step in history]),
    ] if history else []  # fmt: skip
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("homespun.training", "."), autoescape=True, trim_blocks=True
    )
    page = environment.get_template("report.html.jinja").render(
        name=folder.resolve().name, record=record, result=result, plots=plots, width=WIDTH, height=HEIGHT
    )
    write_bytes(folder / "report.html", page.encode(errors="replace"))


def _plot(title: str, **series: Series) -> Plot:
    thinned = {
        name: np.array(
            [group.mean(axis=0) for group in np.array_split(np.array(points), min(len(points), MOST_POINTS))]
        )
        for name, points in series.items()
        if points
    }
    points = np.concatenate(list(thinned.values()))
    xs, ys = _ticks(0, points[:, 0].max(), least=1), _ticks(points[:, 1].min(), points[:, 1].max())

    def place(x: float, y: float) -> tuple[float, float]:
        return round(WIDTH * x / xs[-1], 1), round(HEIGHT * (ys[-1] - y) / (ys[-1] - ys[0]), 1)

    return Plot(
        title,
        {name: [place(*point) for point in line.tolist()] for name, line in thinned.items()},
        [(place(x, 0)[0], f"{x:,.0f}") for x in xs],
        [(place(0, y)[1], f"{y:.4g}") for y in ys],
    )


def _ticks(low: float, high: float, least: float = 0) -> list[float]:
    """Round numbers that enclose the range."""
    rough = max((high - low or abs(high) or 1) / 5, least)
    power = 10 ** math.floor(math.log10(rough))
    gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    first = math.floor(low / gap)
    return [gap * index for index in range(first, max(math.ceil(high / gap), first + 1) + 1)]
