"""MindEye2's copy of NSD: z-scored `nsdgeneral` betas in HDF5, with the trial order in tar files."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from dataset_scripts.hdf5 import open_hdf5, read_hdf5_rows, read_hdf5_shape
from dataset_scripts.lazy_array import LazyArray
from dataset_scripts.messages import wrap_read_errors
from dataset_scripts.records import Recording, SourceDataset, SourceSubject, Voxels
from dataset_scripts.sources import nsd_release as release
from dataset_scripts.sources.nsd_release import PAPER_SESSION_COUNT
from dataset_scripts.sources.tars import read_samples

NSD_ID, SESSION, RUN, ROW = 0, 2, 3, 5  # columns of behav.npy
REGIONS = ["V1", "V2", "V3", "V4", "higher_vis"]


def read(
    path: Path,
    *,
    subjects: Sequence[int | str] | None = None,
    sessions: int = PAPER_SESSION_COUNT,
    nsd: Path | str | None = None,
    no_images: bool = False,
    simulated: bool = False,
) -> SourceDataset:
    """Read MindEye2's copy of NSD.

    Args:
        path: The directory that contains wds and the betas_all_*.hdf5 files.
        subjects: The subjects to read, as 1, 01 or subj01. Default: 1, 2, 5 and 7.
        sessions: Read the first this many scan sessions. The paper uses 37; all are 40.
        nsd: The directory with NSD's image table and COCO's captions. Default: `path`.
        no_images: Omit the images. The semantic sets are then text only.
        simulated: Mark the brain data as simulated.
    """
    release.validate_session_count(sessions)
    root, images_path = Path(nsd or path), path / "coco_images_224_float16.hdf5"
    files = {
        name: [path / f"betas_all_{name}_fp32_renorm.hdf5", *_list_tars(path / "wds" / name, subject_id, sessions)]
        for name, subject_id in release.parse_subjects(subjects).items()
    }
    required = [file for paths in files.values() for file in paths] + ([] if no_images else [images_path])
    hint = "`nsd` sets their directory; `subjects` and `sessions` select fewer files."
    annotations = release.Annotations(root, required, hint)
    records = []
    for name, (betas_path, *tars) in files.items():
        recording = _read_recording(betas_path, tars, annotations)
        voxel_count = recording.fmri.shape[1]
        regions = release.read_nsdgeneral_regions(root, name, voxel_count) or _read_regions(path, name, voxel_count)
        voxels = Voxels(regions, release.STREAM_ORDER + REGIONS, units="z-score", order=f"MindEye2 {name}")
        records.append(SourceSubject(name, voxels, [recording]))
    images = None if no_images else release.open_hdf5_images(images_path, "images")
    return annotations.build_source("mindeye2", records, images, simulated)


def _list_tars(directory: Path, subject_id: int, sessions: int) -> list[Path]:
    """List a training file per session, then the test file."""
    test_path = directory / "new_test/0.tar"
    if not test_path.exists() and sessions <= PAPER_SESSION_COUNT:
        test_path = directory / "test/0.tar"  # lacks each subject's last three sessions
    session_count = release.SESSION_COUNTS[subject_id]
    if test_path.exists():
        train_sessions = [int(tar.stem) + 1 for tar in directory.glob("train/*.tar") if tar.stem.isdecimal()]
        session_count = max([int(_read_behavior(test_path)[:, SESSION].max()), *train_sessions])
    selected_sessions = release.list_sessions(directory.name, sessions, session_count)
    return [*(directory / f"train/{session - 1}.tar" for session in selected_sessions), test_path]


def _read_recording(betas_path: Path, tars: list[Path], annotations: release.Annotations) -> Recording:
    row_count, voxel_count = read_hdf5_shape(betas_path, "betas")
    behavior = np.concatenate([_read_behavior(tar) for tar in tars])
    behavior[:, SESSION] -= behavior[0, SESSION] - 1  # the first tar file is session 1
    behavior = behavior[behavior[:, SESSION] < len(tars)]  # the test file also covers unselected sessions
    nsd_ids, sessions, runs, rows = behavior.T[[NSD_ID, SESSION, RUN, ROW]]
    if not 0 <= rows.min() <= rows.max() < row_count:
        raise ValueError(f"{betas_path} has {row_count:,} trials, but {tars[0].parents[1]} names row {rows.max():,}.")
    trials = annotations.build_trials(nsd_ids, sessions, runs if (runs >= 0).all() else "").set_axis(rows)
    trials = trials[~trials.index.duplicated()].reindex(range(row_count), fill_value="")
    fmri = LazyArray((row_count, voxel_count), partial(read_hdf5_rows, betas_path, "betas"))
    return Recording(fmri, trials, [betas_path])


def _read_behavior(path: Path) -> np.ndarray:
    """Return (trials, 17) integers, with -1 for a missing value."""
    rows = [sample["behav.npy"].read_array().ravel() for sample in read_samples(path, ["behav.npy"])]
    return np.nan_to_num(np.array(rows), nan=-1).astype(np.int64)


def _read_regions(directory: Path, subject: str, voxel_count: int) -> list[str]:
    """Return each voxel's region according to MindEye2's masks, if they exist."""
    path = directory / "brain_region_masks.hdf5"
    if not path.exists():
        return ["nsdgeneral"] * voxel_count
    regions = np.full(voxel_count, release.UNLABELED_REGION, object)
    with wrap_read_errors(path, KeyError, IndexError), open_hdf5(path) as file:
        for name in reversed(REGIONS):
            regions[file[subject][name][()].astype(bool)] = name
    return regions.tolist()
