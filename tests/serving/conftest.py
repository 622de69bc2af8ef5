import pytest

from halu.detectors.base import Setup
from halu.detectors.registry import find
from halu.detectors.saved import Saved
from halu.evaluation.calibration import Calibrator
from halu.models.config import ModelConfig, Prompting, resolve_revision
from halu.models.shape import read_shape
from halu.store.files import locate


@pytest.fixture(scope="session")
def baseline(checkpoint, tmp_path_factory):
    """Save a detector for questions that needs no training, and that flags whatever it scores."""

    def save(name):
        folder, kind = tmp_path_factory.mktemp(name), find(name)
        model = ModelConfig(checkpoint("llama"), resolve_revision(ModelConfig(checkpoint("llama"))), "float32")
        setup = Setup(model, Prompting("qa", "{question}", 12), read_shape(model), (2,), kind.sides[0])
        Saved(kind(setup), Calibrator(0.0, 1.0, 1.0, 0.0), threshold=0.0).save(locate(folder))
        return folder

    return save
