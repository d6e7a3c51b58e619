"""The voxels or vertices that all of a subject's runs share, and their time series."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from dataset_scripts.lazy_array import LazyArray
from dataset_scripts.records import Voxels
from dataset_scripts.sources.bids_layout import Run
from dataset_scripts.surfaces import HEMISPHERES, read_surface, read_surface_regions
from dataset_scripts.tables import read_label_names
from dataset_scripts.volumes import build_voxel_mask, load_volume, open_volume_betas, read_labels


class VolumeSampler:
    """Selects the voxels that are in the brain mask of every run, and in `mask` if there is one."""

    def __init__(self, runs: Sequence[Run], mask: Path | None, units: str) -> None:
        origin = mask or runs[0].find_brain_mask()
        labels, affine = read_labels(origin, load_volume(runs[0].bold_files[0], "bold").affine)
        initial_mask = build_voxel_mask(labels, affine, origin)
        for run in runs:
            brain, brain_affine = read_labels(path := run.find_brain_mask(), affine)
            initial_mask.require_grid(path, brain.shape, brain_affine)
            labels[brain == 0] = 0
            if not labels.any():
                raise ValueError(f"No voxel of {origin} is in the brain masks of all runs up to {path}.")
        self.voxel_mask = build_voxel_mask(labels, affine, origin)
        voxel_labels = labels[labels > 0]
        # An atlas may have a BIDS lookup table beside it.
        table = mask.with_name(f"{mask.name.partition('.nii')[0]}.tsv") if mask else None
        names = read_label_names(table if table and table.exists() else None, np.unique(voxel_labels).tolist())
        regions = [names[label] for label in voxel_labels.tolist()]
        self.voxels = Voxels(
            regions, list(names.values()), self.voxel_mask.coordinates, self.voxel_mask.grid, affine, units
        )

    def open_series(self, run: Run) -> LazyArray:
        """Return the (volumes, voxels) time series of `run`."""
        return open_volume_betas(run.bold_files[0], self.voxel_mask)


class SurfaceSampler:
    """Selects all columns of GIFTI or CIFTI files, or those in `mask`."""

    def __init__(self, runs: Sequence[Run], mask: Path | None, units: str) -> None:
        self.first_file = runs[0].bold_files[0]
        data = read_surface(runs[0].bold_files)
        regions = data.regions
        if mask:
            paths = dict.fromkeys(Path(str(mask).replace("{hemisphere}", side)) for side in HEMISPHERES.values())
            regions = read_surface_regions(list(paths), data)
        self.axis, self.columns = data.axis, np.flatnonzero(np.array(regions) != "")
        geometry = data.describe_geometry(self.columns)
        self.voxels = Voxels([region for region in regions if region], units=units, surface=geometry)

    def open_series(self, run: Run) -> LazyArray:
        """Return the (volumes, vertices) time series of `run`."""
        data = read_surface(run.bold_files)
        if data.axis != self.axis:
            raise ValueError(f"{run.bold_files[0]} has other vertices than {self.first_file}; expected one mesh.")
        return LazyArray.from_array(data.values[:, self.columns])
