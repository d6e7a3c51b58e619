"""Reading a subject's trials with drift removed, a block at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import batched
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dataset_scripts.lazy_array import LazyArray
from dataset_scripts.records import SPLITS
from dataset_scripts.store import PreparedDataset, Trials
from modeling_yomind import YoMindProcessor
from modeling_yomind.drift import MIN_STABLE_TRIALS, estimate_offsets, subtract_drift
from modeling_yomind.voxel_statistics import BLOCK_TRIALS, RunKey, VoxelStatistics, group_rows, summarize_runs
from yomind.core.drift_fit import get_run_keys


class StimulusAverages(NamedTuple):
    stimuli: list[str]
    fmri: Tensor  # (stimuli, voxels), the mean over each one's repeats


@dataclass
class CorrectedTrials:
    """One split of one subject, as the model sees it."""

    subject: str
    trials: Trials
    processor: YoMindProcessor
    offsets: dict[RunKey, np.ndarray] | None = None  # each run's drift; by default as in `complete_offsets`

    @cached_property
    def _row_offsets(self) -> list[np.ndarray]:
        offsets = self.offsets or complete_offsets(self.processor.means[self.subject], self.trials)
        return [offsets[key] for key in get_run_keys(self.trials)]

    def read(self, rows: list[int]) -> Tensor:
        """Return (rows, voxels)."""
        values = self.trials.fmri[np.array(rows)]
        if self.processor.remove_drift:
            values = subtract_drift(
                self.processor.means[self.subject], values, [self._row_offsets[row] for row in rows]
            )
        return torch.from_numpy(np.require(values, requirements=["C", "W"]))

    def iterate_blocks(self) -> Iterator[tuple[list[int], Tensor]]:
        """Yield every trial in order, as row indices and their (rows, voxels) values."""
        for rows in map(list, batched(range(len(self.trials)), BLOCK_TRIALS)):
            yield rows, self.read(rows)

    def index_stimuli(self) -> tuple[list[str], Tensor]:
        """Return the distinct stimuli, and each trial's index among them."""
        indices = {stimulus: index for index, stimulus in enumerate(dict.fromkeys(self.trials.stimulus))}
        return list(indices), torch.tensor([indices[stimulus] for stimulus in self.trials.stimulus], dtype=torch.long)

    def average_repeats(self) -> StimulusAverages:
        stimuli, indices = self.index_stimuli()
        sums = torch.zeros(len(stimuli), self.trials.fmri.shape[1])
        for rows, values in self.iterate_blocks():
            sums.index_add_(0, indices[rows], values)
        return StimulusAverages(stimuli, sums.div_(indices.bincount()[:, None]))


def complete_offsets(statistics: VoxelStatistics, trials: Trials) -> dict[RunKey, np.ndarray]:
    """Return each run's drift, for trials of the dataset that `statistics` was fitted on. Run names must match."""
    new_runs = {key: rows for key, rows in group_rows(get_run_keys(trials)).items() if key not in statistics.offsets}
    return statistics.offsets | estimate_offsets(statistics, summarize_runs(trials.fmri, new_runs))


def concatenate_trials(splits: Sequence[Trials], voxels: np.ndarray | slice = slice(None)) -> Trials:
    """Concatenate `splits` lazily, with only the columns `voxels`."""
    starts = np.cumsum([0, *map(len, splits)])
    voxel_count = len(np.arange(splits[0].fmri.shape[1])[voxels])

    def read_rows(rows: np.ndarray) -> np.ndarray:
        values = np.empty((len(rows), voxel_count), np.float32)
        for split, start, stop in zip(splits, starts, starts[1:]):
            in_split = (start <= rows) & (rows < stop)
            values[in_split] = split.fmri[rows[in_split] - start][:, voxels]
        return values

    stimuli, sessions, runs = (
        [value for split in splits for value in getattr(split, name)] for name in ("stimulus", "session", "run")
    )
    return Trials(stimuli, sessions, LazyArray((len(stimuli), voxel_count), read_rows), runs)


def load_corrected_trials(
    data: PreparedDataset, subject: str, split: str, processor: YoMindProcessor
) -> CorrectedTrials:
    """Return a split with drift estimated from `data` itself, whose run names may differ from training's.

    A run's estimate comes from its training trials or, if they are few, from those of later splits too, up to `split`:
    no training input may depend on a test trial.
    """
    splits = [data.trials(subject, name) for name in SPLITS[: SPLITS.index(split) + 1]]
    if not processor.remove_drift:
        return CorrectedTrials(subject, splits[-1], processor)
    available, groups = concatenate_trials(splits), {}
    requested_keys = set(get_run_keys(splits[-1]))
    for key, rows in group_rows(get_run_keys(available)).items():
        if key in requested_keys:
            training_rows = [row for row in rows if row < len(splits[0])]
            groups[key] = training_rows if len(training_rows) >= MIN_STABLE_TRIALS else rows
    offsets = estimate_offsets(processor.means[subject], summarize_runs(available.fmri, groups))
    return CorrectedTrials(subject, splits[-1], processor, offsets)
