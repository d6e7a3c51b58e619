"""Everything that scoring needs from a model and its training set, so that it can be pooled over several models."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from dataset_scripts.store import PreparedDataset
from modeling_yomind.voxel_statistics import group_rows
from yomind.core.reporting import get_display_name
from yomind.core.split_assessment import assess_timelines
from yomind.core.time_leak import Timeline
from yomind.evaluation.comparison import find_copied_captions
from yomind.evaluation.controls import shuffle_rows
from yomind.evaluation.errors import ErrorLog
from yomind.evaluation.metrics_file import MetricsFile
from yomind.evaluation.predictions import Predictions
from yomind.evaluation.references import ReferenceSelection
from yomind.evaluation.training_set import TrainingSet
from yomind.trained_models.loading import TrainedModel
from yomind.trained_models.provenance import find_seen_categories, find_seen_stimuli


@dataclass
class HeldOutResults:
    """The captions of the test trials, unscored. `captions` and `copied` are by condition, then system, then row."""

    header: MetricsFile  # the entries besides "conditions"
    conditions: dict[str, Predictions]  # the model's: "averaged" and optionally "single"
    captions: dict[str, dict[str, list[str]]]
    units: dict[str, int]  # each stimulus's resampling unit
    copied: dict[str, dict[str, list[bool]]] = field(default_factory=dict)  # whether it equals a training caption
    distances: dict[str, float] = field(default_factory=dict)  # each stimulus's distance from the training set


def compute_held_out_results(
    trained: TrainedModel,
    data: PreparedDataset,
    conditions: dict[str, Predictions],
    references: ReferenceSelection,
    errors: ErrorLog,
    controls: bool,
    seed: int,
) -> HeldOutResults:
    """Assess the split and, if `controls` is set, fit them. `errors` receives each part that is skipped or fails."""
    training, averaged = TrainingSet(trained, data, references.file), conditions["averaged"]
    tests = {subject: data.trials(subject, "test") for subject in dict.fromkeys(averaged.subjects)}
    timelines = {}
    with errors.capture_errors("time_leak"):
        timelines = training.build_timelines(tests, references.texts)
    decoded = {
        stimulus: [averaged.captions[row].text for row in rows]
        for stimulus, rows in group_rows(averaged.stimuli).items()
    }
    units, not_evidence = assess_timelines(tests.values(), timelines, references.texts, decoded)
    header: MetricsFile = {
        "model": get_display_name(trained.name),
        "dataset": get_display_name(data.name),
        "origin": data.origin,
        "simulated": data.simulated,
        "not_evidence": not_evidence,
        "references": references.source,
        "clip": training.clip,
        "constant_caption": None,
    }
    if data.test_task is not None:
        header |= {"task": data.test_task, "training_task": trained.get_recipe().task}
    if data.is_category_design:
        seen, stimuli = trained.model.get_buffer("seen"), list(references.texts)
        header["seen_in_training"] = {
            "total": len(stimuli),
            "stimuli": len(find_seen_stimuli(seen, data, stimuli)),
            "categories": len(find_seen_categories(seen, data, stimuli)),
        }
    captions = {name: {"model": predictions.texts} for name, predictions in conditions.items()}
    results = HeldOutResults(header, conditions, captions, units)
    if controls:
        _add_controls(results, training, timelines, errors, seed)
        with errors.capture_errors("by_distance"):
            results.distances = training.compute_distances(references.texts)
    return results


def _add_controls(
    results: HeldOutResults, training: TrainingSet, timelines: Mapping[str, Timeline], errors: ErrorLog, seed: int
) -> None:
    """Add each applicable control to `results.captions`."""
    captions, training_captions = results.captions, None
    with errors.capture_errors("shuffled"):
        for name, predictions in results.conditions.items():
            rows = shuffle_rows(predictions.subjects, [results.units[item] for item in predictions.stimuli], seed)
            captions[name]["shuffled"] = [predictions.captions[row].text for row in rows]
    with errors.capture_errors("constant", "copied"):
        groups = (group for texts in training.texts_by_subject.values() for group in texts.values())
        training_captions = {text for group in groups for text in group}
        results.header["constant_caption"] = constant = training.find_best_constant()
        for systems in captions.values():
            systems["constant"] = [constant] * len(systems["model"])
    if any(timeline.is_ordered for timeline in timelines.values()):
        with errors.capture_errors("nearest_in_time"):
            for name, predictions in results.conditions.items():
                captions[name]["nearest_in_time"] = training.caption_by_time(predictions, timelines)
    with errors.capture_errors("ridge_nearest", "ridge_consensus"):
        for name, systems in training.caption_by_ridge(results.conditions).items():
            captions[name].update(systems)
    if training_captions is not None:
        results.copied = {name: find_copied_captions(systems, training_captions) for name, systems in captions.items()}
