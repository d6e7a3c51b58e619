"""The Natural Scenes Dataset as released: volume betas in NIfTI or HDF5, under the paths of its bucket."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd
import scipy.io

from dataset_scripts.lazy_array import LazyArray
from dataset_scripts.messages import wrap_read_errors
from dataset_scripts.records import Recording, SourceDataset, SourceSubject, Voxels
from dataset_scripts.sources import nsd_download
from dataset_scripts.sources import nsd_release as release
from dataset_scripts.sources.nsd_release import PAPER_SESSION_COUNT
from dataset_scripts.tables import read_table
from dataset_scripts.volumes import open_hdf5_betas, open_volume_betas, read_voxel_mask

PAPER_BETAS = "betas_fithrf_GLMdenoise_RR"
GRIDS = {
    1: (81, 104, 83), 2: (82, 106, 84), 3: (81, 106, 82), 4: (85, 99, 80),
    5: (79, 97, 78), 6: (85, 113, 83), 7: (78, 95, 81), 8: (80, 103, 78),
}  # fmt: skip


def read(
    path: Path,
    *,
    subjects: Sequence[int | str] | None = None,
    sessions: int = PAPER_SESSION_COUNT,
    atlas: str = "streams",
    betas: str = PAPER_BETAS,
    space: Literal["func1pt8mm", "func1mm"] = "func1pt8mm",
    no_images: bool = False,
    allow_pickle: bool = False,
    download: bool = False,
    accept_terms: bool = False,
    simulated: bool = False,
) -> SourceDataset:
    """Read the Natural Scenes Dataset as released. The defaults are the paper's protocol.

    Args:
        path: The directory that contains nsddata, nsddata_betas and nsddata_stimuli.
        subjects: The subjects to read, as 1, 01 or subj01. Default: 1, 2, 5 and 7.
        sessions: Read the first this many scan sessions. The paper uses 37; all are 40.
        atlas: The atlas that selects and names the voxels.
        betas: The version of the betas.
        space: The voxel grid.
        no_images: Omit the images. The semantic sets are then text only.
        allow_pickle: Read NSD's pickled image table if its CSV file is missing. Unpickling can run code.
        download: First download the missing files from NSD's public bucket.
        accept_terms: State that you have signed NSD's access form and accept its terms.
        simulated: Mark the brain data as simulated.
    """
    release.validate_session_count(sessions)
    images_path = release.find_file(path, release.IMAGES_PATH)
    readers = [
        _SubjectReader(path, name, subject_id, sessions, atlas, betas, space)
        for name, subject_id in release.parse_subjects(subjects).items()
    ]
    files = [file for reader in readers for file in reader.required_files] + ([] if no_images else [images_path])
    if download:
        required = release.find_annotation_files(path, allow_pickle) + files
        nsd_download.download_files(path, required, accept_terms, [reader.color_table_path for reader in readers])
    hint = "`download` fetches NSD's; `subjects` and `sessions` select fewer files."
    annotations = release.Annotations(path, files, hint, allow_pickle)
    records = [reader.read_subject(annotations) for reader in readers]
    images = None if no_images else release.open_hdf5_images(images_path)
    return annotations.build_source("nsd", records, images, simulated)


class _SubjectReader:
    """Lists a subject's `required_files`, which may not be downloaded yet, and reads them."""

    def __init__(
        self, root: Path, name: str, subject_id: int, sessions: int, atlas: str, betas: str, space: str
    ) -> None:
        self.name, self.subject_id, self.atlas, self.space = name, subject_id, atlas, space
        self.design_path = root / "nsddata/experiments/nsd/nsd_expdesign.mat"
        self.responses_path = root / f"nsddata/ppdata/{name}/behav/responses.tsv"
        self.atlas_path = root / f"nsddata/ppdata/{name}/{space}/roi/{atlas}.nii.gz"
        self.color_table_path = root / f"nsddata/freesurfer/{name}/label/{atlas}.mgz.ctab"
        self.units = release.BETA_UNITS if betas == PAPER_BETAS else f"{release.BETA_UNITS}, {betas}"

        self.responses = _read_responses(self.responses_path) if self.responses_path.exists() else {}
        session_count = release.SESSION_COUNTS[subject_id]
        if self.responses:
            release.warn_if_different(f"Sessions in {self.responses_path}", max(self.responses), session_count)
            session_count = max(self.responses)
        elif self.design_path.exists():
            patterns = _read_design(self.design_path).get("stimpattern", range(session_count))
            session_count = min(session_count, len(patterns))
        directory = root / f"nsddata_betas/ppdata/{name}/{space}/{betas}"
        self.betas_paths = [
            _find_betas_file(directory, session) for session in release.list_sessions(name, sessions, session_count)
        ]
        order_path = self.responses_path if self.responses else self.design_path
        self.required_files = [order_path, self.atlas_path, *self.betas_paths]

    def read_subject(self, annotations: release.Annotations) -> SourceSubject:
        mask, labels = read_voxel_mask(self.atlas_path)
        if self.space == "func1pt8mm":
            release.warn_if_different(f"{self.name}'s grid", mask.grid, GRIDS[self.subject_id])
        regions, region_order = release.name_regions(self.atlas, labels, self.color_table_path)
        betas = [
            open_hdf5_betas(path, "betas", mask, reversed_axes=True, divisor=release.BETA_SCALE)
            if path.suffix == ".hdf5"
            else open_volume_betas(path, mask, divisor=release.BETA_SCALE)
            for path in self.betas_paths
        ]
        release.warn_if_different(f"{self.name}'s trials per session", len(betas[0]), release.TRIALS_PER_SESSION)
        planned_ids = self._read_planned_ids(betas, annotations) if self.design_path.exists() else None
        recordings = [
            Recording(fmri, self._build_trials(annotations, session, len(fmri), planned_ids), [path])
            for session, (path, fmri) in enumerate(zip(self.betas_paths, betas), start=1)
        ]
        voxels = Voxels(regions, region_order, mask.coordinates, mask.grid, mask.affine, self.units)
        return SourceSubject(self.name, voxels, recordings)

    def _read_planned_ids(self, betas: list[LazyArray], annotations: release.Annotations) -> list[np.ndarray]:
        """Return the `nsdId`s (trials,) of each session, according to the experimental design."""
        design = _read_design(self.design_path)
        if set(design["sharedix"].ravel() - 1) != set(annotations.shared_ids):
            raise ValueError(f"{self.design_path} and {annotations.table_path} disagree on which images are shared.")
        with wrap_read_errors(self.design_path, IndexError):
            nsd_ids = design["subjectim"][self.subject_id - 1, design["masterordering"].ravel() - 1] - 1
        return np.split(nsd_ids, max(map(len, betas)) * np.arange(1, len(betas) + 1))

    def _build_trials(
        self, annotations: release.Annotations, session: int, trial_count: int, planned_ids: list[np.ndarray] | None
    ) -> pd.DataFrame:
        """Build one session's trials. If both the responses and the design exist, their images must agree."""
        betas_path = self.betas_paths[session - 1]
        responses = self.responses.get(session, pd.DataFrame({"73kid": []}))
        ids_by_file = {self.responses_path: responses["73kid"].to_numpy() - 1} if self.responses else {}
        if planned_ids:
            ids_by_file[self.design_path] = planned_ids[session - 1]
        for path, nsd_ids in ids_by_file.items():
            if len(nsd_ids) != trial_count:
                raise ValueError(
                    f"{betas_path} has {trial_count:,} trials, but {path} has {len(nsd_ids):,} for that session."
                )
            if not np.array_equal(nsd_ids, ids_by_file.get(self.responses_path, nsd_ids)):
                raise ValueError(f"{self.responses_path} and {path} disagree on the images of {betas_path.name}.")
        runs = responses["run"].to_numpy() if "run" in responses else release.get_run_numbers(trial_count)
        return annotations.build_trials(nsd_ids, session, runs)


def _find_betas_file(directory: Path, session: int) -> Path:
    candidates = [directory / f"betas_session{session:02d}{suffix}" for suffix in (".nii.gz", ".nii", ".hdf5")]
    return next(filter(Path.exists, candidates), candidates[0])


def _read_design(path: Path) -> dict[str, np.ndarray]:
    """Read the design's 1-based indices as int64, because the file may store them as unsigned integers."""
    with wrap_read_errors(path, KeyError, IndexError, scipy.io.matlab.MatReadError):
        fields = scipy.io.loadmat(path)
        names = ["masterordering", "subjectim", "sharedix", *({"stimpattern"} & set(fields))]
        return {name: fields[name].astype(np.int64) for name in names}


def _read_responses(path: Path) -> dict[int, pd.DataFrame]:
    """Read each session's rows, in the order of its betas. `73kid` is the `nsdId` plus 1."""
    table = read_table(path, ["session", "73kid"])
    with wrap_read_errors(path):
        table = table.filter(["session", "run", "73kid"]).astype(float).astype(np.int64)
    return {session: table[table.session == session] for session in table.session.unique().tolist()}
