"""Result tables. The test rows are only described here: they choose nothing, not even the winner."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from halu.evaluation.metrics import Bootstrap, interval, too_few
from halu.evaluation.selection import Finalist, recommend, winners
from halu.store.rows import Rows
from halu.store.sweeps import SweepFolder
from halu.tasks.span import Span


@dataclass
class Result:
    """A row of a result table, with the bootstrap statistics behind its figures, from which seeds are averaged."""

    row: dict[str, Any]
    statistics: dict[str, np.ndarray] = field(default_factory=dict)

    def add_figure(self, name: str, statistic: np.ndarray, note: str | None = None) -> None:
        """Add a figure and its interval as three columns. They are None if `note` says why there is no figure."""
        if note:
            self.row |= dict.fromkeys((name, f"{name}_low", f"{name}_high"))
        else:
            self.row |= interval(name, statistic)
            self.statistics[name] = statistic

    def after(self, columns: dict[str, Any]) -> "Result":
        """Return the result with these columns before its own."""
        return Result(columns | self.row, self.statistics)


def leaderboard(
    finalists: Sequence[Finalist], test: Rows, test_scores: Sequence[pa.Table] | None = None
) -> list[Result]:
    """Return a row of test figures for each finalist, with each side's winner first.

    `vs_winner` is a detector's AUROC less that winner's, on the same resamples. `test_scores` gives each finalist's
    scores where the test rows come from another data set than it learned from.
    """
    labels_N, groups = test.labels, test["group"]
    note, bootstrap = too_few(labels_N, groups), Bootstrap(groups)
    best, by_side = recommend(finalists), winners(finalists)

    def order(finalist: Finalist) -> tuple[Any, ...]:
        return finalist.when != "before", finalist is not by_side[finalist.when].finalist, -finalist.validation_auroc

    results = []
    winning: dict[str, np.ndarray] = {}
    tested = zip(finalists, test_scores or [finalist.scores for finalist in finalists], strict=True)
    for finalist, scores in sorted(tested, key=lambda pair: order(pair[0])):
        row: dict[str, Any] = {
            "detector": finalist.detector,
            "when": finalist.when,
            "winner": finalist is by_side[finalist.when].finalist,
            "recommended": finalist is best.finalist and best.beats_chance,
        }
        statistics = bootstrap.ranking(labels_N, _in_order_of(scores, test, "score"))
        statistics["vs_winner"] = statistics["auroc"] - winning.setdefault(finalist.when, statistics["auroc"])
        results.append(result := Result(row))
        for name, statistic in statistics.items():
            result.add_figure(name, statistic, note)
        row |= {"n_test": len(test), "n_test_hallucinated": int(labels_N.sum())}
        row |= {"validation_auroc": finalist.validation_auroc, "cost_ms": 1000 * finalist.seconds_per_row}
        has_spans = finalist.when == "after" and "spans" in scores.column_names
        if has_spans and (by_mention := _mention_auroc(scores, test)) is not None:
            result.add_figure("mention_auroc", by_mention)
        row |= {"settings": json.dumps(finalist.settings), "note": note}
    return results


def grid_rows(folder: SweepFolder, test: Rows, train: Rows | None) -> list[Result]:
    """Return a row of test figures for each trial of HALP's layer-by-tap grid.

    Given the `train` rows, a regression's MSE stands beside that of predicting the training mean.
    """
    labels_N, groups = test.labels, test["group"]
    note, bootstrap = too_few(labels_N, groups), Bootstrap(groups)
    results = []
    for trial in (trial for trial in folder.trials() if trial["grid"]):
        row = {key: trial["settings"][key] for key in ("tap", "layer", "target")} | {"n_test": len(test)}
        results.append(result := Result(row))
        if trial["auroc"] is None:
            row["note"] = trial["state"]
            continue
        scores_N = _in_order_of(folder.grid_scores(trial["settings"]), test, "score")
        result.add_figure("auroc", bootstrap.ranking(labels_N, scores_N)["auroc"], note)
        if train and row["target"] == "chair_i":
            truth_N = np.array(test["chair_i"])
            errors = {
                "mse": (scores_N - truth_N) ** 2,
                "constant_mse": (np.mean(train["chair_i"]) - truth_N) ** 2,
            }
            for name, errors_N in errors.items():
                result.add_figure(name, bootstrap.mean(errors_N), note)
        row["note"] = note
    return results


def _mention_auroc(scores: pa.Table, test: Rows) -> np.ndarray | None:
    """Return the statistic of the AUROC of single mentions' risks, or None if too few mentions have labels."""
    if any(mentions is None for mentions in test["mentions"]):
        return None
    labels, risks, groups = [], [], []
    for spans, mentions, group in zip(
        _in_order_of(scores, test, "spans"), test["mentions"], test["group"], strict=True
    ):
        truth = {span.start: span.hallucinated for span in map(Span.from_json, mentions)}
        for span in (span for span in map(Span.from_json, spans) if truth.get(span.start) is not None):
            labels.append(truth[span.start])
            risks.append(span.risk)
            groups.append(group)
    if too_few(np.array(labels), groups):
        return None
    return Bootstrap(groups).ranking(np.array(labels), np.array(risks))["auroc"]


def _in_order_of(scores: pa.Table, rows: Rows, column: str) -> Any:
    """Return one column of `scores`, with a value for each of `rows` in their order."""
    by_id = dict(zip(scores["id"].to_pylist(), scores[column].to_pylist(), strict=True))
    values = [by_id[id] for id in rows.ids]
    return np.array(values) if column == "score" else values
