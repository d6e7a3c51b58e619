"""The caption metrics by name. To add a text metric, add one `Metric` record to `METRICS`."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from yomind.core.statistics import AdditiveScore
from yomind.evaluation.metrics.external import CaptionPair
from yomind.evaluation.metrics.meteor import score_java_meteor, score_nltk_meteor
from yomind.evaluation.metrics.spice import score_spice


class Metric(NamedTuple):
    """A caption metric ×100.

    Attributes:
        groups: the names that select it together with others. `OverlapScorer` computes the group "fast", and
            `ClipScorer` the group "clip".
        score_pairs: computes any other metric from (pairs, timeout in seconds)
        is_in_summary: whether `eval`'s terminal table has a column for it
    """

    label: str
    groups: tuple[str, ...] = ()
    score_pairs: Callable[[Sequence[CaptionPair], float], AdditiveScore] | None = None
    is_in_summary: bool = False


METRICS = {
    "bleu1": Metric("BLEU-1", ("fast", "bleu"), is_in_summary=True),
    "bleu2": Metric("BLEU-2", ("fast", "bleu")),
    "bleu3": Metric("BLEU-3", ("fast", "bleu")),
    "bleu4": Metric("BLEU-4", ("fast", "bleu"), is_in_summary=True),
    "rouge_l": Metric("ROUGE-L", ("fast",), is_in_summary=True),
    "cider": Metric("CIDEr", ("fast",), is_in_summary=True),
    "meteor_java": Metric("METEOR (Java)", score_pairs=score_java_meteor, is_in_summary=True),
    "meteor_nltk": Metric("METEOR (NLTK)", score_pairs=score_nltk_meteor),
    "spice": Metric("SPICE", score_pairs=score_spice, is_in_summary=True),
    "caption_two_way": Metric("Caption two-way", ("clip",), is_in_summary=True),
    "clip_score": Metric("CLIPScore", ("clip",), is_in_summary=True),
    "ref_clip_score": Metric("RefCLIPScore", ("clip",)),
}
FAST_METRICS = tuple(name for name, metric in METRICS.items() if "fast" in metric.groups)
CLIP_METRICS = tuple(name for name, metric in METRICS.items() if "clip" in metric.groups)
ALL_METRICS = tuple(name for name in METRICS if name not in CLIP_METRICS)  # all that need only text


def split_names(names: str | Sequence[str]) -> list[str]:
    """Return lowercase names, from a list or from text that separates them by commas or spaces."""
    return (names if isinstance(names, str) else " ".join(names)).lower().replace(",", " ").split()


def choose_metrics(names: str | Sequence[str], available: Sequence[str] = ALL_METRICS) -> list[str]:
    """Return the metrics of `available` that `names` selects, each by its own name, by a group or by "all"."""
    selectors = {name: (name, *METRICS[name].groups, "all") for name in available}
    choices = dict.fromkeys([*available, *(name for group in selectors.values() for name in group)])
    requested = set(split_names(names))
    if (unknown := requested - choices.keys()) or not requested:
        raise ValueError(f"Unknown metric {', '.join(sorted(unknown))!r}. Choose from {', '.join(choices)}.")
    return [name for name in available if requested.intersection(selectors[name])]
