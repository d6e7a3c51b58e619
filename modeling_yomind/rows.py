"""Validates the fMRI rows and subject names that users pass, for the model and the processor alike."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from .voxel_statistics import group_rows

type Rows = np.ndarray | Tensor | Sequence[np.ndarray | Tensor]  # (trials, voxels), or a row per trial
type Names = str | int | Sequence[str | int] | np.ndarray | None  # one name, or a name per trial


def to_tensor(values: Rows) -> Tensor:
    if isinstance(values, Tensor):
        return values.float()
    # `require` also converts big-endian and read-only arrays, which torch does not take.
    return torch.from_numpy(np.require(np.asarray(values), np.float32, ["C", "W"]))


def to_rows(fmri: Rows | None) -> Rows:
    """Return `fmri` with a first axis of trials. A single vector is one trial."""
    if fmri is None or isinstance(fmri, str) or not hasattr(fmri, "__len__") or len(fmri) == 0:
        raise ValueError(f"fmri is {fmri!r}; pass an array of (trials, voxels) with at least one trial.")
    return fmri if np.ndim(fmri[0]) else to_tensor(fmri)[None]


def broadcast_names(names: Names, trial_count: int, parameter: str) -> list[str]:
    """Return a name per trial, from a single name or a sequence of them."""
    values = names.tolist() if names is not None and hasattr(names, "tolist") else names
    strings = [str(value) for value in values] if isinstance(values, list | tuple) else [str(values)] * trial_count
    if len(strings) != trial_count:
        raise ValueError(
            f"Got {len(strings)} {parameter} names for {trial_count} trials; pass one name, or one per trial."
        )
    return strings


def find_subject_index(name: str | None, subject_names: list[str]) -> int:
    """Return the index of `name`. None selects the only subject."""
    if name is None and len(subject_names) != 1:
        raise ValueError(f"This model knows several subjects; pass subject= one of {', '.join(subject_names)}.")
    if name is not None and name not in subject_names:
        raise ValueError(
            f"Unknown subject {name!r}; this model knows {', '.join(subject_names)}. Add others with `yomind adapt`."
        )
    return 0 if name is None else subject_names.index(name)


def find_subject_indices(subject: Names, trial_count: int, subject_names: list[str]) -> list[int]:
    """Return each trial's subject index."""
    names = [None] * trial_count if subject is None else broadcast_names(subject, trial_count, "subject")
    return [find_subject_index(name, subject_names) for name in names]


def split_by_subject(
    fmri: Rows, subject: Names, voxel_counts: dict[str, int]
) -> Iterator[tuple[str, list[int], Tensor]]:
    """Yield each subject's name, row indices and (trials, voxels) values. `voxel_counts` has every valid subject."""
    names = list(voxel_counts)
    for name, rows in group_rows([names[index] for index in find_subject_indices(subject, len(fmri), names)]).items():
        is_single_block = isinstance(fmri, np.ndarray | Tensor) and len(rows) == len(fmri) and fmri.dtype != object
        blocks = [to_tensor(fmri)] if is_single_block else [to_tensor(fmri[row])[None] for row in rows]
        if invalid_shapes := {tuple(block.shape[1:]) for block in blocks} - {(voxel_counts[name],)}:
            raise ValueError(
                f"A trial has {' x '.join(map(str, invalid_shapes.pop()))} voxels, but subject {name!r} was trained on "
                f"{voxel_counts[name]}. Pass (trials, {voxel_counts[name]}), with the mask and voxel order of training."
            )
        yield name, rows, blocks[0] if is_single_block else torch.cat(blocks)


def require_finite(values: Tensor, voxel_mask: Tensor, name: str, rows: list[int]) -> Tensor:
    """Raise `ValueError` for NaN or infinity in the voxels of `voxel_mask`. Return `values` with any others at 0."""
    if values.sum().isfinite():
        return values
    is_invalid = ~values.isfinite() & voxel_mask.to(values.device)
    if is_invalid.any():
        row, voxel = is_invalid.nonzero()[0].tolist()
        raise ValueError(
            f"Subject {name!r} has {int(is_invalid.sum())} NaN or infinite values, first in trial {rows[row]}, voxel "
            f"{voxel} (counting from 0). Drop those trials or fill in the values."
        )
    return values.nan_to_num(0, 0, 0)
