"""Simulated fMRI: how often `eval`'s test of CIDEr has p < 0.05 without a signal, and with a planted one.

The default split, the leak check, the resampling units, the shuffled control and the test are the product's. A NumPy
ridge classifier replaces the model, which would take hours to train on every data set. A second classifier, on as many
other voxels, replaces the ridge controls: without a signal, both are at chance, so they should not differ.
"""

from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.signal import lfilter

from dataset_scripts.lazy_array import LazyArray
from dataset_scripts.records import SPLITS, Recording, SourceDataset, SourceSubject, Voxels, build_trial_frame
from dataset_scripts.splits import assign_splits
from dataset_scripts.store import Trials
from yomind.core.resampling_units import find_resampling_units
from yomind.core.time_leak import Timeline
from yomind.evaluation.comparison import Comparison
from yomind.evaluation.controls import shuffle_rows
from yomind.evaluation.metrics_file import SystemScores

WORDS = ("dog", "cat", "horse", "bird", "sheep", "cow", "zebra", "bear")
CAPTIONS = np.array([f"a photo of a {word}" for word in WORDS])
RUN_COUNT, BLOCK_LENGTH, VOXEL_COUNT = 10, 10, 100  # a run has one block of distinct stimuli per caption
DRAWS_PER_DESIGN = 10
SIGNAL_STD = 0.3  # of each voxel's response across captions; the noise's is 1


class Scenario(NamedTuple):
    autocorrelation: float  # of the noise, at a lag of one trial
    has_blocks: bool
    has_runs: bool = True
    is_model_noise_white: bool = False  # The units follow the model's captions, so they miss the control's dependence.


class Design(NamedTuple):
    labels: np.ndarray  # (trials,) indices into CAPTIONS
    train: Trials
    test: Trials
    is_ordered: bool
    has_leak: bool


SCENARIOS = {
    "independent noise": Scenario(0.0, has_blocks=True),
    "slow noise, random order": Scenario(0.8, has_blocks=False),
    "slow noise, blocks": Scenario(0.8, has_blocks=True),
    "slow noise, blocks, one run": Scenario(0.8, has_blocks=True, has_runs=False),
    "slow noise in the control only, blocks": Scenario(0.8, has_blocks=True, is_model_noise_white=True),
}


def measure(working_directory: Path, large: bool) -> dict[str, float]:
    count = 300 if large else 30
    return {
        f"{name}, % of {count}: {outcome}": 100 * outcome_count / count
        for name, scenario in SCENARIOS.items()
        for outcome, outcome_count in count_outcomes(scenario, count).items()
    }


def count_outcomes(scenario: Scenario, count: int) -> dict[str, int]:
    """Return how many of `count` seeded data sets have each outcome. Groups of `DRAWS_PER_DESIGN` share a design."""
    totals: Counter[str] = Counter()
    for seed in range(count):
        generator = np.random.default_rng(seed)
        if seed % DRAWS_PER_DESIGN == 0:
            design = create_design(scenario, generator)
        innovations = generator.standard_normal((len(design.labels), 2 * VOXEL_COUNT))
        noise = lfilter([np.sqrt(1 - scenario.autocorrelation**2)], [1, -scenario.autocorrelation], innovations, axis=0)
        if scenario.is_model_noise_white:
            noise[:, :VOXEL_COUNT] = innovations[:, :VOXEL_COUNT]
        signal = generator.normal(0, SIGNAL_STD, (len(CAPTIONS), 2 * VOXEL_COUNT))[design.labels]
        for name, betas in (("null", noise), ("planted effect", noise + signal)):
            systems = evaluate_betas(design, betas, seed)
            for control in ("shuffled", "constant", "ridge"):
                totals[f"{name}, p < 0.05, {control}"] += systems[control]["mean"]["cider"]["p_value"] < 0.05
        totals["reported as a leak"] += design.has_leak
    return dict(totals)


def create_design(scenario: Scenario, generator: np.random.Generator) -> Design:
    runs = np.array([np.repeat(generator.permutation(len(CAPTIONS)), BLOCK_LENGTH) for _ in range(RUN_COUNT)])
    sessions = np.repeat(np.arange(RUN_COUNT) * scenario.has_runs, runs.shape[1])
    labels = (runs if scenario.has_blocks else generator.permuted(runs, axis=1)).ravel()
    names = generator.permutation(len(labels)).astype(str).tolist()
    texts = {name: [caption] for name, caption in zip(names, CAPTIONS[labels].tolist())}
    recording = Recording(LazyArray.from_array(np.zeros((len(labels), 1))), build_trial_frame(names, sessions, ""), [])
    table = assign_splits(
        SourceDataset("null", "", "", [SourceSubject("subject", Voxels(["all"]), [recording])], texts), {}, {}
    )
    train, validation, test = (_build_trials(table[table.split == split]) for split in SPLITS)
    timeline = Timeline([train, validation], test, texts)
    # The strictest threshold applies, that of one unit per trial.
    return Design(labels, train, test, timeline.is_ordered, timeline.has_leak(len(test)))


def evaluate_betas(design: Design, betas: np.ndarray, seed: int) -> dict[str, SystemScores]:
    """Return the `systems` of metrics.json for `betas`, (trials, 2 * VOXEL_COUNT)."""
    stimuli, subjects = design.test.stimulus, [""] * len(design.test)
    train_rows, test_rows = np.array(design.train.time_index), np.array(design.test.time_index)
    references = {name: [caption] for name, caption in zip(stimuli, CAPTIONS[design.labels[test_rows]].tolist())}
    captions, ridge = (_decode_captions(part, design.labels, train_rows, test_rows) for part in np.hsplit(betas, 2))
    predictions = {stimulus: [caption] for stimulus, caption in zip(stimuli, captions)}
    units = find_resampling_units([stimuli], references, predictions, design.is_ordered)
    shuffled = [captions[row] for row in shuffle_rows(subjects, [units[stimulus] for stimulus in stimuli], seed)]
    systems = {"model": captions, "shuffled": shuffled, "ridge": ridge, "constant": [str(CAPTIONS[0])] * len(stimuli)}
    comparison = Comparison(subjects, stimuli, systems, references, ["cider"], resamples=999, seed=seed, units=units)
    return comparison.summary()["systems"]


def _build_trials(table: pd.DataFrame) -> Trials:
    times = table.time_index.tolist()
    return Trials(
        table.stimulus.tolist(),
        table.session.tolist(),
        LazyArray.from_array(np.zeros((len(times), 1))),
        time_index=times,
    )


def _decode_captions(betas: np.ndarray, labels: np.ndarray, train_rows: np.ndarray, test_rows: np.ndarray) -> list[str]:
    centered = betas - betas[train_rows].mean(axis=0)
    inputs, targets = centered[train_rows], np.eye(len(CAPTIONS))[labels[train_rows]]
    weights = np.linalg.solve(inputs.T @ inputs + len(inputs) * np.eye(VOXEL_COUNT), inputs.T @ targets)
    return CAPTIONS[(centered[test_rows] @ weights).argmax(axis=1)].tolist()
