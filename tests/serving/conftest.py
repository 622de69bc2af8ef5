import functools

import pytest

from halu.detectors.base import DetectorContext
from halu.detectors.calibrated import CalibratedDetector
from halu.detectors.registry import find
from halu.evaluation.calibration import Calibrator
from halu.models.config import ModelConfig, Prompting, resolve_revision
from halu.models.info import read_model_info
from halu.store.files import locate
from halu.tasks import QA


@pytest.fixture(scope="session")
def baseline(checkpoint, tmp_path_factory):
    """Save a detector for questions that needs no training, and that flags whatever it scores."""

    @functools.cache
    def save(name):
        folder, kind = tmp_path_factory.mktemp(name), find(name)
        model = ModelConfig(checkpoint("llama"), resolve_revision(ModelConfig(checkpoint("llama"))), "float32")
        setup = DetectorContext(model, Prompting(QA, "{question}", 12), read_model_info(model), (2,), kind.sides[0])
        CalibratedDetector(kind(setup), Calibrator(0.0, 1.0, 1.0, 0.0), threshold=0.0).save(locate(folder))
        return folder

    return save
