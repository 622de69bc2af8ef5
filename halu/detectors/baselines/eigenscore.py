"""EigenScore (Chen et al., 2024) finds an output risky when the states of other samples lie far apart."""

import numpy as np

from halu.detectors.baselines.variants import Variants
from halu.store.rows import Rows

EIGEN_FLOOR = 1e-3


class EigenScore(Variants):
    """The score is the mean log eigenvalue of the covariance between the samples' last or mean states."""

    name, variants = "eigenscore", ("last", "mean")

    def needs(self) -> list[str]:
        return [f"sample_{self.variant}"]

    def score(self, rows: Rows) -> np.ndarray:
        scores = []
        for states in rows[self.needs()[0]]:
            states_SD = np.asarray(states, dtype=float)
            states_SD = states_SD - states_SD.mean(1, keepdims=True)
            scores.append(np.log(np.linalg.eigvalsh(states_SD @ states_SD.T).clip(0) + EIGEN_FLOOR).mean())
        return np.array(scores)
