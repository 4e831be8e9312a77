"""Plots as files, for a paper or a slide: a run's front, and scatter plots side by side."""

import math
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from raynas.goal import Goal
from raynas.report.view import View
from raynas.system.files import replacing
from raynas.trial_result import Event

STYLES: dict[str, dict[str, Any]] = {
    "ok": {"label": "dominated", "color": "#9aa5b4", "s": 12, "alpha": 0.6, "linewidths": 0},
    "pruned": {"label": "pruned", "color": "#c2a05a", "s": 12, "marker": "v", "linewidths": 0},
    "infeasible": {"label": "infeasible", "color": "#d98880", "s": 14, "marker": "x"},
    "stale": {"label": "stale", "edgecolors": "#b39ddb", "facecolors": "none", "s": 12},
    "outside": {"label": "outside the space", "color": "#5fa8b0", "s": 10, "marker": "+"},
    "unfinished": {"label": "unfinished", "edgecolors": "#8b5cf6", "facecolors": "none", "s": 12},
    "true": {"label": "true front", "edgecolors": "#0f9d76", "facecolors": "none", "s": 60},
    "front": {"label": "front", "color": "#2563eb", "s": 24},
    "finalist": {"label": "finalists", "color": "#ea7a17", "s": 90, "marker": "*"},
}
LOG_RATIO = 30  # An axis is logarithmic if its values span more.
PLAIN_TEXT: Any = {"text.parse_math": False}  # A metric's name may hold dollar signs.


class Panel(NamedTuple):
    title: str
    x_label: str
    y_label: str
    x: Any
    y: Any


def save(figure: Figure, path: Path) -> None:
    with replacing(path) as draft, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(draft, dpi=200)


@rc_context(PLAIN_TEXT)
def draw(shown: View) -> Figure:
    """The first objective against the second or, if it is alone, against the evaluation."""
    goal = Goal(**shown["goal"])
    y, x, third, *_ = [*goal.objectives, None, None]
    figure = Figure(figsize=(6.4, 4.2), layout="constrained")
    axes = figure.subplots()
    points = [*shown["points"], *shown["true_front"], *shown["finalists"]]
    points = [p for p in points if _value(p, x) is not None and _value(p, y) is not None]
    for kind, style in STYLES.items():
        if not (own := [point for point in points if point["kind"] == kind]):
            continue
        xs, ys = [_value(p, x) for p in own], [_value(p, y) for p in own]
        if kind == "front" and third:
            colours = [_value(point, third) for point in own]
            dots = axes.scatter(xs, ys, c=colours, s=28, cmap="plasma", label="front")
            figure.colorbar(dots, label=third)
            continue
        dots = axes.scatter(xs, ys, **style)
        if not x:
            dots.set_label({"ok": "others", "front": "best"}.get(kind, kind))
        if kind == "front" and x:
            axes.step(xs, ys, where="pre", color=style["color"], linewidth=1)
    if not x and shown["true_front"]:
        best = _value(shown["true_front"][0], y)
        axes.axhline(best, color=STYLES["true"]["edgecolors"], linewidth=1, label="true best")
    _frame(axes, goal, x, y, points)
    return figure


@rc_context(PLAIN_TEXT)
def of_runs(comparison: Event) -> Figure:
    """Each run's front or, with one objective, its best score so far."""
    y, *others = comparison["objectives"]
    x = others[0] if others else None
    figure = Figure(figsize=(6.4, 4.2), layout="constrained")
    axes, every = figure.subplots(), Panel("", x or "evaluations", y, [], [])
    runs = [run for run in comparison["runs"] if run["progress"]]
    for run in runs:
        if x:
            ys, xs, *_ = zip(*run["front"], strict=True)
            axes.step(xs, ys, "o" if len(others) > 1 else "o-", where="pre", markersize=4)
            every.x.extend(xs)
        else:
            ys = run["progress"]["values"]
            axes.step(run["progress"]["evaluations"], ys, where="post")
        every.y.extend(ys)
    _style(axes, every)
    axes.legend(axes.lines, [run["name"] for run in runs], frameon=False, fontsize="small")
    return figure


def _frame(axes: Axes, goal: Goal, x: str | None, y: str | None, points: list[Event]) -> None:
    xs, ys = ([_value(point, name) for point in points if name] for name in (x, y))
    _style(axes, Panel("", x or "evaluation", y or "evaluation", xs, ys))
    for name, line in ((x, axes.axvline), (y, axes.axhline)):
        for limits in (goal.at_most, goal.at_least):
            if name and name in limits:
                line(limits[name], color="#c0392b", linestyle="--", linewidth=1, label="limit")
    axes.set_axisbelow(True)
    axes.legend(frameon=False, loc="lower left", bbox_to_anchor=(0, 1), ncols=4, fontsize="small")


def _value(point: Event, name: str | None) -> Any:
    return point["metrics"].get(name) if name else point.get("number")


@rc_context(PLAIN_TEXT)
def scatter(panels: Sequence[Panel]) -> Figure:
    columns = min(len(panels), 3)
    rows = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(4.2 * columns, 3.8 * rows), layout="constrained")
    for place, panel in enumerate(panels, 1):
        axes, is_crowded = figure.add_subplot(rows, columns, place), len(panel.x) > 500
        size = {"s": 4, "alpha": 0.25, "rasterized": True} if is_crowded else {"s": 20}
        axes.scatter(panel.x, panel.y, color=STYLES["front"]["color"], linewidths=0, **size)
        axes.ticklabel_format(scilimits=(-3, 4))
        _style(axes, panel)
    return figure


def _style(axes: Axes, panel: Panel) -> None:
    axes.set(xlabel=panel.x_label, ylabel=panel.y_label)
    axes.set_title(panel.title, fontsize="medium")
    for scale, values in ((axes.set_xscale, panel.x), (axes.set_yscale, panel.y)):
        if len(values) and 0 < LOG_RATIO * min(values) < max(values):
            scale("log")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
