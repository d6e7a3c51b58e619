"""One evaluation's scores, and the `metrics.json` and `report.html` that hold them."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from dataset_scripts.categories import CATEGORY
from dataset_scripts.store import PreparedDataset
from yomind.evaluation.category_accuracy import CategoryScorer
from yomind.evaluation.clip_metrics import ClipScorer
from yomind.evaluation.comparison import Comparison
from yomind.evaluation.errors import ErrorLog, NotApplicableError
from yomind.evaluation.held_out import HeldOutResults
from yomind.evaluation.metrics.registry import CLIP_METRICS, FAST_METRICS
from yomind.evaluation.metrics_file import METRICS_FILE, REPORT_FILE, Condition, MetricsFile
from yomind.evaluation.report import GalleryItem, write_report
from yomind.evaluation.slow_metrics import SlowMetrics
from yomind.evaluation.training_set import require_clip_name


class Evaluation:
    """The model and its controls, scored with the fast metrics on construction. Its methods work in any order.

    Args:
        references: the captions of each test stimulus
        errors: receives each part that is skipped or fails
    """

    def __init__(
        self,
        data: PreparedDataset,
        results: HeldOutResults,
        references: Mapping[str, Sequence[str]],
        errors: ErrorLog,
        *,
        resamples: int,
        seed: int,
    ) -> None:
        self._data, self._references, self._errors = data, references, errors
        self._header, self._conditions, self._copied = results.header, results.conditions, results.copied
        self._extras: dict[str, Condition] = {name: {} for name in self._conditions}
        self.comparisons = {
            name: Comparison(
                rows.subjects,
                rows.stimuli,
                results.captions[name],
                references,
                FAST_METRICS,
                resamples=resamples,
                seed=seed,
                units=results.units,
            )
            for name, rows in self._conditions.items()
        }
        if CATEGORY in data.attribute_names:
            self._add_accuracy()
        if results.distances:
            with errors.capture_errors("by_distance"):
                for name, predictions in self._conditions.items():
                    values = [results.distances[stimulus] for stimulus in predictions.stimuli]
                    self._extras[name]["by_distance"] = self.comparisons[name].by_bin(values)
        with errors.capture_errors("by_confidence"):
            for name, predictions in self._conditions.items():
                values = [caption.confidence for caption in predictions.captions]
                self._extras[name]["by_confidence"] = self.comparisons[name].by_bin(values)

    def add_slow_metrics(self, metrics: SlowMetrics) -> None:
        if metrics.is_default:
            self._errors.skipped["spice"] = "It is slow, so it is computed only if metrics includes spice or all."
        if metrics.has_clip_metrics:
            self._add_clip_metrics()
        for metric in metrics.text_metrics:
            with self._errors.capture_errors(metric):
                for name in ["averaged"] if metrics.is_default else self.comparisons:
                    self.comparisons[name].add_text_metrics([metric])

    def _add_clip_metrics(self) -> None:
        with self._errors.capture_errors(*CLIP_METRICS, "identification"):
            scorer = ClipScorer(self._data, self._references, require_clip_name(self._header["clip"]))
            with self._errors.capture_errors("caption_two_way"):
                for name, rows in self._conditions.items():
                    # Another fold's stimuli are no fair alternatives, since the model was trained on them.
                    pools = [f"{fold} {subject}" for fold, subject in zip(rows.folds, rows.subjects)] or rows.subjects
                    for system, captions in self.comparisons[name].captions.items():
                        accuracy = scorer.identify_captions(pools, rows.stimuli, captions)
                        self.comparisons[name].add_metric("caption_two_way", {system: accuracy.numpy()})
            with self._errors.capture_errors("clip_score", "ref_clip_score", "identification"):
                self._add_image_metrics(scorer)

    def _add_accuracy(self) -> None:
        with self._errors.capture_errors("accuracy"):
            scorer = CategoryScorer(self._data, self._references)
            for name, comparison in self.comparisons.items():
                for system, captions in comparison.captions.items():
                    comparison.add_metric(
                        "accuracy", {system: scorer.score_captions(self._conditions[name].stimuli, captions)}
                    )

    def _add_image_metrics(self, scorer: ClipScorer) -> None:
        if not self._data.has_images:
            raise NotApplicableError(f"{self._data.name} has no images. Prepare it with images.")
        for name, comparison in self.comparisons.items():
            for system, captions in comparison.captions.items():
                for metric, values in scorer.score_captions(self._conditions[name].stimuli, captions).items():
                    comparison.add_metric(metric, {system: values.numpy()})
        with self._errors.capture_errors("identification"):
            for name, rows in self._conditions.items():
                if rows.folds:
                    raise NotApplicableError("Each fold's model was trained on the other folds' test images.")
                if not rows.embeddings:
                    raise NotApplicableError("The model has no alignment, so no embedding in CLIP's space.")
                tasks = scorer.identify_stimuli(rows.subjects, rows.stimuli, torch.stack(rows.embeddings))
                self._extras[name]["identification"] = {
                    task: self.comparisons[name].identification(accuracy.numpy(), pool, chance)
                    for task, (accuracy, pool, chance) in tasks.items()
                }

    def write_results(
        self,
        output_directory: Path,
        other_tasks: Mapping[str, MetricsFile] | None = None,
        confusion_figure: Path | None = None,
    ) -> MetricsFile:
        """Write `metrics.json` and `report.html` with the scores so far, and return the former's content."""
        conditions = {}
        for name, comparison in self.comparisons.items():
            conditions[name] = comparison.summary(copied=self._copied.get(name)) | self._extras[name]
            conditions[name]["skipped"] |= self._errors.skipped
            conditions[name]["failed"] = self._errors.format_failures()
        result = self._header | {"conditions": conditions}
        if other_tasks:
            result["other_tasks"] = dict(other_tasks)
        output_directory.mkdir(parents=True, exist_ok=True)
        (output_directory / METRICS_FILE).write_text(json.dumps(result, indent=2), "utf-8")
        rows, cider = self._conditions["averaged"], self.comparisons["averaged"].scores["model"].per_caption("cider")
        images = dict(self._data.images(self._references)) if self._data.has_images else {}
        gallery = [
            GalleryItem(subject, stimulus, text, self._references[stimulus], score, confidence, images.get(stimulus))
            for subject, stimulus, (text, confidence), score in zip(
                rows.subjects, rows.stimuli, rows.captions, cider.tolist()
            )
        ]
        write_report(output_directory / REPORT_FILE, result, gallery, confusion_figure)
        return result
