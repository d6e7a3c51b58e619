"""NSD's preprocessed eye tracking, segmented into trials by its design files. Written from the authors' scripts."""

import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy.io

from dataset_scripts.betas import MAX_LOADED_BYTES
from dataset_scripts.hdf5 import is_hdf5, open_hdf5
from dataset_scripts.messages import format_truncated_list, require_files, require_size, wrap_read_errors
from dataset_scripts.text_files import read_text

logger = logging.getLogger(__name__)
DATA_DIRECTORY, EYE_FILE = "nsddata_timeseries/ppdata", "eyedata_preprocessed.mat"
SAMPLES_PER_SECOND = 100
VOLUME_SECONDS = (4 / 3) / 0.999878  # a row of a design file, by the stimulus computer's clock
IMAGE_SECONDS = 3
MIN_VALID_PERCENT = 100 / 3  # NSD's authors drop runs with no more valid samples than this


class EyeTrackingRun(NamedTuple):
    filename: str
    valid_percent: float
    samples: np.ndarray  # (samples, 4): tracker time, x and y in degrees, pupil size


def read_nsd_gaze(root: Path, subjects: Sequence[str]) -> pd.DataFrame:
    """Return the samples during images: `subject`, `stimulus` (the 0-based `nsdId`), `x`, `y`, `duration`."""
    files = {subject: root / DATA_DIRECTORY / subject / EYE_FILE for subject in subjects}
    if not any(path.exists() for path in files.values()):
        require_files(files.values(), "gaze is a directory, so it must have the layout of NSD's bucket.")
    tables = []
    for subject, path in files.items():
        designs = {}
        for run in _read_runs(path) if path.exists() else []:
            name = re.search(r"session\d+_run\d+", run.filename)  # other cells hold other experiments
            if name and run.valid_percent > MIN_VALID_PERCENT:
                designs[path.parent / f"func1pt8mm/design/design_{name[0]}.tsv"] = run
        if not designs:
            logger.warning("%s has no gaze: %s is absent or has no usable run of the main experiment.", subject, path)
        require_files(designs, "They hold the image onsets. Download them from NSD.")
        tables += [_extract_trials(design_path, run).assign(subject=subject) for design_path, run in designs.items()]
    if not tables:
        raise ValueError(f"{root} has no usable eye tracking for {format_truncated_list(subjects)}.")
    return pd.concat(tables).dropna().assign(duration=1 / SAMPLES_PER_SECOND)


def _extract_trials(design_path: Path, run: EyeTrackingRun) -> pd.DataFrame:
    text = read_text(design_path)
    with wrap_read_errors(design_path):
        (images,) = np.loadtxt(text.splitlines(), ndmin=2).astype(int).T
    times = np.arange(1, len(run.samples) + 1) / SAMPLES_PER_SECOND
    image_ids = np.zeros(len(times), int)
    for row in np.flatnonzero(images):
        onset = row * VOLUME_SECONDS
        image_ids[(onset <= times) & (times < onset + IMAGE_SECONDS)] = images[row]
    table = pd.DataFrame({"stimulus": (image_ids - 1).astype(str), "x": run.samples[:, 1], "y": run.samples[:, 2]})
    return table[image_ids > 0]


def _read_runs(path: Path) -> list[EyeTrackingRun]:
    """Read the non-empty cells of `data`. MATLAB 7.3 is HDF5, with transposed arrays and text as code points."""
    require_size(path, path.stat().st_size, MAX_LOADED_BYTES)
    with wrap_read_errors(path, KeyError, TypeError, AttributeError, scipy.io.matlab.MatReadError):
        if is_hdf5(path):
            with open_hdf5(path) as file:
                cells = [file[reference] for reference in file["data"][()].ravel()]
                runs = [
                    EyeTrackingRun(
                        "".join(map(chr, cell["filename"][()].ravel())),
                        cell["valid_ratio"][()].item(),
                        cell["samples_clean"][()].T,
                    )
                    for cell in cells
                    if isinstance(cell, Mapping)
                ]
        else:
            structs = np.ravel(scipy.io.loadmat(path, squeeze_me=True, struct_as_record=False)["data"])
            runs = [
                EyeTrackingRun(str(cell.filename), float(cell.valid_ratio), cell.samples_clean)
                for cell in structs
                if isinstance(cell, scipy.io.matlab.mat_struct)
            ]
        if invalid := [run.filename for run in runs if np.shape(run.samples)[1:] != (4,)]:
            raise ValueError(f"samples_clean should have 4 columns in {format_truncated_list(invalid)}")
    return runs
