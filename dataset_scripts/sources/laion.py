"""LAION-fMRI: GLMsingle betas per session, region masks and human captions, under the paths of its bucket."""

import logging
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dataset_scripts.directories import list_files
from dataset_scripts.hdf5 import open_hdf5
from dataset_scripts.messages import format_truncated_list, require_files, wrap_read_errors
from dataset_scripts.records import ImageLoader, Recording, SourceDataset, SourceSubject, Voxels, build_trial_frame
from dataset_scripts.sources.laion_splits import REPOSITORY, Pool, find_splits_directory, read_splits
from dataset_scripts.sources.s3_bucket import PublicBucket
from dataset_scripts.tables import read_table
from dataset_scripts.text_files import normalize_integer, normalize_text
from dataset_scripts.volumes import VoxelMask, build_voxel_mask, open_volume_betas, read_labels

BUCKET, BUCKET_REGION = "laion-fmri", "us-west-2"
SUBJECTS = ("sub-01", "sub-03", "sub-05", "sub-06", "sub-07")
MAIN_SESSION_COUNT = 30
BETAS_DIRECTORY, REGIONS_DIRECTORY = "derivatives/glmsingle-tedana", "derivatives/rois"
CAPTIONS_KEY = "stimuli/task-images_desc-captions.csv"
METADATA_KEY, IMAGES_KEY = "stimuli/task-images_metadata.csv", "stimuli/task-images_stimuli.h5"
SESSION_KEY = re.compile(r".*/ses-(\d+)/func/[^./][^/]*_desc-SingletrialBetas_(?:statmap\.nii\.gz|trials\.tsv)")
REGION_KEY = re.compile(rf"{REGIONS_DIRECTORY}/sub-\d+/[\w-]+/sub-\d+_space-T1w_res-1pt8_label-([\w-]+)_mask\.nii\.gz")
CREDIT = f"LAION-fMRI, by the ViCCo Group: {REPOSITORY}."
TERMS = "The brain data and captions are CC0."
IMAGE_TERMS = "The images' agreement forbids redistribution, commercial use and training general-purpose models."

logger = logging.getLogger(__name__)


@dataclass
class _SubjectFiles:
    """Paths relative to the root directory, which are also keys in the bucket."""

    masks: dict[str, str]  # by region
    trial_tables: dict[int, str]  # by session
    betas: dict[int, str]


def read(
    path: Path,
    *,
    subjects: Sequence[int | str] | None = None,
    sessions: int = MAIN_SESSION_COUNT,
    regions: Sequence[str] = ("laionEVC", "laionventral", "laionlateral", "laiondorsal"),
    split: str = "tau",
    pool: Pool = "subject",
    splits_directory: Path | str | None = None,
    include_images: bool = False,
    download: bool = False,
    simulated: bool = False,
) -> SourceDataset:
    """Read LAION-fMRI, with its human captions and official splits.

    Args:
        path: The directory that contains derivatives and stimuli.
        subjects: The subjects to read, as 1, 01 or sub-01. Defaults to those in PATH, or with download to all five.
        sessions: Read the sessions up to this number.
        regions: The regions whose voxels to read. A voxel in several belongs to the first.
        split: The official split: tau, ood, cluster_k5_0 to cluster_k5_4, or random_0 to random_4.
        pool: Use the split of each subject's images, or that of the shared images only.
        splits_directory: The directory of the official splits. Defaults to PATH/splits, then to that of the installed
            laion_fmri package.
        include_images: Read the restricted image file, which is never downloaded. The dataset cannot be made public.
        download: First download the missing files from the public bucket.
        simulated: Mark the brain data as simulated.
    """
    if sessions < 1:
        raise ValueError(f"sessions is {sessions}; expected at least 1.")
    if not regions:
        raise ValueError("regions is empty; expected at least one name, such as laiongeneral.")
    names = _select_subjects(path, subjects, download)
    splits = read_splits(Path(splits_directory or find_splits_directory(path)), names, split, pool)
    if include_images:
        require_files([path / IMAGES_KEY], f"The images require an agreement with their authors: see {REPOSITORY}.")
    table_keys = [CAPTIONS_KEY, *([METADATA_KEY] if include_images else [])]

    bucket = PublicBucket(BUCKET, BUCKET_REGION) if download else None
    directories = [f"{directory}/{name}/" for name in names for directory in (BETAS_DIRECTORY, REGIONS_DIRECTORY)]
    objects = bucket.list_objects([*table_keys, *directories]) if bucket else {}
    local_keys = [file.relative_to(path).as_posix() for name in directories for file in list_files(path / name)]
    files = {name: _select_files(path, [*local_keys, *objects], name, sessions, regions) for name in names}
    # Tables come first, so that a session whose download was interrupted is reported as missing, not skipped.
    keys = table_keys + [
        key for entry in files.values() for key in (*entry.masks.values(), *entry.trial_tables.values())
    ]
    keys += [key for entry in files.values() for key in entry.betas.values()]
    hint = "The bucket has none of them." if download else "Set download to fetch them."
    require_files([path / key for key in keys if key not in objects], f"{hint} `subjects` and `sessions` select fewer.")
    if bucket:
        bucket.download_objects([objects[key] for key in keys if key in objects], path)

    return SourceDataset(
        "laion",
        CREDIT,
        f"{TERMS} {IMAGE_TERMS}" if include_images else TERMS,
        [_read_subject(path, name, files[name], splits[name]) for name in names],
        _read_human_captions(path / CAPTIONS_KEY),
        _open_images(path) if include_images else None,
        simulated=simulated,
        real=not simulated,
        shareable=not include_images,
        published=True,
    )


def _select_subjects(root: Path, requested: Sequence[int | str] | None, download: bool) -> list[str]:
    if not requested:
        names = [name for name in SUBJECTS if download or (root / BETAS_DIRECTORY / name).is_dir()]
        if not names:
            raise FileNotFoundError(f"{root} has no subject in {BETAS_DIRECTORY}. Set download to fetch the data.")
        return names
    names = sorted({f"sub-{str(subject).removeprefix('sub-').zfill(2)}" for subject in requested})
    if unknown := [name for name in names if name not in SUBJECTS]:
        raise ValueError(f"subjects has {format_truncated_list(unknown)}; expected any of {', '.join(SUBJECTS)}.")
    return names


def _select_files(root: Path, keys: Collection[str], name: str, sessions: int, regions: Sequence[str]) -> _SubjectFiles:
    keys = [key for key in keys if f"/{name}/" in key]
    numbers = {int(match[1]) for match in map(SESSION_KEY.fullmatch, keys) if match} & set(range(1, sessions + 1))
    if not numbers:
        raise FileNotFoundError(f"{root / BETAS_DIRECTORY / name} has no betas. Set download to fetch them.")
    if absent := sorted(set(range(1, sessions + 1)) - numbers):
        logger.warning("%s has no files for session %s.", name, format_truncated_list(absent))
    stems = {
        number: f"{BETAS_DIRECTORY}/{name}/ses-{number:02d}/func/{name}_ses-{number:02d}_task-images"
        for number in sorted(numbers)
    }
    # The bucket has labels such as laion-ventral, which the authors' downloader saves as laionventral.
    masks = {match[1].replace("-", ""): match[0] for match in map(REGION_KEY.fullmatch, reversed(keys)) if match}
    labels = {label.lower(): label for label in masks}
    requested = [region.replace("-", "").lower() for region in regions]
    if unknown := [region for region, label in zip(regions, requested) if label not in labels]:
        raise FileNotFoundError(
            f"regions has {format_truncated_list(unknown)}, but the masks in {root / REGIONS_DIRECTORY / name} are: "
            f"{format_truncated_list(sorted(masks), 60) or 'none'}."
        )
    return _SubjectFiles(
        {labels[label]: masks[labels[label]] for label in requested},
        {number: f"{stem}_desc-SingletrialBetas_trials.tsv" for number, stem in stems.items()},
        {
            number: f"{stem}_space-T1w_stat-effect_desc-SingletrialBetas_statmap.nii.gz"
            for number, stem in stems.items()
        },
    )


def _read_subject(root: Path, name: str, files: _SubjectFiles, splits: Mapping[str, str]) -> SourceSubject:
    regions, mask_paths = list(files.masks), [root / key for key in files.masks.values()]
    first_volume, affine = read_labels(mask_paths[0])
    first_mask = build_voxel_mask(first_volume, affine, mask_paths[0])
    labels = np.zeros_like(first_volume)
    for label, path in enumerate(mask_paths, start=1):
        volume, volume_affine = read_labels(path, affine)
        first_mask.require_grid(path, volume.shape, volume_affine)
        labels[(volume > 0) & (labels == 0)] = label
    mask = build_voxel_mask(labels, affine, mask_paths[0])
    voxel_regions = [regions[label - 1] for label in labels[labels > 0].tolist()]
    voxels = Voxels(voxel_regions, regions, mask.coordinates, mask.grid, affine, "GLMsingle betas")
    recordings = [
        _open_session(root / key, root / files.trial_tables[session], session, mask, splits)
        for session, key in files.betas.items()
    ]
    return SourceSubject(name, voxels, recordings)


def _open_session(
    betas_path: Path, table_path: Path, session: int, mask: VoxelMask, splits: Mapping[str, str]
) -> Recording:
    """Trials of images that are in neither part of the split are omitted."""
    betas, table = open_volume_betas(betas_path, mask), read_table(table_path, ["run", "beta_index", "label"])
    indices = table.beta_index.map(normalize_integer).tolist()
    expected_indices = [str(index) for index in range(len(betas))]
    if sorted(indices) != sorted(expected_indices):
        raise ValueError(
            f"{table_path} has {len(table):,} rows; expected each beta_index from 0 to {len(betas) - 1} once, "
            f"for the volumes of {betas_path.name}."
        )
    table = table.set_axis(indices).loc[expected_indices]
    stimuli = [image if image in splits else "" for image in table.label]
    trial_splits = [splits.get(image, "") for image in stimuli]
    runs = table.run.map(normalize_integer).tolist()
    return Recording(betas, build_trial_frame(stimuli, session, trial_splits, runs), [betas_path])


def _read_human_captions(path: Path) -> dict[str, list[str]]:
    table = read_table(path, ["image_name", "source", "caption"])
    table = table[(table.source.str.lower() == "human") & (table.caption != "")]
    if table.empty:
        raise ValueError(f"{path} has no caption whose source is 'human'.")
    return {str(image): [*map(normalize_text, texts)] for image, texts in table.groupby("image_name").caption}


def _open_images(root: Path) -> ImageLoader:
    """The image file has a row of JPEG bytes for each row of the metadata."""
    path = root / IMAGES_KEY
    rows = {name: row for row, name in enumerate(read_table(root / METADATA_KEY, ["image_name"]).image_name)}
    with wrap_read_errors(path, KeyError), open_hdf5(path) as file:
        image_count = len(file["images"])
    if image_count != len(rows):
        raise ValueError(f"{path} has {image_count:,} images, but {root / METADATA_KEY} names {len(rows):,}.")

    def load_image(stimulus: str) -> bytes:
        if stimulus not in rows:
            raise ValueError(f"{METADATA_KEY} has no row for it")
        with open_hdf5(path) as file:
            return bytes(file["images"][rows[stimulus]])

    return ImageLoader(load_image, file=lambda _: path)
