"""`Variants` is the base of the detectors that learn nothing, but can be scored in a few ways."""

from dataclasses import dataclass
from typing import ClassVar

from halu.detectors.base import Detector, DetectorContext, Settings
from halu.errors import HaluError


@dataclass
class Variants(Detector):
    """A detector of this kind lists its ways of scoring in `variants`, and the validation rows choose one."""

    variant: str | None = None
    """The default is the first of `variants`."""

    variants: ClassVar[tuple[str, ...]]

    def __post_init__(self) -> None:
        super().__post_init__()
        self.variant = self.variant or self.variants[0]
        if self.variant not in self.variants:
            raise HaluError(
                f"{self.name}'s variant is one of {', '.join(self.variants)}. Correct the value {self.variant!r}."
            )

    @classmethod
    def grid(cls, setup: DetectorContext) -> list[Settings]:
        return [{"variant": variant} for variant in cls.variants]
