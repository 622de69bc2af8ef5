"""The report's gallery of examples: a detector's hits and misses, with the invented words marked."""

import io
from dataclasses import dataclass

import pyarrow.compute as pc

from halu.datasets.images import decode_image
from halu.evaluation.selection import Finalist
from halu.evaluation.thresholds import choose_threshold
from halu.report.findings import Findings, Row
from halu.tasks.span import Span

CARDS_PER_SECTION = 3
THUMBNAIL = (420, 420)
OUTCOMES = (
    ("Caught", "hallucinated outputs were flagged", 1, True),
    ("Missed", "hallucinated outputs passed", 1, False),
    ("False alarms", "faithful outputs were flagged", 0, True),
    ("Rightly passed", "faithful outputs passed", 0, False),
)
"""Each outcome's title, its description, its label, and whether the detector flagged it."""
COLUMNS = {
    "inputs": ["question", "context"],
    "generations": ["text", "truncated"],
    "labels": ["mentions", "present"],
    "truth": ["answers"],
}


@dataclass
class Section:
    """A section of the gallery, such as the false alarms, with a card for each example shown."""

    title: str
    note: str
    cards: list[Row]


@dataclass
class Gallery:
    """The gallery's sections, with the detector and threshold that sorted the examples into them, if any did."""

    sections: list[Section]
    detector: Row | None = None
    threshold: float | None = None


def gallery(findings: Findings) -> Gallery | None:
    """Return the example gallery for the recommended detector.

    Without a detector it shows a few examples of each label. Before there are labels it is None.
    """
    if not findings.summary.get("labelled"):
        return None
    if (best := findings.recommendation) and best.finalist.detector != "constant":
        found = _hits_and_misses(findings, best.finalist)
    else:
        found = _first_examples(findings)
    _fill_cards(findings, [card for section in found.sections for card in section.cards])
    return found


def pieces(text: str, mentions: list[Row] | None, spans: list[Row] | None) -> list[Row]:
    """Cut an output into consecutive pieces of `text`, so that the page can mark its mentions.

    A piece that is one of the labelled `mentions` also has `hallucinated`, and its `risk` if `spans` gives one.
    """
    risks = {span.start: span.risk for span in map(Span.from_json, spans or ())}
    parts: list[Row] = []
    at = 0
    for mention in sorted(mentions or (), key=lambda mention: mention["start"]):
        start, end = max(mention["start"], at), max(mention["end"], at)
        parts += [{"text": text[at:start]}, mention | {"text": text[start:end], "risk": risks.get(start)}]
        at = end
    return [part for part in [*parts, {"text": text[at:]}] if part["text"]]


def _hits_and_misses(findings: Findings, finalist: Finalist) -> Gallery:
    """Return a section for each of `OUTCOMES`, with the test rows that the detector was surest of."""
    detector, threshold = {"detector": finalist.detector, "when": finalist.when}, choose_threshold(finalist.scores)
    test, sections = findings.scores(detector), []
    for title, note, label, flagged in OUTCOMES:
        kind = test.filter(pc.field("label") == label)
        own = kind.filter((pc.field("risk") > threshold) == flagged)
        cards = own.sort_by([("risk", "descending" if flagged else "ascending")])[:CARDS_PER_SECTION].to_pylist()
        sections.append(Section(title, f"{len(own):,} of {len(kind):,} {note}", cards))
    return Gallery(sections, detector, threshold)


def _first_examples(findings: Findings) -> Gallery:
    """Return the first few hallucinated examples, and the first few faithful ones."""
    sections = {True: Section("Hallucinated", "", []), False: Section("Faithful", "", [])}
    for table in findings.index.scan("labels", ["hallucinated"]):
        for label, section in sections.items():
            own = table.filter(pc.field("hallucinated") == label)
            section.cards += own[: CARDS_PER_SECTION - len(section.cards)].to_pylist()
        if all(len(section.cards) == CARDS_PER_SECTION for section in sections.values()):
            break
    return Gallery([section for section in sections.values() if section.cards])


def _fill_cards(findings: Findings, cards: list[Row]) -> None:
    """Add to each card its example's stored input, output, labels and a thumbnail of its picture."""
    shown = findings.index.select([card["id"] for card in cards])
    for role, columns in [*COLUMNS.items(), (shown.role_of("image") or "", ["image"])]:
        for card, row in zip(cards, shown.read(role, columns), strict=True):
            card |= row
    for card in cards:
        card["image"] = card["image"] and _thumbnail(card["image"])
        card["pieces"] = pieces(card["text"], card["mentions"], card.get("spans"))


def _thumbnail(content: bytes) -> bytes:
    """Return a small JPEG of a picture, for the page to embed."""
    picture, file = decode_image(content), io.BytesIO()
    picture.thumbnail(THUMBNAIL)
    picture.save(file, "JPEG", quality=75)
    return file.getvalue()
