"""Activation patterns (Haufe et al. 2014) and their permutation test, in NumPy.

For voxel values x, the decoder's score s for a text, and the stimulus's true score y, all centered within runs:

    pattern = cov(x, s) / (std(x) std(s))

s is a function of x, so the pattern is not 0 on pure noise, and permuting s is no valid null. The test therefore uses
the pattern of a least-squares decoder of y, which is proportional to cov(x, y) and so can be refitted in closed form.
Each run is cut into segments of consecutive trials, and the null flips the sign of y in whole segments:

    c_k       = sum over the trials of segment k of (y - mean_k(y)) x
    statistic = |sum_k c_k| / sqrt(sum_k c_k²)

Centering each segment removes the slow noise that segments share, so the c_k are nearly independent however dependent
the trials are. The maximum over voxels corrects for them, and Bonferroni's factor corrects for the texts.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from dataset_scripts.lazy_array import LazyArray

SIGNIFICANCE_LEVEL = 0.05
DEFAULT_PERMUTATION_COUNT = 5000
MAX_UNIT_COUNT = 64  # of sign flips; further segments share a sign with their neighbors
BLOCKS_PER_SEGMENT = 4
BATCH_VALUES = 2**22
MIN_SCORE_DIFFERENCE = 1e-6  # scores are dot products of float32 unit vectors


class Patterns(NamedTuple):
    values: np.ndarray  # (texts, voxels) correlations with the decoder's score
    stimulus_values: np.ndarray  # (texts, voxels) correlations with the stimulus's true score
    p_values: np.ndarray  # (texts, voxels), corrected over voxels and texts
    unit_counts: np.ndarray  # (texts,) the units of sign flips in which the true score varies
    min_p_values: np.ndarray  # (texts,) the smallest corrected p-value that any voxel could have


def compute_patterns(
    fmri: LazyArray | np.ndarray,
    decoded_scores: np.ndarray,
    true_scores: np.ndarray,
    runs: Sequence[np.ndarray],
    permutation_count: int = DEFAULT_PERMUTATION_COUNT,
    seed: int = 0,
) -> Patterns:
    """Compute and test each text's pattern, reading `fmri` once.

    Args:
        fmri: (trials, voxels)
        decoded_scores: (trials, texts). They may come from a decoder that was fitted to these trials.
        true_scores: (trials, texts), which must not depend on `fmri`
        runs: each run's row indices, in acquisition order
    """
    text_count, voxel_count = true_scores.shape[1], fmri.shape[1]
    scores = center_groups(np.hstack([decoded_scores, true_scores]), runs)
    unit_weights = [_build_unit_weights(column, runs) for column in true_scores.T]
    contributions = [np.zeros((weights.shape[1], voxel_count), np.float32) for weights in unit_weights]
    products, sum_of_squares = np.zeros((2 * text_count, voxel_count)), np.zeros(voxel_count)
    batch_size = max(1, BATCH_VALUES // voxel_count)
    for run in runs:
        baseline, run_sum = fmri[run[:1]].astype(float), np.zeros(voxel_count)
        for rows in np.split(run, range(batch_size, len(run), batch_size)):
            values = np.nan_to_num(fmri[rows] - baseline)  # a constant voxel becomes exactly 0
            products += scores[rows].T @ values
            sum_of_squares += np.square(values).sum(0)
            run_sum += values.sum(0)
            for weights, contribution in zip(unit_weights, contributions):
                units = np.unique((batch_weights := weights[rows]).indices)
                contribution[units] += batch_weights[:, units].T @ values
        sum_of_squares -= run_sum**2 / len(run)
    norms = np.outer(np.linalg.norm(scores, axis=0), np.sqrt(sum_of_squares.clip(min=0)))
    decoded_patterns, stimulus_patterns = np.split(_divide(products, norms).astype(np.float32), 2)

    p_values, min_p_values = zip(*(_test_contributions(part, permutation_count, seed) for part in contributions))
    # A voxel whose response to the text has the other sign does not support the decoder's pattern.
    has_same_sign = decoded_patterns * np.stack([part.sum(0) for part in contributions]) > 0
    return Patterns(
        decoded_patterns,
        stimulus_patterns,
        np.where(has_same_sign, np.minimum(text_count * np.stack(p_values), 1), 1).astype(np.float32),
        np.array([len(part) for part in contributions]),
        np.minimum(text_count * np.array(min_p_values), 1),
    )


def center_groups(values: np.ndarray, groups: Sequence[np.ndarray]) -> np.ndarray:
    """Subtract from (trials, ...) `values` the mean of each group of rows. Rows of no group, or a constant, give 0."""
    centered = np.zeros(values.shape)
    for rows in groups:
        group = values[rows].astype(float)
        centered[rows] = (group - group.mean(0)) * (np.ptp(group, axis=0) > MIN_SCORE_DIFFERENCE)
    return centered


def split_segments(scores: np.ndarray, runs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Cut each run into segments of about BLOCKS_PER_SEGMENT blocks or more, where the (trials,) `scores` change most.

    The block length is 1 / (1 - lag-1 autocorrelation), which is L for blocks of L trials with independent scores.
    """
    centered = center_groups(scores, runs)
    changes = [np.abs(np.diff(centered[run])) for run in runs]
    if not centered.any():
        return list(runs)
    block_length = max(1.0, 2 * np.mean(centered**2) / np.mean(np.concatenate(changes) ** 2))
    segment_length = max(BLOCKS_PER_SEGMENT * block_length, len(scores) / MAX_UNIT_COUNT)
    radius, segments = int(block_length), []
    for run, change in zip(runs, changes):
        targets = np.linspace(0, len(run), max(1, round(len(run) / segment_length)) + 1).round().astype(int)[1:-1]
        windows = [range(max(1, target - radius + 1), min(len(run), target + radius)) for target in targets]
        segments += np.split(run, sorted({window[change[np.subtract(window, 1)].argmax()] for window in windows}))
    return segments


def _build_unit_weights(scores: np.ndarray, runs: Sequence[np.ndarray]) -> csr_array:
    """Return (trials, units): each trial's score, centered within its segment, in the column of its unit."""
    segments = split_segments(scores, runs)
    centered = center_groups(scores, segments)
    segments = [rows for rows in segments if centered[rows].any()]
    unit_count, units = min(len(segments), MAX_UNIT_COUNT), np.zeros(len(scores), int)
    for index, rows in enumerate(segments):
        units[rows] = index * unit_count // len(segments)
    rows = np.flatnonzero(centered)
    return csr_array((centered[rows], (rows, units[rows])), shape=(len(scores), unit_count))


def _test_contributions(contributions: np.ndarray, permutation_count: int, seed: int) -> tuple[np.ndarray, float]:
    """Return the (voxels,) two-sided p-values of (units, voxels) `contributions`, and their lower bound."""
    normalized = _divide(contributions, np.linalg.norm(contributions, axis=0))
    signs = np.random.default_rng(seed).choice(np.float32([-1, 1]), (permutation_count, len(normalized)))
    batch_size = max(1, BATCH_VALUES // normalized.shape[1])
    batches = np.split(signs, range(batch_size, permutation_count, batch_size))
    maxima = np.sort(np.concatenate([np.abs(batch @ normalized).max(1) for batch in batches]))
    # The tolerance makes a draw without any flip count as a tie, despite rounding.
    exceedance_counts = permutation_count - np.searchsorted(maxima, np.abs(normalized.sum(0)) - 1e-4)
    tie_count = np.count_nonzero(np.abs(signs.sum(1)) == len(normalized))
    return (1 + exceedance_counts) / (1 + permutation_count), (1 + int(tie_count)) / (1 + permutation_count)


def _divide(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return np.divide(numerator, denominator, out=np.zeros_like(numerator), where=denominator > 0)
