"""Caption metrics that match the COCO caption scorer. Nothing here imports torch."""

from yomind.evaluation.metrics.registry import ALL_METRICS, FAST_METRICS, METRICS, choose_metrics, split_names
from yomind.evaluation.metrics.scores import References, Scores

__all__ = ["ALL_METRICS", "FAST_METRICS", "METRICS", "References", "Scores", "choose_metrics", "split_names"]
