"""A few examples to look at: a detector's hits and misses, with the invented words marked."""

import io
from dataclasses import dataclass

import pyarrow.compute as pc

from halu.datasets.images import decode_image
from halu.evaluation.selection import Finalist
from halu.evaluation.thresholds import choose_threshold
from halu.report.findings import Findings, Row
from halu.tasks.span import Span

PER_SHELF = 3
THUMBNAIL = (420, 420)
SHELVES = (
    ("Caught", "hallucinated outputs were flagged", 1, True),
    ("Missed", "hallucinated outputs passed", 1, False),
    ("False alarms", "faithful outputs were flagged", 0, True),
    ("Rightly passed", "faithful outputs passed", 0, False),
)
COLUMNS = {
    "inputs": ["question", "context"],
    "generations": ["text", "truncated"],
    "labels": ["mentions", "present"],
    "truth": ["answers"],
}


@dataclass
class Section:
    title: str
    note: str
    cards: list[Row]


@dataclass
class Gallery:
    shelves: list[Section]
    detector: Row | None = None
    threshold: float | None = None


def gallery(findings: Findings) -> Gallery | None:
    """Return the example gallery for the recommended detector.

    Without a detector it shows plain examples, and before there are labels it is None.
    """
    if (best := findings.recommendation) and best.finalist.detector != "constant":
        found = _hits_and_misses(findings, best.finalist)
    elif findings.summary.get("labelled"):
        found = _first_examples(findings)
    else:
        return None
    _fill(findings, [card for shelf in found.shelves for card in shelf.cards])
    return found


def pieces(text: str, mentions: list[Row] | None, spans: list[Row] | None) -> list[Row]:
    """The text in order. A mention has `hallucinated`, and its `risk` if the detector gave one."""
    risks = {span.start: span.risk for span in map(Span.from_json, spans or ())}
    parts: list[Row] = []
    at = 0
    for mention in sorted(mentions or (), key=lambda mention: mention["start"]):
        start, end = max(mention["start"], at), max(mention["end"], at)
        parts += [{"text": text[at:start]}, mention | {"text": text[start:end], "risk": risks.get(start)}]
        at = end
    return [part for part in [*parts, {"text": text[at:]}] if part["text"]]


def _hits_and_misses(findings: Findings, finalist: Finalist) -> Gallery:
    detector, threshold = {"detector": finalist.detector, "when": finalist.when}, choose_threshold(finalist.scores)
    test, shelves = findings.scores(detector), []
    for title, note, label, flagged in SHELVES:
        kind = test.filter(pc.field("label") == label)
        own = kind.filter((pc.field("risk") > threshold) == flagged)
        cards = own.sort_by([("risk", "descending" if flagged else "ascending")])[:PER_SHELF].to_pylist()
        shelves.append(Section(title, f"{len(own):,} of {len(kind):,} {note}", cards))
    return Gallery(shelves, detector, threshold)


def _first_examples(findings: Findings) -> Gallery:
    shelves = {True: Section("Hallucinated", "", []), False: Section("Faithful", "", [])}
    for table in findings.index.scan("labels", ["hallucinated"]):
        for label, shelf in shelves.items():
            own = table.filter(pc.field("hallucinated") == label)
            shelf.cards += own[: PER_SHELF - len(shelf.cards)].to_pylist()
        if all(len(shelf.cards) == PER_SHELF for shelf in shelves.values()):
            break
    return Gallery([shelf for shelf in shelves.values() if shelf.cards])


def _fill(findings: Findings, cards: list[Row]) -> None:
    shown = findings.index.select([card["id"] for card in cards])
    for role, columns in [*COLUMNS.items(), (shown.role_of("image") or "", ["image"])]:
        for card, row in zip(cards, shown.read(role, columns), strict=True):
            card |= row
    for card in cards:
        card["image"] = card["image"] and _thumbnail(card["image"])
        card["pieces"] = pieces(card["text"], card["mentions"], card.get("spans"))


def _thumbnail(content: bytes) -> bytes:
    picture, file = decode_image(content), io.BytesIO()
    picture.thumbnail(THUMBNAIL)
    picture.save(file, "JPEG", quality=75)
    return file.getvalue()
