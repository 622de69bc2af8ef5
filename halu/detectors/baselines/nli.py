"""`NliDetector` holds the settings of the detectors that read a natural language inference (NLI) model."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from halu.detectors.base import Detector
from halu.errors import HaluError
from halu.inference.passes import NliModel
from halu.models.config import ModelConfig, resolve_revision


@dataclass
class NliDetector(Detector):
    """An NLI detector reads the columns of an `NliPass`, and names the model that the pass runs."""

    nli_model: str = "cross-encoder/nli-deberta-v3-xsmall"
    """A name on the Hugging Face hub, or a folder."""
    nli_revision: str | None = None
    """The revision is resolved to a commit, or to a digest of the folder, and saved with the detector."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if Path(self.nli_model).is_dir():
            self.nli_model = str(Path(self.nli_model).resolve())
        if not re.fullmatch("[0-9a-f]{40}", self.nli_revision or ""):
            self.nli_revision = resolve_revision(ModelConfig(self.nli_model, self.nli_revision))


def nli_model_of(detectors: Iterable[Detector]) -> NliModel:
    """Return the NLI model that these detectors name. Raises HaluError unless they name exactly one."""
    models = {NliModel(d.nli_model, str(d.nli_revision)) for d in detectors if isinstance(d, NliDetector)}
    if not models:
        raise HaluError(
            "A detector needs a column that an NLI model fills, but none names an NLI model. "
            "Derive its class from halu.detectors.baselines.nli.NliDetector."
        )
    if len(models) > 1:
        raise HaluError(
            "A run has one NLI model, but its detectors name several. Give semantic_entropy and selfcheck_nli the "
            "same nli_model and nli_revision, under sweep.<detector>.settings."
        )
    return models.pop()
