"""How trials are shown, including those that were pruned or capped."""

from types import SimpleNamespace

import pyarrow as pa

from halu.evaluation.trial_states import capped_at, trials_or_only_fit
from halu.report.formats import render_titled
from halu.report.importance import importance
from halu.report.page import _sweep_rows
from halu.report.reading_tables import trial_tables
from halu.report.results import rectangular
from halu.report.sweep_charts import sweep_charts
from halu.store.files import locate
from halu.store.records import encode_record, fingerprint
from halu.store.sweeps import SweepFolder

CAPPED = "capped at 100 steps"


def trial(layer, mu, auroc, state):
    return {"settings": {"layer": layer, "mu": mu}, "auroc": auroc, "state": state}


def test_each_detector_gets_a_table_of_the_columns_that_vary():
    ssp = {"model": "m\n\\x", "detector": "ssp", "state": CAPPED, "validation_auroc": 0.7, "epochs": 40}
    linear = {"model": "m", "detector": "linear", "state": "complete", "validation_auroc": 0.6}
    rows = [ssp | {"tau_low": 0.1}, linear | {"layer": None}, ssp | {"tau_low": 0.2}, linear | {"layer": 2}]
    tables = trial_tables(rectangular(rows))
    assert [list(table[0]) for table in tables.values()] == [
        ["validation_auroc", "tau_low"],
        ["validation_auroc", "layer"],
    ]
    latex = render_titled(tables, "latex").decode()
    assert latex.startswith(f"% ssp (model: m \\x; state: {CAPPED})\n\n\\begin{{tabular}}")
    assert latex.count(r"\end{tabular}") == 2 and r"tau\_low" in latex and "0.200" in latex


def test_the_report_tells_pruned_and_capped_trials_from_finished_ones():
    trials = [trial(1, 0.0, 0.6, CAPPED), trial(2, 0.0, 0.7, CAPPED), trial(2, 1.0, None, "collapsed: no")]
    trials += [trial(3, 1.0, 0.4, "pruned"), trial(3, 0.0, None, "pruned"), trial(2, 0.0, 0.5, "pruned")]
    name = {"detector": "ssp", "when": "after"}
    findings = SimpleNamespace(sweeps=[name | {"trials": trials}], winners=[], results=[name | {"settings": "{}"}])
    [row] = _sweep_rows(findings)
    assert (row["Trials"], row["Validation AUROC"]) == (f"6, 2 {CAPPED}, 1 failed, 3 pruned", "0.600 to 0.700")
    [chart] = sweep_charts(findings)
    points, crosses, _ = chart.axes.collections
    assert list(points.get_array()) == [0.6, 0.7] and crosses.get_offsets().tolist() == [[2, 1], [2, 0]]
    assert "pruned" in chart.caption and CAPPED in chart.caption


def test_pruned_trials_are_never_the_best_in_the_importance():
    finished = [trial(1, float(at % 2), 0.6, "complete") for at in range(8)]
    pruned = [trial(2 + at % 3, float(at % 2), 0.9 * (at % 2), "pruned") for at in range(24)]
    assert importance(finished + pruned)["layer"] > 0.9


def test_a_lone_fit_that_was_capped_says_so(tmp_path):
    folder, settings = SweepFolder(locate(tmp_path / "own"), locate(tmp_path / "cache")), {"max_steps": 100}
    assert trials_or_only_fit(folder) == []
    folder.write_finalist({"files": "a", "settings": settings, "validation_auroc": 0.7}, pa.table({"id": ["a"]}))
    assert capped_at(trials_or_only_fit(folder)) is None
    (folder.shared / "training" / f"{fingerprint(settings)}-2" / "outcome.json").write(encode_record({"state": CAPPED}))
    assert capped_at(trials_or_only_fit(folder)) == 100
