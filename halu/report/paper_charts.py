"""The papers' figures: by layer, image against query, model by model, and by the number of labels."""

from collections.abc import Iterator
from typing import Any

from halu.report.chart import BLUE, COLOURS, GREY, MARKERS, SIDE_COLOURS, Chart, error_bars, short
from halu.report.findings import Findings, Row, detector_title, same_detector
from halu.report.results import Table

METRICS = {"auroc": ("binary", "AUROC"), "mse": ("chair_i", "MSE of CHAIR_i")}
MOST_CURVES = 4


def paper_charts(findings: Findings) -> Iterator[Chart]:
    """Yield those of the papers' charts that one model on one data set has the results for."""
    for metric in METRICS:
        if rows := _grid_results(findings, metric):
            yield _by_layer(rows, metric)
    image, query = (
        {row["layer"]: row for row in _grid_results(findings, "auroc") if row["tap"] == tap}
        for tap in ("image", "query")
    )
    if layers := sorted(image.keys() & query.keys()):
        yield _image_against_query([image[k] for k in layers], [query[k] for k in layers])
    rows = [row for rows in findings.by_budget.values() for row in rows if row["auroc"] is not None]
    if len({row["n_train"] for row in rows}) > 1:
        yield _by_labels(findings, rows)


def model_charts(everything: list[Findings]) -> Iterator[Chart]:
    """Yield the charts that compare models and data sets. A run of one model on one data set has none."""
    if len(everything) < 2:
        return
    winners = [{r["when"]: r for r in each.winners if r["auroc"] is not None} for each in everything]
    if any(winners):
        caption = "Each side's winner on the test rows, with its 95% interval."
        yield _by_model(everything, winners, "auroc", "winners-by-model", "The winners, model by model", caption)
    for metric, (_, title) in METRICS.items():
        last = [
            [row for row in _grid_results(each, metric) if row["layer"] in (None, each.collection.n_layers)]
            for each in everything
        ]
        if any(last):
            series = [{row["tap"]: row for row in rows} | _constant_series(rows, metric) for rows in last]
            caption = "HALP's probes on the test rows, with decoder taps at the last layer."
            yield _by_model(everything, series, metric, f"{metric}-by-model", f"{title} by model", caption)


def _grid_results(findings: Findings, metric: str) -> Table:
    """Return the rows of HALP's grid that have this metric. A fit that collapsed has none."""
    return [r for r in findings.grid if r["target"] == METRICS[metric][0] and r.get(metric) is not None]


def _constant_series(rows: Table, metric: str) -> dict[str, Row]:
    """Return the MSE of always predicting the mean, as one more series for `_by_model`. AUROC needs none."""
    if metric != "mse" or not rows:
        return {}
    return {"constant": {f"mse{end}": rows[0][f"constant_mse{end}"] for end in ("", "_low", "_high")}}


def _series_style(index: int) -> dict[str, Any]:
    """Return the colour and marker of a chart's series with this number."""
    return {"color": COLOURS[index % len(COLOURS)], "marker": MARKERS[index % len(MARKERS)]}


def _by_layer(rows: Table, metric: str) -> Chart:
    """Draw a metric against the layer, with a line for each tap."""
    title, guide = METRICS[metric][1], "chance" if metric == "auroc" else "the constant predictor"
    caption = (
        f"HALP's probes on the test rows, with 95% intervals. Dashed taps have no layer; the dotted line is "
        f"{guide}. This grid chooses nothing."
    )
    chart = Chart(f"{metric}-by-layer", f"{title} by layer", caption, "Layer", title)
    layers = sorted({row["layer"] for row in rows} - {None})
    taps = list(dict.fromkeys(row["tap"] for row in rows))
    # Side by side, so that the intervals at one layer do not hide each other.
    step = 0.014 * max(layers[-1] - layers[0], 1) if layers else 1
    for index, tap in enumerate(taps):
        own, style = sorted((r for r in rows if r["tap"] == tap), key=lambda r: r["layer"] or 0), _series_style(index)
        if own[0]["layer"] is None:
            chart.axes.axhline(own[0][metric], ls="--", lw=1.2, color=style["color"], label=tap)
            # Its interval stands to the right of the last layer.
            beyond = max(layers, default=0) + step * (6 + index)
            chart.axes.errorbar(
                beyond, own[0][metric], error_bars(own[:1], metric), color=style["color"], lw=1, alpha=0.35
            )
            continue
        x = [row["layer"] + step * (index - (len(taps) - 1) / 2) for row in own]
        y, error = [row[metric] for row in own], error_bars(own, metric)
        chart.axes.errorbar(x, y, error, fmt="none", color=style["color"], elinewidth=1, alpha=0.35)
        chart.axes.plot(x, y, label=tap, **style)
    chart.axes.axhline(0.5 if metric == "auroc" else rows[0]["constant_mse"], ls=":", lw=1, color=GREY)
    chart.axes.set_xticks(layers[:: 1 + len(layers) // 10])
    chart.legend(3)
    return chart


def _image_against_query(image: Table, query: Table) -> Chart:
    """Draw the query tap's AUROC against the image tap's, with a point for each layer."""
    caption = "Test AUROC, one numbered point per layer. Above the diagonal, the query tap does better."
    chart = Chart("image-against-query", "Image tap against query tap", caption, "Image tap", "Query tap")
    x, y = ([row["auroc"] for row in rows] for rows in (image, query))
    errors = error_bars(query, "auroc"), error_bars(image, "auroc")
    chart.axes.errorbar(x, y, *errors, fmt="o", color=BLUE, ecolor=(BLUE, 0.25), elinewidth=1)
    for row, point in zip(image, zip(x, y, strict=True), strict=True):
        chart.axes.annotate(str(row["layer"]), point, (4, 4), textcoords="offset points", fontsize=8)
    ends = [min(r["auroc_low"] for r in image + query), max(r["auroc_high"] for r in image + query)]
    chart.guide(ends, ends)
    return chart


def _by_labels(findings: Findings, rows: Table) -> Chart:
    """Draw the leading detectors' AUROC against the number of training labels."""
    caption = "Test AUROC with 95% intervals, of the winners and the next best on validation."
    chart = Chart("auroc-by-labels", "AUROC by number of labels", caption, "Labelled training rows", "AUROC")
    leaders = sorted(findings.results, key=lambda row: (not row["winner"], -row["validation_auroc"]))
    for index, leader in enumerate(leaders[:MOST_CURVES]):
        own, style = [row for row in rows if same_detector(row, leader)], _series_style(index)
        x, y, low, high = ([r[key] for r in own] for key in ("n_train", "auroc", "auroc_low", "auroc_high"))
        chart.axes.fill_between(x, low, high, color=style["color"], alpha=0.08, linewidth=0)
        chart.axes.plot(x, y, label=short(detector_title(leader)), **style)
    counts = sorted({row["n_train"] for row in rows})
    chart.axes.set_xscale("log")
    chart.axes.set_xticks(counts, [f"{count:,}" for count in counts])
    chart.axes.minorticks_off()
    chart.legend()
    return chart


def _by_model(
    everything: list[Findings], series: list[dict[str, Row]], metric: str, name: str, title: str, caption: str
) -> Chart:
    """Draw a row of points for each model and data set. `series` holds the results of each by their legend names."""
    names = list(dict.fromkeys(key for rows in series for key in rows))
    chart = Chart(name, title, caption, METRICS[metric][1], lines=len(everything) * (1 + len(names) // 2))
    for index, key in enumerate(names):
        own = {at + 0.13 * (index - (len(names) - 1) / 2): r[key] for at, r in enumerate(series) if key in r}
        style: dict[str, Any] = _series_style(index) | ({"color": SIDE_COLOURS[key]} if key in SIDE_COLOURS else {})
        rows = list(own.values())
        x = [row[metric] for row in rows]
        chart.axes.errorbar(x, list(own), xerr=error_bars(rows, metric), ls="", elinewidth=1, label=key, **style)
    chart.axes.locator_params("x", nbins=4)
    if metric == "auroc":
        chart.guide([0.5, 0.5], [-1, len(everything)])
    chart.name_rows(
        [f"{short(each.collection.model.rpartition('/')[2])}\n{short(each.collection.data)}" for each in everything]
    )
    chart.legend(3)
    return chart
