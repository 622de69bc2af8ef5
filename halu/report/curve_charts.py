"""The ROC, reliability and risk-coverage curves of the winners, on the test rows."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.ticker import PercentFormatter

from halu.detectors.registry import ALWAYS_BESIDE
from halu.evaluation.metrics import Bootstrap, interval, roc_points
from halu.report.chart import GREY, SIDE_COLOURS, Chart, error_bars, short
from halu.report.findings import Findings, detector_title

ROWS_PER_BIN, MOST_BINS = 40, 10
# Below this, one row more or less swings the curve across the figure.
LEAST_PASSED = 10


def curve_charts(findings: Findings) -> Iterator[Chart]:
    """Yield the three charts, each with the winners and, except for reliability, one trivial baseline."""
    rows = [row for row in findings.results if row["auroc"] is not None and row["detector"] != "constant"]
    trivial = [row for row in rows if row["detector"] in ALWAYS_BESIDE and not row["winner"]]
    if not (shown := [row for row in rows if row["winner"]] + trivial[:1]):
        return
    roc = Chart(
        "roc",
        "ROC",
        "The curve shows what each threshold catches, and the false alarms that it raises. The dotted line is chance.",
        "Faithful outputs flagged",
        "Hallucinations caught",
    )
    calibration = Chart(
        "reliability",
        "Reliability",
        "Test rows are in bins of equal size, with 95% intervals. Well-calibrated risks lie on the diagonal.",
        "Predicted risk",
        "Share hallucinated",
    )
    coverage = Chart(
        "risk-coverage",
        "Risk and coverage",
        "Withhold the riskiest outputs, and this much of the rest is hallucinated. The dotted line withholds none.",
        "Outputs let through",
        "Share of them hallucinated",
    )
    for row in shown:
        scores = findings.scores(row)
        labels_N, scores_N, risks_N = (scores[name].to_numpy() for name in ("label", "score", "risk"))
        style: dict[str, Any] = {"color": SIDE_COLOURS[row["when"]] if row["winner"] else GREY}
        style |= {"label": short(detector_title(row)), "linewidth": 1.6 if row["winner"] else 1}
        roc.axes.plot(*roc_points(labels_N, scores_N), **style)
        coverage.axes.plot(*risk_coverage(labels_N, scores_N), **style)
        if row["winner"]:
            bins = reliability(labels_N, risks_N, scores["group"].to_pylist())
            x, y = ([each[key] for each in bins] for key in ("risk", "share"))
            calibration.axes.errorbar(x, y, error_bars(bins, "share"), marker="o", elinewidth=0.7, **style)
    roc.guide([0, 1], [0, 1])
    calibration.guide([0, 1], [0, 1])
    coverage.guide([0, 1], [labels_N.mean()] * 2)
    for chart in (roc, calibration, coverage):
        if chart.axes.get_legend_handles_labels()[0]:
            chart.axes.xaxis.set_major_formatter(PercentFormatter(1))
            chart.axes.yaxis.set_major_formatter(lambda share, _: f"{100 * share:.3g}%")
            chart.legend()
            yield chart


def risk_coverage(labels_N: np.ndarray, scores_N: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each threshold, the share of the rows that pass and the share of those that are hallucinated."""
    # With the scores negated, the ROC curve's rates are the shares of each class that pass.
    good_rate_T, bad_rate_T = roc_points(labels_N, -scores_N)
    bad_T, good_T = np.rint(bad_rate_T * np.sum(labels_N == 1)), np.rint(good_rate_T * np.sum(labels_N == 0))
    passed_T = bad_T + good_T
    enough_T = passed_T >= min(LEAST_PASSED, len(labels_N))
    return passed_T[enough_T] / len(labels_N), bad_T[enough_T] / passed_T[enough_T]


def reliability(labels_N: np.ndarray, risks_N: np.ndarray, groups: list[str]) -> list[dict[str, float]]:
    """Bin the rows by risk, and return each bin's mean `risk` and its `share` of hallucinations with an interval.

    Rows of equal risk stay in one bin.
    """
    count = int(np.clip(len(labels_N) // ROWS_PER_BIN, 2, MOST_BINS))
    bin_N = np.digitize(risks_N, np.quantile(risks_N, np.arange(1, count) / count))
    bins = []
    for inside_N in (bin_N == each for each in np.unique(bin_N)):
        share = Bootstrap(np.array(groups)[inside_N].tolist()).mean(labels_N[inside_N])
        bins.append({"risk": float(risks_N[inside_N].mean())} | interval("share", share))
    return bins
