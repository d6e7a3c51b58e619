"""The one rule that removes drift, for training, decoding and the ridge controls.

The mean of a run's n trials is its drift plus the mean response to its stimuli. In standardized voxels,

    mean ~ Normal(0, alpha D + tau C),    drift = alpha D (alpha D + tau C)^-1 mean,

where C is the covariance of trials within a run and D that of the drift, both from training. tau is 1 / n for unrelated
stimuli, and up to 1 if they are alike. alpha and tau are inferred from the mean itself.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from .voxel_statistics import ARTIFACT_DISTANCE, RunKey, RunSummary, VoxelStatistics, group_rows

DRIFT_VARIANCES = np.logspace(-4, 5, 91)  # candidates for alpha
SHARED_FRACTIONS = np.array([0, *np.logspace(-2.5, 0, 16)])  # of a trial's variance that all trials of a run share
MIN_DRIFT_RATIO = 0.25  # a run that has drift has at least this fraction of the training runs' drift variance
MAX_SEPARABLE_EXPONENT = 0.25  # above it, D is too like C to split one mean into drift and shared response
SHARED_RESPONSE_LOG_PRIOR = -5.0
MAX_INDEPENDENT_DIRECTIONS = 500  # outside the components: neighboring voxels are not independent evidence
MIN_STABLE_TRIALS = 20


def estimate_offsets(statistics: VoxelStatistics, runs: Mapping[RunKey, RunSummary]) -> dict[RunKey, np.ndarray]:
    """Each run's drift, (voxels,). A training run keeps its stored offset, unless its trials contradict it."""
    offsets = {
        key: offset
        for key, run in runs.items()
        if (offset := _get_stored_offset(statistics, key)) is not None and _matches_offset(statistics, run, offset)
    }
    new_keys = [key for key in runs if key not in offsets]
    for session, indices in group_rows([session for session, _ in new_keys]).items():
        keys = [new_keys[index] for index in indices]
        stored = [offset for key, offset in statistics.offsets.items() if key[0] == session]
        session_offset = np.mean(stored, axis=0) if stored else np.zeros_like(statistics.mean)
        means = np.array([runs[key].mean - statistics.mean for key in keys])
        counts = np.array([len(runs[key].rows) for key in keys])
        # The session goes first: its runs together may be varied, although each shows one category.
        if count := counts.sum():
            variance = statistics.session_variance + statistics.run_variance / len(keys)
            residual = counts @ means / count - session_offset
            session_offset = session_offset + _estimate_drift(statistics, residual, int(count), variance)
        for key, mean, count in zip(keys, means, counts):
            offset = session_offset
            if len(keys) > 1 and count:
                variance = statistics.run_variance or statistics.session_variance
                offset = offset + _estimate_drift(statistics, mean - offset, int(count), variance)
            offsets[key] = offset.astype(np.float32)
    return offsets


def subtract_drift(statistics: VoxelStatistics, fmri: np.ndarray, offsets: Sequence[np.ndarray]) -> np.ndarray:
    """(trials, voxels) minus each trial's offset. An artifact trial is scaled down to `ARTIFACT_DISTANCE`."""
    corrected = fmri.copy()
    for trial, offset in zip(corrected, offsets):
        trial -= offset
    distances = measure_distances(statistics, corrected)
    for row in np.flatnonzero(distances > ARTIFACT_DISTANCE):
        corrected[row] = statistics.mean + (corrected[row] - statistics.mean) * (ARTIFACT_DISTANCE / distances[row])
    return corrected


def measure_distances(statistics: VoxelStatistics, fmri: np.ndarray) -> np.ndarray:
    """(trials,) root mean square distance from the training mean, in standard deviations."""
    deviations = fmri - statistics.mean
    with np.errstate(over="ignore"):
        deviations *= statistics.inverse_scale
    return np.sqrt(np.einsum("tv,tv->t", deviations, deviations, dtype=np.float64) / statistics.voxel_count)


def compute_log_likelihood(statistics: VoxelStatistics, standardized: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Of one (voxels,) mean, under each of (..., components + 1) `variances`."""
    energies = np.square(statistics.project(standardized))
    energies = np.append(energies, max(standardized @ standardized - energies.sum(), 0))
    dimensions = np.append(np.ones(len(energies) - 1), statistics.voxel_count - len(energies) + 1)
    weights = np.minimum(1, MAX_INDEPENDENT_DIRECTIONS / dimensions)
    return -(np.log(variances) @ (weights * dimensions) + (1 / variances) @ (weights * energies)) / 2


def compute_drift_spectrum(statistics: VoxelStatistics, exponent: float) -> np.ndarray:
    """The eigenvalues of D, (components + 1,), with a mean of 1 over all directions."""
    spectrum = statistics.variances**exponent
    total = spectrum[:-1].sum() + spectrum[-1] * (statistics.voxel_count - len(spectrum) + 1)
    return spectrum * statistics.voxel_count / total


def _estimate_drift(statistics: VoxelStatistics, mean: np.ndarray, count: int, drift_variance: float) -> np.ndarray:
    """The posterior mean of the drift, given the (voxels,) `mean` of `count` trials and the drift seen in training."""
    alpha, shared = np.meshgrid(np.append(0, DRIFT_VARIANCES), SHARED_FRACTIONS)
    is_possible = np.full(alpha.shape, True)
    if statistics.drift_exponent > MAX_SEPARABLE_EXPONENT:
        min_alpha = min(MIN_DRIFT_RATIO * drift_variance, DRIFT_VARIANCES[-1])
        is_possible = (alpha == 0) | ((alpha >= min_alpha) & (shared == 0))
    alpha, shared = alpha[is_possible, None], shared[is_possible, None]
    drift = alpha * compute_drift_spectrum(statistics, statistics.drift_exponent)
    variances = drift + (shared + (1 - shared) / count) * statistics.variances
    standardized = mean * statistics.inverse_scale
    scores = compute_log_likelihood(statistics, standardized, variances) + SHARED_RESPONSE_LOG_PRIOR * (
        shared[:, 0] > 0
    )
    posterior = np.exp(scores - scores.max())
    shrinkage = posterior @ (drift / variances) / posterior.sum()
    estimate = shrinkage[-1] * standardized
    if len(statistics.components):
        estimate += ((shrinkage[:-1] - shrinkage[-1]) * statistics.project(standardized)) @ statistics.components
    return estimate * statistics.scale


def _get_stored_offset(statistics: VoxelStatistics, key: RunKey) -> np.ndarray | None:
    """A session with one stored offset matches it whether or not its runs are named."""
    if key in statistics.offsets:
        return statistics.offsets[key]
    candidates = [stored for stored in statistics.offsets if stored[0] == key[0]]
    return statistics.offsets[candidates[0]] if len(candidates) == 1 and "" in (key[1], candidates[0][1]) else None


def _matches_offset(statistics: VoxelStatistics, run: RunSummary, offset: np.ndarray) -> bool:
    """False where a new scan reuses a training run's name, as when it is numbered from 1."""
    if not (count := len(run.rows)):
        return True
    # Sampling alone gives a mean square of 1 / count, and up to 1 for a few consecutive trials.
    tolerance = 4 / count + 0.02 if count >= MIN_STABLE_TRIALS else 1 + 1.5 / count
    return measure_distances(statistics, (run.mean - offset)[None])[0] ** 2 <= tolerance
