"""BLEU, CIDEr-D and ROUGE-L, as the COCO caption scorer defines them."""

from collections.abc import Sequence

import numpy as np

from yomind.core.caption_overlap.ngrams import (
    MAX_ORDER,
    NgramCounts,
    NgramIndex,
    compute_idf,
    compute_norms,
    find_keys,
    pack_keys,
    unpack_keys,
)

CIDER_SIGMA = 6.0
ROUGE_BETA = 1.2
BLEU_TERM_COUNT = 2 + 2 * MAX_ORDER


class _OrderTable:
    """The references' n-grams of one order. A slot is an n-gram in any reference of one stimulus."""

    def __init__(self, counts: NgramCounts, stimulus_indices: np.ndarray, stimulus_count: int) -> None:
        self.counts, self.stimulus_count = counts, stimulus_count
        self.slots, self.slot = np.unique(
            pack_keys(stimulus_indices[counts.sentence], counts.ngram), return_inverse=True
        )
        self.slot_stimulus, slot_ngram = unpack_keys(self.slots)
        self.max_frequency = np.zeros(len(self.slots), np.int64)
        np.maximum.at(self.max_frequency, self.slot, counts.frequency)
        # The last weight serves every n-gram that no reference has.
        self.idf = np.append(compute_idf(slot_ngram, stimulus_count), np.log(stimulus_count))
        self.reference_norms = compute_norms(counts, counts.frequency * self.idf[counts.ngram], len(stimulus_indices))
        self.stimulus_indices = stimulus_indices

    def compare_captions(self, caption: NgramCounts) -> tuple[np.ndarray, np.ndarray]:
        """Return clipped matches, (stimuli,), and the clipped TF-IDF cosine with each reference, (references,)."""
        indices, is_present = find_keys(self.slots, pack_keys(caption.sentence, caption.ngram))
        frequency = np.zeros_like(self.max_frequency)
        frequency[indices[is_present]] = caption.frequency[is_present]
        matches = np.bincount(
            self.slot_stimulus, np.minimum(frequency, self.max_frequency), minlength=self.stimulus_count
        )

        counts = self.counts
        products = np.minimum(frequency[self.slot], counts.frequency) * counts.frequency * self.idf[counts.ngram] ** 2
        caption_norms = compute_norms(
            caption, caption.frequency * self.idf.take(caption.ngram, mode="clip"), self.stimulus_count
        )
        dots = np.bincount(counts.sentence, products, minlength=len(self.stimulus_indices))
        return matches, dots / (self.reference_norms * caption_norms[self.stimulus_indices])


def split_no_break_spaces(tokens: Sequence[str]) -> Sequence[str]:
    """Split the rare tokens that hold a no-break space, as the COCO scorer does for n-grams but not for ROUGE-L."""
    text = " ".join(tokens)
    return tokens if text.isascii() else text.split()


class NgramScorer:
    """BLEU's statistics and CIDEr against fixed references, given as tokens."""

    def __init__(self, references: Sequence[Sequence[Sequence[str]]]) -> None:
        sentences = [split_no_break_spaces(sentence) for group in references for sentence in group]
        self._sizes = np.array([len(group) for group in references])
        self._stimulus_indices = np.repeat(np.arange(len(references)), self._sizes)
        self._lengths = np.array([len(sentence) for sentence in sentences])
        self._index = NgramIndex(sentences)
        self._tables = [_OrderTable(counts, self._stimulus_indices, len(references)) for counts in self._index.counts]

    def __call__(self, captions: Sequence[Sequence[str]]) -> tuple[np.ndarray, np.ndarray]:
        """Return BLEU's statistics, (stimuli, 10) as `compute_bleu` reads them, and CIDEr, (stimuli,)."""
        captions = [split_no_break_spaces(caption) for caption in captions]
        matches, cosines = zip(*map(_OrderTable.compare_captions, self._tables, self._index.count_ngrams(captions)))
        lengths = np.array([len(caption) for caption in captions])
        group_starts = np.cumsum(self._sizes) - self._sizes

        length_difference = np.abs(lengths[self._stimulus_indices] - self._lengths)
        closest = unpack_keys(np.minimum.reduceat(pack_keys(length_difference, self._lengths), group_starts))[
            1
        ]  # The shorter one on a tie.
        ngram_counts = [np.maximum(lengths - order, 0) for order in range(MAX_ORDER)]

        penalty = np.exp(-(length_difference**2) / (2 * CIDER_SIGMA**2))
        cider = 10 * np.add.reduceat(np.mean(cosines, axis=0) * penalty, group_starts) / self._sizes
        return np.column_stack([lengths, closest, *matches, *ngram_counts]).astype(float), cider


def compute_bleu(sums: np.ndarray, order: int) -> np.ndarray:
    """Return BLEU ×100 from (..., 10) sums: caption length, closest reference length, 4 matches, 4 n-gram counts."""
    numerator_epsilon, denominator_epsilon = (
        1e-15,
        1e-9,
    )  # The COCO scorer's constants, which affect the scores of single captions.
    precision = (sums[..., 2 : 2 + order] + numerator_epsilon) / (
        sums[..., 2 + MAX_ORDER : 2 + MAX_ORDER + order] + denominator_epsilon
    )
    brevity = np.exp(np.minimum(0, 1 - (sums[..., 1] + denominator_epsilon) / (sums[..., 0] + numerator_epsilon)))
    return 100 * precision.prod(axis=-1) ** (1 / order) * brevity


def compute_rouge_l(caption: Sequence[str], references: Sequence[Sequence[str]]) -> float:
    """The F-measure of the best precision and the best recall of the longest common subsequence."""
    position_masks: dict[str, int] = {}
    for word_index, word in enumerate(caption):
        position_masks[word] = position_masks.get(word, 0) | 1 << word_index
    full_mask = (1 << len(caption)) - 1
    precision = recall = 0.0
    for reference in references:
        # A row of the dynamic-programming table as a bit vector (Hyyrö 2004): each zero bit is an increment.
        row = full_mask
        for word in reference:
            if word in position_masks:
                matched = row & position_masks[word]
                row = ((row + matched) | (row - matched)) & full_mask
        if common_length := len(caption) - row.bit_count():
            precision, recall = (
                max(precision, common_length / len(caption)),
                max(recall, common_length / len(reference)),
            )
    return (1 + ROUGE_BETA**2) * precision * recall / (recall + ROUGE_BETA**2 * precision) if recall else 0.0
