"""Which of the slow, optional metrics an evaluation computes."""

from collections.abc import Sequence
from typing import NamedTuple

from yomind.evaluation.metrics.registry import CLIP_METRICS, METRICS, choose_metrics, split_names

DEFAULT_METRICS = ("clip", "meteor_java", "meteor_nltk")


class SlowMetrics(NamedTuple):
    text_metrics: list[str]
    has_clip_metrics: bool
    is_default: bool  # `text_metrics` are then computed only for averaged repeats


def select_slow_metrics(metrics: str | Sequence[str] | None) -> SlowMetrics:
    """Parse the parameter `metrics` of `evaluate`. An unknown name raises `ValueError`."""
    selected = choose_metrics(["fast", *split_names(DEFAULT_METRICS if metrics is None else metrics)], list(METRICS))
    text_metrics = [name for name in selected if METRICS[name].score_pairs]
    return SlowMetrics(text_metrics, any(name in CLIP_METRICS for name in selected), metrics is None)
