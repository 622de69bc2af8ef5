"""All the figures of a run, for the page and as files."""

from halu.report.chart import Chart, slug, styled
from halu.report.curve_charts import curve_charts
from halu.report.findings import Findings, findings_of
from halu.report.object_charts import object_charts
from halu.report.paper_charts import model_charts, paper_charts
from halu.report.sweep_charts import sweep_charts
from halu.store.files import Location
from halu.store.run_record import RunRecord
from halu.store.store import Store

SECTIONS = {"paper": paper_charts, "sweep": sweep_charts, "curves": curve_charts, "objects": object_charts}


def charts_of(findings: Findings) -> dict[str, list[Chart]]:
    """Draw the charts of each section of the report. Call this, and save the charts, inside `styled()`."""
    return {section: list(draw(findings)) for section, draw in SECTIONS.items()}


def save_figures(store: Store, run: RunRecord, folder: Location) -> list[str]:
    """Write each figure as SVG and PDF, and return the files' names within the folder."""
    everything, names = findings_of(store, run), []

    def save(prefix: str, chart: Chart) -> None:
        for format in ("svg", "pdf"):
            names.append(f"{prefix}{chart.name}.{format}")
            (folder / names[-1]).write(chart.save(format))

    with styled():
        for chart in model_charts(everything):
            save("", chart)
        for number, findings in enumerate(everything, 1):
            # Numbered, since two titles may differ only in what a file name cannot hold.
            prefix = f"{number}-{slug(findings.title)}-" if len(everything) > 1 else ""
            for charts in charts_of(findings).values():
                for chart in charts:
                    save(prefix, chart)
    return names
