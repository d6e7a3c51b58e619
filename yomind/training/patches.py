"""Grouping a subject's voxels into the encoder's patches."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from dataset_scripts.store import Voxels


class Patches(NamedTuple):
    order: np.ndarray  # (used voxels,) columns of the input, ordered by patch
    sizes: list[int]
    names: list[str]  # each patch's regions, joined by "+"


def build_voxel_patches(
    voxels: Voxels, count: int, patching: str, regions: Sequence[str] = (), split_first: Sequence[str] = ()
) -> Patches:
    """Split `regions` (by default all) into `count` voxel patches.

    `patching` "even" concatenates the regions and splits them equally. "region" keeps regions separate: with more
    patches than regions it halves those in `split_first`, then the largest; with fewer it merges the smallest
    adjacent pair.
    """
    spellings = {name.casefold(): name for name in voxels.region_order}
    if unknown := [name for name in regions if name.casefold() not in spellings]:
        raise ValueError(f"There is no region {unknown[0]!r}; the regions are {', '.join(voxels.region_order)}.")
    requested = {name if name in voxels.region_order else spellings[name.casefold()] for name in regions}
    labels = np.array(voxels.regions)
    groups = [np.flatnonzero(labels == name) for name in voxels.region_order if name in requested or not requested]
    if (voxel_count := sum(map(len, groups))) < count:
        raise ValueError(f"{voxel_count} voxels cannot fill {count} patches. Lower num_patches, or use more regions.")

    if patching == "even":
        groups = [np.concatenate(groups)]
    while len(groups) > count:
        start = int(np.argmin([len(left) + len(right) for left, right in pairwise(groups)]))
        groups[start : start + 2] = [np.concatenate(groups[start : start + 2])]
    patch_counts, sizes = np.ones(len(groups), int), np.array([len(group) for group in groups])
    prioritized = [index for index, group in enumerate(groups) if labels[group[0]] in split_first and len(group) > 1]
    while patch_counts.sum() < count:
        patch_counts[prioritized.pop(0) if prioritized else np.argmax(sizes / patch_counts)] += 1
    patches = [patch for group, parts in zip(groups, patch_counts) for patch in np.array_split(group, parts)]
    names = ["+".join(dict.fromkeys(labels[patch].tolist())) for patch in patches]
    return Patches(np.concatenate(patches), [len(patch) for patch in patches], names)
