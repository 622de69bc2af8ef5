"""The `Chart` class, and the style that all of the report's charts share."""

import io
import re
from contextlib import AbstractContextManager
from typing import Any

from matplotlib import style
from matplotlib.figure import Figure

from halu.report.findings import Row

INK, GREY, LINE = "#1f2933", "#7b8794", "#e4e7eb"
BLUE, TEAL, RUST = "#3567b5", "#12867a", "#c8553d"
COLOURS = (BLUE, RUST, TEAL, "#d69a1e", "#8560a8", "#52606d")
MARKERS = "os^Dv<"
SIDE_COLOURS = {"before": BLUE, "after": TEAL}
STYLE: dict[str, Any] = {
    # A name may hold dollar signs.
    "text.parse_math": False,
    "font.size": 9,
    "font.sans-serif": ["Helvetica Neue", "Arial", "Liberation Sans", "DejaVu Sans"],
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.labelcolor", "ytick.labelcolor"), INK),
    **dict.fromkeys(("axes.edgecolor", "xtick.color", "ytick.color"), "#b8c0c9"),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": LINE,
    "grid.linewidth": 0.6,
    "lines.linewidth": 1.6,
    "lines.markersize": 4,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "svg.fonttype": "none",
    "svg.hashsalt": "halu",
    # Publishers refuse the default, Type 3 fonts.
    "pdf.fonttype": 42,
}


def styled() -> AbstractContextManager[None]:
    """Return the context to draw and save charts in, so that the user's own matplotlib settings change nothing."""
    return style.context(["default", STYLE])


class Chart:
    """A chart is a matplotlib figure with a file name, a title and a caption.

    The title and caption stay outside the picture, where a paper wants them too.
    """

    def __init__(self, name: str, title: str, caption: str, x: str, y: str = "", lines: int = 0) -> None:
        """Start an empty chart with the axis labels `x` and `y`, and with room for `lines` named rows."""
        self.name, self.title, self.caption = name, title, caption
        self.figure = Figure((3.8, max(3.2, 1 + 0.3 * lines)), layout="constrained")
        self.axes = self.figure.add_subplot(xlabel=x, ylabel=y)

    def guide(self, x: Any, y: Any) -> None:
        """Draw a dotted reference line, such as that of chance."""
        self.axes.plot(x, y, ":", color=GREY, linewidth=1, zorder=1)

    def name_rows(self, names: list[str]) -> None:
        """Label the y axis with one name for each row, from the top down."""
        self.axes.set_yticks(range(len(names)), names)
        self.axes.set_ylim(len(names) - 0.4, -0.6)
        self.axes.grid(False, axis="y")
        self.axes.tick_params(axis="y", length=0)

    def legend(self, columns: int = 2) -> None:
        """Put the legend above the axes."""
        self.figure.legend(loc="outside upper center", ncols=columns, columnspacing=1.2, handlelength=1.6)

    def save(self, format: str) -> bytes:
        """Return the chart as `svg` or `pdf`. The file holds no date, so the same chart gives the same bytes."""
        file = io.BytesIO()
        undated = {"Date" if format == "svg" else "CreationDate": None}
        self.figure.savefig(file, format=format, metadata=undated)
        return file.getvalue()


def short(name: Any, most: int = 24) -> str:
    """Shorten a name to fit a chart, and drop the control characters that would break an SVG file."""
    text = "".join(character if character.isprintable() else " " for character in str(name))
    return text if len(text) <= most else f"{text[: most // 2]}…{text[1 - most // 2 :]}"


def slug(name: str) -> str:
    """Reduce a name to characters that are safe in a file name."""
    return re.sub(r"[^A-Za-z0-9_]+", "-", name)[:80].strip("-")


def error_bars(rows: list[Row], metric: str) -> list[list[float]]:
    """Return how far each row's interval lies below and above its figure, as matplotlib's `errorbar` takes it.

    A percentile interval need not contain its figure, so a length is never less than 0.
    """
    return [
        [max(row[metric] - row[f"{metric}_low"], 0) for row in rows],
        [max(row[f"{metric}_high"] - row[metric], 0) for row in rows],
    ]
