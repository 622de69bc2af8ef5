"""This module counts a collection's outputs and labels, for the run's record and for the user."""

from collections import Counter
from typing import Any

import numpy as np

from halu.labels.chair import ChairTotals
from halu.labels.rules.chair_rule import stored_chair
from halu.pipeline.collection import Collection, first_errors
from halu.progress import say

LEFT_OUT = {
    "bad": "bad examples",
    "empty": "empty outputs",
    "refusal": "refusals",
    "unlabelled": "outputs that could not be labelled",
}


def summarise(collection: Collection) -> dict[str, Any]:
    """Return the counts of examples by status, and for captions CHAIR_i and recall. It reads a segment at a time."""
    good, counts = collection.index.take(np.flatnonzero(collection.good_N)), Counter[str]()
    labelled_N, chair = np.zeros(len(good), bool), ChairTotals()
    for positions, table in good.pointers["labels"].scan(["status", "hallucinated", "mentions", "present"]):
        labelled_N[positions] = table["hallucinated"].is_valid().to_numpy()
        for row in table.to_pylist():
            counts.update({row["status"]: 1, "hallucinated": bool(row["hallucinated"])})
            if row["mentions"] is not None:
                chair.add(stored_chair(row))
    for _, table in good.pointers["generations"].take(labelled_N).scan(["text", "truncated"]):
        counts["truncated"] += sum(table["truncated"].to_pylist())
        counts["words"] += sum(len(text.split()) for text in table["text"].to_pylist())
    summary: dict[str, Any] = {"examples": len(collection.index), "bad": len(collection.index) - len(good)}
    summary |= {key: counts[key] for key in ("empty", "refusal", "unlabelled", "labelled", "hallucinated", "truncated")}
    summary["words"] = counts["words"] / max(counts["labelled"], 1)
    if chair.captions:
        summary |= {name: chair.figures()[name] for name in ("chair_i", "recall")}
    return summary


def say_summary(collection: Collection, summary: dict[str, Any]) -> None:
    """Tell the user how many outputs are hallucinated, how many reached the token limit, and what was left out."""
    sentences = [
        f"{collection.title}: {summary['hallucinated']:,} of {summary['labelled']:,} outputs are hallucinated "
        f"(labels: {collection.data.labeller.source})."
    ]
    if summary["truncated"]:
        sentences.append(
            f"{summary['truncated']:,} outputs reached the limit of {collection.spec.prompting.max_new_tokens} tokens. "
            "Raise max_new_tokens to let them finish."
        )
    if left_out := [f"{summary[status]:,} {words}" for status, words in LEFT_OUT.items() if summary[status]]:
        sentences.append(f"The figures leave out {', '.join(left_out)}.")
    say(" ".join(sentences))
    reasons = Counter(collection.index.pointers["labels"].values("reason").drop_null().to_pylist())
    for reason, count in reasons.most_common():
        say(f"{count:,} {'output has' if count == 1 else 'outputs have'} no label, because {reason}.")
    if summary["bad"]:
        say(first_errors(collection.errors))
