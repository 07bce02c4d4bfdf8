"""Charts of cells: final scores, and curves over training."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from t5x_like.study.report import plotting, words
from t5x_like.study.report.measures import BITS, Measure
from t5x_like.study.report.results import Cell
from t5x_like.study.report.standings import ranked

_X_AXES: dict[str, tuple[str, Callable[[float], str]]] = {
    "tokens": ("Training tokens", words.short),
    "flops": ("Training FLOPs", words.scientific),
}


def palette(cells: Sequence[Cell]) -> dict[Cell, str]:
    """More lines than there are colours cannot be told apart, so only the best cells get one."""
    best = (ranked(cells, BITS) if cells[0].finished else cells)[: len(plotting.COLOURS)]
    return dict(zip((cell for cell in cells if cell in best), plotting.COLOURS, strict=False))


def score_chart(cells: Sequence[Cell], measure: Measure, chance: float | None = None) -> Figure:
    """Each cell's seeds, mean and interval. The order is the same for every measure."""
    colours, order = palette(cells), ranked(cells, BITS)
    labels = [plotting.wrap(cell.title, 30) for cell in order]
    row_height = 0.14 * max(label.count("\n") + 2 for label in labels)
    figure = Figure(figsize=(4.8, 0.7 + row_height * len(cells)), layout="constrained")
    axes = figure.subplots()
    for row, cell in enumerate(order):
        mean, margin = cell.estimate(measure)
        colour = colours.get(cell, plotting.GREY)
        seeds = [run.scores[measure].value for run in cell.finished]
        if margin is not None:
            axes.plot([mean - margin, mean + margin], [row, row], color=colour, linewidth=5, alpha=0.3)
        axes.plot(seeds, [row] * len(seeds), "|", color=colour, markersize=9)
        axes.plot(mean, row, "o", color=colour, markersize=5.5, markeredgecolor="white", markeredgewidth=0.6)
    if chance is not None:
        axes.axvline(chance, color=plotting.INK, linewidth=0.8, linestyle=":")
        axes.xaxis.set_major_formatter(lambda value, _: f"{100 * value:.3g}%")
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.set_yticks(range(len(order)), labels, fontsize=8)
    axes.set(xlabel=measure.title, ylim=(len(order) - 0.5, -0.5))
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="x")
    return figure


def curve(cell: Cell, x: str, fields: Sequence[str]) -> np.ndarray:
    """Rows of x, mean, lowest and highest over seeds, of the first of `fields` that each logged step has."""
    points = defaultdict(list)
    for run in cell.finished or cell.runs:
        for logged in run.metrics:
            value = next((logged[field] for field in fields if field in logged), None)
            if value is not None and math.isfinite(value):
                points[logged["step"]].append((logged[x], value))
    steps = [np.array(points[step], float).T for step in sorted(points)]
    return np.array([(xs.mean(), ys.mean(), ys.min(), ys.max()) for xs, ys in steps]).reshape(-1, 4)


def curve_chart(cells: Sequence[Cell], x: str, fields: Sequence[str], title: str) -> Figure:
    colours = palette(cells)
    labels = [plotting.wrap(cell.title, 36) for cell in colours]
    handles = [Line2D([], [], color=colour, linewidth=2) for colour in colours.values()]
    if others := len(cells) - len(colours):
        labels.append(words.count(others, "other cell"))
        handles.append(Line2D([], [], color=plotting.GREY))
    legend_height = 0.16 * math.ceil(len(labels) / 2) * max(label.count("\n") + 1 for label in labels)

    figure = Figure(figsize=(4.8, 3 + legend_height), layout="constrained")
    axes = figure.subplots()
    for cell in cells:
        xs, mean, low, high = curve(cell, x, fields).T
        marker = "o" if len(xs) <= 12 else ""
        if cell in colours:
            axes.fill_between(xs, low, high, color=colours[cell], alpha=0.18, linewidth=0)
            axes.plot(xs, mean, color=colours[cell], linewidth=1.5, marker=marker, markersize=3)
        else:
            axes.plot(xs, mean, color=plotting.GREY, linewidth=0.7, marker=marker, markersize=1.5, zorder=0.9)
    x_title, show = _X_AXES[x]
    axes.set(xlabel=x_title, ylabel=title, xlim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
    axes.xaxis.set_major_formatter(lambda value, _: show(value))
    axes.grid()
    figure.legend(handles, labels, loc="outside lower center", ncols=2, handlelength=1.2, columnspacing=1, fontsize=7.5)
    return figure
