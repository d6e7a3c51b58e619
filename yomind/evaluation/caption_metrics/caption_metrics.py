"""The script that `evaluate.load` reads. It only wraps the scorer, because `evaluate` imports torch."""

from collections.abc import Sequence

import datasets
import evaluate

from yomind.evaluation.metrics import ALL_METRICS, References

_USAGE = """
Args:
    predictions: one caption per stimulus.
    references: for each stimulus, a list of captions, or one caption.
    metrics: metric names, or "fast" for BLEU, ROUGE-L and CIDEr. By default, all that can be computed here.
    time_limit: seconds for each METEOR and for SPICE.
Returns:
    Scores x100 under bleu1 to bleu4, rouge_l, cider, meteor_java, meteor_nltk and spice. If software is
    missing, `skipped` says what to install for each.
"""


class CaptionMetrics(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        text = datasets.Value("string")
        return evaluate.MetricInfo(
            description="BLEU, ROUGE-L, CIDEr, METEOR and SPICE, as the COCO caption scorer computes them.",
            citation="",
            inputs_description=_USAGE,
            features=[
                datasets.Features({"predictions": text, "references": kind}) for kind in (datasets.Sequence(text), text)
            ],
        )

    def _compute(
        self,
        predictions: list[str],
        references: list[list[str]] | list[str],
        metrics: Sequence[str] = ALL_METRICS,
        time_limit: float | None = None,
    ) -> dict[str, float | dict[str, str]]:
        groups = [[group] if isinstance(group, str) else group for group in references]
        scores = References(groups).score(predictions, metrics, time_limit)
        return {**scores.values, **({"skipped": scores.skipped} if scores.skipped else {})}
