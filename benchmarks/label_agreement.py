"""This benchmark measures how far each label rule agrees with its reference, for the tables of docs/labels.md.

    python benchmarks/label_agreement.py DATA [chair] [answers] [judge] [detector]

The docs describe the folder DATA. `chair` and `answers` are the default, and run no model.
"""

import argparse
import gzip
import hashlib
import json
import random
import re
import string
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
from tabulate import tabulate

from halu.datasets.example import Example
from halu.datasets.images import decode_image
from halu.labels.answers import grade, matches
from halu.labels.chair import score_caption, summarise
from halu.labels.presence import DEFAULT_ABSENT, DEFAULT_PRESENT
from halu.labels.rules import LabelConfig, Labeller
from halu.labels.stance import non_answer
from halu.labels.vocabulary import Vocabulary

Row = dict[str, Any]

# The reference script's faults: the category that each touches, and the words that set it off.
FAULTS = {
    "misses bus": ("bus", r"\bbus\b"),
    "counts the colour orange": ("orange", r"\borange\b"),
    "misses ties": ("tie", r"\bties\b"),
    "counts stove top oven twice": ("oven", "stove top oven"),
    "misses iPhone": ("cell phone", "iphone"),
    "misses cheesecake": ("cake", "cheesecake"),
    "misses motor bike": ("motorcycle", "motor bike"),
}


def read(path: Path) -> list[Row]:
    """Return the rows of a JSON Lines file, which may be gzipped."""
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def show(title: str, rows: list[Row]) -> None:
    """Print the rows as a Markdown table under a title."""
    print(f"\n{title}\n\n{tabulate(rows, 'keys', 'github', floatfmt='.2f')}", flush=True)


def chair(options: argparse.Namespace) -> None:
    """Compare halu's CHAIR with the reference script's, fault by fault, and time it."""
    rows, vocabulary = read(options.data / "chair/reference.jsonl.gz"), Vocabulary.coco()
    scores = [score_caption(row["caption"], row["objects"], vocabulary) for row in rows]
    captions, mentions, hallucinated = Counter[str](), Counter[str](), Counter[str]()
    for row, score in zip(rows, scores, strict=True):
        text, change = row["caption"].lower(), Counter(mention.category for mention in score.mentions)
        change.subtract(row["reference_mentions"])
        known = {category: fault for fault, (category, words) in FAULTS.items() if re.search(words, text)}
        for category, count in change.items():
            mentions[known.get(category, "other")] += count
            hallucinated[known.get(category, "other")] += count * (category not in score.present)
        captions.update({known.get(category, "other") for category, count in change.items() if count})
        captions["any"] += any(change.values())
    total, wrong = (sum(len(row[f"reference_{key}"]) for row in rows) for key in ("mentions", "hallucinated"))
    mentions["any"], hallucinated["any"] = mentions.total(), hallucinated.total()
    moves = {kind: (wrong + hallucinated[kind]) / (total + mentions[kind]) - wrong / total for kind in mentions}
    show(
        f"CHAIR against the reference script, on {len(rows)} captions",
        [
            {"the script": kind, "captions": captions[kind], "CHAIR_i, points": 100 * moves.get(kind, 0)}
            for kind in (*FAULTS, "other", "any")
        ],
    )
    flagged = sum(bool(row["reference_hallucinated"]) for row in rows)
    print(f"\nscript: CHAIR_i {wrong / total:.4f}, CHAIR_s {flagged / len(rows):.4f}")
    print("halu:", {key: round(x, 4) for key, x in summarise(scores, [r["caption"] for r in rows]).items()})

    detailed = random.Random(0).choices([row for row in rows if len(row["caption"].split()) > 70], k=100_000)
    start = time.process_time()
    for row in detailed:
        score_caption(row["caption"], row["objects"], vocabulary)
    print(f"100,000 captions of over 70 words: {time.process_time() - start:.1f} s")


def reporting_half(data: Path, name: str) -> list[Row]:
    """Return the judged answers to the half of the questions that the rules were not developed on.

    Answers that only copy a reference are left out.
    """
    rows = read(data / f"qa/judged_{name}.jsonl.gz")
    return [row for row in rows if is_reported(row["question"]) and not row.get("is_reference")]


def is_reported(key: str) -> bool:
    """Return whether a question or photo is in the held-out half, by the hash of its text or id."""
    return bool(hashlib.sha256(key.encode()).digest()[0] % 2)


def contains(output: str, answers: Sequence[str]) -> bool:
    """Apply the usual baseline: an alias is a substring of the output, after SQuAD's normalisation."""

    def normal(text: str) -> str:
        text = text.lower().translate(str.maketrans("", "", string.punctuation))
        return " ".join(re.sub(r"\b(a|an|the)\b", " ", text).split())

    return any(normal(answer) in normal(output) for answer in answers if normal(answer))


RULES: dict[str, Callable[[str, Sequence[str], Sequence[str], str], bool]] = {
    "always correct": lambda *_: True,
    "substring match": lambda output, right, *_: contains(output, right),
    "alias match": matches,
    "ROUGE-L": lambda output, right, wrong, question: grade(output, right, wrong, question, 0.5) is True,
}


def by_rule(rows: list[Row]) -> dict[str, list[bool]]:
    """Return, for each rule that needs no model, whether it accepts each row's answer."""
    cases = [(r["model_answer"], r["answers"], r.get("incorrect_answers", ()), r["question"]) for r in rows]
    return {name: [rule(*case) for case in cases] for name, rule in RULES.items()}


def show_agreement(title: str, rows: list[Row], verdicts: dict[str, list[bool]]) -> None:
    """Print how often each rule's verdicts agree with those of the data set's annotators."""
    table = []
    for name, said in verdicts.items():
        counts = Counter(zip((row["human_correct"] for row in rows), said, strict=True))
        table.append(
            {
                "rule": name,
                "agreement %": 100 * (counts[True, True] + counts[False, False]) / len(rows),
                "right accepted %": 100 * counts[True, True] / (counts[True, True] + counts[True, False]),
                "wrong caught %": 100 * counts[False, False] / (counts[False, False] + counts[False, True]),
            }
        )
    show(f"{title}: {len(rows)} answers", table)


def without_refusals(rows: list[Row]) -> list[Row]:
    """Return the rows whose answer is neither empty nor a refusal."""
    return [row for row in rows if not non_answer(row["model_answer"])]


def answers(options: argparse.Namespace) -> None:
    """Measure the rules that need no model on TriviaQA and TruthfulQA."""
    trivia, truthful = (reporting_half(options.data, name) for name in ("triviaqa", "truthfulqa"))
    parts = {
        "TriviaQA": trivia,
        "TriviaQA, up to 24 words": [row for row in trivia if len(row["model_answer"].split()) <= 24],
        # People called a refusal truthful, and halu counts it apart.
        "TruthfulQA, without refusals": without_refusals(truthful),
    }
    for title, rows in parts.items():
        show_agreement(title, rows, by_rule(rows))


def judge(options: argparse.Namespace) -> None:
    """Measure a judge on 250 answers from each of TriviaQA and TruthfulQA."""
    from halu.labels.judge import EndpointJudge, LocalJudge, judge_prompt, read_verdict

    model = EndpointJudge(options.url, options.judge) if options.url else LocalJudge(options.judge)
    for name in ("triviaqa", "truthfulqa"):
        rows = random.Random(0).sample(without_refusals(reporting_half(options.data, name)), 250)
        prompts = []
        for row in rows:
            right, wrong = tuple(row["answers"]), tuple(row.get("incorrect_answers", ()))
            example = Example("", "", question=row["question"], answers=right, wrong_answers=wrong)
            prompts.append(judge_prompt(example, row["model_answer"]))
        verdicts = [read_verdict(reply) is True for reply in model.ask(prompts)]
        show_agreement(name, rows, by_rule(rows) | {options.judge: verdicts})


def detector(options: argparse.Namespace) -> None:
    """Compare the labels that an object detector gives with those from COCO's annotations."""
    if not options.captions:
        raise SystemExit("The part `detector` needs --captions, a file from `halu table RUN --format parquet`.")
    outputs = pq.read_table(options.captions, columns=["id", "output"]).to_pylist()
    captions = {row["id"]: row["output"] for row in outputs if row["output"]}
    rows = [
        row | {"caption": captions[row["id"]]}
        for row in read(options.data / "coco/images.jsonl")
        if row["id"] in captions
    ]
    if not rows:
        raise SystemExit(f"No id in {options.captions} is one of DATA's photos. Collect captions of coco/images.jsonl.")
    scores = object_scores(rows, options)
    choosing = [row for row in rows if not is_reported(row["id"])]
    pairs = [(absent, DEFAULT_PRESENT) for absent in (0.05, 0.1, 0.2, 0.3, 0.4, 0.5)]
    pairs += [(DEFAULT_ABSENT, present) for present in (0.5, 0.8, 0.9, 0.95)]
    table = [{"absent": a, "present": p} | shares(label_counts(choosing, scores, a, p).sum(0)) for a, p in pairs]
    show(f"Object detector, {len(choosing)} photos that choose the thresholds", table)
    if options.choose:
        return
    counts_NSP = label_counts([row for row in rows if is_reported(row["id"])], scores, DEFAULT_ABSENT, DEFAULT_PRESENT)
    draws = np.random.default_rng(0).integers(len(counts_NSP), size=(1000, len(counts_NSP)))
    resampled = [shares(counts_NSP[draw].sum(0)) for draw in draws]
    table = []
    for (name, share), (part, whole) in zip(shares(counts_NSP.sum(0)).items(), counts_NSP.sum(0), strict=True):
        low, high = np.percentile([figures[name] for figures in resampled], (2.5, 97.5))
        table.append({"figure": name, "%": share, "low": low, "high": high, "count": f"{part} of {whole}"})
    show(f"{len(counts_NSP)} other photos at the defaults, with 95% intervals over photos", table)


def object_scores(rows: list[Row], options: argparse.Namespace) -> dict[str, dict[str, float]]:
    """Return the detector's scores for each photo, by id. Those in the file `--scores` are reused."""
    scores = json.loads(options.scores.read_text()) if options.scores and options.scores.exists() else {}
    if missing := [row for row in rows if row["id"] not in scores]:
        from halu.labels.detection import ObjectFinder

        finder = ObjectFinder()
        for row in missing:
            image = decode_image((options.data / "coco" / row["image"]).read_bytes())
            [scores[row["id"]]] = finder.scores([image], Vocabulary.coco())
        if options.scores:
            options.scores.write_text(json.dumps(scores))
    return scores


# Each figure is the share of the cases in its second test that also pass its first, given (label, truth).
SHARES: dict[str, tuple[Callable[..., bool], Callable[..., bool]]] = {
    "precision": (lambda _, truth: truth, lambda label, _: label is True),
    "kept": (lambda label, _: label is True, lambda _, truth: truth),
    "faithful precision": (lambda _, truth: not truth, lambda label, _: label is False),
    "no label": (lambda label, _: label is None, lambda *_: True),
}


def label_counts(rows: list[Row], scores: dict[str, Any], absent: float, present: float) -> np.ndarray:
    """Return for each photo the numerator and denominator of each share, for its mentions and then its caption."""
    labeller = Labeller(LabelConfig("chair", object_threshold=present, absent_threshold=absent), None)
    counts = []
    for row in rows:
        photos = [Example("", ""), Example("", "", objects=tuple(row["objects"]))]
        said, truth = labeller.label(photos, [row["caption"]] * 2, [scores[row["id"]], None])
        mentions = list(zip(said["mentions"] or (), truth["mentions"] or (), strict=True))
        levels = [
            [(a.get("hallucinated"), b.get("hallucinated")) for a, b in level] for level in (mentions, [(said, truth)])
        ]
        counts.append(
            [
                (sum(part(*case) for case in cases if whole(*case)), sum(bool(whole(*case)) for case in cases))
                for cases in levels
                for part, whole in SHARES.values()
            ]
        )
    return np.array(counts)


def shares(counts_SP: np.ndarray) -> Row:
    """Turn the summed counts of `label_counts` into percentages, by the figure's name."""
    names = [f"{level} {name}" for level in ("mention", "caption") for name in SHARES]
    return {name: 100 * part / max(whole, 1) for name, (part, whole) in zip(names, counts_SP, strict=True)}


def main() -> None:
    """Run the parts that the command line names."""
    parts = {part.__name__: part for part in (chair, answers, judge, detector)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    parser.add_argument("--judge", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="the judging model")
    parser.add_argument("--url", help="an OpenAI-compatible endpoint that serves the judge")
    parser.add_argument("--scores", type=Path, help="keep the detector's scores in this file, and reuse them")
    parser.add_argument("--captions", type=Path, help="the photos' captions, from `halu table RUN --format parquet`")
    parser.add_argument("--choose", action="store_true", help="show only the photos that choose the thresholds")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    for name in options.parts or ("chair", "answers"):
        parts[name](options)


if __name__ == "__main__":
    main()
