"""The report: one HTML page that needs no network and runs no script."""

import base64
import hashlib
import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

import yaml
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from halu.evaluation.trial_states import capped_at, is_pruned
from halu.report.chart import styled
from halu.report.figures import charts_of
from halu.report.findings import Findings, Row, detector_title, findings_of, same_detector
from halu.report.formats import figure
from halu.report.gallery import gallery
from halu.report.importance import BEST_SHARE, MIN_TRIALS, importance
from halu.report.paper import paper_tables
from halu.report.paper_charts import model_charts
from halu.report.results import Table
from halu.report.verdict import verdict
from halu.store.run_record import RunRecord
from halu.store.store import Store

TEMPLATES = Path(__file__).parent / "templates"


def render_page(store: Store, run: RunRecord) -> str:
    """Return the HTML of a run's report. An unfinished run's report shows what the run has so far."""
    environment = Environment(
        loader=FileSystemLoader(TEMPLATES),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "base64": _base64,
        "count": "{:,}".format,
        "duration": _format_duration,
        "figure": figure,
        "percent": _percent,
    }
    environment.globals |= {
        "charts_of": charts_of,
        "gallery_of": gallery,
        "sweep_rows": _sweep_rows,
        "transfer_rows": _transfer_rows,
        "verdict_of": verdict,
    }
    style, everything = (TEMPLATES / "page.css").read_text("utf-8"), findings_of(store, run)
    with styled():
        return environment.get_template("page.html").render(
            run=run,
            everything=everything,
            model_charts=list(model_charts(everything)),
            paper_tables=paper_tables(run),
            experiment=_experiment_yaml(run),
            min_trials=MIN_TRIALS,
            best_share=BEST_SHARE,
            style=style,
            style_hash=_base64(hashlib.sha256(style.encode()).digest()),
        )


def _sweep_rows(findings: Findings) -> Table:
    """Return a row for each sweep of several trials: their range of AUROC, the chosen settings and the main ones."""
    rows = []
    for sweep in findings.sweeps:
        trials = sweep["trials"]
        scores = [trial["auroc"] for trial in trials if trial["auroc"] is not None and not is_pruned(trial)]
        result = next((row for row in findings.results if same_detector(row, sweep)), None)
        if result and len(trials) > 1 and scores:
            chosen = json.loads(result["settings"])
            varied = {k: v for k, v in chosen.items() if any(t["settings"].get(k, v) != v for t in trials)}
            shares = [f"{name} {share:.0%}" for name, share in importance(trials).items() if share >= 0.005]
            rows.append(
                {
                    "Detector": detector_title(sweep),
                    "Trials": _count_trials(trials),
                    "Validation AUROC": f"{min(scores):.3f} to {max(scores):.3f}",
                    "Chosen": ", ".join(f"{k}={_format_setting(v)}" for k, v in varied.items() if v is not None),
                    "Mattered most": ", ".join(shares[:3])
                    or (
                        "none"
                        if sum(trial["auroc"] is not None for trial in trials) >= MIN_TRIALS
                        else "too few trials"
                    ),
                }
            )
    return rows


def _count_trials(trials: Table) -> str:
    """Count a sweep's trials and those that ended early, as in `12, 3 pruned, 9 capped at 100 steps`."""
    early = Counter(
        trial["state"] if is_pruned(trial) or capped_at([trial]) else "failed" if trial["auroc"] is None else None
        for trial in trials
    )
    return ", ".join([str(len(trials)), *(f"{count} {state}" for state, count in early.items() if state)])


def _transfer_rows(findings: Findings) -> Table:
    """Return each detector's test AUROC, or its mean over the seeds, by the data set that it was trained on."""
    transfers = findings.transfers
    sources = {row["trained_on"]: "" for row in findings.results + transfers}
    table: dict[str, Row] = {}
    for row in findings.results + transfers if transfers else ():
        cells = table.setdefault(detector_title(row), dict(sources))
        cells[row["trained_on"]] = figure(findings.mean_of(row) or row, "auroc") or "–"
    return [{"Detector": name} | {f"Trained on {k}": v for k, v in cells.items()} for name, cells in table.items()]


def _experiment_yaml(run: RunRecord) -> str:
    """Return an experiment file that repeats the run, with each model's revision and dtype pinned."""
    models = {each.model: each.model_config for each in run.collections}
    experiment: dict[str, Any] = run.experiment | {"model": list(models.values())}
    if url := experiment.get("labels", {}).get("judge_url"):
        # A report gets passed around, and a URL may carry a password or a key.
        experiment["labels"] = experiment["labels"] | {"judge_url": re.sub(r"(?<=//)[^/]*@|[?#].*", "", url)}
    return yaml.safe_dump(experiment, sort_keys=False, default_flow_style=None, allow_unicode=True, width=100)


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


def _format_setting(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def _format_duration(milliseconds: float) -> str:
    if milliseconds < 0.1:
        return "<0.1 ms"
    if milliseconds < 1000:
        return f"{milliseconds:.{int(milliseconds < 10)}f} ms"
    return f"{milliseconds / 1000:.1f} s"


def _percent(share: float) -> str:
    """Format a share as a percentage that is 0% or 100% only if the share is exactly so."""
    if 0 < share < 0.001 or 0.995 <= share < 1:
        return "<0.1%" if share < 0.5 else ">99%"
    return f"{share:.{int(0 < share < 0.095)}%}"
