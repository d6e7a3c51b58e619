"""Fitting the voxel statistics that drift removal and the input check need, from training trials."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from dataset_scripts.store import Trials
from modeling_yomind.drift import DRIFT_VARIANCES, compute_drift_spectrum, compute_log_likelihood, estimate_offsets
from modeling_yomind.input_check import compute_mean_pattern
from modeling_yomind.voxel_statistics import (
    RunKey,
    RunSummary,
    VoxelStatistics,
    group_rows,
    sample_evenly,
    summarize_runs,
)

MAX_COMPONENTS = 128
MAX_COVARIANCE_TRIALS = 1200
MAX_DRIFT_SAMPLES = 64
DRIFT_EXPONENTS = np.linspace(0, 1.25, 11)
NEGLIGIBLE_DRIFT_VARIANCE = 0.01

DriftSample = tuple[np.ndarray, float]  # a standardized mean, (voxels,), and the variance of its sampling error


def get_run_keys(trials: Trials) -> list[RunKey]:
    return list(zip(trials.session, trials.run))


def get_contrast_keys(trials: Trials) -> list[RunKey]:
    """Return each trial's smallest group with several stimuli: its run, its session, or all remaining trials.

    In a run of one stimulus, drift cannot be distinguished from the response.
    """
    keys = get_run_keys(trials)
    for coarser_keys in ([(session, "") for session in trials.session], [("", "")] * len(keys)):
        is_varied = {key: len({trials.stimulus[row] for row in rows}) > 1 for key, rows in group_rows(keys).items()}
        keys = [key if is_varied[key] else coarser for key, coarser in zip(keys, coarser_keys)]
    return keys


def compute_run_fractions(trials: Trials) -> np.ndarray:
    """Return (stimuli, runs), the fraction of each stimulus's trials in each run: the covariates of a ridge fit."""
    stimuli, runs = (pd.factorize(pd.Series(keys))[0] for keys in (trials.stimulus, get_contrast_keys(trials)))
    counts = np.zeros((stimuli.max() + 1, runs.max() + 1), np.float32)
    np.add.at(counts, (stimuli, runs), 1)
    return counts / counts.sum(1, keepdims=True)


def fit_statistics(trials: Trials) -> VoxelStatistics:
    """Fit the voxel means and scales, the noise covariance and the drift model, without artifact trials."""
    contrast_groups, run_groups = group_rows(get_contrast_keys(trials)), group_rows(get_run_keys(trials))
    summaries = summarize_runs(trials.fmri, contrast_groups)
    runs = {key: run for key, run in summaries.items() if run.rows}
    mean, count = _pool_runs(list(runs.values()))
    scale = np.sqrt(np.sum([run.squared_deviation for run in runs.values()], axis=0) / max(count - len(runs), 1))
    # Rounding leaves a constant voxel a tiny deviation, which scaling would amplify.
    scale[scale <= 1e-6 * np.abs(mean)] = 0
    statistics = VoxelStatistics(mean.astype(np.float32), scale.astype(np.float32))
    if statistics.voxel_count:
        _fit_covariance(statistics, trials, list(runs.values()))
        _fit_drift(statistics, runs)
        summaries = summaries if contrast_groups == run_groups else summarize_runs(trials.fmri, run_groups)
        statistics.offsets = estimate_offsets(statistics, summaries)
    return statistics


def _pool_runs(runs: Sequence[RunSummary]) -> tuple[np.ndarray, int]:
    """Return the mean of all trials of `runs`, and the trial count."""
    counts = [len(run.rows) for run in runs]
    return np.average([run.mean for run in runs], axis=0, weights=counts), sum(counts)


def _fit_covariance(statistics: VoxelStatistics, trials: Trials, runs: Sequence[RunSummary]) -> None:
    run_means = {row: run.mean for run in runs for row in run.rows}
    rows = sample_evenly(list(run_means), MAX_COVARIANCE_TRIALS)
    residuals = (trials.fmri[rows] - statistics.mean) * statistics.inverse_scale
    if (pattern := compute_mean_pattern(statistics)).any():
        statistics.slope_error = float(np.std(residuals @ pattern.astype(np.float32)) / (pattern @ pattern))
    for residual, row in zip(residuals, rows):
        residual -= (run_means[row] - statistics.mean) * statistics.inverse_scale
    voxel_count, kernel = statistics.voxel_count, (residuals @ residuals.T).astype(np.float64)
    count, split = min(MAX_COMPONENTS, len(rows) // 4, voxel_count // 4), 3 * len(rows) // 4
    if not count or not (held_out_energy := kernel.diagonal()[split:].sum()):
        return
    # Components explain more of their own trials than of new ones, so their total variance is measured on others.
    explained = np.square(kernel[split:, :split] @ _decompose_kernel(kernel[:split, :split], count)[1]).sum()
    eigenvalues, coefficients = _decompose_kernel(kernel, count)
    fraction = np.clip(explained / held_out_energy, count / voxel_count, 0.999)
    remainder = (1 - fraction) * voxel_count / (voxel_count - len(eigenvalues))
    statistics.components = coefficients.T.astype(np.float32) @ residuals
    statistics.variances = np.append(eigenvalues / eigenvalues.sum() * fraction * voxel_count, remainder)


def _decompose_kernel(kernel: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return up to `count` leading eigenvalues, and the (trials, count) coefficients of the unit-length components."""
    eigenvalues, vectors = np.linalg.eigh(kernel)
    leading = np.flatnonzero(eigenvalues > 1e-5 * eigenvalues[-1])[::-1][:count]
    return eigenvalues[leading], vectors[:, leading] / np.sqrt(eigenvalues[leading])


def _fit_drift(statistics: VoxelStatistics, runs: dict[RunKey, RunSummary]) -> None:
    """Fit the drift's variance at both levels, and one exponent, by maximum likelihood."""
    summaries = list(runs.values())
    sessions = [[summaries[index] for index in indices] for indices in group_rows([key[0] for key in runs]).values()]
    levels = [
        _compute_drift_samples(statistics, [_pool_runs(session) for session in sessions]),
        [
            sample
            for session in sessions
            for sample in _compute_drift_samples(statistics, [_pool_runs([run]) for run in session])
        ],
    ]
    spectra = np.array([compute_drift_spectrum(statistics, exponent) for exponent in DRIFT_EXPONENTS])
    drift = DRIFT_VARIANCES[:, None, None] * spectra
    scores = np.zeros((len(levels), *drift.shape[:2]))
    for level_scores, samples in zip(scores, levels):
        for standardized, error in samples[:: len(samples) // MAX_DRIFT_SAMPLES + 1]:
            level_scores += compute_log_likelihood(statistics, standardized, drift + error * statistics.variances)
    best = scores.max(1).sum(0).argmax()
    variances = [DRIFT_VARIANCES[level[:, best].argmax()] if samples else 0 for level, samples in zip(scores, levels)]
    statistics.session_variance, statistics.run_variance = map(float, variances)
    if any(levels):
        statistics.drift_exponent = float(DRIFT_EXPONENTS[best]) if sum(variances) > NEGLIGIBLE_DRIFT_VARIANCE else 0


def _compute_drift_samples(statistics: VoxelStatistics, means: Sequence[tuple[np.ndarray, int]]) -> list[DriftSample]:
    """Return each (mean, trial count) relative to their center, corrected for one lost degree of freedom."""
    if len(means) < 2:
        return []
    center, correction = np.mean([mean for mean, _ in means], axis=0), np.sqrt(len(means) / (len(means) - 1))
    return [((mean - center) * statistics.inverse_scale * correction, 1 / count) for mean, count in means]
