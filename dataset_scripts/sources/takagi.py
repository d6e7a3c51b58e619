"""Takagi and Nishimoto's `mrifeat` copy of NSD: a file per stream and split, with the paper's voxels."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from dataset_scripts.betas import concatenate_npy_columns
from dataset_scripts.messages import wrap_read_errors
from dataset_scripts.records import Recording, SourceDataset, SourceSubject, Voxels
from dataset_scripts.sources import nsd_release as release


def read(
    path: Path,
    *,
    subjects: Sequence[int | str] | None = None,
    nsd: Path | str | None = None,
    no_images: bool = False,
    simulated: bool = False,
) -> SourceDataset:
    """Read Takagi and Nishimoto's mrifeat copy of NSD.

    Args:
        path: The mrifeat directory, or its parent.
        subjects: The subjects to read, as 1, 01 or subj01. Default: 1, 2, 5 and 7.
        nsd: The directory with NSD's image table and images, and COCO's captions. Default: `path`.
        no_images: Omit the images. The semantic sets are then text only.
        simulated: Mark the brain data as simulated.
    """
    root = Path(nsd or path)
    directory = path / "mrifeat" if (path / "mrifeat").is_dir() else path
    images_path = release.find_file(root, release.IMAGES_PATH)
    files = {name: _list_files(directory / name) for name in release.parse_subjects(subjects)}
    required = [file for ids_path, train, test in files.values() for file in (ids_path, *train, *test)]
    annotations = release.Annotations(root, required if no_images else [*required, images_path])
    records = [_read_subject(name, *paths, annotations) for name, paths in files.items()]
    images = None if no_images else release.open_hdf5_images(images_path)
    return annotations.build_source("takagi", records, images, simulated)


def _list_files(directory: Path) -> tuple[Path, list[Path], list[Path]]:
    """Return a subject's file of `nsdId`s, its training betas and its test betas."""
    stems = [f"{directory.name}_{stream}_betas" for stream in release.STREAM_ORDER]
    train_paths, test_paths = ([directory / f"{stem}_{split}.npy" for stem in stems] for split in ("tr", "te"))
    return directory / f"{directory.name}_stims.npy", train_paths, test_paths


def _read_subject(
    name: str, ids_path: Path, train_paths: list[Path], test_paths: list[Path], annotations: release.Annotations
) -> SourceSubject:
    with wrap_read_errors(ids_path):
        nsd_ids = np.load(ids_path).astype(np.int64)  # the trials of both splits, in acquisition order
    release.warn_if_different(
        f"{name}'s trials", len(nsd_ids), release.PAPER_SESSION_COUNT * release.TRIALS_PER_SESSION
    )
    time_indices = np.arange(len(nsd_ids))
    sessions = time_indices // release.TRIALS_PER_SESSION + 1
    trials = annotations.build_trials(nsd_ids, sessions, release.get_run_numbers(len(nsd_ids)))
    trials["time_index"] = time_indices  # the recordings are divided by split, so their row order is not time order
    recordings, voxel_counts = [], {}
    for split, paths in (("train", train_paths), ("test", test_paths)):
        fmri, voxel_counts[split] = concatenate_npy_columns(paths, divisor=release.BETA_SCALE)
        recordings.append(Recording(fmri, trials[trials.split == split], paths))
    if voxel_counts["train"] != voxel_counts["test"]:
        raise ValueError(f"The training and test files in {ids_path.parent} differ in their voxels: {voxel_counts}.")
    regions = np.repeat(release.STREAM_ORDER, voxel_counts["train"]).tolist()
    return SourceSubject(name, Voxels(regions, units=release.BETA_UNITS, order=f"mrifeat {name}"), recordings)
