"""Kernel ridge regression with closed-form leave-one-group-out predictions, for a whole grid of penalties.

Up to `LANDMARKS` rows it is exact. Past that it is the Nyström form, whose time grows with the rows, not
with their cube.
"""

from collections.abc import Sequence

import numpy as np
import scipy.linalg

from halu.detectors.base import moments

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
    """The weights, and each row's prediction with its group left out, at the penalty where that errs least."""
    mean_D, spread_D = moments(x_ND)
    weights = {"mean": mean_D, "spread": spread_D}
    z_ND = _standardise(weights, x_ND)
    landmarks_MD = z_ND[np.sort(np.random.default_rng(0).permutation(len(z_ND))[:LANDMARKS])]
    if not radial and z_ND.shape[1] <= len(landmarks_MD):
        basis_NM, whiten_MF = z_ND, None
    else:
        basis_NM = _kernel(z_ND, landmarks_MD, radial)
        values_M, vectors_MM = _eigen(_kernel(landmarks_MD, landmarks_MD, radial))
        whiten_MF = vectors_MM / np.sqrt(values_M)
    features_NF = basis_NM.astype(np.float64) if whiten_MF is None else basis_NM @ whiten_MF
    centre_F, centre_K = features_NF.mean(0), y_NK.mean(0)
    features_NF -= centre_F
    strength_E, directions_FE = _eigen(features_NF.T @ features_NF)
    left_NE = features_NF @ (directions_FE / np.sqrt(strength_E))
    projected_EK = left_NE.T @ (y_NK - centre_K)

    penalties = PENALTIES if penalty is None else [penalty]
    blocks = _blocks(groups)
    held = [_left_out(left_NE, strength_E / (strength_E + p), projected_EK, y_NK, blocks) for p in penalties]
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
    z_ND = _standardise(weights, x_ND)
    basis_NM = _kernel(z_ND, weights["landmarks"], radial=True) if "landmarks" in weights else z_ND
    return basis_NM @ weights["slope"] + weights["intercept"]


def _standardise(weights: Weights, x_ND: np.ndarray) -> np.ndarray:
    z_ND = np.clip((x_ND - weights["mean"]) / weights["spread"], -CLIP, CLIP)
    return (z_ND / np.sqrt(z_ND.shape[1])).astype(np.float32)


def _kernel(a_ND: np.ndarray, b_MD: np.ndarray, radial: bool) -> np.ndarray:
    inner_NM = (a_ND @ b_MD.T).astype(np.float64)
    if not radial:
        return inner_NM
    return np.exp(inner_NM - (a_ND**2).sum(1)[:, None] / 2 - (b_MD**2).sum(1) / 2)


def _eigen(matrix_MM: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Without the directions that are rounding noise."""
    values_M, vectors_MM = scipy.linalg.eigh(matrix_MM, driver="evd") if len(matrix_MM) else (np.zeros(0), matrix_MM)
    real_M = values_M > max(1e-7 * values_M.max(initial=0), 1e-8)
    return values_M[real_M], vectors_MM[:, real_M]


def _blocks(groups: Sequence[str]) -> list[np.ndarray]:
    """The groups' row numbers, as one array for each size of group."""
    members: dict[str, list[int]] = {}
    for row, group in enumerate(groups):
        members.setdefault(group, []).append(row)
    sizes = {len(rows) for rows in members.values()}
    return [np.array([rows for rows in members.values() if len(rows) == size]) for size in sizes]


def _left_out(
    left_NE: np.ndarray,
    shrink_E: np.ndarray,
    projected_EK: np.ndarray,
    y_NK: np.ndarray,
    blocks: list[np.ndarray],
) -> np.ndarray:
    """A group's held-out residuals are its fitted ones through the inverse of its block of I - H."""
    residual_NK = y_NK - y_NK.mean(0) - left_NE @ (shrink_E[:, None] * projected_EK)
    for block_GS in blocks:
        left_GSE = left_NE[block_GS]
        hat_GSS = (left_GSE * shrink_E) @ left_GSE.transpose(0, 2, 1) + 1 / len(y_NK)
        residual_NK[block_GS] = np.linalg.solve((1 + 1e-9) * np.eye(block_GS.shape[1]) - hat_GSS, residual_NK[block_GS])
    return y_NK - residual_NK
