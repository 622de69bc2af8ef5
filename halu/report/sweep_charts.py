"""The charts of the sweeps. All of them show validation rows."""

from collections.abc import Hashable, Iterator
from typing import Any

from matplotlib.ticker import PercentFormatter

from halu.evaluation.trial_states import capped_at, is_pruned
from halu.report.chart import GREY, INK, SIDE_COLOURS, Chart, short, slug
from halu.report.findings import Findings, Row, detector_title, same_detector
from halu.report.importance import BEST_SHARE, importance

SETTING_PAIRS = (("layer", "mu"), ("tau_t", "tau_h"))
WINNERS_SETTING_PAIR = ("layer", "tap")
SYMBOLS = {"mu": "μ", "tau_t": "τ_T", "tau_h": "τ_H"}
MOST_IMPORTANCE_CHARTS = 3

Pair = tuple[Any, Any]


def sweep_charts(findings: Findings) -> Iterator[Chart]:
    """Yield the charts of AUROC by pairs of settings, and then those of the settings' importance."""
    sweeps = sorted(findings.sweeps, key=lambda sweep: -len(sweep["trials"]))
    for sweep in sweeps:
        won = any(same_detector(sweep, winner) for winner in findings.winners)
        for x, y in SETTING_PAIRS + (WINNERS_SETTING_PAIR,) * won:
            best, pruned = _best_by_pair(sweep, x, y)
            if best and len(best) + len(pruned) > 1:
                yield _pair_chart(sweep, x, y, best, pruned)
    weighed = [(sweep, shares) for sweep in sweeps if len(shares := importance(sweep["trials"])) > 1]
    for sweep, shares in weighed[:MOST_IMPORTANCE_CHARTS]:
        yield _importance_chart(sweep, shares)


def _best_by_pair(sweep: Row, x: str, y: str) -> tuple[dict[Pair, float], list[Pair]]:
    """Return the best validation AUROC at each pair of values of `x` and `y`, and the pairs with only pruned trials."""
    # A user's own detector may give these names to lists, which have no place on an axis.
    trials = [t for t in sweep["trials"] if all(isinstance(t["settings"].get(name, []), Hashable) for name in (x, y))]
    finished = sorted((t for t in trials if t["auroc"] is not None and not is_pruned(t)), key=lambda t: t["auroc"])
    best = {(t["settings"][x], t["settings"][y]): t["auroc"] for t in finished}
    pruned = dict.fromkeys((t["settings"][x], t["settings"][y]) for t in trials if is_pruned(t))
    return best, [pair for pair in pruned if pair not in best]


def _pair_chart(sweep: Row, x: str, y: str, best: dict[Pair, float], pruned: list[Pair]) -> Chart:
    """Draw a point for each pair of values in `best`, coloured by its AUROC, and a cross for each in `pruned`."""
    # Points and not contours: a few dozen trials say nothing of what lies between them.
    across, up = SYMBOLS.get(x, x), SYMBOLS.get(y, y)
    chart = Chart(
        slug(f"{detector_title(sweep)} {x} {y}"),
        f"{detector_title(sweep)}: {across} × {up}",
        "Each point is the best validation AUROC at that pair, whatever the other settings. The ring marks the top."
        + " A cross marks a pair whose trials were pruned." * bool(pruned)
        + _cap_remark(sweep),
        across,
        up,
    )
    places = [
        _axis_positions(axis, values)
        for axis, values in zip((chart.axes.xaxis, chart.axes.yaxis), zip(*best, *pruned, strict=True), strict=True)
    ]
    (xs, ys), count = places, len(best)
    points = chart.axes.scatter(
        xs[:count], ys[:count], 90, list(best.values()), cmap="YlGnBu", edgecolors="#9aa5b1", lw=0.5
    )
    chart.axes.scatter(xs[count:], ys[count:], 30, color=GREY, marker="x", linewidths=1)
    top = list(best).index(max(best, key=best.__getitem__))
    chart.axes.scatter(xs[top], ys[top], 230, facecolors="none", edgecolors=INK, linewidths=1)
    chart.axes.margins(0.1)
    chart.figure.colorbar(points, label="Validation AUROC", aspect=30).outline.set_visible(False)
    return chart


def _cap_remark(sweep: Row) -> str:
    """Return a sentence for a caption if `max_steps` ended any of the sweep's trials, and else nothing."""
    steps = capped_at(sweep["trials"])
    return f" Trials were capped at {steps} steps, and longer ones may rank differently." if steps else ""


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
        "The shares add up to 100% even where the trials differ only by luck."
        + " Pruned trials count as the worst." * any(map(is_pruned, sweep["trials"]))
        + _cap_remark(sweep),
        "Share of the importance (PED-ANOVA)",
        lines=len(shares),
    )
    bars = chart.axes.barh(range(len(shares)), list(shares.values()), 0.55, color=SIDE_COLOURS[sweep["when"]])
    chart.axes.bar_label(bars, [f"{share:.0%}" for share in shares.values()], padding=3, fontsize=8)
    chart.axes.set_xlim(0, 1.12)
    chart.axes.xaxis.set_major_formatter(PercentFormatter(1))
    chart.name_rows([short(SYMBOLS.get(name, name)) for name in shares])
    return chart
