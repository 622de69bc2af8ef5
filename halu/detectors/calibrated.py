"""This module saves and loads a fitted detector as safetensors and JSON, so that loading one runs no code."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import safetensors.numpy

from halu.detectors import registry
from halu.detectors.base import Detector, DetectorContext
from halu.errors import HaluError
from halu.evaluation.calibration import Calibrator
from halu.models.config import ModelConfig, Prompting
from halu.models.info import ModelInfo
from halu.store import format1
from halu.store.files import Location
from halu.store.records import encode_record, read_record

CARD, WEIGHTS = "detector.json", "weights.safetensors"


@dataclass
class CalibratedDetector:
    """A calibrated detector is a fitted one, with the map from its scores to risks and a threshold on the risk."""

    detector: Detector
    calibrator: Calibrator
    threshold: float = 0.5
    """An output is flagged when its risk is above this."""
    promise: str | None = None
    """What the threshold was chosen to guarantee, in words."""
    labels: str = ""
    """Where the labels that it learned from came from."""

    def save(self, folder: Location) -> None:
        """Write `detector.json` and `weights.safetensors` into this folder."""
        detector = self.detector
        weights = {name: np.asarray(value, order="C") for name, value in detector.weights.items()}
        (folder / WEIGHTS).write(safetensors.numpy.save(weights))
        card = {
            "detector": detector.name,
            "code": registry.code_digest(type(detector)),
            "settings": detector.settings,
            "setup": asdict(detector.setup) | {"prompting": detector.setup.prompting.to_json()},
            "calibrator": asdict(self.calibrator),
            "threshold": self.threshold,
            "promise": self.promise,
            "labels": self.labels,
        }
        (folder / CARD).write(encode_record(card))

    @staticmethod
    def load(folder: Location, kind: type[Detector] | None = None) -> "CalibratedDetector":
        """Read the detector that was saved in this folder. `kind` is its class, if it is not built in."""
        card = read_card(folder)
        if card is None:
            raise HaluError(f"{folder} is not a detector, since it has no {CARD}. Make one with `halu export`.")
        if kind is None and card["detector"] not in registry.DETECTORS:
            raise HaluError(
                f"{card['detector']!r} is not a built-in detector. Give its class, as --code FILE.py:CLASS."
            )
        kind = kind or registry.find(card["detector"])
        if kind.name != card["detector"] or card.get("code") not in (None, registry.code_digest(kind)):
            raise HaluError(
                f"The class {kind.__name__} is not the code that the detector {card['detector']!r} was trained with, "
                "so it would give other risks. Give the file as it was then, or run and export again."
            )
        try:
            weights = safetensors.numpy.load((folder / WEIGHTS).read())
        except (FileNotFoundError, safetensors.SafetensorError) as error:
            raise HaluError(
                f"{folder / WEIGHTS} is missing or damaged ({error}). Export the detector again."
            ) from error
        detector = kind(_context_from_json(card["setup"]), weights, **card["settings"])
        return CalibratedDetector(
            detector, Calibrator(**card["calibrator"]), card["threshold"], card["promise"], card["labels"]
        )


def read_card(folder: Location) -> dict[str, Any] | None:
    """Return a saved detector's `detector.json` in the current format, or None if the folder has none."""
    return read_record(folder / CARD, format1.detector_card)


def _context_from_json(record: dict[str, Any]) -> DetectorContext:
    """Rebuild a detector's context from the `setup` entry of its `detector.json`."""
    parts: dict[str, Any] = {
        "model": ModelConfig(**record["model"]),
        "prompting": Prompting.from_json(record["prompting"]),
        "model_info": ModelInfo(**record["model_info"]),
        "layers": tuple(record["layers"]),
    }
    return DetectorContext(**record | parts)
