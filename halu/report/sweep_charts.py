"""The charts of the sweeps. All of them show validation rows."""

from collections.abc import Hashable, Iterator
from typing import Any

from matplotlib.ticker import PercentFormatter

from halu.report.chart import INK, SIDE_COLOURS, Chart, short, slug
from halu.report.findings import Findings, Row, detector_title, same_detector
from halu.report.importance import BEST_SHARE, importance

SETTING_PAIRS = (("layer", "mu"), ("tau_t", "tau_h"))
WINNERS_SETTING_PAIR = ("layer", "tap")
SYMBOLS = {"mu": "μ", "tau_t": "τ_T", "tau_h": "τ_H"}
MOST_IMPORTANCE_CHARTS = 3


def sweep_charts(findings: Findings) -> Iterator[Chart]:
    """Yield the charts of AUROC by pairs of settings, and then those of the settings' importance."""
    sweeps = sorted(findings.sweeps, key=lambda sweep: -len(sweep["trials"]))
    for sweep in sweeps:
        won = any(same_detector(sweep, winner) for winner in findings.winners)
        for x, y in SETTING_PAIRS + (WINNERS_SETTING_PAIR,) * won:
            if len(best := _best_by_pair(sweep, x, y)) > 1:
                yield _pair_chart(sweep, x, y, best)
    weighed = [(sweep, shares) for sweep in sweeps if len(shares := importance(sweep["trials"])) > 1]
    for sweep, shares in weighed[:MOST_IMPORTANCE_CHARTS]:
        yield _importance_chart(sweep, shares)


def _best_by_pair(sweep: Row, x: str, y: str) -> dict[tuple[Any, Any], float]:
    """Return the best validation AUROC for each pair of values that the settings `x` and `y` were tried at."""
    # A user's own detector may give these names to lists, which have no place on an axis.
    trials = [
        t
        for t in sweep["trials"]
        if t["auroc"] is not None and all(isinstance(t["settings"].get(name, []), Hashable) for name in (x, y))
    ]
    return {(t["settings"][x], t["settings"][y]): t["auroc"] for t in sorted(trials, key=lambda t: t["auroc"])}


def _pair_chart(sweep: Row, x: str, y: str, best: dict[tuple[Any, Any], float]) -> Chart:
    """Draw a point for each pair of values in `best`, coloured by its AUROC."""
    # Points and not contours: a few dozen trials say nothing of what lies between them.
    across, up = SYMBOLS.get(x, x), SYMBOLS.get(y, y)
    chart = Chart(
        slug(f"{detector_title(sweep)} {x} {y}"),
        f"{detector_title(sweep)}: {across} × {up}",
        "Each point is the best validation AUROC at that pair, whatever the other settings. The ring marks the top.",
        across,
        up,
    )
    places = [
        _axis_positions(axis, values)
        for axis, values in zip((chart.axes.xaxis, chart.axes.yaxis), zip(*best, strict=True), strict=True)
    ]
    points = chart.axes.scatter(
        places[0], places[1], 90, list(best.values()), cmap="YlGnBu", edgecolors="#9aa5b1", lw=0.5
    )
    top = list(best).index(max(best, key=best.__getitem__))
    chart.axes.scatter(places[0][top], places[1][top], 230, facecolors="none", edgecolors=INK, linewidths=1)
    chart.axes.margins(0.1)
    chart.figure.colorbar(points, label="Validation AUROC", aspect=30).outline.set_visible(False)
    return chart


def _axis_positions(axis: Any, values: tuple[Any, ...]) -> list[Any]:
    """Return each value's position on the axis.

    Values drawn from a range lie at their own size. Choices are spaced evenly, and become the axis's tick labels.
    """
    levels = sorted(set(values), key=lambda v: (0, v) if isinstance(v, int | float) else (1, str(v)))
    if all(isinstance(value, float) for value in values) and any(v != round(v, 2) for v in values):
        return list(values)
    every = 1 + len(levels) // 12
    names = ["none" if level is None else short(level) for level in levels]
    axis.set_ticks(range(0, len(levels), every), names[::every])
    return [levels.index(value) for value in values]


def _importance_chart(sweep: Row, shares: dict[str, float]) -> Chart:
    """Draw a bar for each setting's share of the importance."""
    chart = Chart(
        slug(f"{detector_title(sweep)} importance"),
        f"{detector_title(sweep)}: importance of each setting",
        f"A setting is important if it sets the best {BEST_SHARE:.0%} of the {len(sweep['trials'])} trials apart. "
        "The shares add up to 100% even where the trials differ only by luck.",
        "Share of the importance (PED-ANOVA)",
        lines=len(shares),
    )
    bars = chart.axes.barh(range(len(shares)), list(shares.values()), 0.55, color=SIDE_COLOURS[sweep["when"]])
    chart.axes.bar_label(bars, [f"{share:.0%}" for share in shares.values()], padding=3, fontsize=8)
    chart.axes.set_xlim(0, 1.12)
    chart.axes.xaxis.set_major_formatter(PercentFormatter(1))
    chart.name_rows([short(SYMBOLS.get(name, name)) for name in shares])
    return chart
