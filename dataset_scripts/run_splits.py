"""Held-out splits that are separated in time from the training trials, for designs with an informative trial order.

A stimulus has one split across all runs and subjects. So where stimuli recur, the trials of a held-out stimulus in a
training run, and those of a training stimulus in a held-out run, are omitted.

`trials` has the columns `subject`, `session`, `run` and `stimulus`, with each subject's rows in acquisition order.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse
from scipy.sparse.csgraph import connected_components

from dataset_scripts.trial_order import CaptionAutocorrelation, has_repeat_blocks

# Trials of one block are not independent, so the test split is larger than for a randomized design.
TARGET_FRACTIONS = {"test": 0.20, "validation": 0.05}
MAX_RUN_FRACTIONS = {"test": 0.50, "validation": 0.34}  # of a subject's trials; if all runs are larger, one is divided
MIN_GAP, MAX_GAP = 5, 200  # in trials
MIN_STIMULUS_RANGE = (2, 10)  # each subject keeps a fifth of the stimuli of its held-out runs, within these bounds
SESSION_PAIR_COUNT = 100_000

Captions = Mapping[str, Sequence[str]]


@dataclass(frozen=True)
class Design:
    """The dependence of one subject's captions on trial order."""

    has_repeat_blocks: bool
    has_similar_neighbors: bool = False
    has_similar_runs: bool = False  # the runs of a session have similar captions, so sessions are held out
    gap: int = MIN_GAP  # the trial count after which captions are unrelated


class HeldOut(NamedTuple):
    stimuli: set[str]
    omitted: np.ndarray  # (trials,) bool


def analyze_design(trials: pd.DataFrame, caption_sets: Sequence[Captions]) -> Design:
    """Describe one subject's `trials` by the first of `caption_sets` that their order predicts."""
    stimuli = trials.stimulus.tolist()
    for captions in caption_sets:
        autocorrelation = CaptionAutocorrelation(stimuli, captions)
        if autocorrelation.is_significant():
            peak = max(map(autocorrelation.compute_lag_correlation, range(1, MIN_GAP)))
            gaps = (lag for lag in range(MIN_GAP, MAX_GAP) if autocorrelation.compute_lag_correlation(lag) <= peak / 10)
            pairs = np.random.default_rng(0).integers(len(trials), size=(SESSION_PAIR_COUNT, 2))
            sessions, runs = (pd.factorize(trials[column])[0][pairs] for column in ("session", "run"))
            pairs = pairs[(sessions[:, 0] == sessions[:, 1]) & (runs[:, 0] != runs[:, 1])]
            has_similar_runs = autocorrelation.compute_pair_correlation(pairs) > peak / 4
            return Design(has_repeat_blocks(stimuli), True, has_similar_runs, next(gaps, MAX_GAP))
    return Design(has_repeat_blocks(stimuli))


def hold_out_in_time(
    trials: pd.DataFrame, eligible: np.ndarray, designs: Mapping[str, Design], split: str, max_stimulus_count: int
) -> HeldOut:
    """Draw `split` as whole runs or sessions, or as a segment after a gap.

    Args:
        eligible: (trials,) bool, the trials that may be held out
        designs: by subject, for each subject that has eligible trials
    """
    pool = trials[eligible].assign(row_index=np.flatnonzero(eligible))
    stimulus_count = pool.groupby("subject").stimulus.nunique().max()
    fraction = min(TARGET_FRACTIONS[split], max_stimulus_count / stimulus_count)
    in_runs = _select_runs(pool, designs, split, fraction)
    rows_without_runs = pool[~in_runs.groupby(pool.subject).transform("any")]
    in_segment, in_gap = _select_segments(pool, rows_without_runs, ["subject"], designs, fraction)
    by_runs = _assign_stimuli(trials, pool, in_runs | in_segment, in_gap, split, fraction)
    if by_runs.omitted.mean() < 0.1:
        return by_runs
    # Where every run repeats one sequence, such as a film, its end can be held out at a far smaller cost.
    segments = _select_segments(pool, pool, ["subject", "session", "run"], designs, fraction)
    by_segments = _assign_stimuli(trials, pool, *segments, split, fraction)
    return by_segments if by_segments.stimuli and by_segments.omitted.sum() < by_runs.omitted.sum() / 2 else by_runs


def hash_name(split: str, name: str) -> bytes:
    """Return the sort key for drawing `name` into `split`. Subjects agree on it, whatever their trial order."""
    return hashlib.sha256(f"{split} {name}".encode()).digest()


def _select_runs(pool: pd.DataFrame, designs: Mapping[str, Design], split: str, fraction: float) -> pd.Series:
    """Return the mask of `pool`'s rows in held-out units. A unit is one subject's run or session."""
    subjects, subject_names = pd.factorize(pool.subject)
    subject_sizes, max_fraction = np.bincount(subjects), MAX_RUN_FRACTIONS[split]
    session_sizes = pool.groupby(["subject", "session"]).stimulus.transform("size").to_numpy()
    by_session = np.array([designs[name].has_similar_runs for name in subject_names])[subjects]
    by_session &= session_sizes <= max_fraction * subject_sizes[subjects]
    unit_names = pool.session + " " + pool.run.mask(by_session, "")
    units, stimuli = pool.groupby([pool.subject, unit_names]).ngroup().to_numpy(), pd.factorize(pool.stimulus)[0]
    _, first_rows, unit_sizes = np.unique(units, return_index=True, return_counts=True)
    unit_subjects, unit_fractions = subjects[first_rows], unit_sizes / subject_sizes[subjects[first_rows]]
    hashes = [hash_name(split, name) for name in unit_names.iloc[first_rows]]

    # Units that are linked by stimuli are held out together, which omits no trial, unless they are too many.
    node_count = len(unit_sizes) + stimuli.max() + 1
    links = scipy.sparse.coo_array((np.ones(len(units)), (units, len(unit_sizes) + stimuli)), (node_count, node_count))
    components = connected_components(links, directed=False)[1][: len(unit_sizes)]
    component_fractions = pd.Series(unit_fractions).groupby([components, unit_subjects]).sum().groupby(level=0).max()

    selected = np.zeros(len(unit_sizes), bool)
    for subject in range(len(subject_sizes)):
        is_subject_unit = unit_subjects == subject
        is_candidate = is_subject_unit & (unit_fractions <= max_fraction)
        if unit_fractions[is_candidate].sum() < fraction / 2:
            continue
        while len(candidates := np.flatnonzero(is_candidate & ~selected)):
            selected_stimuli = stimuli[selected[units]]
            overlaps = np.bincount(units, np.isin(stimuli, selected_stimuli)) / unit_sizes
            unit = min((-overlaps[index], hashes[index], index) for index in candidates)[-1]
            selected_fraction = unit_fractions[selected & is_subject_unit].sum()
            is_sufficient = len(np.unique(stimuli[(selected & is_subject_unit)[units]])) >= 2
            if selected_fraction + unit_fractions[unit] > max_fraction + 1e-9 or (
                is_sufficient and selected_fraction + unit_fractions[unit] / 2 >= fraction
            ):
                break
            selected[unit] = True
            if component_fractions[components[unit]] <= max_fraction + 1e-9:
                selected |= components == components[unit]
    return pd.Series(selected[units], pool.index)


def _select_segments(
    pool: pd.DataFrame, rows: pd.DataFrame, keys: list[str], designs: Mapping[str, Design], fraction: float
) -> tuple[pd.Series, pd.Series]:
    """Return the masks of `pool` for the end of each group of `rows` by `keys`, and for the gap before it."""
    in_segment, in_gap = pd.Series(False, pool.index), pd.Series(False, pool.index)
    for _, group in rows.groupby(keys):
        block_starts = np.flatnonzero(group.stimulus != group.stimulus.shift())
        if block_count := min(max(2, round(fraction * len(block_starts))), len(block_starts) // 2):
            start = block_starts[-block_count]
            gap = min(designs[group.subject.iloc[0]].gap, max(1, len(group) // 10))
            in_segment[group.index[start:]] = True
            in_gap[group.index[max(0, start - gap) : start]] = True
    return in_segment, in_gap


def _assign_stimuli(
    trials: pd.DataFrame, pool: pd.DataFrame, selected: pd.Series, in_gap: pd.Series, split: str, fraction: float
) -> HeldOut:
    """Hold out the stimuli that have the largest fraction of their trials in the `selected` rows of `pool`."""
    scores = selected[~in_gap].groupby(pool.stimulus).mean()
    positive_scores = scores[scores > 0].to_dict()
    ranked = sorted(map(str, positive_scores), key=lambda name: (-positive_scores[name], hash_name(split, name)))
    count = max(int((scores > 0.5).sum()), int(min(fraction, selected.mean()) * len(scores)))
    stimuli = set(ranked[:count])
    ranks = {name: rank for rank, name in enumerate(ranked)}
    for _, names in pool.stimulus[selected].groupby(pool.subject):
        candidates = sorted(set(names), key=ranks.__getitem__)
        stimuli.update(candidates[: np.clip(len(candidates) // 5, *MIN_STIMULUS_RANGE)])
    # A trial that is not eligible stays in training, so it is omitted too if its run is held out.
    is_selected, omitted = np.zeros((2, len(trials)), bool)
    is_selected[pool.row_index], omitted[pool.row_index] = selected, in_gap
    run_masks = pd.Series(is_selected).where(trials.index.isin(pool.index))
    run_indices = trials.groupby(["subject", "session", "run"]).ngroup().to_numpy()
    is_selected |= run_masks.groupby(run_indices).transform("mean").to_numpy() == 1
    return HeldOut(stimuli, omitted | (is_selected != trials.stimulus.isin(stimuli).to_numpy()))
