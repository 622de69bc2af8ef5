"""HaloScope (Du et al., 2024): the states' top singular directions label a classifier's rows."""

import functools
from dataclasses import dataclass

import numpy as np
import scipy.linalg

from halu.detectors.estimators.ridge import fit_ridge, predict_ridge
from halu.detectors.linear import OnOutputState
from halu.evaluation.metrics import auroc
from halu.store.rows import Rows

MAX_RANK = 10
QUANTILES = np.linspace(0.1, 0.9, 9)


def memberships(x_ND: np.ndarray) -> np.ndarray:
    """For each rank k, the mean over the top k directions of singular value times squared projection."""
    centred_ND = x_ND - x_ND.mean(0)
    rank, width = min(MAX_RANK, *x_ND.shape), x_ND.shape[1]
    _, directions_DK = scipy.linalg.eigh(centred_ND.T @ centred_ND, subset_by_index=(width - rank, width - 1))
    squares_NK = (centred_ND @ directions_DK[:, ::-1]) ** 2
    return (np.sqrt(squares_NK.sum(0)) * squares_NK).cumsum(1) / np.arange(1, rank + 1)


@dataclass
class HaloScope(OnOutputState):
    """Labels choose the rank, the side and the threshold. The classifier never sees one."""

    tap: str = "output_last"

    name = "haloscope"
    changed_in = "0.2.0"

    def fit(self, train: Rows, validation: Rows) -> np.ndarray:
        x_ND, merit = train.matrix(*self.needs()), functools.partial(auroc, train.labels)
        ranks_KN = memberships(x_ND).T
        member_N = max([*ranks_KN, *-ranks_KN], key=merit)
        guesses_N = max((member_N > np.quantile(member_N, QUANTILES)[:, None]).astype(float), key=merit)
        self.weights, _ = fit_ridge(x_ND, guesses_N[:, None], train["group"], radial=True)
        return self.score(validation.blind())

    def score(self, rows: Rows) -> np.ndarray:
        return predict_ridge(self.weights, rows.matrix(*self.needs()))[:, 0]
