"""Detect a split that leaks through time, and build the control that exploits such a leak.

fMRI noise is autocorrelated, so a decoder can recognize the training trials that were acquired next to a test trial.
If those have the test trial's caption, pure noise scores above chance.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from dataset_scripts.messages import format_truncated_list
from dataset_scripts.run_splits import analyze_design
from dataset_scripts.store import Trials
from dataset_scripts.trial_order import CaptionAutocorrelation

MAX_LEAK_FRACTION = 0.25
LAG_QUANTILES = np.linspace(0.05, 0.95, 10)

LEAK_MESSAGE = (
    "Test trials of {subjects} lie next to training trials with similar captions, so slow scanner noise alone can "
    "produce these scores and p-values. Hold out whole runs, or remove the split column and prepare the dataset again."
)
UNKNOWN_ORDER_MESSAGE = (
    "Trial order predicts the captions of {subjects}, and test trials share a session with training trials, so slow "
    "scanner noise may produce these scores. The dataset stores no trial times to check that: prepare it again."
)


class Timeline:
    """One subject's training and test trials in acquisition order.

    Args:
        training: the splits that were fitted, with at least one trial
        texts: the captions of the training and test stimuli
    """

    def __init__(self, training: Sequence[Trials], test: Trials, texts: Mapping[str, Sequence[str]]) -> None:
        splits = [split for split in (*training, test) if len(split)]
        self.has_times = all(split.time_index is not None for split in splits)
        columns = ["stimulus", "session", "run"]
        table = pd.DataFrame(
            [row for split in splits for row in zip(split.stimulus, split.session, split.run)], columns=columns
        )
        self._stimuli, self._training_count = table.stimulus.tolist(), len(table) - len(test)
        times = [time for split in splits for time in split.time_index or ()]
        self._times = np.array(times) if self.has_times else np.arange(len(table))
        order = np.argsort(self._times)
        self._ranks = np.argsort(order)
        self._autocorrelation = CaptionAutocorrelation([self._stimuli[row] for row in order], texts)
        self.is_ordered = self._autocorrelation.is_significant()
        # If a session's runs have similar captions, held-out runs still leak, so the session counts as one run.
        if self.is_ordered and table.run.nunique() > 1 and analyze_design(table.iloc[order], [texts]).has_similar_runs:
            table["run"] = ""
        self._runs = table.groupby(["session", "run"]).ngroup().to_numpy()

    def find_nearest_stimuli(self, single: bool) -> list[str]:
        """Return the stimulus of the nearest training trial for each test trial or, unless `single`, test stimulus."""
        nearest_rows, distances = self._find_nearest_rows()
        if single:
            return [self._stimuli[row] for row in nearest_rows]
        test_stimuli = self._stimuli[self._training_count :]
        # Of a stimulus's repeats, the one with the smallest distance is assigned last.
        nearest = {test_stimuli[index]: self._stimuli[nearest_rows[index]] for index in np.argsort(-distances)}
        return [nearest[stimulus] for stimulus in dict.fromkeys(test_stimuli)]

    def compute_leak_fraction(self) -> float:
        """Return the caption correlation of test trials with their nearest training trials, over that at lag 1.

        Trials of different runs count as uncorrelated. Without times, return the fraction that shares a run.
        """
        nearest_rows, _ = self._find_nearest_rows()
        pairs = np.column_stack([np.arange(self._training_count, len(self._runs)), nearest_rows])
        pairs = pairs[self._runs[pairs[:, 0]] == self._runs[pairs[:, 1]]]
        if not self.is_ordered or not len(pairs):
            return 0.0
        if not self.has_times:
            return len(pairs) / len(nearest_rows)
        ranks, autocorrelation = self._ranks[pairs], self._autocorrelation
        lags = np.quantile(np.abs(ranks[:, 0] - ranks[:, 1]), LAG_QUANTILES, method="nearest").tolist()
        correlations = {lag: autocorrelation.compute_lag_correlation(lag) for lag in {1, 2, *lags}}
        # The first estimate excuses a split at block boundaries, and the second a chance match across a long gap.
        correlation = min(autocorrelation.compute_pair_correlation(ranks), np.mean([correlations[lag] for lag in lags]))
        return float(correlation / max(*correlations.values(), 1e-6) * len(pairs) / len(nearest_rows))

    def has_leak(self, unit_count: int) -> bool:
        """Return whether the leak is material. With a larger `unit_count`, a smaller leak becomes significant."""
        return self.compute_leak_fraction() > min(MAX_LEAK_FRACTION, 2 / unit_count**0.5)

    def _find_nearest_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each test trial's nearest training row, of its own run if there is one, and the distance to it."""
        count = self._training_count
        has_training = np.isin(self._runs[count:], self._runs[:count])
        # Offsetting each run's times makes other runs more distant than any trial of the same run.
        offset_times = self._times + 2 * (np.ptp(self._times) + 1) * self._runs
        rows = np.where(has_training, _find_nearest(offset_times, count), _find_nearest(self._times, count))
        return rows, np.abs(self._times[count:] - self._times[rows])


def describe_leak(timelines: Mapping[str, Timeline], unit_count: int) -> str | None:
    """Return why the split of these subjects' timelines yields no evidence, or None if it does not leak."""
    if not (subjects := [subject for subject, timeline in timelines.items() if timeline.has_leak(unit_count)]):
        return None
    message = LEAK_MESSAGE if timelines[subjects[0]].has_times else UNKNOWN_ORDER_MESSAGE
    return message.format(subjects=format_truncated_list(subjects))


def _find_nearest(times: np.ndarray, count: int) -> np.ndarray:
    """Return, for each of `times[count:]`, the index of the nearest of `times[:count]`."""
    order = np.argsort(times[:count])
    return order[np.searchsorted((times[order][1:] + times[order][:-1]) / 2, times[count:])]
