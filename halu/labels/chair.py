"""This module computes CHAIR (Rohrbach et al., 2018): the objects that a caption mentions and its image lacks."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from halu.labels.vocabulary import Mention, Vocabulary


class Chair(NamedTuple):
    """This result holds a caption's mentions, those that are hallucinated, and the categories in its image."""

    mentions: list[Mention]
    hallucinated: list[Mention]
    present: frozenset[str]

    @property
    def chair_i(self) -> float:
        """The share of mentions that are hallucinated; 0 without any."""
        return _share(len(self.hallucinated), len(self.mentions))

    @property
    def recalled(self) -> frozenset[str]:
        """The present categories that the caption mentions."""
        return self.present.intersection(mention.category for mention in self.mentions)

    @property
    def recall(self) -> float:
        """The share of present categories that the caption mentions; 0 without any."""
        return _share(len(self.recalled), len(self.present))


def score_caption(
    caption: str, objects: Iterable[str], vocabulary: Vocabulary, human_captions: Iterable[str] = ()
) -> Chair:
    """Check a caption against `objects` and whatever `human_captions` mention.

    Raises HaluError for an object that the vocabulary lacks.
    """
    described = [mention.category for text in human_captions for mention in vocabulary.mentions(text)]
    present = frozenset(map(vocabulary.category, objects)).union(described)
    mentions = vocabulary.mentions(caption)
    return Chair(mentions, [mention for mention in mentions if mention.category not in present], present)


@dataclass
class ChairTotals:
    """These running counts give CHAIR's figures for many captions. Mentions and objects are pooled, as published."""

    captions: int = 0
    hallucinated_captions: int = 0
    mentions: int = 0
    hallucinated_mentions: int = 0
    present: int = 0
    recalled: int = 0

    def add(self, score: Chair) -> None:
        """Count one caption."""
        self.captions += 1
        self.hallucinated_captions += bool(score.hallucinated)
        self.mentions += len(score.mentions)
        self.hallucinated_mentions += len(score.hallucinated)
        self.present += len(score.present)
        self.recalled += len(score.recalled)

    def figures(self) -> dict[str, float]:
        """Return `chair_i`, `chair_s` and `recall` over the captions so far."""
        return {
            "chair_i": _share(self.hallucinated_mentions, self.mentions),
            "chair_s": _share(self.hallucinated_captions, self.captions),
            "recall": _share(self.recalled, self.present),
        }


def summarise(scores: Sequence[Chair], captions: Sequence[str]) -> dict[str, float]:
    """Return `chair_i`, `chair_s` and `recall` over a set of captions, and their mean `length` in words."""
    totals = ChairTotals()
    for score in scores:
        totals.add(score)
    return totals.figures() | {"length": _share(sum(len(caption.split()) for caption in captions), len(captions))}


def _share(part: int, whole: int) -> float:
    """Return `part / whole`, or 0 if the whole is 0."""
    return part / whole if whole else 0.0
