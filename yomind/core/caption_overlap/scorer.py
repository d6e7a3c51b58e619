"""The overlap metrics of captions against fixed references."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from yomind.core.caption_overlap.formulas import BLEU_TERM_COUNT, NgramScorer, compute_bleu, compute_rouge_l
from yomind.core.caption_overlap.tokenization import tokenize
from yomind.core.statistics import AdditiveScore, to_additive_score

MAX_CAPTION_CHARACTERS = 20_000


def tokenize_caption(caption: str) -> tuple[str, ...]:
    """Validate and tokenize `caption`. Unlike lists, tuples of strings are not tracked by the garbage collector."""
    if not isinstance(caption, str):
        raise ValueError(f"A caption must be text, but one is {caption!r:.80}.")
    if len(caption) > MAX_CAPTION_CHARACTERS:
        raise ValueError(
            f"The caption {caption[:40]!r}... has {len(caption):,} characters; the limit is {MAX_CAPTION_CHARACTERS:,}."
        )
    return tuple(tokenize(caption))


class OverlapScorer:
    """The reference captions of some stimuli, a list for each. CIDEr's n-gram weights come from these alone."""

    def __init__(self, references: Sequence[Sequence[str]]) -> None:
        if not len(references) or any(isinstance(group, str) or not len(group) for group in references):
            raise ValueError("Each stimulus needs a list of one or more reference captions.")
        self.tokens = [[tokenize_caption(text) for text in group] for group in references]
        self._ngram_scorer = NgramScorer(self.tokens)

    def compute_values(self, captions: Sequence[str]) -> dict[str, float]:
        """Return bleu1 to bleu4, rouge_l and cider ×100, for one caption per stimulus."""
        scores = self.compute_scores(list(map(tokenize_caption, captions)), np.arange(len(captions)))
        return {metric: score.compute_value() for metric, score in scores.items()}

    def compute_scores(self, captions: Sequence[Sequence[str]], stimuli: np.ndarray) -> dict[str, AdditiveScore]:
        """Score tokenized `captions` ×100. `stimuli`, (captions,), indexes the references and may repeat."""
        bleu_terms, cider = np.empty((len(captions), BLEU_TERM_COUNT)), np.empty(len(captions))
        pending_rows = np.arange(len(captions))
        while len(pending_rows):  # Each iteration scores at most one caption per stimulus.
            indices, first = np.unique(stimuli[pending_rows], return_index=True)
            rows, pending_rows = pending_rows[first], np.delete(pending_rows, first)
            selected = {index: captions[row] for index, row in zip(indices.tolist(), rows.tolist())}
            results = self._ngram_scorer([selected.get(index, ()) for index in range(len(self.tokens))])
            bleu_terms[rows], cider[rows] = (result[indices] for result in results)
        rouge = [100 * compute_rouge_l(caption, self.tokens[index]) for caption, index in zip(captions, stimuli)]
        bleu = {f"bleu{order}": AdditiveScore(bleu_terms, partial(compute_bleu, order=order)) for order in range(1, 5)}
        return bleu | {"rouge_l": to_additive_score(rouge), "cider": to_additive_score(100 * cider)}
