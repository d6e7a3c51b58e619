"""Dividing a dataset's trials into folds that leak neither through a stimulus nor through time.

Each group (a run, session or stimulus) belongs to one fold. A stimulus is tested in the one fold that has most of its
trials. A fold trains on no trial of its own groups, and on no trial of its test stimuli.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Self

import numpy as np
import pandas as pd
from scipy.ndimage import maximum_filter1d

from dataset_scripts.categories import CATEGORY
from dataset_scripts.image_copies import group_copies
from dataset_scripts.messages import format_truncated_list
from dataset_scripts.records import SPLITS, SourceDataset
from dataset_scripts.resplit import build_source
from dataset_scripts.run_splits import Design, analyze_design, hash_name
from dataset_scripts.splits import assign_splits
from dataset_scripts.store import PreparedDataset, Trials
from yomind.core.split_assessment import assess_split

GROUP_COLUMNS = {"run": ["session", "run"], "session": ["session"], "stimulus": ["image"]}
MIN_TRAINING_STIMULI = 5  # 3 to train on and 2 to validate on

logger = logging.getLogger(__name__)


class FoldDataset(PreparedDataset):
    """A view of a dataset with one fold's splits of one task. It copies no betas."""

    def __init__(self, data: PreparedDataset, source: SourceDataset, table: pd.DataFrame) -> None:
        """`table` is the result of `assign_splits` for `source`."""
        super().__init__(data.name)
        self.table, self.subjects = table, [subject.name for subject in source.subjects]
        self.training_task = self.test_task = data.training_task
        self._recordings = {subject.name: subject.recordings[0] for subject in source.subjects}

    def select_tasks(self, training_task: str | None = None, test_task: str | None = None) -> Self:
        return self

    def trials(self, subject: str, split: str) -> Trials:
        recording = self._recordings[subject]
        columns = recording.trials.to_dict("list")
        time_index = None if recording.trials.time_index.isna().any() else columns["time_index"]
        trials = Trials(
            columns["stimulus"], columns["session"], recording.fmri, columns["run"], time_index, columns["task"]
        )
        is_selected = (self.table.subject == subject) & (self.table.split == split)
        return trials.select_rows(self.table.index.get_level_values(1)[is_selected].tolist())


def load_source(data: PreparedDataset, subjects: Sequence[str]) -> SourceDataset:
    """Return the trials of all splits that `subjects`, by default all, have in the task `data.training_task`."""
    # `data` is reopened, since the test split of a view may have another task than its training split.
    source = build_source(PreparedDataset(data.name), {}, list(dict.fromkeys(subjects)) or data.subjects)
    if data.training_task is None:
        return source
    trials = source.concatenate_trials()
    return source.replace_trial_column("stimulus", trials.stimulus.where(trials.task == data.training_task, ""))


def build_folds(
    data: PreparedDataset, source: SourceDataset, references: Mapping[str, list[str]], group_by: str, fold_count: int
) -> list[FoldDataset]:
    """Return the folds of `source`, from `load_source`. Raise `ValueError` if one would leak or lack trials."""
    source = replace(source, captions={name: source.captions[name] or texts for name, texts in references.items()})
    trials, stimuli = source.concatenate_trials(), list(references)
    fingerprints = data.get_image_fingerprints(stimuli)
    images = dict(zip(stimuli, data.get_source_names(stimuli))) | group_copies(fingerprints)
    may_images_recur = data.is_category_design and group_by != "stimulus"
    trials["image"] = trials.stimulus if may_images_recur else trials.stimulus.map(images)
    trials[CATEGORY] = data.get_attribute(CATEGORY, trials.stimulus) if data.is_category_design else ""
    designs = {str(name): analyze_design(rows, [source.captions]) for name, rows in trials.groupby("subject")}
    if group_by != "session" and (names := [name for name, design in designs.items() if design.has_similar_runs]):
        raise ValueError(
            f"group_by is {group_by!r}, but the runs within each session of {format_truncated_list(names)} have "
            "similar captions, so scanner noise would reveal them. Set group_by to 'session'."
        )

    is_ordered = any(design.has_similar_neighbors for design in designs.values())
    group_folds = _assign_groups(trials, group_by, fold_count, is_ordered)
    stimulus_folds = _assign_stimuli(trials.image, group_folds)
    if untested_count := np.count_nonzero(group_folds != stimulus_folds):
        logger.warning(
            "Stimuli recur in several folds, and each is tested in one, so %d of %d trials are never tested. "
            "group_by='stimulus' tests all.",
            untested_count,
            len(trials),
        )
    folds = []
    for index in range(fold_count):
        is_test = (group_folds == index) & (stimulus_folds == index)
        is_training = (group_folds != index) & (stimulus_folds != index) & ~_mask_neighbors(trials, is_test, designs)
        error_prefix = f"With group_by={group_by!r} and fold_count={fold_count}, fold {index + 1}"
        _check_sizes(trials, is_training, is_test, error_prefix)
        # `assign_splits` draws the validation stimuli from the training stimuli, by the rules of `prepare`.
        fold_source = source.replace_trial_column("stimulus", trials.stimulus.where(is_training | is_test, ""))
        splits = dict.fromkeys(trials.stimulus[is_training], "train") | dict.fromkeys(trials.stimulus[is_test], "test")
        fold = FoldDataset(data, source, assign_splits(fold_source, splits, fingerprints))
        test_texts = {name: references[name] for name in trials.stimulus[is_test]}
        if assess_split(fold, fold.subjects, test_texts, references).not_evidence:
            raise ValueError(
                f"{error_prefix} has test trials next to training trials with similar captions, so scanner noise "
                "would reveal them. Group by run or session, and state those in the trial table."
            )
        folds.append(fold)
    return folds


def count_trials(fold: FoldDataset) -> dict[str, int]:
    """Return the trial count of each split, over all subjects."""
    return {split: int((fold.table.split == split).sum()) for split in SPLITS}


def _assign_groups(trials: pd.DataFrame, group_by: str, fold_count: int, is_ordered: bool) -> np.ndarray:
    """Return the fold index of each trial's group. A group's name has one fold in all subjects."""
    groups = trials.groupby(GROUP_COLUMNS[group_by], sort=False).ngroup().to_numpy()
    table = trials.assign(group=groups).drop_duplicates(["subject", "group"])
    table["subject_size"] = table.groupby("subject").group.transform("size")
    if table.subject_size.max() < fold_count:
        raise ValueError(
            f"fold_count is {fold_count}, but with group_by={group_by!r} no subject has more than "
            f"{table.subject_size.max()} group(s). Reduce fold_count, or choose another group_by."
        )
    if group_by == "stimulus" and not is_ordered:
        # Round-robin assignment balances the categories, and spreads each fold over all runs.
        table = table.drop_duplicates("group")
        table["hash"] = [hash_name("fold", name).hex() for name in table.image]
        table = table.sort_values([CATEGORY, "hash"]).assign(fold=np.arange(len(table)) % fold_count)
    else:
        table["fold"] = table.groupby("subject").cumcount() * fold_count // table.subject_size
        table = table.sort_values("subject_size", ascending=False, kind="stable").drop_duplicates("group")
    return table.set_index("group").fold.loc[groups].to_numpy()


def _assign_stimuli(images: pd.Series, group_folds: np.ndarray) -> np.ndarray:
    """Return, for each trial, the fold that has most trials of its image. Ties are broken at random."""
    indices = pd.factorize(images)[0]
    counts = np.random.default_rng(0).random((indices.max() + 1, group_folds.max() + 1))
    np.add.at(counts, (indices, group_folds), 1)
    return counts.argmax(1)[indices]


def _mask_neighbors(trials: pd.DataFrame, is_test: np.ndarray, designs: Mapping[str, Design]) -> np.ndarray:
    """Return the mask of the trials in a test trial's run that are close enough to have related captions."""
    mask = np.zeros(len(trials), bool)
    for rows in trials.groupby(["subject", "session", "run"]).indices.values():
        if (design := designs[trials.subject.iloc[rows[0]]]).has_similar_neighbors:
            mask[rows] = maximum_filter1d(is_test[rows], 2 * design.gap + 1)
    return mask


def _check_sizes(trials: pd.DataFrame, is_training: np.ndarray, is_test: np.ndarray, error_prefix: str) -> None:
    advice = "Choose another group_by or fold_count."
    if not is_test.any():
        raise ValueError(f"{error_prefix} has no test stimulus, since its stimuli recur in other folds. {advice}")
    for subject, count in trials.stimulus.where(is_training).groupby(trials.subject).nunique().items():
        if count < MIN_TRAINING_STIMULI:
            raise ValueError(
                f"{error_prefix} leaves {subject} {count} training stimuli; expected {MIN_TRAINING_STIMULI}. {advice}"
            )
    if not (categories := trials.category[is_test]).isin(trials.category[is_training]).any():
        raise ValueError(
            f"{error_prefix} has no training trial of its test categories, "
            f"{format_truncated_list(categories.unique())}. {advice}"
        )
