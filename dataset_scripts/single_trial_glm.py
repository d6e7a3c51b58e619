"""Single-trial betas of one run, by least squares separate (LSS; Mumford et al., 2012).

Trial i has its own model, y = x_i b_i + (s - x_i) c_i + N d_i + e. Here x_i is the trial's HRF-convolved boxcar, s is
the sum of all events' regressors, and N holds the confounds, the cosine drifts and a constant. The other events share
one regressor, not one per condition, so that the betas depend on event timing only and never on a label.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from dataset_scripts.lazy_array import LazyArray

HrfModel = Literal["glover", "spm"]
RESPONSE_DELAYS = (2.0, 8.0)  # the response is large from 2 s after an event's onset until 8 s after its offset
MIN_RESIDUAL_FRACTION = 1e-8  # of a regressor's sum of squares; below it, the regressor is linearly dependent


@dataclass
class RunDesign:
    """The timing and nuisance model of one run. Times are in seconds from the start of the first volume."""

    onsets: np.ndarray  # (events,)
    durations: np.ndarray  # (events,)
    frame_times: np.ndarray  # (volumes,)
    confounds: np.ndarray  # (volumes, confounds)
    retained_volumes: np.ndarray  # the indices of the volumes that are not censored
    hrf_model: HrfModel
    high_pass: float  # in Hz

    def find_observed_events(self) -> np.ndarray:
        """Return the (events,) mask of those whose response overlaps a retained volume."""
        times = self.frame_times[self.retained_volumes]
        starts, stops = self.onsets + RESPONSE_DELAYS[0], self.onsets + self.durations + RESPONSE_DELAYS[1]
        return np.searchsorted(times, starts) < np.searchsorted(times, stops, side="right")


def compute_lss_weights(design: RunDesign) -> np.ndarray:
    """Return the (events, retained volumes) matrix W with betas = W y. An inestimable event has a row of NaN.

    By the Frisch-Waugh-Lovell theorem, row i is r_i / (r_i . r_i), where r_i is the residual of x_i on its model's
    other regressors. So all models of a run cost one matrix product with the data.
    """
    from nilearn.glm.first_level import compute_regressor, make_first_level_design_matrix

    regressors = np.hstack(
        [
            compute_regressor(([onset], [duration], [1.0]), design.hrf_model, design.frame_times)[0]
            for onset, duration in zip(design.onsets, design.durations)
        ]
    )[design.retained_volumes]
    drifts = make_first_level_design_matrix(design.frame_times, high_pass=design.high_pass)
    nuisance = np.hstack([drifts, design.confounds])[design.retained_volumes]
    nuisance /= np.linalg.norm(nuisance, axis=0).clip(min=np.finfo(float).tiny)  # the rank must not depend on units

    targets = regressors - nuisance @ np.linalg.lstsq(nuisance, regressors, rcond=1e-10)[0]
    others = targets.sum(axis=1, keepdims=True) - targets
    tolerances = MIN_RESIDUAL_FRACTION * np.square(regressors).sum(axis=0)
    other_norms = np.square(others).sum(axis=0)
    slopes = (others * targets).sum(axis=0) / np.where(other_norms > tolerances, other_norms, np.inf)
    residuals = targets - others * slopes
    norms = np.square(residuals).sum(axis=0)
    return (residuals / np.where(norms > tolerances, norms, np.nan)).T


def estimate_betas(weights: np.ndarray, series: LazyArray, retained_volumes: np.ndarray) -> np.ndarray:
    """Return (trials, voxels) betas in percent of each voxel's mean, reading (volumes, voxels) `series` in blocks."""
    betas = np.zeros((len(weights), series.shape[1]), np.float32)
    total, baseline = np.zeros(series.shape[1]), None
    for block in series.iterate_blocks():
        in_block = (block.start <= retained_volumes) & (retained_volumes < block.stop)
        if not in_block.any():
            continue
        values = series[retained_volumes[in_block]]
        total += values.sum(axis=0, dtype=np.float64)
        # Each row of `weights` sums to 0, so subtracting a volume only reduces the float32 rounding error.
        baseline = values[0].copy() if baseline is None else baseline
        values -= baseline
        betas += weights[:, in_block].astype(np.float32) @ values
    betas *= 100 / np.maximum(total / len(retained_volumes), 1)  # nilearn's lower bound, for voxels without signal
    return betas
