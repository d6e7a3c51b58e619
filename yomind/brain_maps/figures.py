"""A map's figure: slices of a volume by nilearn, or else each region's voxels."""

from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib import pyplot
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from nibabel.affines import apply_affine
from nilearn import plotting
from nilearn.image import reorder_img

from yomind.brain_maps.patterns import SIGNIFICANCE_LEVEL
from yomind.brain_maps.records import BrainMap, build_volume

COLORMAP, PATTERN_LABEL = "RdBu_r", "Activation pattern (correlation)"
SIGNIFICANCE_LABEL = f"Corrected p < {SIGNIFICANCE_LEVEL}"
MAX_SLICE_COUNT, MAX_REGION_LABELS, MAX_TITLE_LENGTH = 5, 30, 70


def write_figure(brain_map: BrainMap, directory: Path, limit: float, origin_label: str) -> Path:
    """Write the SVG and PNG files, with a scale from -`limit` to `limit`. Return the PNG file's path."""
    figure = pyplot.figure(figsize=(9, 5))
    try:
        if brain_map.pattern_image is None:
            _plot_regions(figure, brain_map, limit)
        else:
            _plot_slices(figure, brain_map, limit)
        text = brain_map.text if len(brain_map.text) <= MAX_TITLE_LENGTH else brain_map.text[:MAX_TITLE_LENGTH] + "…"
        figure.suptitle(f"“{text}”: {brain_map.subject}, {origin_label}", parse_math=False)
        for suffix in ("svg", "png"):
            figure.savefig(path := directory / f"{brain_map.name}.{suffix}", dpi=150, bbox_inches="tight")
    finally:
        pyplot.close(figure)
    return path


def _plot_slices(figure: Figure, brain_map: BrainMap, limit: float) -> None:
    """Plot all voxels, and the significant ones, over the mask: a subject's own grid fits no template."""
    voxels, pattern = brain_map.voxels, brain_map.pattern
    mask, *images = [
        reorder_img(build_volume(values, voxels, 0), resample="nearest")  # interpolation would blur an oblique grid
        for values in (np.ones_like(pattern), pattern, pattern * brain_map.is_significant)
    ]
    coordinates = np.argwhere(mask.get_fdata())
    slice_counts = [len(np.unique(column)) for column in coordinates.T]
    # Axial slices, unless the mask is a thin slab in another plane.
    axis = int(np.argmin(slice_counts)) if min(slice_counts) < min(slice_counts[2], MAX_SLICE_COUNT) else 2
    # One slice from each slab of the mask: the one with the strongest significant, or else overall, pattern.
    strength = 1e3 * np.abs(images[1].get_fdata()) + np.abs(images[0].get_fdata())
    slab_indices = np.array_split(np.unique(coordinates[:, axis]), min(MAX_SLICE_COUNT, slice_counts[axis]))
    slices = [max(indices, key=lambda index: strength.take(index, axis).max()) for indices in slab_indices]
    centers = [coordinates[coordinates[:, axis] == index].mean(0) for index in slices]
    grid = figure.add_gridspec(*((1, 2) if len(slices) == 1 else (2, 1)), right=0.86, hspace=0.25)
    for cell, image, title in zip((grid[0], grid[1]), images, ("All voxels", SIGNIFICANCE_LABEL)):
        axes = figure.add_subplot(cell)
        display = plotting.plot_img(
            mask,
            cut_coords=sorted(apply_affine(mask.affine, centers)[:, axis].tolist()),
            display_mode="xyz"[axis],
            axes=axes,
            cmap="Greys",
            vmin=0,
            vmax=4,
            threshold=0.5,
            colorbar=False,
            resampling_interpolation="nearest",
        )
        if image.get_fdata().any():
            display.add_overlay(image, threshold=1e-9, cmap=COLORMAP, vmin=-limit, vmax=limit)
        axes.set_title(title if image.get_fdata().any() else f"{title}: none", fontsize=11)
    scale = ScalarMappable(Normalize(-limit, limit), COLORMAP)
    figure.colorbar(scale, figure.add_axes((0.89, 0.2, 0.02, 0.6)), label=PATTERN_LABEL)


def _plot_regions(figure: Figure, brain_map: BrainMap, limit: float) -> None:
    """Plot each voxel's value, grouped by region, for data without a grid. A surface's mesh is not stored."""
    names = brain_map.voxels.region_order
    region_indices = pd.Categorical(brain_map.voxels.regions, names).codes
    order = np.argsort(region_indices, kind="stable")
    pattern, is_significant = brain_map.pattern[order], brain_map.is_significant[order]
    axes = figure.add_subplot(ylim=(-1.05 * limit, 1.05 * limit), ylabel=PATTERN_LABEL, xlabel="Voxels, by region")
    for selection, color, label in (
        (~is_significant, "0.7", "Not significant"),
        (is_significant, "#b2182b", SIGNIFICANCE_LABEL),
    ):
        axes.scatter(np.flatnonzero(selection), pattern[selection], 8, color, label=label, rasterized=True)
    axes.axhline(0, color="0.3", linewidth=0.8)
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False)
    if len(names) <= MAX_REGION_LABELS:
        sizes = np.bincount(region_indices)
        axes.set_xticks(sizes.cumsum() - sizes / 2, names, rotation=30, ha="right", parse_math=False)
        axes.vlines(sizes.cumsum()[:-1] - 0.5, -limit, limit, "0.85", linewidth=0.8)
