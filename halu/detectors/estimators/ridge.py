"""This module fits kernel ridge regression, with leave-one-group-out predictions in closed form.

scikit-learn has that form only for single rows. The fit is exact up to `LANDMARKS` rows. Past that it uses the Nyström
approximation, whose time grows with the number of rows and not with its cube.
"""

from collections.abc import Sequence

import numpy as np
import scipy.linalg

from halu.detectors.base import mean_and_spread

LANDMARKS = 2048
# Kernels have a diagonal near 1, so one grid suits every width.
PENALTIES = np.geomspace(1e-2, 1e2, 9)
CLIP = 6.0

Weights = dict[str, np.ndarray]


def fit_ridge(
    x_ND: np.ndarray,
    y_NK: np.ndarray,
    groups: Sequence[str],
    radial: bool = False,
    penalty: float | None = None,
) -> tuple[Weights, np.ndarray]:
    """Fit K targets, and return the weights and each row's prediction from a fit without its group.

    `radial` chooses an RBF kernel over a linear one. Unless `penalty` is given, it is the one of `PENALTIES` whose
    held-out predictions have the least squared error.
    """
    mean_D, spread_D = mean_and_spread(x_ND)
    weights = {"mean": mean_D, "spread": spread_D}
    z_ND = _standardise(weights, x_ND)
    landmarks_MD = z_ND[np.sort(np.random.default_rng(0).permutation(len(z_ND))[:LANDMARKS])]
    if not radial and z_ND.shape[1] <= len(landmarks_MD):
        design_NM, whiten_MF = z_ND, None
    else:
        design_NM = _kernel(z_ND, landmarks_MD, radial)
        values_M, vectors_MM = _significant_eigenpairs(_kernel(landmarks_MD, landmarks_MD, radial))
        whiten_MF = vectors_MM / np.sqrt(values_M)
    features_NF = design_NM.astype(np.float64) if whiten_MF is None else design_NM @ whiten_MF
    centre_F, centre_K = features_NF.mean(0), y_NK.mean(0)
    features_NF -= centre_F
    strength_E, directions_FE = _significant_eigenpairs(features_NF.T @ features_NF)
    left_NE = features_NF @ (directions_FE / np.sqrt(strength_E))
    projected_EK = left_NE.T @ (y_NK - centre_K)

    penalties = PENALTIES if penalty is None else [penalty]
    blocks = _rows_by_group_size(groups)
    held = [_leave_group_out(left_NE, strength_E / (strength_E + p), projected_EK, y_NK, blocks) for p in penalties]
    best = int(np.argmin([np.mean((held_NK - y_NK) ** 2) for held_NK in held]))
    slope_FK = directions_FE @ (projected_EK * (np.sqrt(strength_E) / (strength_E + penalties[best]))[:, None])
    weights["intercept"] = centre_K - centre_F @ slope_FK
    slope_MK = slope_FK if whiten_MF is None else whiten_MF @ slope_FK
    if radial:
        weights |= {"landmarks": landmarks_MD, "slope": slope_MK}
    else:
        weights["slope"] = slope_MK if whiten_MF is None else landmarks_MD.T @ slope_MK

    # Leaving a group out moves the mean away from its labels, which would rank a weak fit below chance.
    held_NK = held[best]
    for block_GS in blocks:
        size = block_GS.shape[1]
        held_NK[block_GS] += (y_NK[block_GS].sum(1, keepdims=True) - size * centre_K) / max(len(y_NK) - size, 1)
    return weights, held_NK


def predict_ridge(weights: Weights, x_ND: np.ndarray) -> np.ndarray:
    """Return each row's K predictions, from the weights that `fit_ridge` returned."""
    z_ND = _standardise(weights, x_ND)
    design_NM = _kernel(z_ND, weights["landmarks"], radial=True) if "landmarks" in weights else z_ND
    return design_NM @ weights["slope"] + weights["intercept"]


def _standardise(weights: Weights, x_ND: np.ndarray) -> np.ndarray:
    """Standardise and clip the columns, and scale the rows to about unit length."""
    z_ND = np.clip((x_ND - weights["mean"]) / weights["spread"], -CLIP, CLIP)
    return (z_ND / np.sqrt(z_ND.shape[1])).astype(np.float32)


def _kernel(a_ND: np.ndarray, b_MD: np.ndarray, radial: bool) -> np.ndarray:
    """Return the RBF kernel exp(-|a - b|² / 2), or else the linear kernel, between each row of a and each row of b."""
    inner_NM = (a_ND @ b_MD.T).astype(np.float64)
    if not radial:
        return inner_NM
    return np.exp(inner_NM - (a_ND**2).sum(1)[:, None] / 2 - (b_MD**2).sum(1) / 2)


def _significant_eigenpairs(matrix_MM: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a symmetric matrix's eigenvalues and eigenvectors, without those that are rounding noise."""
    values_M, vectors_MM = scipy.linalg.eigh(matrix_MM, driver="evd") if len(matrix_MM) else (np.zeros(0), matrix_MM)
    real_M = values_M > max(1e-7 * values_M.max(initial=0), 1e-8)
    return values_M[real_M], vectors_MM[:, real_M]


def _rows_by_group_size(groups: Sequence[str]) -> list[np.ndarray]:
    """Return the groups' row numbers, as one array of G groups by S rows for each group size S."""
    members: dict[str, list[int]] = {}
    for row, group in enumerate(groups):
        members.setdefault(group, []).append(row)
    sizes = {len(rows) for rows in members.values()}
    return [np.array([rows for rows in members.values() if len(rows) == size]) for size in sizes]


def _leave_group_out(
    left_NE: np.ndarray,
    shrink_E: np.ndarray,
    projected_EK: np.ndarray,
    y_NK: np.ndarray,
    blocks: list[np.ndarray],
) -> np.ndarray:
    """Return each row's prediction from a fit without its group, without fitting again.

    The hat matrix H comes from the features' left singular vectors and the shrinkage of each. A group's held-out
    residuals are its fitted residuals times the inverse of its block of I - H.
    """
    residual_NK = y_NK - y_NK.mean(0) - left_NE @ (shrink_E[:, None] * projected_EK)
    for block_GS in blocks:
        left_GSE = left_NE[block_GS]
        hat_GSS = (left_GSE * shrink_E) @ left_GSE.transpose(0, 2, 1) + 1 / len(y_NK)
        residual_NK[block_GS] = np.linalg.solve((1 + 1e-9) * np.eye(block_GS.shape[1]) - hat_GSS, residual_NK[block_GS])
    return y_NK - residual_NK
