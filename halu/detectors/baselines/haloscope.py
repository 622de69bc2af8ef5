"""HaloScope (Du et al., 2024) takes pseudo-labels for a classifier from the states' top singular directions."""

import functools
from dataclasses import dataclass

import numpy as np

from halu.detectors.estimators.ridge import fit_ridge, predict_ridge
from halu.detectors.linear import OnOutputState
from halu.evaluation.metrics import auroc
from halu.store.rows import Rows

MAX_RANK = 10
QUANTILES = np.linspace(0.1, 0.9, 9)


def memberships(x_ND: np.ndarray) -> np.ndarray:
    """Return each row's membership score at each rank k, up to `MAX_RANK`.

    The score is the mean, over the top k principal directions, of the singular value times the squared projection.
    """
    from sklearn.decomposition import PCA

    rank = min(MAX_RANK, *x_ND.shape)
    if not np.ptp(x_ND, axis=0).any():
        return np.zeros((len(x_ND), rank))
    solver = "arpack" if rank < min(x_ND.shape) else "full"
    squares_NK = PCA(rank, svd_solver=solver, random_state=0).fit_transform(x_ND) ** 2
    return (np.sqrt(squares_NK.sum(0)) * squares_NK).cumsum(1) / np.arange(1, rank + 1)


@dataclass
class HaloScope(OnOutputState):
    """Training labels choose the rank, sign and threshold of the pseudo-labels. The classifier sees only those."""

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
