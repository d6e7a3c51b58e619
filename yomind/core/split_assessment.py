"""What trial order implies for the statistics of a test split: its resampling units, and whether it leaks."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from dataset_scripts.store import PreparedDataset, Trials
from yomind.core.resampling_units import Texts, find_resampling_units
from yomind.core.time_leak import Timeline, describe_leak


class SplitAssessment(NamedTuple):
    units: dict[str, int]  # each test stimulus's resampling unit
    not_evidence: str | None  # the reason, if the split leaks through time


def assess_split(
    data: PreparedDataset, subjects: Sequence[str], predictions: Texts, fallback_texts: Texts
) -> SplitAssessment:
    """Assess the test stimuli that `predictions` has as keys. `fallback_texts` serves stimuli without captions."""
    texts = {
        stimulus: captions or fallback_texts.get(stimulus) or [stimulus]
        for stimulus, captions in zip(data.stimuli, data.captions(data.stimuli))
    }
    tests = {subject: test for subject in subjects if len(test := data.trials(subject, "test"))}
    timelines = {subject: Timeline([data.trials(subject, "train")], test, texts) for subject, test in tests.items()}
    references = {stimulus: texts[stimulus] for stimulus in predictions}
    return assess_timelines(tests.values(), timelines, references, predictions)


def assess_timelines(
    tests: Iterable[Trials], timelines: Mapping[str, Timeline], references: Texts, predictions: Texts
) -> SplitAssessment:
    """Assess the subjects' `tests`, ignoring stimuli without `predictions`. A subject may lack a timeline."""
    ordered = (np.take(test.stimulus, np.argsort(test.time_index or range(len(test)))) for test in tests)
    sequences = [[stimulus for stimulus in stimuli if stimulus in predictions] for stimuli in ordered]
    is_ordered = any(timeline.is_ordered for timeline in timelines.values())
    units = find_resampling_units(sequences, references, predictions, is_ordered)
    return SplitAssessment(units, describe_leak(timelines, len(set(units.values()))))
