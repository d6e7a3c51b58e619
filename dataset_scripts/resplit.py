"""A copy of a dataset with other splits, for instance to hold out entire scene categories."""

from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from itertools import batched
from pathlib import Path

import numpy as np
import pandas as pd

from dataset_scripts.lazy_array import LazyArray
from dataset_scripts.manifest import MANIFEST
from dataset_scripts.messages import format_truncated_list
from dataset_scripts.records import SPLITS, ImageLoader, Recording, SourceDataset, SourceSubject, build_trial_frame
from dataset_scripts.shards import IMAGES_PER_GROUP
from dataset_scripts.store import PreparedDataset, Trials
from dataset_scripts.writer import write_dataset


def resplit(data: PreparedDataset, splits: Mapping[str, str], out: Path | str, overwrite: bool = False) -> Path:
    """Write a copy of `data` to `out`, in which `splits` maps stimuli to their new splits.

    Stimuli that `splits` omits keep their split. If that leaves a subject no validation stimuli, they are drawn again.
    """
    if invalid := set(splits.values()) - set(SPLITS):
        raise ValueError(
            f"There is no split {format_truncated_list(sorted(invalid))}; choose from {', '.join(SPLITS)}."
        )
    data.get_indices(splits)  # rejects unknown stimuli
    return write_dataset(build_source(data, splits, data.subjects), Path(out), overwrite)


def build_source(data: PreparedDataset, splits: Mapping[str, str], subject_names: Sequence[str]) -> SourceDataset:
    """Return `data` as a source with one recording per subject, whose betas are read on demand."""
    subjects = [SourceSubject(name, data.voxels(name), [_merge_splits(data, name, splits)]) for name in subject_names]
    stimuli = data.stimuli
    return SourceDataset(
        data.source,
        data.credit,
        data.terms,
        subjects,
        captions=dict(zip(stimuli, data.captions(stimuli))),
        images=_open_images(data) if data.has_images else None,
        attributes={name: dict(zip(stimuli, data.get_attribute(name, stimuli))) for name in data.attribute_names},
        simulated=data.simulated,
        real=data.origin == "real",
        published=True,
        is_category_design=data.is_category_design,
    )


def _merge_splits(data: PreparedDataset, subject: str, splits: Mapping[str, str]) -> Recording:
    """Return a subject's trials of all old splits in acquisition order, labeled with their new splits."""
    parts = {split: trials for split in SPLITS if (trials := data.trials(subject, split))}
    tables = [
        build_trial_frame(
            part.stimulus, part.session, [splits.get(name, split) for name in part.stimulus], part.run
        ).assign(time_index=part.time_index, task=part.task, old_split=split, old_row=range(len(part)))
        for split, part in parts.items()
    ]
    table = pd.concat(tables, ignore_index=True)
    # Without time indices, the old splits are interleaved evenly within each session, each in its stored order.
    table["position"] = table.groupby(["old_split", "session"]).old_row.rank(pct=True)
    table["session_index"] = pd.factorize(table.session)[0]
    table = table.sort_values(["time_index", "session_index", "position"], ignore_index=True)
    shape = (len(table), next(iter(parts.values())).fmri.shape[1])
    read_rows = partial(_read_merged_rows, parts, table, shape[1])  # a closure could not be pickled for data loaders
    return Recording(LazyArray(shape, read_rows), table, [data.root / MANIFEST])


def _read_merged_rows(
    parts: Mapping[str, Trials], table: pd.DataFrame, voxel_count: int, rows: np.ndarray
) -> np.ndarray:
    selected, values = table.iloc[rows], np.empty((len(rows), voxel_count), np.float32)
    for split, part in parts.items():
        mask = (selected.old_split == split).to_numpy()
        values[mask] = part.fmri[selected.old_row.to_numpy()[mask]]
    return values


def _open_images(data: PreparedDataset) -> ImageLoader:
    """The writer loads images in stored order, so they are read and cached a row group at a time."""
    groups = {stimulus: group for group in batched(data.stimuli, IMAGES_PER_GROUP) for stimulus in group}
    read_group = lru_cache(maxsize=4)(lambda group: dict(data.images(group)))
    return ImageLoader(
        load=lambda stimulus: read_group(groups[stimulus])[stimulus], file=lambda _: data.root / MANIFEST
    )
