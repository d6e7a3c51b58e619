"""The content of `metrics.json`. Scores and percentages run from 0 to 100, and intervals are 95% intervals."""

import re
from typing import NotRequired, TypedDict

from yomind.core.statistics import Estimate, SystemEstimates

METRICS_FILE, REPORT_FILE = "metrics.json", "report.html"
TASKS_DIRECTORY = "tasks"

# The rows whose binned value lies between `from` and `to`, and each system's score on them.
ScoreBin = TypedDict("ScoreBin", {"from": float, "to": float, "captions": int, "systems": dict[str, Estimate]})


class BinnedScores(TypedDict):
    metric: str
    bins: list[ScoreBin]


class SystemScores(SystemEstimates):
    copied: NotRequired[float]  # the percentage of captions that equal a training caption


class Identification(TypedDict):
    pool: int  # the number of candidate images
    chance: float
    mean: Estimate
    subjects: dict[str, Estimate]


class Condition(TypedDict, total=False):
    stimuli: int
    captions: int
    units: int  # the number of resampling units
    resamples: int
    systems: dict[str, SystemScores]  # The first is the model. The others' estimates have a "p_value" against it.
    skipped: dict[str, str]  # by metric or control: the unmet precondition, or the software to install
    failed: dict[str, str]  # by metric or control: the error
    identification: dict[str, Identification]  # by task
    by_distance: BinnedScores
    by_confidence: BinnedScores


class SeenCounts(TypedDict):
    total: int  # the test stimulus count
    stimuli: int  # those that the model was also trained or validated on, in other trials
    categories: int  # those whose category it was trained or validated on


class ConfusionMatrix(TypedDict):
    categories: list[str]
    counts: list[list[int]]  # (true categories, named categories + 1); the last column is for none or several


class PermutationTest(TypedDict):
    accuracy: float
    chance: float  # the mean accuracy with the labels permuted within runs
    p_value: float  # one-sided


class CrossValidation(TypedDict):
    group_by: str
    preset: str
    overrides: dict[str, object]
    seed: int
    folds: list[dict[str, int]]  # each fold's trial count by split
    confusion_matrix: NotRequired[ConfusionMatrix]  # both are of the model's captions for averaged repeats
    permutation_test: NotRequired[PermutationTest]


class MetricsFile(TypedDict, total=False):
    model: str
    dataset: str
    origin: str  # of the brain data: "real", "simulated" or "unstated"
    simulated: bool
    not_evidence: str | None  # the reason, if the split leaks through time
    references: str  # what the captions were scored against
    clip: str | None
    constant_caption: str | None
    seen_in_training: SeenCounts  # only for a category design
    task: str  # only where the dataset has several: the one that `conditions` scores
    training_task: str | None
    cross_validation: CrossValidation  # only from `cross_validate_model`
    other_tasks: dict[str, "MetricsFile"]
    conditions: dict[str, Condition]  # "averaged" and, if stimuli repeat, "single"


def get_task_directory(number: int, task: str) -> str:
    """Return the relative directory for the files of an entry of `other_tasks`. `number` counts from 1."""
    return f"{TASKS_DIRECTORY}/{number:02d}-{re.sub(r'[^0-9a-z]+', '-', task.lower())[:40]}"
