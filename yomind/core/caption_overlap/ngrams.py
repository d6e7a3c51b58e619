"""Counts of n-grams as flat arrays, and the TF-IDF vectors that CIDEr compares."""

from collections.abc import Sequence
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from yomind.core.caption_overlap.tokenization import tokenize

if TYPE_CHECKING:
    from scipy.sparse import csr_array

MAX_ORDER = 4


class NgramCounts(NamedTuple):
    """One entry for each distinct n-gram of each sentence, sorted by sentence. Every field is (entries,)."""

    sentence: np.ndarray
    ngram: np.ndarray
    frequency: np.ndarray


def pack_keys(high: np.ndarray, low: np.ndarray) -> np.ndarray:
    """Pack two arrays of integers below 2**31 into one array of keys, which sort by `high` first."""
    return high.astype(np.int64) << 32 | low


def unpack_keys(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return keys >> 32, keys & 0xFFFFFFFF


def find_keys(sorted_keys: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each key's insertion index in `sorted_keys`, and whether the key is present."""
    indices = np.searchsorted(sorted_keys, keys)
    return indices, np.append(sorted_keys, -1)[indices] == keys


class NgramIndex:
    """Assigns ids to the n-grams of `sentences`, separately for each order. `counts` holds their counts."""

    def __init__(self, sentences: Sequence[Sequence[str]]) -> None:
        self._word_ids = {word: index for index, word in enumerate(dict.fromkeys(chain.from_iterable(sentences)))}
        self._keys = [np.empty(0, np.int64)] * MAX_ORDER
        self.counts, self._keys = self._index_ngrams(sentences)
        self.sizes = [len(keys) for keys in self._keys]

    def count_ngrams(self, sentences: Sequence[Sequence[str]]) -> list[NgramCounts]:
        """Count other sentences' n-grams, by order. New n-grams get ids from `sizes[order]` upward."""
        return self._index_ngrams(sentences)[0]

    def _index_ngrams(self, sentences: Sequence[Sequence[str]]) -> tuple[list[NgramCounts], list[np.ndarray]]:
        word_ids = dict(self._word_ids)
        words = np.array(
            [word_ids.setdefault(word, len(word_ids)) for word in chain.from_iterable(sentences)], np.int64
        )
        lengths = np.array([len(sentence) for sentence in sentences], np.int64)
        sentence = np.repeat(np.arange(len(sentences)), lengths)
        end = np.cumsum(lengths)[sentence]
        start, ngram = np.arange(len(words)), np.zeros_like(words)
        counts, new_keys = [], []
        for order, known_keys in enumerate(self._keys):
            is_in_sentence = start + order < end[start]
            start = start[is_in_sentence]
            keys = pack_keys(
                ngram[is_in_sentence], words[start + order]
            )  # An n-gram is a shorter one and one more word.
            ngram, is_present = find_keys(known_keys, keys)
            unseen_keys, inverse = np.unique(keys[~is_present], return_inverse=True)
            ngram[~is_present] = len(known_keys) + inverse
            entries, frequency = np.unique(pack_keys(sentence[start], ngram), return_counts=True)
            counts.append(NgramCounts(*unpack_keys(entries), frequency))
            new_keys.append(unseen_keys)
        return counts, new_keys


def compute_idf(ngrams: np.ndarray, stimulus_count: int) -> np.ndarray:
    """Return log(stimulus_count / document frequency) by n-gram id. `ngrams` has an id once per stimulus."""
    return np.log(max(stimulus_count, 1)) - np.log(np.bincount(ngrams))


def compute_norms(counts: NgramCounts, weights: np.ndarray, sentence_count: int) -> np.ndarray:
    """Return each sentence's Euclidean norm, (sentences,), with 1 in place of 0 so that it can be a divisor."""
    norm = np.sqrt(np.bincount(counts.sentence, weights**2, minlength=sentence_count))
    return np.where(norm > 0, norm, 1.0)


def compute_tfidf_vectors(captions: Sequence[str], stimuli: Sequence[str] | np.ndarray) -> "csr_array":
    """CIDEr's vectors, (captions, n-grams), float32.

    Each order's part has length 1/2, so the dot product of two rows is their mean cosine over the four orders:
    a tenth of CIDEr, without its clipping and length penalty. `stimuli` names each caption's stimulus, for the
    document frequencies.
    """
    from scipy.sparse import csr_array, hstack

    if len(stimuli) != len(captions):
        raise ValueError(f"Got {len(captions)} captions but {len(stimuli)} stimuli. Name one stimulus per caption.")
    names, stimulus_indices = np.unique(stimuli, return_inverse=True)
    index = NgramIndex([tokenize(caption) for caption in captions])
    parts = []
    for counts, size in zip(index.counts, index.sizes):
        ngram_ids = unpack_keys(np.unique(pack_keys(stimulus_indices[counts.sentence], counts.ngram)))[1]
        weights = counts.frequency * compute_idf(ngram_ids, len(names))[counts.ngram]
        weights /= compute_norms(counts, weights, len(captions))[counts.sentence] * np.sqrt(MAX_ORDER)
        parts.append(csr_array((weights.astype(np.float32), (counts.sentence, counts.ngram)), (len(captions), size)))
    return hstack(parts, format="csr")
