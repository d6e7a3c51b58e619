"""The content of `table.json`, and the comparison of the rows' captions that fills it."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import TypedDict

from modeling_yomind.alignment import get_alignment_label
from modeling_yomind.voxel_statistics import group_rows
from yomind.ablation.trainings import PREDICTIONS_FILE, Row, assess_convergence
from yomind.core.split_assessment import assess_split
from yomind.core.statistics import Estimate, SystemEstimates
from yomind.evaluation.comparison import Comparison
from yomind.training.recipe import SettingValues


class RowResult(TypedDict):
    scores: dict[str, Estimate]  # by metric
    cider_by_seed: list[float]
    schedule: float  # the smallest percentage of its preset's examples that any seed was trained on
    converged: bool
    voxels: int  # the mean over subjects
    alignment: str  # a label that distinguishes the two transport algorithms


class RowComparison(TypedDict):
    subjects: list[str]
    stimuli: int
    units: int
    skipped: dict[str, str]
    not_evidence: str | None
    rows: dict[str, RowResult]


class AblationResult(RowComparison):
    table: str
    title: str
    dataset: str
    simulated: bool
    origin: str
    references: str
    preset: str
    overrides: SettingValues
    seeds: list[int]


def compare_rows(
    rows: Sequence[Row], out: Path, seeds: Sequence[int], references: Mapping[str, list[str]], metrics: Sequence[str]
) -> RowComparison:
    """Score each subject at each seed as a separate corpus. A stimulus is resampled with all its captions."""
    predictions = {
        row.name: {
            (f"{seed} {record['subject']}", record["stimulus"]): record["caption"]
            for seed in seeds
            for record in map(json.loads, (row.get_directory(out, seed) / PREDICTIONS_FILE).read_bytes().splitlines())
        }
        for row in rows
    }
    keys, corpus = list(predictions[rows[0].name]), rows[0].corpus
    if mismatched := [name for name, captions in predictions.items() if captions.keys() != set(keys)]:
        raise ValueError(f"Row {mismatched[0]} has predictions for other stimuli than the first. Delete its directory.")
    groups, stimuli = zip(*keys)
    captions_by_row = {name: [captions[key] for key in keys] for name, captions in predictions.items()}
    captions_by_stimulus = {
        stimulus: [captions[index] for captions in captions_by_row.values() for index in indices]
        for stimulus, indices in group_rows(stimuli).items()
    }
    subjects, targets = [subject.name for subject in corpus.subjects], dict(zip(corpus.stimuli, corpus.targets))
    units, not_evidence = assess_split(corpus.data, subjects, captions_by_stimulus, {**targets, **references})
    summary = Comparison(groups, stimuli, captions_by_row, references, metrics, units=units).summary()
    return RowComparison(
        subjects=subjects,
        stimuli=summary["stimuli"],
        units=summary["units"],
        skipped=summary["skipped"],
        not_evidence=not_evidence,
        rows={row.name: _summarize_row(row, summary["systems"][row.name], out, seeds) for row in rows},
    )


def _summarize_row(row: Row, estimates: SystemEstimates, out: Path, seeds: Sequence[int]) -> RowResult:
    schedule_fractions, converged = zip(*(assess_convergence(row.get_directory(out, seed)) for seed in seeds))
    cider = {group: scores["cider"]["value"] for group, scores in estimates["subjects"].items()}
    return RowResult(
        scores=estimates["mean"],
        cider_by_seed=[fmean(cider[group] for group in cider if group.startswith(f"{seed} ")) for seed in seeds],
        schedule=100 * min(schedule_fractions),
        converged=all(converged),
        voxels=round(fmean(len(subject.patches.order) for subject in row.corpus.subjects)),
        alignment=get_alignment_label(row.corpus.config.alignment, row.corpus.config.input_layer),
    )
