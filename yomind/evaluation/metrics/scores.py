"""Reference captions, prepared once and then used to score any number of systems."""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from yomind.core.caption_overlap.scorer import OverlapScorer, tokenize_caption
from yomind.core.statistics import AdditiveScore
from yomind.evaluation.metrics.external import CaptionPair, MetricFailedError, MetricUnavailableError
from yomind.evaluation.metrics.registry import FAST_METRICS, METRICS, choose_metrics

logger = logging.getLogger(__name__)


@dataclass
class Scores:
    """One system's scores by metric. `skipped` says what to install for each metric whose software is absent."""

    statistics: dict[str, AdditiveScore]
    skipped: dict[str, str] = field(default_factory=dict)

    @property
    def values(self) -> dict[str, float]:
        """Each metric ×100, over all stimuli."""
        return {metric: score.compute_value() for metric, score in self.statistics.items()}

    def per_caption(self, metric: str) -> np.ndarray:
        """Return each caption's score ×100, (captions,). BLEU and Java METEOR are not the means of these."""
        return self.statistics[metric].formula(self.statistics[metric].terms)


class References(OverlapScorer):
    """The reference captions of some stimuli, a list for each. CIDEr's n-gram weights come from these alone."""

    def score(
        self, captions: Sequence[str], metrics: Sequence[str] = FAST_METRICS, time_limit: float | None = None
    ) -> Scores:
        """Score one caption per stimulus, in the order of the references. See `score_batches` for `time_limit`."""
        if isinstance(captions, str) or len(captions) != len(self.tokens):
            raise ValueError(f"Got {len(captions)} captions for {len(self.tokens)} stimuli. Give one for each.")
        return score_batches([(self, captions, np.arange(len(captions)))], metrics, time_limit)


def score_batches(
    batches: Sequence[tuple[References, Sequence[str], np.ndarray]],
    metrics: Sequence[str],
    time_limit: float | None = None,
) -> Scores:
    """Score batches of (references, captions, each caption's stimulus index), starting Java once per metric.

    The result has an item for each caption, batch after batch. METEOR and SPICE each get `time_limit` seconds, by
    default 300 plus 0.25 per caption.

    Raises:
        MetricFailedError: an installed scorer crashed or timed out
    """
    metrics = choose_metrics(metrics)
    if time_limit is not None and not 0 < time_limit <= 1e6:
        raise ValueError(f"time_limit must be above 0 and at most 1,000,000 seconds, not {time_limit}.")
    tokenized = [(group, list(map(tokenize_caption, captions)), stimuli) for group, captions, stimuli in batches]
    scores = Scores({})
    if fast_metrics := [name for name in metrics if name in FAST_METRICS]:
        parts = [group.compute_scores(captions, stimuli) for group, captions, stimuli in tokenized]
        for name in fast_metrics:
            terms = np.concatenate([part[name].terms for part in parts])
            scores.statistics[name] = AdditiveScore(terms, parts[0][name].formula)
    if scorers := {name: scorer for name in metrics if (scorer := METRICS[name].score_pairs)}:
        pairs = (
            (" ".join(caption), tuple(map(" ".join, group.tokens[index])))
            for group, captions, stimuli in tokenized
            for caption, index in zip(captions, stimuli)
        )
        pair_indices: dict[CaptionPair, int] = {}  # Each distinct pair is scored once.
        rows = [pair_indices.setdefault(pair, len(pair_indices)) for pair in pairs]
        timeout = time_limit or 300 + len(pair_indices) / 4
        with ThreadPoolExecutor() as pool:  # Java starts while NLTK runs.
            futures = {name: pool.submit(scorer, list(pair_indices), timeout) for name, scorer in scorers.items()}
        for name, future in futures.items():
            try:
                scores.statistics[name] = future.result().select_items(rows)
            except MetricUnavailableError as error:
                scores.skipped[name] = str(error)
                logger.warning("Skipped %s: %s.", name, error)
            except MetricFailedError as error:
                raise MetricFailedError(f"{name} failed: {error}. Omit it from metrics to get the others.") from error
    return scores
