"""Speed against fidelity, in one panel per model."""

import math
import textwrap
from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from benchmarks.results import QTOOL, Comparison
from benchmarks.tables import conditions

COLUMNS = 4
FLOOR_DB = 20
SHADE = "#efefef"
# Okabe and Ito's colours, with a shape each, for colour-blind readers.
STYLES = {
    QTOOL: {"marker": "*", "color": "#d55e00", "markersize": 17, "zorder": 3},
    "ort-default": {"marker": "s", "color": "#555555", "markersize": 7, "zorder": 4},
    "ort-tuned": {"marker": "o", "color": "#0072b2", "markersize": 8, "zorder": 4},
    "ort-dynamic": {"marker": "^", "color": "#009e73", "markersize": 8, "zorder": 4},
    "nncf": {"marker": "D", "color": "#cc79a7", "markersize": 7, "zorder": 4},
}
POINT = {"linestyle": "", "markeredgecolor": "white", "markeredgewidth": 0.6}


def draw(comparisons: Sequence[Comparison], path: Path) -> None:
    """Shows the runs with the fewest threads."""
    threads = min(comparison.threads for comparison in comparisons)
    shown = [comparison for comparison in comparisons if comparison.threads == threads]
    columns = min(COLUMNS, len(shown))
    rows = math.ceil(len(shown) / columns)
    figure = Figure(figsize=(11, 2.6 * rows + 1), layout="constrained")
    for number, comparison in enumerate(shown):
        axes = figure.add_subplot(rows, columns, number + 1)
        _panel(axes, comparison)
        if number % columns == 0:
            axes.set_ylabel("SQNR of the worst output, dB")
        if number + columns >= len(shown):
            axes.set_xlabel("speed-up over float")

    tools = {row.tool for comparison in shown for row in comparison.rows}
    keys = [Line2D([], [], label=tool, **POINT, **style) for tool, style in STYLES.items() if tool in tools]
    shade = Patch(color=SHADE, label=f"slower than float, or under {FLOOR_DB} dB")
    figure.legend(handles=[*keys, shade], loc="outside upper center", ncols=len(keys) + 1, frameon=False)
    captions = dict.fromkeys(textwrap.fill(conditions(comparison), 170) for comparison in shown)
    figure.supxlabel("\n".join(captions), fontsize=8, color="#555555")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)


def _panel(axes: Axes, comparison: Comparison) -> None:
    points = {
        row.tool: (row.score.speedup, row.score.sqnr_db)
        for row in comparison.rows
        if row.score and row.score.sqnr_db is not None
    }
    speeds, sqnrs = zip((1.5, FLOOR_DB + 10), (1, 0), *points.values(), strict=True)
    right, bottom, top = 1.15 * max(speeds), min(sqnrs) - 4, 1.15 * max(sqnrs)
    axes.set(xlim=(0, right), ylim=(bottom, top), facecolor=SHADE)
    axes.fill_between([1, right], FLOOR_DB, top, facecolor="white", edgecolor="#bbbbbb", linewidth=0.8)
    for tool, point in points.items():
        axes.plot(*point, **POINT, **STYLES[tool])
    if failed := [row.tool for row in comparison.rows if row.tool not in points]:
        axes.text(0.03, 0.97, "\n".join(["failed:", *failed]), transform=axes.transAxes, va="top", fontsize=8)
    axes.set_title(comparison.model, fontweight="bold", fontsize=11)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.locator_params(nbins=5, steps=[1, 2, 5, 10])
    axes.spines[["top", "right"]].set_visible(False)
