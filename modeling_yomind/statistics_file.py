"""`session_means.npz`: every subject's voxel statistics, without pickle.

Arrays are keyed by the subject's index among the sorted names, since a name need not be a valid key. `arr_INDEX` is
(1 + runs, voxels): the training mean, then each run's offset. A file of format 1 has no other arrays.
"""

import json
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
from safetensors import safe_open
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from .voxel_statistics import VoxelStatistics

MEANS_FILE = "session_means.npz"
FIELDS = ("scale", "components", "variances", "session_variance", "run_variance", "drift_exponent", "slope_error")


def save_statistics(directory: Path, subjects: Mapping[str, VoxelStatistics]) -> None:
    arrays = {}
    for index, subject in enumerate(sorted(subjects)):
        statistics = subjects[subject]
        arrays[f"arr_{index}"] = np.array([statistics.mean, *statistics.offsets.values()], np.float32)
        arrays[f"runs_{index}"] = np.array([run for _, run in statistics.offsets], str)
        arrays |= {f"{name}_{index}": np.asarray(getattr(statistics, name)) for name in FIELDS}
    np.savez(directory / MEANS_FILE, allow_pickle=False, **arrays)


def load_statistics(
    find_file: Callable[[str], str], sessions: Mapping[str, Sequence[str]]
) -> dict[str, VoxelStatistics]:
    """`find_file` gives the local path of a model's file, and `sessions` each subject's session per offset."""
    path = find_file(MEANS_FILE)
    try:
        with Path(path).open("rb") as file, np.load(file) as archive:
            arrays = dict(archive)
        return {
            name: _parse_subject(arrays, index, name, sessions[name], find_file)
            for index, name in enumerate(sorted(sessions))
        }
    except (zipfile.BadZipFile, EOFError, KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"{path} is damaged or belongs to another model ({type(error).__name__}: {error}). Copy or download the "
            "whole model directory again."
        ) from error


def _parse_subject(
    arrays: Mapping[str, np.ndarray], index: int, subject: str, sessions: Sequence[str], find_file: Callable[[str], str]
) -> VoxelStatistics:
    mean, *offsets = np.nan_to_num(arrays[f"arr_{index}"])
    if f"runs_{index}" in arrays:
        statistics = VoxelStatistics(mean, **{name: arrays[f"{name}_{index}"][()] for name in FIELDS})
        runs = arrays[f"runs_{index}"].tolist()
    else:
        try:
            scale = _read_model_scale(find_file, subject)
        except OSError:  # the processor was saved without its model. A NaN mean marks an ignored voxel.
            scale = np.where(np.isnan(arrays[f"arr_{index}"][0]), 0, np.nan).astype(np.float32)
        statistics, runs = VoxelStatistics(mean, scale), [""] * len(sessions)
        if len(offsets) > 1:
            statistics.session_variance = float(np.square(offsets * statistics.inverse_scale).mean())
    statistics.offsets = dict(zip(zip(sessions, runs, strict=True), offsets, strict=True))
    return statistics


def _read_model_scale(find_file: Callable[[str], str], subject: str) -> np.ndarray:
    """Format 1 has the voxels' standard deviations only in the model's input layers."""
    subjects = [entry["name"] for entry in json.loads(Path(find_file(CONFIG_NAME)).read_bytes())["subjects"]]
    key = f"inputs.{subjects.index(subject)}.statistics"
    try:
        path = find_file(SAFE_WEIGHTS_NAME)
    except OSError:  # the weights are sharded
        path = find_file(json.loads(Path(find_file(SAFE_WEIGHTS_INDEX_NAME)).read_bytes())["weight_map"][key])
    with safe_open(path, "numpy") as weights:
        return weights.get_tensor(key).view(np.float32)[1]
