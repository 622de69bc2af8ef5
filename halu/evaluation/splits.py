"""The split into training, validation, calibration and test rows.

It goes by a hash of each row's group, so a row's side never depends on which other rows there are.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

from halu.errors import HaluError

MIN_ROWS = 5


@dataclass(frozen=True)
class SplitConfig:
    """The `split` section of an experiment: the share of the groups that each side gets."""

    test: float = 0.25
    calibration: float = 0.10
    """The share that sets thresholds, and chooses nothing else."""
    validation: float = 0.25
    """A share of what the other two leave."""
    train_labels: int | tuple[int | None, ...] | None = None
    """How many labelled rows detectors learn from. A list gives the label-count curve."""
    validation_labels: int | None = None

    def __post_init__(self) -> None:
        shares = (self.test, self.calibration, self.validation)
        if not all(0 < share < 1 for share in shares) or self.test + self.calibration >= 1:
            raise HaluError(
                "Set split.test, split.calibration and split.validation between 0 and 1. "
                "The first two must add up to less than 1, to leave rows for training."
            )
        if any(count is not None and count < 2 for count in (*self.budgets, self.validation_labels)):
            raise HaluError("split.train_labels and split.validation_labels must be at least 2, or null for all rows.")

    @property
    def budgets(self) -> tuple[int | None, ...]:
        """The numbers of training labels to fit each detector with. None stands for all of them."""
        return self.train_labels if isinstance(self.train_labels, tuple) else (self.train_labels,)


@dataclass(frozen=True)
class Split:
    """The ids of the examples on each side of a split."""

    train: list[str]
    validation: list[str]
    calibration: list[str]
    test: list[str]


def split(groups: Mapping[str, str], config: SplitConfig, seed: int, budget: int | None = None) -> Split:
    """Split the examples, whose ids `groups` maps to their groups, and keep at most `budget` training rows.

    The seed moves rows between training and validation only. A smaller budget's rows are among a larger one's.
    """
    sides: dict[str, list[str]] = {"train": [], "validation": [], "calibration": [], "test": []}
    for id in sorted(groups, key=lambda id: (uniform(f"order {seed} {id}"), id)):
        sides[side_of(groups[id], config, seed)].append(id)
    return Split(
        sides["train"][:budget],
        sides["validation"][: config.validation_labels],
        sorted(sides["calibration"]),
        sorted(sides["test"]),
    )


def side_of(group: str, config: SplitConfig, seed: int) -> str:
    """Return `train`, `validation`, `calibration` or `test`. It depends on no other group."""
    if (place := uniform(group)) < config.test + config.calibration:
        return "test" if place < config.test else "calibration"
    return "validation" if uniform(f"{seed} {group}") < config.validation else "train"


def check_sizes(groups: Mapping[str, str], config: SplitConfig, seed: int, where: str) -> None:
    """Refuse a split that leaves too few rows to train, validate or test on, whatever their labels turn out to be."""
    sides = split(groups, config, seed, min(config.budgets, key=lambda budget: budget or len(groups)))
    remedies = {
        "train": "lower split.test, split.calibration or split.validation, or raise split.train_labels",
        "validation": "raise split.validation or split.validation_labels",
        "test": "raise split.test",
    }
    for side, remedy in remedies.items():
        ids, fewest = getattr(sides, side), 1 if side == "test" else MIN_ROWS
        if len(ids) < fewest:
            raise HaluError(
                f"The split of {where} has only {len(ids)} {side} rows, and needs at least {fewest}. There are "
                f"{len(groups):,} examples in {len(set(groups.values())):,} groups. Use more examples, or {remedy}."
            )


def uniform(text: str) -> float:
    """Hash the text to a number in [0, 1) that is the same on every machine."""
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8]) / 2**64
