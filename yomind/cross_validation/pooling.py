"""Combining the folds' results, and the scores that need all folds' categories."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain

import pandas as pd

from dataset_scripts.categories import CATEGORY
from yomind.cross_validation.confusion import count_confusions, index_categories
from yomind.cross_validation.folds import FoldDataset
from yomind.cross_validation.permutation import run_permutation_test
from yomind.evaluation.caption_files import PredictionRecord
from yomind.evaluation.errors import ErrorLog
from yomind.evaluation.held_out import HeldOutResults
from yomind.evaluation.metrics_file import CrossValidation
from yomind.evaluation.predictions import Predictions


def pool_results(parts: Sequence[HeldOutResults]) -> HeldOutResults:
    """Concatenate the rows of folds that share no test stimulus. A control is kept only if every fold has it."""
    header = parts[0].header.copy()
    header["not_evidence"] = next(filter(None, (part.header["not_evidence"] for part in parts)), None)
    if len({part.header["constant_caption"] for part in parts}) > 1:
        header["constant_caption"] = None
    if "seen_in_training" in header:
        counts = [part.header["seen_in_training"] for part in parts]
        header["seen_in_training"] = {
            "total": sum(count["total"] for count in counts),
            "stimuli": sum(count["stimuli"] for count in counts),
            "categories": sum(count["categories"] for count in counts),
        }
    pooled = HeldOutResults(header, {}, {}, {})
    for name, first in parts[0].conditions.items():
        pooled.conditions[name] = rows = Predictions(first.single)
        for number, part in enumerate(parts, 1):
            rows.subjects += part.conditions[name].subjects
            rows.stimuli += part.conditions[name].stimuli
            rows.captions += part.conditions[name].captions
            rows.folds += [number] * len(part.conditions[name].stimuli)
        pooled.captions[name] = _concatenate_systems([part.captions[name] for part in parts])
        pooled.copied[name] = _concatenate_systems([part.copied.get(name, {}) for part in parts])
    for part in parts:
        offset = max(pooled.units.values(), default=-1) + 1
        pooled.units |= {stimulus: offset + unit for stimulus, unit in part.units.items()}
        if all(other.distances for other in parts):
            pooled.distances |= part.distances
    return pooled


def iterate_records(parts: Sequence[HeldOutResults], condition: str) -> Iterator[PredictionRecord]:
    """Yield the lines of a predictions file, each with its fold's number."""
    for number, part in enumerate(parts, 1):
        yield from ({**record, "fold": number} for record in part.conditions[condition].records())


def add_category_results(
    summary: CrossValidation,
    folds: Sequence[FoldDataset],
    predictions: Predictions,
    errors: ErrorLog,
    resamples: int,
    seed: int,
) -> None:
    """Add the confusion matrix and the permutation test of the pooled, averaged `predictions` to `summary`."""
    data = folds[0]
    categories, labels, predicted = index_categories(
        data.get_attribute(CATEGORY, predictions.stimuli), predictions.texts, data.get_attribute(CATEGORY, data.stimuli)
    )
    summary["confusion_matrix"] = count_confusions(categories, labels, predicted)
    rows = pd.DataFrame({"subject": predictions.subjects, "stimulus": predictions.stimuli, "fold": predictions.folds})
    # An average over several runs counts for the run of its first trial.
    tests = pd.concat(fold.table[fold.table.split == "test"] for fold in folds).drop_duplicates(["subject", "stimulus"])
    rows = tests.merge(rows.assign(label=labels, predicted=predicted), on=["subject", "stimulus"])
    with errors.capture_errors("permutation_test"):
        summary["permutation_test"] = run_permutation_test(rows, resamples, seed)


def _concatenate_systems[T](parts: Sequence[Mapping[str, list[T]]]) -> dict[str, list[T]]:
    systems = (system for system in parts[0] if all(system in part for part in parts))
    return {system: list(chain.from_iterable(part[system] for part in parts)) for system in systems}
