"""Tests of whether trial order carries information about the captions, as it does in block designs and films.

fMRI noise is autocorrelated, so in such a design a trial's neighbors reveal its caption without any brain signal.
"""

import re
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import scipy.sparse
from scipy.special import logsumexp

LAG_WINDOWS = ((1,), (2,), (3, 4, 5, 6))  # tested separately, since alternating designs cancel in a sum over lags
MAX_P_VALUE = 1e-3
MIN_CORRELATION = 0.005  # a smaller one can be significant in a long experiment, but does not affect scores
MIN_REPEAT_FRACTION = 0.4  # blocks of two trials give 0.5; the catch trials of a one-back task give about 0.1
NULL_PAIR_COUNT = 20_000


def has_repeat_blocks(stimuli: Sequence[str]) -> bool:
    """Return whether a stimulus's trials are contiguous, far more often than in a random order.

    With r the fraction of trials that repeat the previous stimulus, and c = sum_s n_s (n_s - 1) / (n (n - 1)) its
    expectation for n trials of which n_s show stimulus s, that is (r - c) / (1 - c) > MIN_REPEAT_FRACTION.
    """
    if len(stimuli) < 2:
        return False
    _, indices, counts = np.unique(stimuli, return_inverse=True, return_counts=True)
    chance = (counts * (counts - 1)).sum() / (len(indices) * (len(indices) - 1))
    return bool((indices[1:] == indices[:-1]).mean() - chance > MIN_REPEAT_FRACTION * (1 - chance))


class CaptionAutocorrelation:
    """The TF-IDF cosine between the captions of nearby trials, relative to that of random pairs.

        correlation = (mean cosine of the pairs - mean null cosine) / (1 - mean null cosine)

    The null pairs are the neighbors in random permutations of the trial order.

    Only distinct pairs of different stimuli count: repeats of a stimulus share a split, and a repeated sequence is no
    further evidence.

    Args:
        stimuli: one subject's stimulus per trial, in acquisition order
        captions: the captions per stimulus; stimuli may be absent
    """

    def __init__(self, stimuli: Sequence[str], captions: Mapping[str, Sequence[str]]) -> None:
        names, self._trial_stimuli = np.unique(np.asarray(stimuli, str), return_inverse=True)
        self._vectors = _compute_tfidf([" ".join(captions.get(name, ())) for name in names.tolist()])
        self._sequence = self._trial_stimuli[np.diff(self._trial_stimuli, prepend=-1) != 0]  # without direct repeats
        generator = np.random.default_rng(0)
        shuffle_count = min(50, 1 + NULL_PAIR_COUNT // max(1, len(self._sequence)))
        null_pairs = [_find_lag_pairs(generator.permutation(self._sequence), [1]) for _ in range(shuffle_count)]
        self._null_cosines = self._compute_cosines(np.concatenate(null_pairs))

    def is_significant(self) -> bool:
        """Return whether the correlation is positive beyond chance at any of `LAG_WINDOWS`."""
        windows = (self._compute_cosines(_find_lag_pairs(self._sequence, lags)) for lags in LAG_WINDOWS)
        return any(
            self._normalize(cosines) > MIN_CORRELATION and self._bound_p_value(cosines) < MAX_P_VALUE
            for cosines in windows
        )

    def compute_lag_correlation(self, lag: int) -> float:
        """Return the correlation of trials `lag` apart: 0 as for random pairs, 1 for equal captions."""
        return self._normalize(self._compute_cosines(_find_lag_pairs(self._trial_stimuli, [lag])))

    def compute_pair_correlation(self, trial_pairs: np.ndarray) -> float:
        """Return the correlation over `trial_pairs`, (pairs, 2) trial indices."""
        return self._normalize(self._compute_cosines(_deduplicate_pairs(self._trial_stimuli[trial_pairs])))

    def _compute_cosines(self, stimulus_pairs: np.ndarray) -> np.ndarray:
        return self._vectors[stimulus_pairs[:, 0]].multiply(self._vectors[stimulus_pairs[:, 1]]).sum(axis=1)

    def _normalize(self, cosines: np.ndarray) -> float:
        if not len(cosines) or not len(self._null_cosines) or np.ptp(self._null_cosines) < 1e-9:
            return 0.0
        return float((cosines.mean() - self._null_cosines.mean()) / (1 - self._null_cosines.mean()))

    def _bound_p_value(self, cosines: np.ndarray) -> float:
        """Return Chernoff's bound for the sum s of n `cosines`: min over t > 0 of E_null[exp(t x)]^n exp(-t s).

        A z-test would be too liberal, since similar pairs are rare.
        """
        null_cosines = np.append(self._null_cosines, cosines)  # so that no observed value is impossible under the null
        tilts = np.geomspace(1e-3, 10, 40) / null_cosines.std()
        log_moments = logsumexp(np.outer(tilts, null_cosines), axis=1) - np.log(len(null_cosines))
        return float(np.exp((len(cosines) * log_moments - tilts * cosines.sum()).min()))


def _find_lag_pairs(sequence: np.ndarray, lags: Sequence[int]) -> np.ndarray:
    return _deduplicate_pairs(np.concatenate([np.stack([sequence[:-lag], sequence[lag:]], axis=1) for lag in lags]))


def _deduplicate_pairs(pairs: np.ndarray) -> np.ndarray:
    """Return the distinct unordered pairs of unequal values among `pairs`, (pairs, 2)."""
    pairs = np.sort(pairs[pairs[:, 0] != pairs[:, 1]], axis=1)
    return pairs[np.unique(pairs[:, 0] << 32 | pairs[:, 1], return_index=True)[1]]


def _compute_tfidf(texts: Sequence[str]) -> scipy.sparse.csr_array:
    """Return (texts, words) rows of unit length, or zeros.

    A word that occurs in k of n texts has the weight log((n + 1) / k). It is omitted if k = 1, as it relates no pair.
    """
    word_sets = [sorted(set(re.findall(r"\w+", text.casefold()))) for text in texts]
    entries = pd.Series(word_sets, dtype=object).explode().dropna()  # a word per entry, indexed by its text
    entries = entries[entries.duplicated(keep=False)]
    row_indices, (column_indices, words) = entries.index.to_numpy(), pd.factorize(entries)
    weights = np.log((len(texts) + 1) / np.bincount(column_indices))[column_indices]
    weights /= np.sqrt(np.bincount(row_indices, weights**2))[row_indices]
    return scipy.sparse.csr_array((weights, (row_indices, column_indices)), (len(texts), max(1, len(words))))
