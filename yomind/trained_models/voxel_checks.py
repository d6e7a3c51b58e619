"""Checks that a dataset has the voxels that a model was trained on."""

import numpy as np

from dataset_scripts.messages import format_truncated_list
from dataset_scripts.records import SPLITS
from dataset_scripts.store import PreparedDataset, Voxels
from modeling_yomind import YoMindModel
from modeling_yomind.configuration_yomind import SubjectRecord
from modeling_yomind.drift import measure_distances
from modeling_yomind.input_check import describe_mismatch
from modeling_yomind.voxel_statistics import VoxelStatistics, sample_evenly
from yomind.core.drift_fit import get_run_keys

DRIFT_SAMPLE_TRIALS = 100


def require_same_voxels(model: YoMindModel, data: PreparedDataset, subject: str) -> None:
    if subject not in model.config.subject_names:
        raise ValueError(
            f"The model does not know subject {subject!r}; it knows "
            f"{format_truncated_list(model.config.subject_names, 20)}. Add it with `yomind adapt`."
        )
    entry, voxels = model.config.get_subject(subject), data.voxels(subject)
    if voxels.fingerprint != entry["fingerprint"]:
        difference = _describe_layout_mismatch(entry, voxels)
    else:
        difference = _describe_value_mismatch(model, data, subject)
    if difference:
        raise ValueError(
            f"Subject {subject!r} of {data.name} has other voxels than the model was trained on: {difference}. Use the "
            "dataset it was trained on, or add these scans under another subject name with `yomind adapt`."
        )


def _describe_layout_mismatch(entry: SubjectRecord, voxels: Voxels) -> str:
    if len(voxels.regions) != entry["voxels"]:
        return f"it has {len(voxels.regions):,} voxels, and the model has {entry['voxels']:,}"
    if voxels.units != entry["units"]:
        return f"its units are {voxels.units!r}, and the model's are {entry['units']!r}"
    if (voxels.coordinates is not None) != bool(entry["grid"]):
        return f"only the {'model' if entry['grid'] else 'dataset'} was prepared with a mask"
    if entry["grid"]:
        return "its mask or grid selects voxels at other positions"
    return (
        f"its region names or column order differ. Its regions are {format_truncated_list(voxels.region_order)}, and "
        f"the model's patches are {format_truncated_list(list(dict.fromkeys(entry['patch_names'])))}; prepare it with "
        "training's regions.txt"
    )


def _describe_value_mismatch(model: YoMindModel, data: PreparedDataset, subject: str) -> str:
    """Apply the input check of `caption`, which detects another subject, voxel order or unit from the values."""
    trials, layer = max((data.trials(subject, split) for split in SPLITS), key=len), model.get_subject_input(subject)
    if not len(trials):
        return ""
    statistics = VoxelStatistics(layer.mean.numpy(force=True), layer.scale.numpy(force=True))
    # The model does not store the size of its drift, so allow for as much as the dataset has.
    sample = trials.fmri[sample_evenly(range(len(trials)), DRIFT_SAMPLE_TRIALS)]
    deviation = np.median(measure_distances(statistics, sample - np.median(sample, axis=0) + statistics.mean))
    return describe_mismatch(statistics, trials.fmri, get_run_keys(trials), float(deviation))
