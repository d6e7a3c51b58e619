"""GIFTI, CIFTI and MGH surfaces: their values as one matrix, and the geometry that is needed to write a map back."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypedDict

import nibabel
import numpy as np
from nibabel.cifti2 import BrainModelAxis, LabelAxis, ScalarAxis
from nibabel.filebasedimages import FileBasedImage
from nibabel.gifti import GiftiDataArray, GiftiImage, GiftiMetaData

from dataset_scripts.messages import format_truncated_list, require_size, wrap_read_errors
from dataset_scripts.volumes import NIBABEL_ERRORS, ImageSource, get_source_name, load_image

SurfaceFormat = Literal["gifti", "cifti"]
STRUCTURE_PREFIX, STRUCTURE_KEY = "CIFTI_STRUCTURE_", "AnatomicalStructurePrimary"
HEMISPHERES = {"cortex_left": "L", "cortex_right": "R"}
HEMISPHERE_NAME = re.compile(r"(?:^|[_.-])(?:hemi-)?(?:(l|lh|left)|r|rh|right)[_.]", re.IGNORECASE)
MAX_VALUE_COUNT = 8 * 10**9  # a file is loaded into memory


class Structure(TypedDict):
    """Consecutive columns that belong to one brain structure."""

    name: str  # such as cortex_left or thalamus_right
    vertex_count: int | None  # of the whole mesh; None if the columns are voxels
    ranges: list[list[int]]  # [start, stop) of the columns' vertex indices, or of their Fortran-order voxel indices


class SurfaceGeometry(TypedDict):
    """The location of each column, as JSON-serializable values."""

    format: SurfaceFormat
    structures: list[Structure]
    grid: list[int] | None  # of the structures that consist of voxels
    affine: list[list[float]] | None


@dataclass
class SurfaceData:
    """The content of a CIFTI file, or of a GIFTI file per hemisphere."""

    values: np.ndarray  # (rows, vertices) float32; a row is a volume, a trial or a map
    axis: BrainModelAxis
    format: SurfaceFormat
    label_names: dict[tuple[str, int], str]  # of a label file, by region name and label

    @property
    def regions(self) -> list[str]:
        """The name of each column's brain structure."""
        return [name.removeprefix(STRUCTURE_PREFIX).lower() for name in self.axis.name.tolist()]

    def describe_geometry(self, columns: np.ndarray | slice = slice(None)) -> SurfaceGeometry:
        """Return the geometry of `values[:, columns]`."""
        axis = self.axis[columns]
        structures = []
        for name, _, part in axis.iter_structures():
            vertex_count = part.nvertices.get(name)
            indices = part.vertex if vertex_count else np.ravel_multi_index(part.voxel.T, part.volume_shape, order="F")
            spans = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
            structures.append(
                Structure(
                    name=name.removeprefix(STRUCTURE_PREFIX).lower(),
                    vertex_count=int(vertex_count) if vertex_count else None,
                    ranges=[[int(span[0]), int(span[-1]) + 1] for span in spans],
                )
            )
        if axis.volume_shape is None:
            return SurfaceGeometry(format=self.format, structures=structures, grid=None, affine=None)
        grid = [int(size) for size in axis.volume_shape]
        return SurfaceGeometry(format=self.format, structures=structures, grid=grid, affine=axis.affine.tolist())


def is_surface(image: object) -> bool:
    """FreeSurfer stores a surface as a volume of shape (vertices, 1, 1, frames)."""
    is_mgh_surface = isinstance(image, nibabel.MGHImage) and tuple(image.shape[1:3]) == (1, 1)
    return is_mgh_surface or isinstance(image, GiftiImage | nibabel.Cifti2Image)


def get_structure_name(image: FileBasedImage) -> str:
    """Return the hemisphere of a GIFTI or MGH image, from its metadata or else its file name."""
    if isinstance(image, GiftiImage) and image.meta.get(STRUCTURE_KEY):
        return image.meta[STRUCTURE_KEY]
    if match := HEMISPHERE_NAME.search(Path(image.get_filename() or "").name):
        return "CortexLeft" if match[1] else "CortexRight"
    return "Other"


def read_surface(sources: Sequence[ImageSource]) -> SurfaceData:
    """Read one CIFTI image, or GIFTI or MGH images whose columns are concatenated in the order of `sources`."""
    paths = [get_source_name(source, "the image") for source in sources]
    parts = [_read_part(load_image(source), path) for source, path in zip(sources, paths)]
    if len(parts) == 1:
        return parts[0]
    if len({len(part.values) for part in parts}) > 1:
        counts = format_truncated_list(f"{path} has {len(part.values):,}" for path, part in zip(paths, parts))
        raise ValueError(f"Both hemispheres must have the same number of volumes or maps, but {counts}.")
    if len({part.axis.name[0] for part in parts}) < len(parts):
        raise ValueError(f"{format_truncated_list(paths)} describe the same structure; expected one per hemisphere.")
    axis = sum((part.axis for part in parts[1:]), parts[0].axis)
    label_names = {key: name for part in parts for key, name in part.label_names.items()}
    return SurfaceData(np.hstack([part.values for part in parts]), axis, parts[0].format, label_names)


def read_surface_regions(sources: Sequence[ImageSource], data: SurfaceData) -> list[str]:
    """Return the region that a mask or atlas gives each column of `data`, or "" outside it.

    An atlas may cover other columns than the data, so the two are joined by structure and vertex or voxel.
    """
    atlas, mask_name = read_surface(sources), get_source_name(sources[0], "mask")
    if len(atlas.values) != 1:
        raise ValueError(f"{mask_name} has {len(atlas.values):,} maps; expected one in a mask.")
    for name, count in atlas.axis.nvertices.items():
        if (expected := data.axis.nvertices.get(name, count)) != count:
            raise ValueError(f"{mask_name} has a mesh of {count:,} vertices, but that of the data has {expected:,}.")
    if atlas.axis.volume_shape and data.axis.volume_shape and not np.allclose(atlas.axis.affine, data.axis.affine):
        raise ValueError(f"The voxels of {mask_name} are on another grid than those of the data.")
    labels = np.nan_to_num(atlas.values[0])
    if (labels != labels.round()).any():
        raise ValueError(f"{mask_name} has fractional values; expected integer labels. Threshold it first.")
    label_count = len(np.unique(labels[labels > 0]))
    names = {
        location: atlas.label_names.get((region, label), f"label{label}" if label_count > 1 else region)
        for location, region, label in zip(_list_locations(atlas), atlas.regions, labels.astype(int).tolist())
        if label > 0
    }
    regions = [names.get(location, "") for location in _list_locations(data)]
    if not any(regions):
        raise ValueError(f"{mask_name} selects no vertex of the data ({', '.join(dict.fromkeys(data.regions))}).")
    return regions


def write_surface_map(values: np.ndarray, geometry: SurfaceGeometry, stem: Path) -> list[Path]:
    """Write (vertices,) `values`, and return the paths.

    These are `STEM.dscalar.nii`, or `STEM_hemi-L.func.gii` and `STEM_hemi-R.func.gii` with NaN at other vertices.
    """
    axes = [_build_axis(structure, geometry) for structure in geometry["structures"]]
    axis = sum(axes[1:], axes[0])
    if values.shape != (len(axis),):
        raise ValueError(f"values has shape {values.shape}; expected ({len(axis)},), as in geometry.")
    if geometry["format"] == "cifti":
        path = stem.with_name(f"{stem.name}.dscalar.nii")
        image = nibabel.Cifti2Image(values[None].astype(np.float32), (ScalarAxis([stem.name]), axis))
        image.nifti_header.set_intent("ConnDenseScalar")
        image.to_filename(path)
        return [path]
    paths = []
    for structure, (name, columns, part) in zip(geometry["structures"], axis.iter_structures()):
        mesh_values = np.full(part.nvertices[name], np.nan, np.float32)
        mesh_values[part.vertex] = values[columns]
        entity = f"_hemi-{HEMISPHERES[structure['name']]}" if structure["name"] in HEMISPHERES else ""
        paths.append(stem.with_name(f"{stem.name}{entity}.func.gii"))
        metadata = GiftiMetaData({STRUCTURE_KEY: structure["name"].title().replace("_", "")})
        GiftiImage(meta=metadata, darrays=[GiftiDataArray(mesh_values)]).to_filename(paths[-1])
    return paths


def _list_locations(data: SurfaceData) -> list[tuple[str, int, int, int, int]]:
    return list(zip(data.regions, data.axis.vertex.tolist(), *data.axis.voxel.T.tolist()))


def _build_axis(structure: Structure, geometry: SurfaceGeometry) -> BrainModelAxis:
    indices = np.concatenate([np.arange(start, stop) for start, stop in structure["ranges"]])
    if structure["vertex_count"]:
        return BrainModelAxis.from_surface(indices, structure["vertex_count"], structure["name"])
    grid = tuple(geometry["grid"] or ())
    voxels = np.column_stack(np.unravel_index(indices, grid, order="F"))
    return BrainModelAxis(structure["name"], voxel=voxels, affine=np.array(geometry["affine"]), volume_shape=grid)


def _read_part(image: FileBasedImage, path: str) -> SurfaceData:
    if not is_surface(image):
        raise ValueError(f"{path} is a volume; expected a GIFTI, CIFTI or MGH surface, as the other inputs are.")
    return _read_cifti(image, path) if isinstance(image, nibabel.Cifti2Image) else _read_hemisphere(image, path)


def _read_cifti(image: nibabel.Cifti2Image, path: str) -> SurfaceData:
    require_size(path, math.prod(image.shape), MAX_VALUE_COUNT, "values")
    with wrap_read_errors(path, *NIBABEL_ERRORS):
        row_axis, axis = image.header.get_axis(0), image.header.get_axis(1)
        values = image.get_fdata(caching="unchanged", dtype=np.float32)
    if not isinstance(axis, BrainModelAxis):
        raise ValueError(f"{path} is not a dense CIFTI file; expected .dtseries.nii, .dscalar.nii or .dlabel.nii.")
    data = SurfaceData(values, axis, "cifti", {})
    if isinstance(row_axis, LabelAxis):
        labels = row_axis.label[0].items()
        data.label_names = {(region, key): name for region in set(data.regions) for key, (name, _) in labels}
    return data


def _read_hemisphere(image: GiftiImage | nibabel.MGHImage, path: str) -> SurfaceData:
    if isinstance(image, GiftiImage) and image.get_arrays_from_intent("pointset"):
        raise ValueError(f"{path} is a mesh; expected values per vertex, as in a .func.gii file.")
    with wrap_read_errors(path, *NIBABEL_ERRORS):
        if isinstance(image, GiftiImage):
            arrays = [array.data for array in image.darrays]
        else:
            arrays = [np.asarray(image.dataobj)[:, 0, 0]]
        values = np.vstack([array.T for array in arrays], dtype=np.float32)
        vertex_count = values.shape[1]
        axis = BrainModelAxis.from_surface(np.arange(vertex_count), vertex_count, get_structure_name(image))
    data = SurfaceData(values, axis, "gifti", {})
    if isinstance(image, GiftiImage):
        region = data.regions[0]
        data.label_names = {(region, key): label for key, label in image.labeltable.get_labels_as_dict().items()}
    return data
