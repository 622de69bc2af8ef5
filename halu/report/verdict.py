"""The report's verdict on a winner: what the test rows show about it, in words."""

from typing import NamedTuple

from halu.detectors.registry import ALWAYS_BESIDE
from halu.report.findings import Row
from halu.report.formats import figure
from halu.report.results import Table


class Verdict(NamedTuple):
    """A verdict is a headline and the reason for it. Its tone sets its colour in the report."""

    tone: str
    """`good`, `unsure` or `bad`."""
    headline: str
    reason: str


def verdict(winner: Row, results: Table) -> Verdict:
    """Judge a side's winner against chance, and against the other `results` of that side, by the test intervals."""
    if winner["auroc"] is None:
        return Verdict("unsure", "Too few test rows to tell", f"{winner['note'].capitalize()}.")
    rivals = [row for row in results if row["when"] == winner["when"] and not row["winner"]]
    rivals.sort(key=lambda row: -row["vs_winner"])
    if ahead := [row for row in rivals if row["vs_winner_low"] > 0]:
        reason = f"It was chosen without the test rows, where {_gap(ahead[0])}, which is more than noise."
        return Verdict("bad", "Beaten on the test rows", reason)
    if winner["detector"] == "constant":
        reason = "Nothing beat a constant score on held-out rows." if rivals else "No detector was tried."
        return Verdict("unsure", "Nothing to deploy on this side", reason)
    if winner["auroc_low"] <= 0.5:
        return Verdict("bad", "Not shown to beat chance", "Its interval does not lie above 0.5.")
    if not rivals:
        return Verdict("good", "Better than chance", "No other detector ran on this side.")
    close = [row for row in rivals if row["vs_winner_high"] >= 0]
    if not close:
        reason = f"It beats every other detector on this side. The nearest: {_gap(rivals[0])}."
        return Verdict("good", "Its lead is more than noise", reason)
    reason = f"It beats chance. But {_gap(close[0])}, an interval that holds zero."
    if len(close) > 1:
        reason += f" In all, {len(close)} detectors cannot be told from it."
    if trivial := [row["detector"] for row in close if row["detector"] in ALWAYS_BESIDE]:
        reason += f" It is not shown to beat the trivial {' or '.join(trivial)}."
    headline = "Its lead is within noise" if close[0]["vs_winner"] < 0 else "No lead on the test rows"
    return Verdict("unsure", headline, reason)


def _gap(rival: Row) -> str:
    """Say how far a rival is behind or ahead of the winner in AUROC, as a positive distance with its interval."""
    gap, low, high = (rival[f"vs_winner{end}"] for end in ("", "_low", "_high"))
    if gap < 0:
        behind = {"gap": -gap, "gap_low": 0 - high, "gap_high": 0 - low}
        return f"{rival['detector']} is behind by {figure(behind, 'gap')}"
    return f"{rival['detector']} is {'ahead by' if gap else 'level, at'} {figure(rival, 'vs_winner')}"
