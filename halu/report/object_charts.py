"""The charts of the objects that a model invents in its captions."""

from collections import Counter
from collections.abc import Iterator

import pyarrow.compute as pc
from matplotlib.ticker import MaxNLocator, PercentFormatter

from halu.report.chart import RUST, Chart, short
from halu.report.findings import Findings

MOST_OBJECTS = 10
LEAST_MENTIONS = 10


def object_charts(findings: Findings) -> Iterator[Chart]:
    """Yield charts of the most invented objects, by count and by share of their mentions, if there are any."""
    invented, mentioned = count_mentions(findings)
    if not invented:
        return
    chart = Chart(
        "objects",
        "The most hallucinated objects",
        "A bar counts the mentions of an object that the image does not hold, out of all its labelled mentions.",
        "Invented mentions",
    )
    chart.axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    yield _bars(chart, dict(invented), invented, mentioned)
    if shares := {n: invented[n] / mentioned[n] for n in invented if mentioned[n] >= LEAST_MENTIONS}:
        chart = Chart(
            "objects-by-share",
            "The objects least to be believed",
            f"The chart covers the objects that the captions mention at least {LEAST_MENTIONS} times.",
            "Share of mentions invented",
        )
        chart.axes.set_xticks([0, 0.25, 0.5, 0.75, 1])
        chart.axes.xaxis.set_major_formatter(PercentFormatter(1))
        yield _bars(chart, shares, invented, mentioned)


def count_mentions(findings: Findings) -> tuple[Counter[str], Counter[str]]:
    """Count by category the invented mentions, and all that have a label. An unsure mention has none."""
    invented, mentioned = Counter[str](), Counter[str]()
    for table in findings.index.scan("labels", ["mentions"]) if "chair_i" in findings.summary else ():
        mentions = pc.list_flatten(table["mentions"])
        mentions = mentions.filter(pc.is_valid(pc.struct_field(mentions, "hallucinated")))
        categories = pc.struct_field(mentions, "category")
        mentioned.update(categories.to_pylist())
        invented.update(categories.filter(pc.struct_field(mentions, "hallucinated")).to_pylist())
    return invented, mentioned


def _bars(chart: Chart, sizes: dict[str, float], invented: Counter[str], mentioned: Counter[str]) -> Chart:
    """Draw a bar for each of the objects with the largest `sizes`, labelled with its counts."""
    names = sorted(sizes, key=lambda name: (-sizes[name], name))[:MOST_OBJECTS]
    bars = chart.axes.barh(range(len(names)), [sizes[name] for name in names], 0.6, color=RUST)
    chart.axes.bar_label(bars, [f"{invented[n]:,} of {mentioned[n]:,}" for n in names], padding=3, fontsize=8)
    chart.axes.set_xlim(0, 1.35 * sizes[names[0]])
    chart.name_rows([short(name) for name in names])
    return chart
