"""The Algonauts 2023 copy of NSD: surface vertices, z-scored and averaged per image."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from dataset_scripts.betas import concatenate_npy_columns
from dataset_scripts.images import open_image_files
from dataset_scripts.messages import format_truncated_list, wrap_read_errors
from dataset_scripts.records import Recording, SourceDataset, SourceSubject, Voxels
from dataset_scripts.sources import nsd_release as release


def read(
    path: Path,
    *,
    subjects: Sequence[int | str] | None = None,
    atlas: str = "streams",
    nsd: Path | str | None = None,
    no_images: bool = False,
    simulated: bool = False,
) -> SourceDataset:
    """Read the Algonauts 2023 copy of NSD.

    NSD's shared images, which its training_split contains, become the test split.

    Args:
        path: The directory that contains subj01, subj02 and so on.
        subjects: The subjects to read, as 1, 01 or subj01. Default: 1, 2, 5 and 7.
        atlas: The atlas that names the vertices.
        nsd: The directory with NSD's image table and COCO's captions. Default: `path`.
        no_images: Omit the images. The semantic sets are then text only.
        simulated: Mark the brain data as simulated.
    """
    files = {
        name: [
            path / name / "training_split/training_images",
            *(path / name / f"training_split/training_fmri/{side}_training_fmri.npy" for side in ("lh", "rh")),
            *(path / name / f"roi_masks/{side}.{atlas}_challenge_space.npy" for side in ("lh", "rh")),
        ]
        for name in release.parse_subjects(subjects)
    }
    annotations = release.Annotations(Path(nsd or path), (file for paths in files.values() for file in paths))
    records = []
    image_paths: dict[str, Path] = {}
    for name, (image_directory, left_betas, right_betas, *mask_paths) in files.items():
        fmri, vertex_counts = concatenate_npy_columns([left_betas, right_betas])
        row_images = _list_row_images(image_directory, len(fmri))
        image_paths = {str(nsd_id): image_path for nsd_id, image_path in row_images} | image_paths
        labels = np.concatenate(list(map(_read_vertex_labels, mask_paths, vertex_counts)))
        # The copy's list of region names is pickled, so it is not read.
        regions, region_order = release.name_regions(atlas, labels)
        voxels = Voxels(regions, region_order, units="z-score, averaged per image", order=f"Algonauts 2023 {name}")
        trials = annotations.build_trials(np.array([nsd_id for nsd_id, _ in row_images]))
        records.append(SourceSubject(name, voxels, [Recording(fmri, trials, [left_betas, right_betas])]))
    images = None if no_images else open_image_files(image_paths)
    return annotations.build_source("algonauts", records, images, simulated)


def _read_vertex_labels(path: Path, vertex_count: int) -> np.ndarray:
    with wrap_read_errors(path):
        labels = np.load(path).round().astype(np.int64).clip(min=0)
    if labels.shape != (vertex_count,):
        raise ValueError(f"{path} has shape {labels.shape}, but its hemisphere's betas have {vertex_count:,} vertices.")
    return labels


def _list_row_images(directory: Path, row_count: int) -> list[tuple[int, Path]]:
    """Return each row's `nsdId` and image: `train-0001_nsd-00013.png` is the first row, with `nsdId` 13."""
    matches = [re.fullmatch(r"train-(\d+)_nsd-(\d+)\.\w+", path.name) for path in directory.iterdir()]
    images = {int(match[1]): (int(match[2]), directory / match[0]) for match in matches if match}
    if unmatched_rows := sorted(set(images) ^ set(range(1, row_count + 1))):
        raise ValueError(
            f"{directory} has {len(images):,} images, but the betas have {row_count:,} rows. "
            f"Missing or surplus: {format_truncated_list(f'train-{row:04d}' for row in unmatched_rows)}."
        )
    return [images[row] for row in sorted(images)]
