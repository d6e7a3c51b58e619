"""`report.html`: scores beside their controls, plots, and a gallery, in one file.

`metrics_file.MetricsFile` gives the layout of `metrics.json`. The report omits whatever part is absent, and displays a
name that `LABELS` lacks unchanged.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from yomind.core.reporting import ImageSource, Thumbnails, encode_data_uri, write_page
from yomind.evaluation.headline import format_headline, format_p_value
from yomind.evaluation.metrics import METRICS
from yomind.evaluation.metrics_file import Condition, MetricsFile, get_task_directory

LABELS = {
    "averaged": "Repeats averaged",
    "single": "Single trials",
    "model": "Model",
    "shuffled": "Shuffled brains",
    "constant": "Best constant sentence",
    "nearest_in_time": "Nearest trial in time",
    "time_leak": "Check for a leak through time",
    "ridge_nearest": "Ridge, nearest caption",
    "ridge_consensus": "Ridge, consensus caption",
    **{name: metric.label for name, metric in METRICS.items()},
    "accuracy": "Accuracy",
    "retrieval": "Brain-to-image retrieval, top 1",
    "retrieval_top5": "Brain-to-image retrieval, top 5",
    "two_way": "Two-way identification",
    "identification": "Retrieval and identification",
    "copied": "Copied from training",
    "by_distance": "Score by distance",
    "by_confidence": "Score by confidence",
    "permutation_test": "Permutation test",
    "brainhub": "BrainHub's format",
}
_CONTROL_DESCRIPTIONS = {
    "shuffled": "The model, given the activity for another stimulus or block: what it scores with no information.",
    "constant": "One training caption for every stimulus: the score that needs no brain data.",
    "nearest_in_time": "The caption of the nearest training trial in time: the score from trial order alone.",
    "ridge_nearest": "A linear map from voxels to CLIP's space, then the nearest training caption.",
    "ridge_consensus": "The same map, then the training caption that agrees best with those nearby.",
}
FIGURE_PIXELS = 1200
MIN_UNIT_COUNT = 6  # the smallest two-sided p-value is 2 / 2**units


@dataclass(frozen=True)
class GalleryItem:
    """One decoded caption. `cider` is ×100. Only the first image given for a stimulus is read."""

    subject: str
    stimulus: str
    caption: str
    references: Sequence[str]
    cider: float | None = None
    confidence: float | None = None
    image: ImageSource | None = None


def write_report(
    path: Path, metrics: MetricsFile, gallery: Sequence[GalleryItem] = (), confusion_figure: Path | None = None
) -> None:
    """Write the report for `metrics`."""
    thumbnails = Thumbnails()
    for item in gallery:
        thumbnails.add(item.stimulus, item.image)
    conditions = metrics.get("conditions") or {}
    systems = {system for condition in conditions.values() for system in condition.get("systems") or ()}
    sorts = {"cider": "CIDEr", "confidence": "Confidence"}
    write_page(
        path,
        Path(__file__).with_name("report.html.jinja"),
        model=metrics.get("model"),
        dataset=metrics.get("dataset"),
        origin=metrics.get("origin"),
        simulated=metrics.get("simulated"),
        not_evidence=metrics.get("not_evidence"),
        headline=format_headline(metrics, LABELS),
        task=describe_task(metrics),
        seen=describe_seen_stimuli(metrics),
        cross_validation=describe_cross_validation(metrics),
        confusion_figure=confusion_figure and encode_data_uri(confusion_figure, FIGURE_PIXELS, "PNG"),
        other_tasks={
            name: (get_task_directory(index, name), format_headline(result, LABELS))
            for index, (name, result) in enumerate(metrics.get("other_tasks", {}).items(), 1)
        },
        failed={key: error for part in conditions.values() for key, error in (part.get("failed") or {}).items()},
        describe_units=describe_units,
        provenance=describe_provenance(metrics),
        constant=metrics.get("constant_caption"),
        conditions=conditions,
        skipped={key: reason for part in conditions.values() for key, reason in (part.get("skipped") or {}).items()},
        controls={system: text for system, text in _CONTROL_DESCRIPTIONS.items() if system in systems},
        items=gallery,
        sorts={key: label for key, label in sorts.items() if any(getattr(item, key) is not None for item in gallery)},
        thumbnails=thumbnails,
        label=lambda name: LABELS.get(name, name),
    )


def describe_provenance(metrics: MetricsFile) -> str:
    """Return a sentence that names the references and the CLIP model."""
    clip = metrics.get("clip")
    parts = {"References": metrics.get("references"), "CLIP": "random (untrained)" if clip == "random" else clip}
    return " ".join(f"{name}: {value}." for name, value in parts.items() if value)


def describe_task(metrics: MetricsFile) -> str:
    """Return a sentence that names the scored task, or "" unless the dataset has several."""
    if not metrics.get("task"):
        return ""
    training_task = metrics.get("training_task")
    return f"Task: {metrics['task']}." + (f" The model was trained on {training_task}." if training_task else "")


def describe_cross_validation(metrics: MetricsFile) -> str:
    """Return sentences on the folds and the permutation test, or "" for a single model."""
    if not (summary := metrics.get("cross_validation")):
        return ""
    sentences = [f"Cross-validated by {summary['group_by']}, in {len(summary['folds'])} folds."]
    if matrix := summary.get("confusion_matrix"):
        correct_count = sum(row[index] for index, row in enumerate(matrix["counts"]))
        sentences.append(f"{correct_count:,} of {sum(map(sum, matrix['counts'])):,} captions name the right category.")
    if test := summary.get("permutation_test"):
        sentences.append(
            f"Accuracy is {test['accuracy']:.1f}%, against {test['chance']:.1f}% with the labels permuted within runs "
            f"({format_p_value(test['p_value'])})."
        )
    return " ".join(sentences)


def describe_seen_stimuli(metrics: MetricsFile) -> str:
    """Return a sentence on the test stimuli that training also had, or "" if there are none."""
    counts = metrics.get("seen_in_training")
    if not counts or not (counts["stimuli"] or counts["categories"]):
        return ""
    by_stimulus = f"{counts['stimuli']:,} were also seen in training, in other trials" if counts["stimuli"] else ""
    by_category = f"{counts['categories']:,} are of categories seen in training" if counts["categories"] else ""
    return (
        f"Of the {counts['total']:,} test stimuli, {', and '.join(filter(None, [by_stimulus, by_category]))}. "
        "Their scores measure the recognition of known stimuli or categories, not the description of new ones."
    )


def describe_units(condition: Condition) -> str:
    """Return a sentence on the resampling units, or "" if they are the stimuli and are enough for a test."""
    count, sentences = condition.get("units"), []
    if count and count != condition.get("stimuli"):
        sentences.append(f"Consecutive trials are dependent, so the stimuli are resampled in {count:,} block(s).")
    if count and count < MIN_UNIT_COUNT:
        sentences.append(f"With fewer than {MIN_UNIT_COUNT} independent units, no p-value can be below 0.05.")
    return " ".join(sentences)
