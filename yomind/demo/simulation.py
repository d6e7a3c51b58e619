"""Simulated subjects who view the synthetic scenes, written in the `table` layout."""

import json
from pathlib import Path

import numpy as np
import pandas as pd

from yomind.demo.scenes import BACKGROUNDS, COLORS, SHAPES, Scene, draw, random_scene

REPEAT_COUNT, TRIALS_PER_SESSION, TEST_FRACTION = 2, 120, 0.15
SIGNAL_TO_NOISE = 0.35  # the ratio of standard deviations, for one voxel on one trial


def compute_region_features(scenes: list[Scene]) -> dict[str, np.ndarray]:
    """Return each region's input, (scenes, features): properties of the scenes, never CLIP or the captions."""
    return {
        "position": np.array([(scene.x, scene.y, scene.radius) for scene in scenes]),
        "colour": np.array([[scene.color == color for color in COLORS] for scene in scenes], float),
        "shape": np.array([[scene.shape == shape for shape in SHAPES] for scene in scenes], float),
        "place": np.array([[scene.background == name for name in BACKGROUNDS] for scene in scenes], float),
    }


def write_simulation(directory: Path, stimuli: int = 300, subjects: int = 2, voxels: int = 400, seed: int = 0) -> Path:
    """Write `images/`, `captions.json` and `subjects/`. Each subject has 2 more voxels per region than the last."""
    rng = np.random.default_rng(seed)
    scenes = {f"scene{index:04}.png": random_scene(rng) for index in range(stimuli)}
    (directory / "images").mkdir(parents=True)
    for name, scene in scenes.items():
        draw(scene).save(directory / "images" / name)
    captions = {name: scene.captions for name, scene in scenes.items()}
    (directory / "captions.json").write_text(json.dumps(captions), "utf-8")

    features = compute_region_features(list(scenes.values()))
    for subject_index in range(subjects):
        region_size = voxels // len(features) + 2 * subject_index
        signal = np.hstack(
            [values @ rng.standard_normal((values.shape[1], region_size)) for values in features.values()]
        )
        stimulus_indices = rng.permutation(np.repeat(np.arange(stimuli), REPEAT_COUNT))
        sessions, voxel_count = np.arange(len(stimulus_indices)) // TRIALS_PER_SESSION, signal.shape[1]
        betas = SIGNAL_TO_NOISE * ((signal - signal.mean(0)) / signal.std(0))[stimulus_indices]
        noise, drift = rng.standard_normal(betas.shape), 0.5 * rng.standard_normal((sessions[-1] + 1, voxel_count))
        gain, baseline = rng.lognormal(0, 0.4, voxel_count), rng.normal(1, 0.5, voxel_count)
        betas = (betas + (noise + drift[sessions])) * gain + baseline

        subject_directory = directory / "subjects" / f"sim{subject_index + 1:02}"
        subject_directory.mkdir(parents=True)
        np.save(subject_directory / "betas.npy", betas.astype(np.float32))
        (subject_directory / "regions.txt").write_text("".join(f"{name}\n" * region_size for name in features), "utf-8")
        trials = {
            "stimulus": np.take(list(scenes), stimulus_indices),
            "session": sessions + 1,
            "split": np.where(stimulus_indices < TEST_FRACTION * stimuli, "test", "train"),
        }
        pd.DataFrame(trials).to_csv(subject_directory / "trials.csv", index=False)
    return directory
