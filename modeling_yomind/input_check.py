"""Refuses fMRI that cannot come from the voxels, order and units that a subject was trained on."""

from collections.abc import Sequence
from itertools import batched

import numpy as np

from .drift import measure_distances
from .voxel_statistics import RunKey, TrialMatrix, VoxelStatistics, group_rows, sample_evenly, summarize_runs

CHECKED_SEGMENTS, SEGMENT_TRIALS = 10, 20
MAX_CHECKED_SESSION_TRIALS = 9
MIN_DEGREES_OF_FREEDOM = 10
MIN_VOXELS = 20  # for statistics across voxels
MIN_PATTERN_VARIANCE = 0.05  # of the training mean across voxels; that of centred data is only sampling error
ASSUMED_DRIFT_VARIANCE = 5.0  # where training measured none

UNITS = "other units, such as betas divided or multiplied by 300, z-scored values, or raw BOLD in place of betas"
ORDER = "another voxel order (MATLAB's column-major order, a flipped axis, another mask), or another subject's voxels"


def require_matching_input(
    statistics: VoxelStatistics, fmri: TrialMatrix, keys: Sequence[RunKey], subject: str
) -> None:
    if mismatch := describe_mismatch(statistics, fmri, keys):
        raise ValueError(
            f"The fMRI does not match the training data of subject {subject!r}: {mismatch}. Pass values with the "
            "units, mask and voxel order of training, or set check_input=False to decode them anyway."
        )


def describe_mismatch(
    statistics: VoxelStatistics, fmri: TrialMatrix, keys: Sequence[RunKey], deviation: float = 0
) -> str:
    """The evidence against (trials, voxels) `fmri` and its likely cause, or "". Artifact trials are no evidence.

    `deviation` is a trial's standard deviation with drift, in units of `statistics.scale`, if that is known otherwise.
    """
    max_distance = 5 * max(2, deviation, _get_total_deviation(statistics))
    segments = list(batched(range(len(keys)), SEGMENT_TRIALS))
    rows = np.concatenate([segments[index] for index in sample_evenly(range(len(segments)), CHECKED_SEGMENTS)])
    values = fmri[rows].astype(np.float64)
    runs = summarize_runs(values, group_rows([keys[row] for row in rows])).values()
    residuals = np.concatenate([values[run.rows] - run.mean for run in runs]) * statistics.inverse_scale
    degrees_of_freedom = len(residuals) - sum(bool(run.rows) for run in runs)
    values = values[[row for run in runs for row in run.rows]]
    has_spread = degrees_of_freedom >= MIN_DEGREES_OF_FREEDOM
    mismatch = (
        (has_spread and _compare_spreads(statistics, residuals, degrees_of_freedom))
        or _compare_magnitude(statistics, values, max_distance)
        or (has_spread and _compare_covariance(statistics, residuals))
        # Matching spreads already identify the voxels, and drift may have replaced their means.
        or (
            not (has_spread and _has_spread_profile(statistics, degrees_of_freedom))
            and _compare_means(statistics, values)
        )
    )
    sessions = group_rows([session for session, _ in keys])
    for session, session_rows in sessions.items() if len(sessions) > 1 and not mismatch else ():
        sample = fmri[sample_evenly(session_rows, MAX_CHECKED_SESSION_TRIALS)].astype(np.float64)
        if len(sample) >= 3 and (mismatch := _compare_magnitude(statistics, sample, max_distance)):
            return f"in session {session!r}, {mismatch}"
    return mismatch or ""


def _get_total_deviation(statistics: VoxelStatistics) -> float:
    """A trial's standard deviation, drift included, relative to that within a run."""
    return float(np.sqrt(1 + (statistics.session_variance + statistics.run_variance or ASSUMED_DRIFT_VARIANCE)))


def _has_spread_profile(statistics: VoxelStatistics, degrees_of_freedom: int) -> bool:
    """Whether the voxels' spreads differ by more than sampling error. Those of standardized data do not."""
    log_scale = np.log(statistics.scale[statistics.scale > 0])
    return len(log_scale) >= MIN_VOXELS and bool(log_scale.std() > 2 / np.sqrt(2 * min(degrees_of_freedom, 50)))


def _compare_spreads(statistics: VoxelStatistics, residuals: np.ndarray, degrees_of_freedom: int) -> str:
    ratios = np.sqrt(np.square(residuals).sum(0) / degrees_of_freedom)
    ratio = float(np.median(ratios[statistics.scale > 0]))
    # Averaged repeats vary less than single trials, and runs that are passed as one vary more.
    if not 0.1 < ratio < 4 * _get_total_deviation(statistics):
        return f"its values vary {ratio:.3g} times as much as in training. The likely cause is {UNITS}"
    if not _has_spread_profile(statistics, degrees_of_freedom):
        return ""
    expected = np.log(statistics.scale[ratios > 0])
    actual = expected + np.log(ratios[ratios > 0])
    if actual.std() < 0.25 * expected.std():
        return "all its voxels have the same spread, unlike in training. The likely cause is z-scored values"
    if (correlation := np.corrcoef(actual, expected)[0, 1]) < (0.4 if degrees_of_freedom >= 30 else 0.3):
        return (
            f"the voxels' spreads correlate with those of training at {correlation:.2f}, where about 1 is expected. "
            f"The likely cause is {ORDER}"
        )
    return ""


def _compare_magnitude(statistics: VoxelStatistics, values: np.ndarray, max_distance: float) -> str:
    expected_size = np.sqrt(np.square(statistics.mean * statistics.inverse_scale).sum() / statistics.voxel_count + 1)
    ratio = (
        np.median(np.linalg.norm(values * statistics.inverse_scale, axis=1))
        / np.sqrt(statistics.voxel_count)
        / expected_size
    )
    distance = np.median(measure_distances(statistics, values))
    if ratio > 0.03 and distance < max_distance:
        return ""
    if 0.5 < ratio < 2:
        return f"it is {distance:.3g} standard deviations from the training mean. The likely cause is {ORDER}"
    return f"its values are {ratio:.3g} times as large as in training. The likely cause is {UNITS}"


def _compare_covariance(statistics: VoxelStatistics, residuals: np.ndarray) -> str:
    if not len(statistics.components):
        return ""
    chance = len(statistics.components) / statistics.voxel_count
    expected = statistics.variances[:-1].sum() / statistics.voxel_count
    actual = np.square(statistics.project(residuals)).sum() / np.square(residuals).sum()
    is_near_chance = expected > 3 * chance and actual < chance + 0.25 * (expected - chance)
    if not is_near_chance and 1 - actual <= max(0.1, 10 * (1 - expected)):
        return ""
    return (
        f"the principal components of training explain {actual:.0%} of its variance, where {expected:.0%} is expected. "
        f"The likely cause is noise, or {ORDER}"
    )


def _compare_means(statistics: VoxelStatistics, values: np.ndarray) -> str:
    """Regress the trials' mean on the training mean, across voxels. The same voxels give a slope of 1."""
    pattern = compute_mean_pattern(statistics)
    if statistics.voxel_count < MIN_VOXELS or pattern @ pattern < MIN_PATTERN_VARIANCE * statistics.voxel_count:
        return ""
    deviation = (values.mean(0) - statistics.mean) * statistics.inverse_scale
    slope = 1 + deviation @ pattern / (pattern @ pattern)
    residual_norm = np.sqrt(max(deviation @ deviation - (slope - 1) ** 2 * (pattern @ pattern), 0))
    # Where training did not measure the error, assume that the noise of all voxels is worth 20 independent ones.
    effective_count = 20 if np.isnan(statistics.slope_error) else statistics.voxel_count
    error = np.fmax(statistics.slope_error, residual_norm / np.sqrt(effective_count * (pattern @ pattern)))
    # The training mean includes the mean drift of its sessions, which a new session does not share.
    session_count = len({session for session, _ in statistics.offsets}) or 1
    drift_fraction = statistics.session_variance / session_count * statistics.voxel_count / (pattern @ pattern)
    if abs(slope - 1) <= max(0.5, 5 * error) + drift_fraction:
        return ""
    return (
        f"its voxel means follow those of training with a slope of {slope:.2f}, where about 1 is expected. The likely "
        f"cause is {ORDER}, or {UNITS}"
    )


def compute_mean_pattern(statistics: VoxelStatistics) -> np.ndarray:
    """(voxels,) the standardized training mean, minus what a constant added to every voxel explains."""
    constant = statistics.inverse_scale.astype(np.float64)
    pattern = statistics.mean * constant
    return pattern - constant * (pattern @ constant) / (constant @ constant)
