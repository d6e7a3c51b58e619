"""Datasets with several tasks, such as perception and imagery."""

import pandas as pd

from dataset_scripts.records import SourceDataset


def name_runs_by_task(source: SourceDataset) -> SourceDataset:
    """Return `source` with the task in each run's name, if it has several. Run numbers recur across tasks."""
    trials = source.concatenate_trials()
    if trials.task.nunique() < 2:
        return source
    if len(unnamed := trials[trials.task == ""]):
        raise ValueError(
            f"{len(unnamed):,} trials have no task, such as {unnamed.subject.iloc[0]}'s of "
            f"{unnamed.stimulus.iloc[0]!r}, but others have one. State the task of every trial, or of none."
        )
    return source.replace_trial_column("run", qualify_runs(trials))


def qualify_runs(trials: pd.DataFrame) -> pd.Series:
    """Return the column `run`, with the `task` in each name that lacks it, if there are several tasks."""
    if trials.task.nunique() < 2:
        return trials.run
    is_named = [f"_task-{task}_" in f"_{run}_" for task, run in zip(trials.task, trials.run)]
    return trials.run.where(is_named, "task-" + trials.task + ("_run-" + trials.run).where(trials.run != "", ""))
