"""METEOR 1.5 by the official Java scorer, and NLTK's METEOR, whose 2007 formula scores about twice as high."""

import time
from collections.abc import Sequence

import numpy as np

from yomind.core.statistics import AdditiveScore, to_additive_score
from yomind.evaluation.metrics.external import (
    INSTALL_EXTRA,
    TIMEOUT_MESSAGE,
    CaptionPair,
    MetricFailedError,
    MetricUnavailableError,
    find_coco_scorer_directory,
    run_java,
)

# METEOR 1.5's parameters for English, and its weights for exact, stem, synonym and paraphrase matches.
ALPHA, BETA, GAMMA, DELTA = 0.85, 0.2, 0.6, 0.75
STAGE_WEIGHTS = np.array([1.0, 0.6, 0.8, 0.6])
_COLUMN_COUNT = 23


def score_java_meteor(pairs: Sequence[CaptionPair], timeout: float) -> AdditiveScore:
    """Align all pairs in one Java process, because Java starts slowly."""
    jar = find_coco_scorer_directory() / "meteor" / "meteor-1.5.jar"
    lines = (" ||| ".join(text.replace("|||", "") for text in ("SCORE", *group, caption)) for caption, group in pairs)
    arguments = ["-Xmx2G", "-jar", str(jar), "-", "-", "-stdio", "-l", "en", "-norm"]
    output = run_java(arguments, timeout, "\n".join(lines) + "\n")
    rows = [row for line in output.splitlines() if len(row := line.split()) == _COLUMN_COUNT]
    if len(rows) != len(pairs):
        raise MetricFailedError(f"the Java scorer returned results for {len(rows)} of {len(pairs)} captions")
    counts = np.array(rows, float)

    # Pairs of columns are (caption, reference). Each stage has a pair for content words, then one for function words.
    length, function_words, chunks, matched = counts[:, 0:2], counts[:, 2:4], counts[:, 20], counts[:, 21:23]
    matches = np.einsum("pskc,s,k->pc", counts[:, 4:20].reshape(-1, 4, 2, 2), STAGE_WEIGHTS, [DELTA, 1 - DELTA])
    weighted_length = DELTA * (length - function_words) + (1 - DELTA) * function_words
    is_exact_match = (matched == length).all(axis=1) & (chunks == 1)
    terms = np.column_stack([matches, weighted_length, np.where(is_exact_match, 0, chunks), matched.mean(axis=1)])
    return AdditiveScore(terms, _compute_meteor)


def _compute_meteor(sums: np.ndarray) -> np.ndarray:
    """METEOR ×100 from (..., 6) sums: weighted matches and lengths of caption and reference, chunks, matched words."""
    with np.errstate(divide="ignore", invalid="ignore"):
        precision, recall = sums[..., 0] / sums[..., 2], sums[..., 1] / sums[..., 3]
        mean = precision * recall / (ALPHA * precision + (1 - ALPHA) * recall)
        return 100 * np.nan_to_num(mean * (1 - GAMMA * (sums[..., 4] / sums[..., 5]) ** BETA))


def score_nltk_meteor(pairs: Sequence[CaptionPair], timeout: float) -> AdditiveScore:
    deadline, values = time.monotonic() + timeout, []
    try:
        from nltk.corpus import wordnet
        from nltk.translate.meteor_score import meteor_score

        wordnet.ensure_loaded()
    except ImportError:
        raise MetricUnavailableError(f"needs NLTK: {INSTALL_EXTRA}") from None
    except LookupError:
        raise MetricUnavailableError("needs WordNet: run `python -m nltk.downloader wordnet`") from None
    for caption, group in pairs:
        if time.monotonic() > deadline:
            raise MetricFailedError(TIMEOUT_MESSAGE.format(timeout))
        values.append(100 * meteor_score(map(str.split, group), caption.split(), wordnet=wordnet))
    return to_additive_score(values)
