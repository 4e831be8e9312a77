"""Scatter plots side by side."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from matplotlib import rc_context
from matplotlib.figure import Figure

from raynas.report.picture import LOG_RATIO, PLAIN_TEXT, STYLES


class Panel(NamedTuple):
    title: str
    x_label: str
    y_label: str
    x: Any
    y: Any


@rc_context(PLAIN_TEXT)
def draw(panels: Sequence[Panel]) -> Figure:
    columns = min(len(panels), 3)
    rows = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(4.2 * columns, 3.8 * rows), layout="constrained")
    for place, panel in enumerate(panels, 1):
        axes, is_crowded = figure.add_subplot(rows, columns, place), len(panel.x) > 500
        size = {"s": 4, "alpha": 0.25, "rasterized": True} if is_crowded else {"s": 20}
        axes.scatter(panel.x, panel.y, color=STYLES["front"]["color"], linewidths=0, **size)
        axes.set(xlabel=panel.x_label, ylabel=panel.y_label)
        axes.set_title(panel.title, fontsize="medium")
        axes.ticklabel_format(scilimits=(-3, 4))
        for scale, values in ((axes.set_xscale, panel.x), (axes.set_yscale, panel.y)):
            if 0 < LOG_RATIO * min(values) < max(values):
                scale("log")
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    return figure
