"""`yomind prepare nsd` on generated sessions, against nibabel's `get_fdata()` followed by masking.

Both run as commands, so both pay for starting Python. `prepare` also writes the dataset. All data is generated noise.
"""

import json
import os
import time
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd

from benchmarks.inputs import VOXEL_COUNT
from benchmarks.timing import TIME, flatten_measurements, run_python
from dataset_scripts.store import PreparedDataset

GRID = (81, 104, 83)  # NSD's subject 1
BASELINE = """
import sys, nibabel
nibabel.load(sys.argv[1]).get_fdata()[nibabel.load(sys.argv[2]).get_fdata() > 0].T / 300
"""


def measure(working_directory: Path, is_large: bool) -> dict[str, float]:
    """`is_large` takes sessions of the real 750 trials."""
    trial_count, session_count = 750 if is_large else 150, 10
    betas, mask = _write_release(working_directory / "nsd", trial_count, session_count)
    command = [
        "-m",
        "yomind",
        "prepare",
        "nsd",
        working_directory / "nsd",
        "--subjects",
        1,
        "--no_images",
        "--sessions",
    ]
    baseline = run_python("-c", BASELINE, betas, mask)
    single_session = run_python(*command, 1, "--out", working_directory / "one")
    all_sessions = run_python(*command, session_count, "--out", working_directory / "many")
    runs = {f"nibabel, 1 session of {trial_count} trials": baseline, "prepare nsd, 1 session": single_session}
    runs[f"prepare nsd, {session_count} sessions"] = all_sessions
    results = flatten_measurements(runs)
    results["speed against nibabel, 1 session (x)"] = baseline[TIME] / single_session[TIME]
    results[f"speed against nibabel, per session of {session_count} (x)"] = (
        baseline[TIME] * session_count / all_sessions[TIME]
    )
    results["random rows read (trials/s)"] = _measure_read_rate(working_directory / "many")
    return results


def _measure_read_rate(directory: Path) -> float:
    data = PreparedDataset(directory)
    fmri = data.trials(data.subjects[0], "train").fmri
    batches = np.random.default_rng(0).integers(len(fmri), size=(50, 128))
    start = time.perf_counter()
    return sum(len(fmri[batch]) for batch in batches) / (time.perf_counter() - start)


def _write_release(root: Path, trial_count: int, session_count: int) -> tuple[Path, Path]:
    """Write an ellipsoid of noise in a volume of zeros, which compresses about as NSD's files do."""
    rng = np.random.default_rng(0)
    brain = np.square(np.indices(GRID).T * 2 / GRID - 1).T.sum(0) < 0.9
    labels = np.where(brain, 0, -1).astype(np.int16)
    labels.flat[rng.choice(np.flatnonzero(brain), VOXEL_COUNT, replace=False)] = rng.integers(1, 8, VOXEL_COUNT)
    volumes = np.zeros((*GRID, trial_count), np.int16, order="F")
    for trial in range(trial_count):
        volumes[..., trial][brain] = rng.normal(300, 600, brain.sum())

    subject = root / "nsddata/ppdata/subj01"
    mask = subject / "func1pt8mm/roi/streams.nii.gz"
    betas = root / "nsddata_betas/ppdata/subj01/func1pt8mm/betas_fithrf_GLMdenoise_RR/betas_session01.nii.gz"
    for path, array in ((mask, labels), (betas, volumes)):
        path.parent.mkdir(parents=True)
        nibabel.save(nibabel.Nifti1Image(array, np.eye(4)), path)
    for session in range(2, session_count + 1):
        os.link(betas, betas.with_name(f"betas_session{session:02d}.nii.gz"))

    ids = np.arange(trial_count * session_count)
    (subject / "behav").mkdir()
    pd.DataFrame({"SESSION": ids // trial_count + 1, "73KID": ids + 1}).to_csv(
        subject / "behav/responses.tsv", sep="\t"
    )
    images = pd.DataFrame({"nsdId": ids, "cocoId": ids + 1, "shared1000": ids % 10 == 0})
    images.to_csv(root / "nsd_stim_info_merged.csv")
    annotations = [{"image_id": nsd_id + 1, "caption": "Noise."} for nsd_id in ids.tolist()]
    for split, split_annotations in (("train", annotations[1:]), ("val", annotations[:1])):
        (root / f"captions_{split}2017.json").write_text(json.dumps({"annotations": split_annotations}))
    return betas, mask
