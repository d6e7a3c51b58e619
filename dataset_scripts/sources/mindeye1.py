"""MindEye1's and UMBRAE's copy of NSD: tar files with a sample per image, and its repeats in three slots."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from dataset_scripts.lazy_array import LazyArray
from dataset_scripts.records import ImageLoader, Recording, SourceDataset, SourceSubject, Voxels
from dataset_scripts.sources import nsd_release as release
from dataset_scripts.sources.tars import TarMember, read_samples

SPLIT_BY_DIRECTORY = {"train": "train", "val": "validation", "test": "test"}
RELEASED_TAR_COUNT = 18 + 1 + 2  # per subject, in those directories


def read(
    path: Path,
    *,
    subjects: Sequence[int | str] | None = None,
    nsd: Path | str | None = None,
    no_images: bool = False,
    simulated: bool = False,
) -> SourceDataset:
    """Read MindEye1's and UMBRAE's tar files of NSD.

    Args:
        path: The directory webdataset_avg_split or webdataset_avg_new, or its parent.
        subjects: The subjects to read, as 1, 01 or subj01. Default: 1, 2, 5 and 7.
        nsd: The directory with NSD's image table and COCO's captions. Default: `path`.
        no_images: Omit the images. The semantic sets are then text only.
        simulated: Mark the brain data as simulated.
    """
    root = Path(nsd or path)
    candidates = [path, path / "webdataset_avg_split", path / "webdataset_avg_new"]
    directory = next((candidate for candidate in candidates if (candidate / "train").is_dir()), path)
    files = {name: _list_tars(directory, name) for name in release.parse_subjects(subjects)}
    annotations = release.Annotations(root, (tar for tars in files.values() for tar in tars))
    records = []
    members: dict[str, TarMember] = {}
    for name, tars in files.items():
        release.warn_if_different(f"{name}'s tar files", len(tars), RELEASED_TAR_COUNT)
        recordings = [_read_recording(tar, annotations, None if no_images else members) for tar in tars]
        voxel_count = recordings[0].fmri.shape[1]
        regions = release.read_nsdgeneral_regions(root, name, voxel_count) or ["nsdgeneral"] * voxel_count
        voxels = Voxels(regions, release.STREAM_ORDER, units="z-score", order=f"MindEye1 {name}")
        records.append(SourceSubject(name, voxels, recordings))
    images = ImageLoader(lambda stimulus: members[stimulus].read_bytes(), lambda stimulus: members[stimulus].path)
    return annotations.build_source("mindeye1", records, None if no_images else images, simulated)


def _list_tars(directory: Path, subject: str) -> list[Path]:
    """List every index up to the highest existing one, so that a gap is reported as a missing file."""
    paths = []
    for prefix in (f"{split}/{split}_{subject}_" for split in SPLIT_BY_DIRECTORY):
        indices = [path.stem.rpartition("_")[2] for path in directory.glob(f"{prefix}*.tar")]
        last_index = max(map(int, filter(str.isdecimal, indices)), default=0)
        paths += [directory / f"{prefix}{index}.tar" for index in range(last_index + 1)]
    return paths


def _read_recording(
    path: Path, annotations: release.Annotations, image_members: dict[str, TarMember] | None
) -> Recording:
    """Index one tar file's trials, and add its images to `image_members`."""
    nsd_ids, slots = [], []
    for sample in read_samples(path, ["nsdgeneral.npy", "num_uniques.npy", "coco73k.npy"]):
        nsd_id, repeat_count = (int(sample[key].read_array().item()) for key in ("coco73k.npy", "num_uniques.npy"))
        if not 1 <= repeat_count <= 3:
            raise ValueError(f"{path} has {repeat_count} repeats for nsdId {nsd_id}; expected 1 to 3.")
        nsd_ids += [nsd_id] * repeat_count
        slots += [(sample["nsdgeneral.npy"], slot) for slot in range(repeat_count)]  # later slots are padding
        if image_members is not None:
            if not (member := sample.get("jpg") or sample.get("png")):
                raise ValueError(f"{path} has no image for nsdId {nsd_id}. Set no_images to omit the images.")
            image_members.setdefault(str(nsd_id), member)
    # The files do not record a repeat's session, and are already z-scored per session.
    trials = annotations.build_trials(np.array(nsd_ids), split=SPLIT_BY_DIRECTORY[path.parent.name])
    voxel_count = slots[0][0].read_array().shape[1]
    return Recording(LazyArray((len(slots), voxel_count), partial(_read_slots, slots)), trials, [path])


def _read_slots(slots: list[tuple[TarMember, int]], rows: np.ndarray) -> np.ndarray:
    return np.stack([member.read_array()[slot] for member, slot in (slots[row] for row in rows)])
