"""The results of `compute_brain_maps`, and the files of one map."""

import re
from dataclasses import dataclass, field
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd

from dataset_scripts.records import Voxels
from dataset_scripts.surfaces import write_surface_map
from yomind.brain_maps.patterns import SIGNIFICANCE_LEVEL

MAX_SLUG_LENGTH = 40


@dataclass(eq=False)
class BrainMap:
    """One text's map for one subject."""

    subject: str
    text: str
    name: str  # the stem of its files, such as 01-house
    voxels: Voxels = field(repr=False)
    pattern: np.ndarray = field(repr=False)  # (voxels,)
    p_values: np.ndarray = field(repr=False)  # (voxels,), corrected

    @property
    def is_significant(self) -> np.ndarray:
        return self.p_values < SIGNIFICANCE_LEVEL

    @property
    def pattern_image(self) -> nibabel.Nifti1Image | None:
        """The pattern on the subject's grid, with 0 outside the mask. None unless the data are volumes."""
        return build_volume(self.pattern, self.voxels, 0)

    @property
    def p_value_image(self) -> nibabel.Nifti1Image | None:
        """The p-values on the subject's grid, with 1 outside the mask. None unless the data are volumes."""
        return build_volume(self.p_values, self.voxels, 1)

    def write_files(self, directory: Path) -> None:
        """Write the pattern as `name` and the p-values as `name`_p, in the format of the subject's geometry."""
        for name, values, image in (
            (self.name, self.pattern, self.pattern_image),
            (f"{self.name}_p", self.p_values, self.p_value_image),
        ):
            if self.voxels.surface is not None:
                write_surface_map(values, self.voxels.surface, directory / name)
            elif image is not None:
                image.to_filename(directory / f"{name}.nii.gz")
            else:
                np.save(directory / f"{name}.npy", values)

    def summarize_regions(self) -> pd.DataFrame:
        """Return a row per region. The peak is the value that is farthest from 0."""
        voxels = pd.DataFrame(
            {
                "region": pd.Categorical(self.voxels.regions, self.voxels.region_order),
                "pattern": self.pattern,
                "p_value": self.p_values,
                "is_positive": self.is_significant & (self.pattern > 0),
                "is_negative": self.is_significant & (self.pattern < 0),
            }
        )
        table = voxels.groupby("region").agg(
            voxel_count=("pattern", "size"),
            positive_voxel_count=("is_positive", "sum"),
            negative_voxel_count=("is_negative", "sum"),
            mean_pattern=("pattern", "mean"),
            peak_pattern=("pattern", lambda values: values[values.abs().idxmax()]),
            min_p_value=("p_value", "min"),
        )
        return (
            pd.concat({(self.subject, self.text): table}, names=["subject", "text"])
            .reset_index()
            .astype({"region": str})
        )


@dataclass(eq=False)
class BrainMaps:
    maps: dict[tuple[str, str], BrainMap] = field(repr=False)  # by subject and text
    summary: pd.DataFrame  # a row per subject and text
    regions: pd.DataFrame = field(repr=False)  # a row per subject, text and region
    verdict: str  # the report's first sentence


def build_map_name(index: int, text: str) -> str:
    """Return the file stem for the text at the 0-based `index`, such as 01-house."""
    slug = "-".join(re.findall(r"[^\W_]+", text.casefold()))[:MAX_SLUG_LENGTH].rstrip("-")
    return f"{index + 1:02}-{slug or 'text'}"


def build_volume(values: np.ndarray, voxels: Voxels, fill_value: float) -> nibabel.Nifti1Image | None:
    """Return (voxels,) `values` on their grid, or None without one. An unknown affine is the identity."""
    if voxels.coordinates is None or voxels.grid is None:
        return None
    volume = np.full(voxels.grid, fill_value, np.float32)
    volume[tuple(voxels.coordinates.T)] = values
    return nibabel.Nifti1Image(volume, np.eye(4) if voxels.affine is None else voxels.affine)
