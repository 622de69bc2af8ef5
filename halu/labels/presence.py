"""This module turns an object detector's scores into objects that are present, absent or unsure."""

from collections.abc import Mapping
from dataclasses import dataclass

from halu.errors import HaluError

DEFAULT_PRESENT = 0.7
DEFAULT_ABSENT = 0.3

# CHAIR counts these words as the category, but COCO's boxes mostly do not, so its detectors learn to pass them over.
_NOT_BOXED = {
    "dining table": ("desk",),
    "laptop": ("computer",),
    "cake": ("pancake",),
    "traffic light": ("street",),
}
# People call a motorcycle a bike, which CHAIR reads as a bicycle.
_ALSO_MEANS = {"bike": "motorcycle", "bikes": "motorcycle"}

# The default detector misses each of these in about a third or more of the COCO photos that hold it, so a low
# score says less. The list comes from the photos' annotations, and from no model's captions.
_OFTEN_MISSED_NAMES = """airplane apple backpack bear bicycle cake cell_phone cow dining_table donut fork
    frisbee handbag knife orange parking_meter remote sandwich scissors spoon sports_ball suitcase toothbrush truck"""
_OFTEN_MISSED = frozenset(name.replace("_", " ") for name in _OFTEN_MISSED_NAMES.split())
_STRICTER = 10


@dataclass(frozen=True)
class Presence:
    """A category is present from the score `present` up, absent below the score `absent`, and unsure between."""

    present: float
    absent: float

    @staticmethod
    def of(present: float | None, absent: float | None) -> "Presence":
        """Fill in the defaults, each of which gives way to the other threshold if that one is set."""
        for key, value in (("object_threshold", present), ("absent_threshold", absent)):
            if value is not None and not 0 < value < 1:
                raise HaluError(f"labels.{key} must be between 0 and 1, not {value}.")
        present = present or max(DEFAULT_PRESENT, absent or 0)
        absent = absent or min(DEFAULT_ABSENT, present)
        if absent > present:
            raise HaluError(
                f"labels.absent_threshold ({absent}) is above labels.object_threshold ({present}), so an object "
                "could be both absent and present. Lower the first or raise the second."
            )
        return Presence(present, absent)

    def objects(self, scores: Mapping[str, float]) -> tuple[str, ...]:
        """Return the categories that are present."""
        return tuple(category for category, score in scores.items() if score >= self.present)

    def rules_out(self, scores: Mapping[str, float], category: str, word: str) -> bool:
        """Return whether the detector is sure that the photo lacks the `category` that a caption calls `word`."""
        if word.lower().startswith(_NOT_BOXED.get(category, ())):
            return False
        meanings = {category, _ALSO_MEANS.get(word.lower(), category)}.intersection(scores)
        return all(scores[name] < self.absent / (_STRICTER if name in _OFTEN_MISSED else 1) for name in meanings)
