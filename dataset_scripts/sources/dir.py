"""Deep Image Reconstruction (DIR) and Generic Object Decoding (GOD): ImageNet photographs, in bdpy files."""

import hashlib
import logging
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from dataset_scripts.captions import IMAGE_SUFFIX
from dataset_scripts.directories import list_files
from dataset_scripts.messages import format_truncated_list, require_files
from dataset_scripts.records import Recording, SourceDataset, SourceSubject, Voxels, build_trial_frame
from dataset_scripts.sources.bdpy import BdpyFile
from dataset_scripts.sources.selection import collect_stimuli
from dataset_scripts.text_files import normalize_integer, read_text

CREDIT = (
    "Kamitani lab. DIR: Shen, Horikawa, Majima and Kamitani (2019), Deep image reconstruction from human brain "
    "activity. GOD: Horikawa and Kamitani (2017), Generic decoding of seen and imagined objects using hierarchical "
    "visual features. Images: ImageNet."
)
TERMS = (
    "The fMRI data is under the licence stated at figshare (7033577 for DIR, 7387130 for GOD). The images are given "
    "on request, at https://forms.gle/ujvA34948Xg49jdn9, and are not ours to pass on."
)
REGIONS = ["V1", "V2", "V3", "V4", "LOC", "FFA", "PPA"]
DIR_FILE_PATTERN = re.compile(r"(sub-\d+)_(?:perceptionNaturalImage|ImageNet)(Training|Test).*\.h5")
GOD_FILE_PATTERN = re.compile(r"(Subject\d+)\.h5")
DIR_SPLITS = {"Training": "train", "Test": "test"}  # by the word in the file name
GOD_SPLITS = {1: "train", 2: "test"}  # by DataType; 3 is imagery, which has no stimulus

logger = logging.getLogger(__name__)


def read(
    path: Path,
    *,
    subjects: Sequence[int | str] | None = None,
    images: Path | str | None = None,
    captions: Path | str | None = None,
    stimulus_tables: Path | str | None = None,
    captioned_only: bool = False,
    simulated: bool = False,
) -> SourceDataset:
    """Read bdpy files of Deep Image Reconstruction or Generic Object Decoding.

    Args:
        path: A directory of a release's .h5 files, or any one bdpy file.
        subjects: The subjects to read, as 3, 03 or sub-03. Default: all.
        images: A directory that contains the stimuli's image files.
        captions: A caption file: COCO JSON, a JSON mapping, JSON Lines or CSV.
        stimulus_tables: The directory with stimulus_ImageNetTraining.tsv and its Test counterpart. Default: `path`.
        captioned_only: Omit the trials of stimuli that have no caption.
        simulated: Mark the brain data as simulated.
    """
    table_directory = Path(stimulus_tables or (path if path.is_dir() else path.parent))
    records = [_read_subject(name, files, table_directory) for name, files in _find_files(path, subjects).items()]
    stimulus_captions, image_files = collect_stimuli(records, captions, images, captioned_only)
    categories = {stimulus: stimulus.partition("_")[0] for subject in records for stimulus in subject.trials.stimulus}
    return SourceDataset(
        "dir",
        CREDIT,
        TERMS,
        records,
        captions=stimulus_captions,
        images=image_files,
        attributes={"category": categories},
        simulated=simulated,
        real=not simulated,
        shareable=images is None,
        published=True,
    )


def _find_files(path: Path, subjects: Sequence[int | str] | None) -> dict[str, list[Path]]:
    """Return the files of each of `subjects`, by subject name."""
    paths = [file for file in list_files(path) if file.suffix == ".h5"] if path.is_dir() else [path]
    files: dict[str, list[Path]] = {}
    for file in paths:
        if match := DIR_FILE_PATTERN.fullmatch(file.name) or GOD_FILE_PATTERN.fullmatch(file.name):
            files.setdefault(match[1], []).append(file)
    if not files and len(paths) != 1:
        raise FileNotFoundError(
            f"{path} has no file named like sub-03_perceptionNaturalImageTraining_VC_v2.h5 or Subject1.h5."
        )
    files = files or {paths[0].stem: paths}
    selected_files = {}
    for subject in map(str, subjects or files):
        names = [name for name in files if subject in (name, re.sub(r"^\D+0*", "", name), re.sub(r"^\D+", "", name))]
        if len(names) != 1:
            raise ValueError(
                f"{subject!r} does not name one subject of {path}, which has {format_truncated_list(files, 10)}."
            )
        selected_files[names[0]] = _list_release_files(names[0], files[names[0]], path)
    require_files(file for paths in selected_files.values() for file in paths)
    return selected_files


def _list_release_files(subject: str, files: list[Path], directory: Path) -> list[Path]:
    """Check that `files` are of one release, and add the missing file of a pair of DIR's Training and Test files."""
    splits = [match[2] for file in files if (match := DIR_FILE_PATTERN.fullmatch(file.name))]
    releases = {file.name.replace("Training", "Test") for file in files}
    if len(releases) > 1 or len(files) > max(1, len(set(splits))):
        raise ValueError(
            f"{subject} has files of several releases: {format_truncated_list(files)}. Keep one in {directory}."
        )
    missing_splits = [split for split in DIR_SPLITS if splits and split not in splits]
    return files + [files[0].with_name(files[0].name.replace(splits[0], split)) for split in missing_splits]


def _read_subject(name: str, paths: list[Path], table_directory: Path) -> SourceSubject:
    recordings, voxels = zip(*(_read_recording(BdpyFile(path), table_directory) for path in paths))
    if voxels[0].fingerprint != voxels[-1].fingerprint:
        raise ValueError(f"{paths[0]} and {paths[1]} hold different voxels. Take both from one release.")
    return SourceSubject(name, voxels[0], list(recordings))


def _read_recording(file: BdpyFile, table_directory: Path) -> tuple[Recording, Voxels]:
    column_mask, voxels = _read_voxels(file)
    match = DIR_FILE_PATTERN.fullmatch(file.path.name)
    splits = np.full(file.sample_count, DIR_SPLITS[match[2]] if match else "")
    has_stimulus = np.ones(file.sample_count, bool)
    if not match and "DataType" in file.metadata:
        splits = np.array([GOD_SPLITS.get(data_type, "") for data_type in file.read_labels("DataType")[:, 0].tolist()])
        has_stimulus = splits != ""
    stimuli = np.full(file.sample_count, "", object)
    stimuli[has_stimulus] = _read_stimuli(file, has_stimulus, splits[has_stimulus].tolist(), table_directory)
    # Training and test images were presented on different days, and each split numbers its sessions from 1.
    days = file.read_labels("Session")[:, 0] if "Session" in file.metadata else np.ones(file.sample_count)
    sessions = [f"{split}{day:g}" for split, day in zip(splits, days)]
    runs = [f"{run:g}" for run in file.read_labels("Run")[:, 0]] if "Run" in file.metadata else ""
    trials = build_trial_frame(stimuli, sessions, splits, runs)
    return Recording(file.open_columns(column_mask), trials, [file.path]), voxels


def _read_voxels(file: BdpyFile) -> tuple[np.ndarray, Voxels]:
    """Return the mask of the voxel columns, and their regions. A voxel in several regions gets the smallest."""
    data_keys = [key for key in ("VoxelData", "Data") if key in file.metadata]
    keys = data_keys[:1] or [key for key in file.metadata if key.startswith("ROI_")]
    if not keys:
        raise ValueError(
            f"{file.path} has no VoxelData or ROI_ key; it has {format_truncated_list(file.metadata, 30)}."
        )
    column_mask = np.any([file.get_column_mask(key) for key in keys], axis=0)
    masks = {
        region: file.get_column_mask(key)[column_mask]
        for region in REGIONS
        for key in (f"ROI_h{region}", f"ROI_{region}")
        if key in file.metadata
    }
    regions = np.full(column_mask.sum(), "other" if masks else "all", object)
    for region in sorted(masks, key=lambda region: (masks[region].sum(), REGIONS.index(region)), reverse=True):
        regions[masks[region]] = region
    if overlap_count := int((np.sum(list(masks.values()), axis=0) > 1).sum()):
        logger.info("%s: %d voxel(s) are in several regions, and get the smallest.", file.path.name, overlap_count)
    # These are millimeters, not grid indices, so they only identify the voxels.
    positions = [file.metadata[key][column_mask] for key in ("voxel_x", "voxel_y", "voxel_z") if key in file.metadata]
    order = f"bdpy {hashlib.sha256(np.array(positions).round(2).tobytes()).hexdigest()[:16]}"
    return column_mask, Voxels(regions.tolist(), REGIONS, order=order)


def _read_stimuli(file: BdpyFile, sample_mask: np.ndarray, splits: list[str], table_directory: Path) -> list[str]:
    """Return the image name, such as n01518878_5958, of each masked sample. Each release encodes it differently."""
    for key in ("stimulus_name", "Label"):
        if key in file.label_names and key in file.metadata:
            labels = file.read_labels(key)[sample_mask, 0].tolist()
            if unnamed_labels := set(labels) - set(file.label_names[key]):
                raise ValueError(f"{file.path} has no name for {key} {format_truncated_list(unnamed_labels)}.")
            return [IMAGE_SUFFIX.sub("", file.label_names[key][label]) for label in labels]
    for key, column in (("stimulus_id", 0), ("Label", 1)):
        ids = file.read_labels(key)[sample_mask, column : column + 1].ravel() if key in file.metadata else np.empty(0)
        if ids.size and ((ids > 1e6) & (ids % 1 > 0)).all():
            return ["n{:08d}_{}".format(*divmod(round(stimulus_id * 1e6), 10**6)) for stimulus_id in ids.tolist()]
    if "Label" in file.metadata and "image_index" not in file.metadata and not any(splits):  # not a release's file
        labels = file.read_labels("Label")[sample_mask].tolist()
        if all(len(row) == 1 for row in labels):
            return ["" if np.isnan(label) else normalize_integer(str(label)) for (label,) in labels]
    if "image_index" not in file.metadata or not all(splits):
        raise ValueError(f"{file.path} has no stimulus labels; it has {format_truncated_list(file.metadata, 30)}.")
    names = {split: _read_image_names(table_directory, word) for word, split in DIR_SPLITS.items() if split in splits}
    indices = file.read_labels("image_index")[sample_mask, 0].tolist()
    if unknown_indices := {index for split, index in zip(splits, indices) if index not in names[split]}:
        raise ValueError(
            f"{file.path} has image_index {format_truncated_list(sorted(unknown_indices))}, which the tables in "
            f"{table_directory} lack."
        )
    return [names[split][index] for split, index in zip(splits, indices)]


def _read_image_names(directory: Path, split: str) -> dict[int, str]:
    """Map each `image_index` to its name: it is the 1-based row of the lab's table, which is sorted by name."""
    file_names = [f"stimulus_ImageNet{split}.tsv", f"imageID_{split.lower()}.csv"]
    path = next(
        (path for name in file_names for path in list_files(directory) if path.name == name), directory / file_names[0]
    )
    require_files([path], "It is in data/ of github.com/KamitaniLab/GenericObjectDecoding; set stimulus_tables.")
    return dict(enumerate(re.findall(r"n\d{8}_\d+", read_text(path)), start=1))
