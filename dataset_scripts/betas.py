"""A lab's betas as (trials, voxels): arrays, nibabel's volumes and surfaces, or GLMsingle's output."""

import logging
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
import scipy.io
from nibabel.filebasedimages import FileBasedImage
from nibabel.spatialimages import SpatialImage
from numpy.typing import ArrayLike

from dataset_scripts import hdf5, surfaces
from dataset_scripts.array_conversion import convert_to_array
from dataset_scripts.design_labels import find_trial_volumes
from dataset_scripts.lazy_array import LazyArray
from dataset_scripts.messages import format_truncated_list, require_size, wrap_read_errors
from dataset_scripts.records import Grid
from dataset_scripts.volumes import (
    ImageSource,
    MaskSource,
    VoxelMask,
    build_voxel_mask,
    get_source_name,
    load_image,
    load_volume,
    open_hdf5_betas,
    open_volume_betas,
    read_voxel_mask,
)

# A sequence has an image or file per trial, run or hemisphere. A mapping is GLMsingle's result.
type BetasObject = ArrayLike | FileBasedImage | Sequence[ImageSource] | Mapping[str, object]
type BetasSource = str | Path | BetasObject
type _Part = Path | FileBasedImage | np.ndarray

IMAGE_SUFFIXES = (".nii", ".nii.gz", ".gii", ".mgh", ".mgz", ".hdr", ".hdr.gz", ".head")
PAIRED_SUFFIXES = (".img", ".img.gz", ".brik", ".brik.gz")  # the data files of .hdr and .HEAD
ARRAY_SUFFIXES = (".npy", ".hdf5", ".h5", ".mat")
SUFFIXES = ARRAY_SUFFIXES + IMAGE_SUFFIXES
PYTHON_KEY, MATLAB_KEY = "betasmd", "modelmd"
MAX_TRIAL_COUNT, MAX_VOXEL_COUNT = 1_000_000, 10_000_000
MAX_LOADED_BYTES = 32 * 10**9  # for formats that are loaded into memory

logger = logging.getLogger(__name__)


@dataclass
class Betas:
    fmri: LazyArray
    coordinates: np.ndarray | None = None  # (voxels, 3)
    grid: Grid | None = None
    affine: np.ndarray | None = None
    labels: list[int] | None = None  # of each voxel, in a volume mask
    regions: list[str] | None = None  # of each column of a surface
    surface: surfaces.SurfaceGeometry | None = None
    is_design_ordered: bool = False  # the rows follow the conditions of a design, and not necessarily time
    name: str = "betas"  # for error messages
    files: list[Path] = field(default_factory=list)


def read_betas(
    path: BetasSource,
    mask: MaskSource | None = None,
    allow_pickle: bool = False,
    *,
    coordinates: ArrayLike | None = None,
    grid: Sequence[int] | None = None,
    affine: ArrayLike | None = None,
) -> Betas:
    """Read betas as model input: as in a prepared dataset, voxels that are never finite are 0.

    Volumes require a `mask`, or the `coordinates` (voxels, 3) and `grid` of the voxels to read. An `affine` passed
    with those must describe the file's grid, in any orientation.
    """
    voxel_mask: MaskSource | VoxelMask | None = mask
    if mask is None and coordinates is not None:
        if grid is None:
            raise ValueError("coordinates is set, but grid is None. Pass the shape of their grid.")
        affine = None if affine is None else np.asarray(affine)
        voxel_mask = VoxelMask(np.asarray(coordinates), (int(grid[0]), int(grid[1]), int(grid[2])), affine, "The model")
    betas = open_betas(path, voxel_mask, allow_pickle)
    if any(file.suffix.lower() != ".npy" for file in betas.files):  # random access to compressed files is slow
        require_size(
            betas.name, 4 * len(betas.fmri) * betas.fmri.shape[1], MAX_LOADED_BYTES, "bytes of selected values"
        )
        values = np.empty(betas.fmri.shape, np.float32)
        for block in betas.fmri.iterate_blocks():
            values[block] = betas.fmri[block]
        betas.fmri = LazyArray.from_array(values)

    is_missing = ~np.isfinite(betas.fmri[0])
    for block in betas.fmri.iterate_blocks():
        is_missing &= ~np.isfinite(betas.fmri[block]).any(0)
        if not is_missing.any():
            return betas
    if is_missing.all():
        raise ValueError(f"{betas.name} holds only NaN or infinite values.")
    logger.info("%s: %d voxel(s) are never finite, and are read as 0.", betas.name, is_missing.sum())
    return replace(betas, fmri=LazyArray(betas.fmri.shape, partial(_zero_columns, betas.fmri, is_missing)))


def open_betas(source: BetasSource, mask: MaskSource | VoxelMask | None, allow_pickle: bool = False) -> Betas:
    """Open betas for reading on demand. Their values are not modified."""
    parts = [_load_part(item) for item in _list_images(source) or [source]]
    name = get_source_name(parts[0], "betas")
    images = [part for part in parts if isinstance(part, FileBasedImage)]
    if len(images) == len(parts) and surfaces.is_surface(images[0]):
        betas = _open_surfaces(images, mask, name)
    else:
        betas = _open_volumes(parts, mask, allow_pickle)
    require_size(name, betas.fmri.shape[0], MAX_TRIAL_COUNT, "trials", "Betas are (trials, voxels).")
    require_size(name, betas.fmri.shape[1], MAX_VOXEL_COUNT, "voxels", "Select voxels with a mask.")
    image_files = [Path(file.filename) for image in images for file in image.file_map.values() if file.filename]
    files = [part for part in parts if isinstance(part, Path)] + [*filter(Path.exists, image_files)]
    return replace(betas, name=name, files=files)


def _list_images(source: object) -> list[ImageSource]:
    """Return the paths or images that `source` consists of, or an empty list if it is an array."""
    items = source if isinstance(source, list | tuple) else [source]
    return list(items) if all(isinstance(item, str | Path | FileBasedImage) for item in items) else []


def _load_part(source: BetasSource) -> _Part:
    if isinstance(source, FileBasedImage):
        return source
    if isinstance(source, Mapping):
        array = convert_to_array(source[_find_glmsingle_key("betas", source)], "betas")
        return array if _is_volume_shape("betas", array.shape) else array.reshape(len(array), -1).T
    if not isinstance(source, str | Path):
        return np.atleast_2d(convert_to_array(source, "betas"))
    path = Path(source)
    if not path.is_file():
        raise FileNotFoundError(f"There is no betas file {path}.")
    if path.name.lower().endswith(IMAGE_SUFFIXES + PAIRED_SUFFIXES):
        return load_image(path)
    if not path.name.lower().endswith(ARRAY_SUFFIXES):
        raise ValueError(f"{path} is not a betas file: its name should end in {', '.join(SUFFIXES)}.")
    return path


def _open_surfaces(images: list[FileBasedImage], mask: MaskSource | VoxelMask | None, name: str) -> Betas:
    """Concatenate the images of one hemisphere as rows, and the hemispheres as columns, left first."""
    images_by_structure = defaultdict(list)
    for image in images:
        images_by_structure[surfaces.get_structure_name(image)].append(image)
    groups = [images_by_structure[structure] for structure in sorted(images_by_structure)]
    if len(groups[0]) * len(groups) != len(images):
        raise ValueError(f"The hemispheres of {name} have different numbers of files; expected pairs.")
    first, *others = [surfaces.read_surface(hemispheres) for hemispheres in zip(*groups)]
    if any(data.axis != first.axis for data in others):
        raise ValueError(f"{name} has other vertices than the files that follow it; expected one mesh.")
    regions = first.regions
    if mask is not None:
        if not (mask_images := _list_images(mask)):
            raise ValueError(f"{name} is a surface, so it needs a GIFTI, CIFTI or MGH mask, and a model of surfaces.")
        regions = surfaces.read_surface_regions(mask_images, first)
    columns = np.flatnonzero(np.array(regions) != "")
    fmri = _concatenate_rows([LazyArray.from_array(data.values[:, columns]) for data in (first, *others)])
    return Betas(fmri, regions=[*filter(None, regions)], surface=first.describe_geometry(columns))


def _open_volumes(parts: list[_Part], source: MaskSource | VoxelMask | None, allow_pickle: bool) -> Betas:
    """Concatenate volumes or matrices as rows."""
    images = [load_volume(part, "betas") for part in parts if isinstance(part, FileBasedImage)]
    affine, labels = images[0].affine if images else None, None
    if source is None or isinstance(source, VoxelMask):
        mask = source or (_find_finite_voxels(images[0]) if images else None)
    else:
        mask, labels = read_voxel_mask(source, affine)
    names = [get_source_name(part, "betas") for part in parts]
    matrices = [_open_part(part, name, mask, allow_pickle) for part, name in zip(parts, names)]
    voxel_count = len(mask.coordinates) if mask else matrices[0].shape[1]
    for name, fmri in zip(names, matrices):
        if 0 in fmri.shape:
            raise ValueError(f"{name} is empty: its shape is {fmri.shape}.")
        if fmri.shape[1] != voxel_count:
            hint = f" Its shape {fmri.shape} looks transposed; expected (trials, voxels)." * (len(fmri) == voxel_count)
            raise ValueError(
                f"{name} has {fmri.shape[1]:,} voxels in each of {len(fmri):,} trials, but "
                f"{mask.name if mask else names[0]} has {voxel_count:,} voxels.{hint}"
            )
    betas = Betas(_concatenate_rows(matrices), labels=None if labels is None else labels.tolist())
    if len(images) == len(parts) and (conditions := find_trial_volumes(images)):
        betas.fmri = LazyArray(
            (len(conditions), voxel_count), partial(_select_rows, betas.fmri, np.array([*conditions]))
        )
        betas.is_design_ordered = len(set(conditions.values())) > 1
    if mask:
        betas.coordinates, betas.grid = mask.coordinates, mask.grid
        betas.affine = affine if mask.affine is None else mask.affine
    return betas


def _find_finite_voxels(image: SpatialImage) -> VoxelMask | None:
    """SPM writes NaN outside its mask. Return None for a first volume that has no NaN."""
    name = get_source_name(image, "betas")
    with wrap_read_errors(name):
        is_finite = np.isfinite(image.dataobj[(..., *[0] * (len(image.shape) - 3))])
    return None if is_finite.all() or is_finite.ndim < 3 else build_voxel_mask(is_finite, image.affine, name)


def _open_part(part: _Part, name: str, mask: VoxelMask | None, allow_pickle: bool) -> LazyArray:
    if isinstance(part, FileBasedImage):
        return open_volume_betas(part, _require_mask(mask, name))
    if isinstance(part, np.ndarray):
        if part.ndim not in (2, 4):
            raise ValueError(f"betas has shape {part.shape}; expected (trials, voxels) or (X, Y, Z, trials).")
        return LazyArray.from_array(part) if part.ndim == 2 else _convert_glmsingle_array(name, part, mask)
    if part.suffix.lower() == ".npy":
        return _open_npy(part, mask, allow_pickle)
    if part.suffix.lower() != ".mat" or hdf5.is_hdf5(part):
        return _open_glmsingle_hdf5(part, mask)
    require_size(part, part.stat().st_size, MAX_LOADED_BYTES)
    with wrap_read_errors(part, scipy.io.matlab.MatReadError, IndexError, TypeError):
        variables = scipy.io.loadmat(part)
    return _convert_glmsingle_array(part, variables[_find_glmsingle_key(part, variables)], mask)


def _concatenate_rows(parts: list[LazyArray]) -> LazyArray:
    if len(parts) == 1:
        return parts[0]
    offsets = np.cumsum([0, *map(len, parts)])
    return LazyArray((int(offsets[-1]), parts[0].shape[1]), partial(_read_concatenated_rows, parts, offsets))


def _read_concatenated_rows(parts: list[LazyArray], offsets: np.ndarray, rows: np.ndarray) -> np.ndarray:
    values = np.empty((len(rows), parts[0].shape[1]), np.float32)
    part_indices = np.searchsorted(offsets, rows, side="right") - 1
    for index in np.unique(part_indices):
        values[part_indices == index] = parts[index][rows[part_indices == index] - offsets[index]]
    return values


def _select_rows(fmri: LazyArray, indices: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return fmri[indices[rows]]


def concatenate_npy_columns(paths: list[Path], divisor: float = 1) -> tuple[LazyArray, list[int]]:
    """Open (trials, voxels) `.npy` files as one matrix, divided by `divisor`. Also return each file's voxel count."""
    shapes = [_map_npy(path).shape for path in paths]
    for path, shape in zip(paths, shapes):
        if len(shape) != 2:
            raise ValueError(f"{path} has shape {shape}, but betas are (trials, voxels) or (X, Y, Z, trials).")
        if shape[0] != shapes[0][0]:
            raise ValueError(f"{path} has {shape[0]:,} rows, but {paths[0]} has {shapes[0][0]:,}.")
    voxel_counts = [shape[1] for shape in shapes]
    return LazyArray((shapes[0][0], sum(voxel_counts)), partial(_read_npy_rows, paths, divisor)), voxel_counts


def _read_npy_rows(paths: list[Path], divisor: float, rows: np.ndarray) -> np.ndarray:
    # Each read maps the files again, so that their pages do not accumulate in this process.
    values = np.concatenate([_map_npy(path)[rows] for path in paths], axis=1, dtype=np.float32)
    return np.divide(values, divisor, out=values)


def _map_npy(path: Path) -> np.ndarray:
    with wrap_read_errors(path):
        array = np.lib.format.open_memmap(path, mode="r")
    if array.dtype.kind not in "fiu":
        raise ValueError(f"{path} holds values of type {array.dtype}, but betas are real numbers.")
    return np.atleast_2d(array)


def _open_npy(path: Path, mask: VoxelMask | None, allow_pickle: bool) -> LazyArray:
    with wrap_read_errors(path), path.open("rb") as file:
        version = np.lib.format.read_magic(file)
        read_header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
        shape, _, dtype = read_header(file)
    if not dtype.hasobject:
        if len(shape) == 4:
            return _convert_glmsingle_array(path, _map_npy(path), mask)
        return concatenate_npy_columns([path])[0]
    if not allow_pickle:
        raise ValueError(
            f"{path} is pickled, as GLMsingle's Python output is, and unpickling can run code. "
            "If you made the file or trust it, set allow_pickle."
        )
    require_size(path, path.stat().st_size, MAX_LOADED_BYTES, advice="Save it as HDF5, which is read in blocks.")
    with wrap_read_errors(path):
        content = np.load(path, allow_pickle=True).item()
    key = _find_glmsingle_key(path, content if isinstance(content, dict) else ())
    return _convert_glmsingle_array(path, content[key], mask)


def _open_glmsingle_hdf5(path: Path, mask: VoxelMask | None) -> LazyArray:
    with wrap_read_errors(path), hdf5.open_hdf5(path) as file:
        names = list(file)
    key = _find_glmsingle_key(path, names)
    shape = hdf5.read_hdf5_shape(path, key)[:: -1 if key == MATLAB_KEY else 1]
    if _is_volume_shape(path, shape):
        return open_hdf5_betas(path, key, _require_mask(mask, path), reversed_axes=key == MATLAB_KEY)
    trial_axis = 0 if key == MATLAB_KEY else len(shape) - 1
    return LazyArray((shape[-1], shape[0]), partial(hdf5.read_hdf5_rows, path, key, axis=trial_axis))


def _find_glmsingle_key(path: Path | str, names: Collection[str]) -> str:
    if PYTHON_KEY not in names and MATLAB_KEY not in names:
        raise ValueError(
            f"{path} has neither of GLMsingle's variables {PYTHON_KEY} and {MATLAB_KEY}; it has "
            f"{format_truncated_list(names, 10)}. Save other betas as a (trials, voxels) .npy file."
        )
    return PYTHON_KEY if PYTHON_KEY in names else MATLAB_KEY


def _is_volume_shape(path: Path | str, shape: tuple[int, ...]) -> bool:
    """GLMsingle writes (X, Y, Z, trials) for volumes, and (units, trials) or (units, 1, 1, trials) for a matrix."""
    if len(shape) not in (2, 4):
        raise ValueError(f"{path} has shape {shape}, not single-trial betas. Use GLMsingle's TYPEB, C or D file.")
    return len(shape) == 4 and shape[1:3] != (1, 1)


def _convert_glmsingle_array(path: Path | str, array: np.ndarray, mask: VoxelMask | None) -> LazyArray:
    if not _is_volume_shape(path, array.shape):
        return LazyArray.from_array(array.reshape(array.shape[0], -1).T)
    mask = _require_mask(mask, path)
    mask.require_grid(path, array.shape[:3])
    return LazyArray.from_array(array[tuple(mask.coordinates.T)].T)


def _require_mask(mask: VoxelMask | None, path: Path | str) -> VoxelMask:
    if mask is None:
        raise ValueError(f"{path} holds whole volumes, so it needs a mask (mask.nii.gz) that selects the voxels.")
    return mask


def _zero_columns(fmri: LazyArray, column_mask: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return np.where(column_mask, 0, fmri[rows])
