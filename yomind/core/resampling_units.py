"""Group test stimuli into units that can be resampled as independent.

fMRI noise is autocorrelated, so consecutive trials get similar predictions. If they also have similar references, as in
a block design or a film, their scores are dependent, and resampling stimuli would understate the variance.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise

import numpy as np
from scipy.sparse import csr_array

from yomind.core.caption_overlap.ngrams import compute_tfidf_vectors

Texts = Mapping[str, Sequence[str]]  # by stimulus

# Merging starts if the similarity of adjacent units has a z-score above START_Z, and continues down to STOP_Z.
START_Z, STOP_Z = 2.5, 1.0
MIN_RANDOM_PAIR_COUNT = 500


def find_resampling_units(
    sequences: Iterable[Sequence[str]], references: Texts, predictions: Texts, is_ordered: bool = False
) -> dict[str, int]:
    """Return each stimulus's unit index. In a randomized design, each stimulus is a unit.

    Units that are adjacent in time are merged in pairs until their references are no more similar than those of random
    pairs, and then likewise for the predictions. The match of predictions with references plays no part.

    Args:
        sequences: for each subject, the stimulus of each test trial in acquisition order
        is_ordered: the whole dataset shows that order predicts the captions, which few test trials may fail to show
    """
    indices = {stimulus: index for index, stimulus in enumerate(references)}
    pairs = [(indices[first], indices[second]) for sequence in sequences for first, second in pairwise(sequence)]
    adjacent_pairs, units = np.array(pairs, int).reshape(-1, 2), np.arange(len(indices))
    # Scores depend far less on similar predictions alone, so those merge units only while they are significant.
    passes = (references, STOP_Z if is_ordered else START_Z, STOP_Z), (predictions, START_Z, START_Z)
    for texts, threshold, next_threshold in passes:
        vectors = _embed_texts([texts[stimulus] for stimulus in indices])
        while merges := _select_merges(_average_rows(vectors, units), units[adjacent_pairs], threshold):
            merged_units = [merges.get(unit, unit) for unit in units.tolist()]
            units, threshold = np.unique(merged_units, return_inverse=True)[1], next_threshold
    return dict(zip(indices, units.tolist()))


def _embed_texts(texts: Sequence[Sequence[str]]) -> csr_array:
    """Return the mean TF-IDF vector of each stimulus's texts, (stimuli, n-grams)."""
    stimulus_indices = np.repeat(np.arange(len(texts)), [len(group) for group in texts])
    return _average_rows(
        compute_tfidf_vectors([text for group in texts for text in group], stimulus_indices), stimulus_indices
    )


def _average_rows(vectors: csr_array, groups: np.ndarray) -> csr_array:
    return csr_array((1 / np.bincount(groups)[groups], (groups, np.arange(len(groups))))) @ vectors


def _correlate_rows(vectors: csr_array, pairs: np.ndarray) -> np.ndarray:
    """Return the cosine of each of (pairs, 2) row indices about the mean row, without making `vectors` dense."""
    mean = vectors.mean(axis=0)
    offsets = vectors @ mean - mean @ mean / 2
    norms = np.sqrt(np.maximum(vectors.multiply(vectors).sum(axis=1) - 2 * offsets, 1e-6))
    products = vectors[pairs[:, 0]].multiply(vectors[pairs[:, 1]]).sum(axis=1)
    return ((products - offsets[pairs].sum(axis=1)) / norms[pairs].prod(axis=1)).round(6)


def _select_merges(vectors: csr_array, adjacent_pairs: np.ndarray, threshold: float) -> dict[int, int]:
    """Return disjoint pairs of similar adjacent units, or none if the z-score of adjacency is at most `threshold`."""
    counts = Counter((min(pair), max(pair)) for pair in adjacent_pairs.tolist() if pair[0] != pair[1])
    if not counts:
        return {}
    pairs, weights = np.array(list(counts)), np.array(list(counts.values())) / counts.total()
    # The z-score treats the baseline as exact, so it needs far more pairs than are adjacent.
    random_pair_count = max(MIN_RANDOM_PAIR_COUNT, 5 * len(pairs))
    random_pairs = np.random.default_rng(0).integers(vectors.shape[0], size=(random_pair_count, 2))
    random_pairs = random_pairs[random_pairs[:, 0] != random_pairs[:, 1]]
    similarities, baseline = np.split(_correlate_rows(vectors, np.vstack([pairs, random_pairs])), [len(pairs)])
    if weights @ similarities - baseline.mean() <= threshold * baseline.std() * np.linalg.norm(weights) + 1e-6:
        return {}
    merges: dict[int, int] = {}
    for index in np.argsort(-similarities, kind="stable")[: np.count_nonzero(similarities > baseline.mean() + 1e-6)]:
        first, second = pairs[index].tolist()
        if first not in merges and second not in merges:
            merges[first] = merges[second] = first
    return merges
