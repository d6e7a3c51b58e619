"""Controls that need only text: shuffled brains, and choosing among training captions."""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import csr_array

from modeling_yomind.voxel_statistics import group_rows
from yomind.core.caption_overlap.ngrams import compute_tfidf_vectors
from yomind.core.shuffling import draw_control_indices
from yomind.evaluation.errors import NotApplicableError

BLOCK_ROWS = 64  # NSD has half a million n-grams a subject, and a block holds a weight for each


def shuffle_rows(subjects: Sequence[str], units: Sequence[int], seed: int = 0) -> list[int]:
    """Return, for each row, a row of the same subject and another resampling unit.

    `generate` treats each row alone, so that row's caption is the model's output for mismatched activity.
    """
    generator, source_rows = np.random.default_rng(seed), np.empty(len(units), int)
    for subject, rows in group_rows(subjects).items():
        subject_units = [units[row] for row in rows]
        if len(set(subject_units)) < 2:
            raise NotApplicableError(f"{subject} has one test stimulus or block, so there is no other to swap it with.")
        source_rows[rows] = np.take(rows, draw_control_indices(subject_units, generator))
    return source_rows.tolist()


class CaptionPool:
    """The captions of some stimuli, compared by the cosine of CIDEr's TF-IDF vectors."""

    def __init__(self, texts: Sequence[Sequence[str]]) -> None:
        self.captions = [text for group in texts for text in group]
        counts = np.array([len(group) for group in texts])
        self._stimulus_indices = np.repeat(np.arange(len(texts)), counts)
        self._vectors = compute_tfidf_vectors(self.captions, self._stimulus_indices)  # (captions, n-grams)
        fractions = (1 / counts[self._stimulus_indices]).astype(np.float32)
        self._means = (
            csr_array((fractions, (self._stimulus_indices, np.arange(len(fractions))))) @ self._vectors
        )  # (stimuli, n-grams)
        # A caption's similarity to itself is excluded, unless it is the only caption of its stimulus.
        self._self_similarity = self._vectors.power(2).sum(axis=1) * fractions * (fractions < 1)

    def select_consensus(self, weights: np.ndarray) -> list[str]:
        """For each row w of (rows, stimuli) `weights`, return argmax_c Σ_s w[s] · mean cosine(c, captions of s)."""
        selected: list[str] = []
        for start in range(0, len(weights), BLOCK_ROWS):
            block = weights[start : start + BLOCK_ROWS].T
            votes = (
                self._vectors @ (self._means.T @ block) - self._self_similarity[:, None] * block[self._stimulus_indices]
            )
            selected += [self.captions[index] for index in votes.argmax(0)]
        return selected

    def find_best_constant(self) -> str:
        """Return argmax_c Σ_s mean cosine(c, captions of s), over all stimuli s but that of c."""
        same_stimulus_similarity = self._vectors.multiply(self._means[self._stimulus_indices]).sum(axis=1)
        return self.captions[int(np.argmax(self._vectors @ self._means.sum(axis=0) - same_stimulus_similarity))]
