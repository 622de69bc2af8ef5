"""Detectors that learn nothing, and can read their columns in a few ways."""

from dataclasses import dataclass
from typing import ClassVar

from halu.detectors.base import Detector, DetectorContext, Settings
from halu.errors import HaluError


@dataclass
class Variants(Detector):
    """Validation chooses the variant."""

    variant: str | None = None
    """The first of `variants` by default."""

    variants: ClassVar[tuple[str, ...]]

    def __post_init__(self) -> None:
        self.variant = self.variant or self.variants[0]
        if self.variant not in self.variants:
            raise HaluError(f"{self.name}'s variant is one of {', '.join(self.variants)}")

    @classmethod
    def grid(cls, setup: DetectorContext) -> list[Settings]:
        return [{"variant": variant} for variant in cls.variants]
