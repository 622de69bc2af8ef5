"""HaloScope (Du et al., 2024): the states' top singular directions label a classifier's rows."""

import functools
from dataclasses import dataclass

import numpy as np
from sklearn.utils.extmath import randomized_svd

from halu.detectors.linear import OnOutputState
from halu.detectors.ridge import fit_ridge, predict_ridge
from halu.evaluation.metrics import auroc
from halu.store.rows import Rows

MAX_RANK = 10
QUANTILES = np.linspace(0.1, 0.9, 9)


def memberships(x_ND: np.ndarray) -> np.ndarray:
    """For each rank k, the mean over the top k directions of singular value times squared projection."""
    centred_ND = x_ND - x_ND.mean(0)
    _, values_K, directions_KD = randomized_svd(centred_ND, min(MAX_RANK, *x_ND.shape), random_state=0)
    return (values_K * (centred_ND @ directions_KD.T) ** 2).cumsum(1) / np.arange(1, len(values_K) + 1)


@dataclass
class HaloScope(OnOutputState):
    """Labels choose the rank, the side and the threshold. The classifier never sees one."""

    tap: str = "output_last"

    name = "haloscope"

    def fit(self, train: Rows, validation: Rows) -> np.ndarray:
        x_ND, merit = train.matrix(*self.needs()), functools.partial(auroc, train.labels)
        ranks_KN = memberships(x_ND).T
        member_N = max([*ranks_KN, *-ranks_KN], key=merit)
        guesses_N = max((member_N > np.quantile(member_N, QUANTILES)[:, None]).astype(float), key=merit)
        self.weights, _ = fit_ridge(x_ND, guesses_N[:, None], train["group"], radial=True)
        return self.score(validation.blind())

    def score(self, rows: Rows) -> np.ndarray:
        return predict_ridge(self.weights, rows.matrix(*self.needs()))[:, 0]
