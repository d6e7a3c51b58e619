"""Drift removal and the input check, on real (`haxby`, `sherlock`) and simulated (`simcortex`) fMRI.

    python -m benchmarks.drift [--simcortex DIRECTORY]

Accuracy is that of a plain ridge classifier on single trials, so that no model has to be trained.
"""

import argparse
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd

from benchmarks.timing import SHARED
from dataset_scripts.lazy_array import LazyArray
from dataset_scripts.store import Trials
from modeling_yomind.drift import estimate_offsets, subtract_drift
from modeling_yomind.input_check import describe_mismatch
from modeling_yomind.voxel_statistics import VoxelStatistics, group_rows, summarize_runs
from yomind.core.drift_fit import fit_statistics

SAMPLE_SIZES = (1, 4, 12, 72)
DRAW_COUNT = 10
TOPICS = ["dog|cat|horse|elephant|cow|sheep", "tennis", "baseball", "ski|skis|snow|snowboard", "surfboard|wave|beach"]
TOPICS += ["pizza|cake|food|eating", "bus|train|motorcycle|truck", "laptop|phone|wii|computer"]
Corruption = Callable[[np.ndarray], np.ndarray]


@dataclass
class Fold:
    fmri: np.ndarray  # (trials, voxels)
    table: pd.DataFrame  # stimulus, session and, where there are classes, label
    is_test: np.ndarray  # (trials,) whole sessions
    corruptions: dict[str, Corruption]

    def __post_init__(self) -> None:
        train = self.table[~self.is_test]
        rows = LazyArray.from_array(self.fmri[~self.is_test])
        self.statistics = fit_statistics(Trials(train.stimulus.tolist(), train.session.astype(str).tolist(), rows))


def read_haxby(average_blocks: bool) -> Iterator[Fold]:
    source = SHARED / "data/haxby/sub01"
    mask, table = np.asarray(nibabel.load(source / "mask.nii.gz").dataobj) > 0, pd.read_csv(source / "trials.csv")
    volumes = np.asarray(nibabel.load(source / "betas.nii.gz").dataobj, np.float32)
    fmri, table = volumes[mask].T[table.stimulus.notna()], table.dropna().assign(label=lambda rows: rows.caption)
    if average_blocks:
        fmri = np.array([fmri[rows].mean(0) for rows in group_rows(table.stimulus.tolist()).values()])
        table = table.drop_duplicates("stimulus")
    indices = np.full(mask.shape, -1)
    indices[mask] = np.arange(mask.sum())
    corruptions: dict[str, Corruption] = {
        "MATLAB's order": lambda values: values[:, indices.T[mask.T]],
        "flipped": lambda values: np.pad(values, ((0, 0), (0, 1)))[:, indices[::-1][mask]],
    }
    for fold in range(4):
        yield Fold(fmri, table, ((table.session - 1) // 3 == fold).to_numpy(), corruptions)


def read_subjects(directory: Path, is_simulated: bool) -> Iterator[Fold]:
    """Yield each of up to four subjects, with the last third of its sessions held out."""
    subjects = sorted(path.parent for path in directory.glob("*/betas.npy"))[:4]
    for subject, other in zip(subjects, subjects[-1:] + subjects[:-1]):
        fmri, table = np.load(subject / "betas.npy").astype(np.float32), pd.read_csv(subject / "trials.csv")
        other_fmri = np.load(other / "betas.npy")[:600].astype(np.float32)
        other_fmri = other_fmri[:, np.arange(fmri.shape[1]) % other_fmri.shape[1]]
        corruptions: dict[str, Corruption] = {"another subject": partial(substitute_trials, other_fmri)}
        if is_simulated:
            table["label"] = table.stimulus.map(read_image_topics())
        yield Fold(fmri, table, (table.session > 2 / 3 * table.session.max()).to_numpy(), corruptions)


def substitute_trials(replacement: np.ndarray, values: np.ndarray) -> np.ndarray:
    return replacement[: len(values)]


def read_image_topics() -> dict[str, str]:
    """Return the topic of each image whose captions name one."""
    annotations = json.loads((SHARED / "data/coco/captions.json").read_bytes())["annotations"]
    return {
        f"{annotation['image_id']:012d}.jpg": topic
        for annotation in annotations
        for topic in TOPICS
        if re.search(rf"\b({topic})\b", annotation["caption"].lower())
    }


def correct_sessions(statistics: VoxelStatistics, fmri: np.ndarray, sessions: np.ndarray) -> np.ndarray:
    keys = [(f"new {session}", "") for session in sessions]
    offsets = estimate_offsets(statistics, summarize_runs(fmri, group_rows(keys)))
    return subtract_drift(statistics, fmri, [offsets[key] for key in keys])


def center_sessions(statistics: VoxelStatistics, fmri: np.ndarray, sessions: np.ndarray) -> np.ndarray:
    return fmri - pd.DataFrame(fmri).groupby(sessions).transform("mean").to_numpy() + statistics.mean


def measure_accuracy(fold: Fold, rng: np.random.Generator) -> dict[tuple[str, str], float]:
    """Return the percentage of correctly classified test trials, by session layout and drift removal method."""
    statistics, labels = fold.statistics, pd.factorize(fold.table.label)[0]
    sessions = fold.table.session.to_numpy()
    aligned = center_sessions(statistics, fold.fmri, sessions)
    is_train, is_test = ~fold.is_test & (labels >= 0), fold.is_test & (labels >= 0)
    train = ((aligned - statistics.mean) * statistics.inverse_scale)[is_train]
    targets = np.eye(labels.max() + 1)[labels[is_train]]
    kernel = train @ train.T + 2 * statistics.voxel_count * np.eye(len(train))
    weights = statistics.inverse_scale[:, None] * (train.T @ np.linalg.solve(kernel, targets - targets.mean(0)))

    fmri, aligned, labels, sessions = (array[is_test] for array in (fold.fmri, aligned, labels, sessions))
    ranks = np.lexsort((rng.random(len(fmri)), sessions)).argsort()
    with_artifact = fmri.copy()
    with_artifact[np.unique(sessions, return_index=True)[1]] *= 1000
    layouts = {
        "whole sessions": (fmri, sessions),
        "whole sessions, one trial times 1,000": (with_artifact, sessions),
        **{f"{size} random trials": (fmri, 10_000 * sessions + ranks // size) for size in (12, 4, 1)},
        "12 consecutive trials": (fmri, 10_000 * sessions + np.arange(len(fmri)) // 12),
        "one class, no drift": (aligned, labels),
        "one class, with drift": (fmri, 10_000 * sessions + labels),
    }
    methods = {"none": lambda _, values, __: values, "session mean": center_sessions, "Yo'Mind": correct_sessions}
    return {
        (layout, method): 100
        * np.mean(((correct(statistics, *inputs) - statistics.mean) @ weights).argmax(1) == labels)
        for layout, inputs in layouts.items()
        for method, correct in methods.items()
    }


def measure_rejections(fold: Fold, rng: np.random.Generator) -> dict[tuple[str, str], float]:
    """Return the percentage of rejected inputs, by corruption and count of consecutive trials from one session."""
    statistics, fmri, table = fold.statistics, fold.fmri[fold.is_test], fold.table[fold.is_test]
    mean, deviation = fmri.mean(0), fmri.std(0)
    corruptions: dict[str, Corruption] = {
        "divided by 300": lambda values: values / 300,
        "times 300": lambda values: values * 300,
        "times 1e30": lambda values: values * 1e30,
        "z-scored": lambda values: (values - mean) / deviation,
        "permuted": lambda values: values[:, rng.permutation(len(mean))],
        "raw BOLD, or percent change if it is raw": (
            (lambda values: 100 * (values / mean - 1)) if mean.mean() > 100 else lambda values: 1000 + 10 * values
        ),
        **fold.corruptions,
    }
    sessions = list(group_rows(table.session.tolist()).values())
    repeats = group_rows(table.stimulus.tolist()).values()
    averages = np.array([fmri[rows].mean(0) for rows in repeats])
    rejections = defaultdict(list)

    def record_rejection(name: str, size: int, values: np.ndarray) -> None:
        keys = [("new", "")] * len(values)
        rejections[name, f"{size} trials"].append(bool(describe_mismatch(statistics, values, keys)))
        if name.startswith("correct"):  # `generate` knows only each voxel's mean and spread
            mismatch = describe_mismatch(VoxelStatistics(statistics.mean, statistics.scale), values, keys)
            rejections[f"{name}, in generate", f"{size} trials"].append(bool(mismatch))

    for size in SAMPLE_SIZES:
        for draw in range(10 * DRAW_COUNT):
            rows = sessions[rng.integers(len(sessions))]
            values = fmri[rows[rng.integers(max(len(rows) - size, 0) + 1) :][:size]]
            record_rejection("correct", size, values)
            record_rejection("correct, averaged repeats", size, averages[rng.permutation(len(averages))[:size]])
            for name, corrupt_values in corruptions.items() if draw < DRAW_COUNT else ():
                record_rejection(name, size, corrupt_values(values))
    return {key: 100 * float(np.mean(values)) for key, values in rejections.items()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.drift", description=__doc__)
    parser.add_argument("--simcortex", type=Path, help="a directory that shared/bench/simulate.py wrote")
    simcortex = parser.parse_args().simcortex
    datasets = {
        "haxby volumes (real)": read_haxby(average_blocks=False),
        "haxby block means (real)": read_haxby(average_blocks=True),
        "sherlock (real)": read_subjects(SHARED / "data/sherlock/people", is_simulated=False),
        **({"simcortex (simulated)": read_subjects(simcortex, is_simulated=True)} if simcortex else {}),
    }
    rng = np.random.default_rng(0)
    for name, folds in datasets.items():
        results = defaultdict(list)
        for fold in folds:
            results["% rejected"].append(measure_rejections(fold, rng))
            if "label" in fold.table:
                results["% correct"].append(measure_accuracy(fold, rng))
        for title, values in results.items():
            summary = pd.concat(map(pd.Series, values), axis=1).mean(axis=1).unstack(sort=False)
            print(f"\n{name}, {title}\n{summary.round(1).to_string()}", flush=True)


if __name__ == "__main__":
    main()
