"""The records that a source's reader passes to the writer. A dataset also returns `Voxels`."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from dataset_scripts.lazy_array import LazyArray
from dataset_scripts.outputs import hash_json

if TYPE_CHECKING:
    from dataset_scripts.surfaces import SurfaceGeometry

SPLITS = ("train", "validation", "test")
Grid = tuple[int, int, int]
Origin = Literal["real", "simulated", "unstated"]  # of the brain data, as the user or the source stated it


@dataclass(eq=False)
class Voxels:
    """One subject's fMRI columns."""

    regions: list[str]  # a name per voxel
    region_order: list[str] = field(default_factory=list)  # names not listed follow in order of first appearance
    coordinates: np.ndarray | None = None  # (voxels, 3) grid indices
    grid: Grid | None = None
    affine: np.ndarray | None = None  # (4, 4), grid indices to millimeters
    units: str = "as given"
    order: str = ""  # without coordinates: the name of the column order
    surface: "SurfaceGeometry | None" = None  # of GIFTI or CIFTI data

    def __post_init__(self) -> None:
        present = dict.fromkeys(self.regions)
        self.region_order = [name for name in dict.fromkeys([*self.region_order, *present]) if name in present]

    @property
    def fingerprint(self) -> str:
        """A hash of the voxels, their order and units. Without geometry, `order` and `regions` identify them."""
        if self.surface is not None:
            return hash_json([len(self.regions), self.surface["structures"], self.surface["grid"], self.units])
        layout = [self.order, self.regions] if self.coordinates is None else [self.grid, self.coordinates.tolist()]
        return hash_json([len(self.regions), layout, self.units])


@dataclass
class Recording:
    """A betas file, and a description of each of its rows.

    `trials` has the text columns `stimulus` ("": omit the row), `session`, `split` ("": draw it) and optionally `run`,
    `category` and `task`. Rows are in acquisition order, unless an integer column `time_index` states that order.
    """

    fmri: LazyArray
    trials: pd.DataFrame
    files: list[Path]  # that `fmri` reads. Work is resumed only while these are unchanged, and never without any.

    def get_name(self, subject: str) -> str:
        """Return the name of the betas, for error messages."""
        return str(self.files[0]) if self.files else f"betas of {subject}"


@dataclass
class SourceSubject:
    name: str
    voxels: Voxels
    recordings: list[Recording]

    @property
    def row_count(self) -> int:
        """The rows of all recordings, including those without a stimulus."""
        return sum(len(recording.trials) for recording in self.recordings)

    @property
    def trials(self) -> pd.DataFrame:
        """The trials that have a stimulus, with all optional columns, indexed by row across all recordings."""
        trials = pd.concat([recording.trials for recording in self.recordings], ignore_index=True)
        for column in ("run", "category", "task"):
            trials[column] = trials[column].fillna("") if column in trials else ""
        if "time_index" not in trials:
            trials["time_index"] = trials.index
        return trials[trials.stimulus != ""]


@dataclass
class ImageLoader:
    """Access to each stimulus's image."""

    load: Callable[[str], bytes | np.ndarray]  # an encoded image, or (height, width, 3) uint8
    file: Callable[[str], Path]  # the file that contains it


@dataclass
class SourceDataset:
    name: str
    credit: str
    terms: str
    subjects: list[SourceSubject]
    captions: dict[str, list[str]] = field(default_factory=dict)
    images: ImageLoader | None = None
    attributes: dict[str, dict[str, int] | dict[str, str]] = field(default_factory=dict)  # column -> stimulus -> value
    simulated: bool = False
    real: bool = False  # the user or the source stated that the brain data is real
    shareable: bool = True  # False where the terms forbid redistribution
    published: bool = False  # users cannot change its split, so copies of held-out images are omitted, not rejected
    is_category_design: bool = False  # captions describe categories, so an image may lie in several splits

    def concatenate_trials(self) -> pd.DataFrame:
        """Return each subject's `trials` in acquisition order, with `subject`, indexed by its name and their index."""
        return pd.concat(
            {
                subject.name: subject.trials.sort_values("time_index", kind="stable").assign(subject=subject.name)
                for subject in self.subjects
            }
        )

    def replace_trial_column(self, column: str, values: pd.Series) -> "SourceDataset":
        """Return a copy whose recordings have the text `values`, which is indexed like `concatenate_trials`."""
        subjects = []
        for subject in self.subjects:
            cells, recordings = values.loc[subject.name].reindex(range(subject.row_count), fill_value="").to_numpy(), []
            for recording in subject.recordings:
                own_cells, cells = np.split(cells, [len(recording.trials)])
                recordings.append(replace(recording, trials=recording.trials.assign(**{column: own_cells})))
            subjects.append(replace(subject, recordings=recordings))
        return replace(self, subjects=subjects)


def build_trial_frame(stimulus: ArrayLike, session: ArrayLike, split: ArrayLike, run: ArrayLike = "") -> pd.DataFrame:
    """Return `Recording.trials`. `stimulus` is a sequence; the other arguments are sequences or scalars."""
    return pd.DataFrame({"stimulus": stimulus, "session": session, "split": split, "run": run}).astype(str)
