"""`prepare bids` on generated noise: against a loop of nilearn's `FirstLevelModel`, and at ten times the runs."""

import json
import os
import time
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
from nilearn.glm.first_level import FirstLevelModel
from nilearn.maskers import NiftiMasker

from benchmarks.timing import flatten_measurements, run_python
from dataset_scripts.sources import bids

VOLUME_COUNT, TRIAL_COUNT, REPETITION_TIME = 300, 70, 2.0
MOTION = [f"{kind}_{axis}" for kind in ("trans", "rot") for axis in "xyz"]
STEM = "sub-01/func/sub-01_task-view_run-{}"
BOLD, MASK = "_space-T1w_desc-preproc_bold.nii.gz", "_space-T1w_desc-brain_mask.nii.gz"
CONFOUNDS = "_desc-confounds_timeseries.tsv"


def measure(working_directory: Path, is_large: bool) -> dict[str, float]:
    """`is_large` takes 200,000 voxels in 12 and 120 runs, and needs about 9 GB of disk; otherwise 5,000 in 2 and 20."""
    voxel_count, run_count = (200_000, 12) if is_large else (5_000, 2)
    measurements = {}
    for count in (run_count, 10 * run_count):
        root = _write_study(working_directory / f"study{count}", voxel_count, count)
        measurements[f"prepare bids, {count} runs of {voxel_count:,} voxels"] = run_python(
            "-m", "yomind", "prepare", "bids", root, "--out", working_directory / f"data{count}"
        )
    ratio_root = _write_study(working_directory / "ratio", 20_000 if is_large else voxel_count, 1)
    return flatten_measurements(measurements) | compare_with_nilearn(ratio_root)


def compare_with_nilearn(root: Path) -> dict[str, float]:
    """Time one run, from files to betas. nilearn gets its fastest settings: OLS, and one read of the image."""
    stem = root / "derivatives/fmriprep" / STEM.format(1)
    start = time.process_time()
    betas = bids.read(root).subjects[0].recordings[0].fmri[:]
    our_seconds = time.process_time() - start

    start = time.process_time()
    image = nibabel.load(f"{stem}{BOLD}")
    image = nibabel.Nifti1Image(np.asarray(image.dataobj), image.affine)
    masker = NiftiMasker(f"{stem}{MASK}").fit()
    events = pd.read_csv(root / f"{STEM.format(1)}_events.tsv", sep="\t")[["onset", "duration"]]
    confounds = pd.read_csv(f"{stem}{CONFOUNDS}", sep="\t")
    expected = []
    for index in events.index:
        model = FirstLevelModel(REPETITION_TIME, high_pass=1 / 128, mask_img=masker, noise_model="ols")
        model.fit(image, events.assign(trial_type=np.where(events.index == index, "target", "other")), confounds)
        expected.append(masker.transform(model.compute_contrast("target", output_type="effect_size")))
    nilearn_seconds = time.process_time() - start
    label = f"1 run of {betas.shape[1]:,} voxels"
    return {
        f"FirstLevelModel loop, {label}, CPU time (s)": nilearn_seconds,
        f"bids source, {label}, CPU time (s)": our_seconds,
        "speed against the FirstLevelModel loop (x)": nilearn_seconds / our_seconds,
        "correlation with its betas": np.corrcoef(betas.ravel(), np.ravel(expected))[0, 1],
    }


def _write_study(root: Path, voxel_count: int, run_count: int) -> Path:
    """The brain is a ball that fills about 40% of the grid. The runs' images are hard links to one file."""
    rng = np.random.default_rng(0)
    side = round((voxel_count / 0.4) ** (1 / 3))
    distances = np.square(np.indices((side,) * 3) - side / 2).sum(axis=0)
    brain = np.zeros(distances.shape, bool)
    brain.flat[np.argsort(distances, axis=None)[:voxel_count]] = True
    series = np.zeros((*brain.shape, VOLUME_COUNT), np.float32, order="F")
    for index in range(VOLUME_COUNT):
        series[..., index][brain] = rng.normal(1000, 20, voxel_count)

    derivatives = root / "derivatives/fmriprep"
    for directory in (root, derivatives):
        (directory / "sub-01/func").mkdir(parents=True)
    (root / "task-view_bold.json").write_text(json.dumps({"RepetitionTime": REPETITION_TIME}))
    for suffix, values in ((BOLD, series), (MASK, brain.astype(np.uint8))):
        first_path = derivatives / f"{STEM.format(1)}{suffix}"
        nibabel.Nifti1Image(values, np.eye(4)).to_filename(first_path)
        for run in range(2, run_count + 1):
            os.link(first_path, derivatives / f"{STEM.format(run)}{suffix}")
    for run in range(1, run_count + 1):
        onsets = 10 + 8 * np.arange(TRIAL_COUNT) + rng.uniform(0, 2, TRIAL_COUNT)
        events = pd.DataFrame({"onset": onsets, "duration": 3, "stim_file": rng.integers(10**9, size=TRIAL_COUNT)})
        events.to_csv(root / f"{STEM.format(run)}_events.tsv", sep="\t", index=False)
        confounds = pd.DataFrame(rng.normal(0, 0.1, (VOLUME_COUNT, len(MOTION))), columns=MOTION)
        confounds.to_csv(derivatives / f"{STEM.format(run)}{CONFOUNDS}", sep="\t", index=False)
    return root
