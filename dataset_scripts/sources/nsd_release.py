"""What NSD and all its copies have in common: subjects, atlases, the image table and COCO's captions."""

import logging
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from dataset_scripts.captions import match_captions, read_captions
from dataset_scripts.hdf5 import open_hdf5, read_hdf5_shape
from dataset_scripts.messages import format_truncated_list, require_files, wrap_read_errors
from dataset_scripts.records import ImageLoader, SourceDataset, SourceSubject, build_trial_frame
from dataset_scripts.tables import read_table
from dataset_scripts.text_files import read_text
from dataset_scripts.volumes import read_labels

CREDIT = (
    "Allen et al. (2022), A massive 7T fMRI dataset to bridge cognitive neuroscience and artificial intelligence, "
    "Nature Neuroscience 25. Images and captions: Lin et al. (2014), Microsoft COCO."
)
ACCESS_FORM = "https://forms.gle/xue2bCdM9LaFNMeb7"
TERMS = (
    f"The Natural Scenes Dataset's terms apply, which each user accepts at {ACCESS_FORM}: research and teaching only, "
    "no sale, and no passing on of the data or any part of it. Keep this dataset private."
)
LAYOUT_HINT = (
    "NSD's files keep their paths in its bucket. COCO's two caption files are in "
    "http://images.cocodataset.org/annotations/annotations_trainval2017.zip; unzip it beside them."
)
IMAGES_PATH = "nsddata_stimuli/stimuli/nsd/nsd_stimuli.hdf5"
PAPER_SUBJECTS, PAPER_SESSION_COUNT = (1, 2, 5, 7), 37
SESSION_COUNTS = {1: 40, 2: 40, 3: 32, 4: 30, 5: 40, 6: 32, 7: 40, 8: 30}  # by subject id
TRIALS_PER_SESSION, BETA_SCALE = 750, 300
RUN_TRIAL_COUNTS = (63, 62) * 6  # the 12 runs of a session
BETA_UNITS = "percent signal change"
UNLABELED_REGION = "unlabelled"

# Each atlas's region names, from label 1 upward.
ATLASES = {
    "streams": ["early", "midventral", "midlateral", "midparietal", "ventral", "lateral", "parietal"],
    "nsdgeneral": ["nsdgeneral"],
    "prf-visualrois": ["V1v", "V1d", "V2v", "V2d", "V3v", "V3d", "hV4"],
    "floc-faces": ["OFA", "FFA-1", "FFA-2", "mTL-faces", "aTL-faces"],
    "floc-places": ["OPA", "PPA", "RSC"],
    "floc-bodies": ["EBA", "FBA-1", "FBA-2", "mTL-bodies"],
    "floc-words": ["OWFA", "VWFA-1", "VWFA-2", "mfs-words", "mTL-words"],
}
STREAM_ORDER = ["early", "midventral", "ventral", "midlateral", "lateral", "midparietal", "parietal"]

logger = logging.getLogger(__name__)


def parse_subjects(subjects: Sequence[int | str] | None) -> dict[str, int]:
    """Map each subject's directory name to its id. A subject is written as 1, "01" or "subj01"."""
    subject_ids = {}
    for subject in subjects or PAPER_SUBJECTS:
        match = re.fullmatch(r"(?:subj)?0*([1-8])", str(subject).lower())
        if not match:
            raise ValueError(f"NSD has no subject {subject!r}; its subjects are 1 to 8.")
        subject_ids[f"subj0{match[1]}"] = int(match[1])
    return dict(sorted(subject_ids.items()))


def validate_session_count(sessions: int) -> None:
    if not 1 <= sessions <= max(SESSION_COUNTS.values()):
        raise ValueError(f"sessions is {sessions}, but NSD has sessions 1 to {max(SESSION_COUNTS.values())}.")


def list_sessions(subject: str, requested_count: int, available_count: int) -> range:
    """Return the 1-based sessions to read."""
    if available_count < requested_count:
        logger.info("%s has %d sessions, so all of them are read.", subject, available_count)
    return range(1, min(requested_count, available_count) + 1)


def get_run_numbers(trial_count: int) -> np.ndarray:
    """Return the 1-based run of each trial in acquisition order, or "" if the last session is incomplete."""
    if trial_count % TRIALS_PER_SESSION:
        return np.full(trial_count, "")
    return np.resize(np.repeat(np.arange(len(RUN_TRIAL_COUNTS)) + 1, RUN_TRIAL_COUNTS), trial_count)


def warn_if_different(label: str, actual: object, expected: object) -> None:
    if actual != expected:
        logger.warning("%s: %s here, but %s in the release. Using the files' value.", label, actual, expected)


def find_file(root: Path, relative_path: str) -> Path:
    """Return `root / relative_path`, or if that is missing, the least nested file of that name below `root`."""
    default = root / relative_path
    candidates = (path for depth in range(5) for path in sorted(root.glob("*/" * depth + default.name)))
    return default if default.exists() else next(candidates, default)


def name_regions(atlas: str, labels: np.ndarray, color_table: Path | None = None) -> tuple[list[str], list[str]]:
    """Return the region of each of `labels` (voxels,), and the regions' order: by stream or else by label.

    A name comes from NSD's `.ctab` file `color_table`, else from ATLASES, else from the label itself.
    """
    names = {label: f"{atlas}{label}" for label in np.unique(labels).tolist()}
    names |= dict(enumerate([UNLABELED_REGION, *ATLASES.get(atlas, [])]))
    if color_table and color_table.exists():
        entries = re.findall(r"^\s*([1-9]\d*)[ \t]+(\S+)", read_text(color_table), re.MULTILINE)
        names |= {int(label): name for label, name in entries}
    region_order = STREAM_ORDER if atlas == "streams" else [names[label] for label in np.unique(labels) if label]
    return [names[label] for label in labels.tolist()], region_order


def read_nsdgeneral_regions(root: Path, subject: str, voxel_count: int) -> list[str] | None:
    """Return the stream of each `nsdgeneral` column, or None if either of NSD's two ROI volumes is missing."""
    paths = [root / f"nsddata/ppdata/{subject}/func1pt8mm/roi/{atlas}.nii.gz" for atlas in ("nsdgeneral", "streams")]
    if not all(path.exists() for path in paths):
        return None
    general, streams = (read_labels(path)[0] for path in paths)
    if general.shape != streams.shape or (general == 1).sum() != voxel_count:
        raise ValueError(
            f"{paths[0]} and {paths[1].name} do not describe the {voxel_count:,} columns of {subject}'s betas."
        )
    logger.warning("%s: naming regions by stream, which assumes that the columns are in NumPy's mask order.", subject)
    return name_regions("streams", streams[general == 1])[0]


def find_annotation_files(root: Path, allow_pickle: bool = False) -> list[Path]:
    """Return the paths of the image table and of COCO's two caption files, which may not exist."""
    suffixes = ("csv", "pkl") if allow_pickle else ("csv",)
    tables = [find_file(root, f"nsddata/experiments/nsd/nsd_stim_info_merged.{suffix}") for suffix in suffixes]
    captions = [f"nsddata_stimuli/stimuli/nsd/annotations/captions_{split}2017.json" for split in ("train", "val")]
    return [next(filter(Path.exists, tables), tables[0]), *(find_file(root, path) for path in captions)]


class Annotations:
    """The COCO id, captions and split of each NSD image, by 0-based `nsdId`."""

    def __init__(
        self,
        root: Path,
        source_files: Iterable[Path],
        hint: str = "`nsd` sets their directory; `subjects` selects fewer files.",
        allow_pickle: bool = False,
    ) -> None:
        """Read the image table below `root`. One error lists all missing annotation files and `source_files`."""
        self.table_path, *self.caption_paths = find_annotation_files(root, allow_pickle)
        require_files([self.table_path, *self.caption_paths, *source_files], f"{LAYOUT_HINT} {hint}")
        if self.table_path.suffix == ".csv":
            table = read_table(self.table_path, ["nsdid", "cocoid", "shared1000"])
        else:
            with wrap_read_errors(self.table_path):
                table = pd.read_pickle(self.table_path).rename(columns=str.lower)
        with wrap_read_errors(self.table_path, KeyError):
            nsd_ids = table["nsdid"].astype(int)
            self.coco_ids = dict(zip(nsd_ids.tolist(), table["cocoid"].astype(int).tolist()))
            is_shared = table["shared1000"].astype(str).str.lower().map({"true": 1, "1": 1, "false": 0, "0": 0})
            self.shared_ids = nsd_ids[is_shared.astype(int) == 1].to_numpy()

    def build_trials(
        self, nsd_ids: np.ndarray, session: np.ndarray | int = 1, run: np.ndarray | str = "", split: str = "train"
    ) -> pd.DataFrame:
        """Build `Recording.trials`. Images that all subjects saw are the test split; the others get `split`."""
        return build_trial_frame(nsd_ids, session, np.where(np.isin(nsd_ids, self.shared_ids), "test", split), run)

    def build_source(
        self, name: str, subjects: list[SourceSubject], images: ImageLoader | None, simulated: bool
    ) -> SourceDataset:
        nsd_ids = {stimulus: int(stimulus) for subject in subjects for stimulus in subject.trials.stimulus.tolist()}
        if unknown_ids := [nsd_id for nsd_id in nsd_ids.values() if nsd_id not in self.coco_ids]:
            raise ValueError(
                f"{self.table_path} has no row for nsdId {format_truncated_list(unknown_ids)}. Is it truncated?"
            )
        coco_ids = {stimulus: self.coco_ids[nsd_id] for stimulus, nsd_id in nsd_ids.items()}
        train_captions, validation_captions = (
            read_captions(path, coco_file_names=False) for path in self.caption_paths
        )
        captions = match_captions(train_captions | validation_captions, nsd_ids, coco_ids)
        if uncaptioned_ids := [coco_ids[stimulus] for stimulus in nsd_ids if stimulus not in captions]:
            raise ValueError(
                f"{format_truncated_list(self.caption_paths)} have no caption for COCO image "
                f"{format_truncated_list(uncaptioned_ids)}."
            )
        return SourceDataset(
            name,
            CREDIT,
            TERMS,
            subjects,
            captions,
            images,
            attributes={"nsd_id": nsd_ids, "coco_id": coco_ids},
            simulated=simulated,
            real=not simulated,
            shareable=False,
            published=True,
        )


def open_hdf5_images(path: Path, key: str = "imgBrick") -> ImageLoader:
    """Open an array indexed by `nsdId`: NSD's (images, H, W, 3) uint8, or MindEye2's (images, 3, H, W) in [0, 1]."""
    image_count = read_hdf5_shape(path, key)[0]

    def load_image(stimulus: str) -> np.ndarray:
        if int(stimulus) >= image_count:
            raise ValueError(f"it has only {image_count:,} images")
        with open_hdf5(path) as file:
            image = file[key][int(stimulus)]
        if image.dtype == np.uint8:
            return image
        if not 0 <= image.min() <= image.max() <= 1.01:
            raise ValueError(f"its values reach {image.max()}, but should lie between 0 and 1")
        return (image.astype(np.float32).clip(max=1).transpose(1, 2, 0) * 255).round().astype(np.uint8)

    return ImageLoader(load_image, lambda _: path)
