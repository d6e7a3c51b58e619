"""Voxel masks, and readers of masked voxels from 4-D images and HDF5 files, which never load all volumes."""

import io
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from xml.parsers.expat import ExpatError

import nibabel
import numpy as np
from isal import igzip
from nibabel.affines import apply_affine
from nibabel.arrayproxy import ArrayProxy
from nibabel.brikhead import AFNIImageError
from nibabel.cifti2 import Cifti2HeaderError
from nibabel.filebasedimages import FileBasedImage, ImageFileError
from nibabel.freesurfer.mghformat import MGHError
from nibabel.orientations import apply_orientation, inv_ornt_aff, io_orientation
from nibabel.spatialimages import HeaderDataError, SpatialImage
from nibabel.wrapstruct import WrapStructError
from numpy.typing import ArrayLike

from dataset_scripts.array_conversion import convert_to_array
from dataset_scripts.hdf5 import open_hdf5, read_hdf5_shape
from dataset_scripts.lazy_array import LazyArray
from dataset_scripts.messages import require_size, wrap_read_errors
from dataset_scripts.records import Grid

type ImageSource = str | Path | FileBasedImage
type MaskObject = ArrayLike | FileBasedImage | Sequence[ImageSource]  # a sequence has a surface per hemisphere
type MaskSource = str | Path | MaskObject

NIBABEL_ERRORS = (
    ImageFileError, HeaderDataError, WrapStructError, Cifti2HeaderError, ExpatError, AFNIImageError, MGHError
)  # fmt: skip
GZIP_SUFFIXES, UNCOMPRESSED_SUFFIXES = (".gz", ".mgz"), (".nii", ".img", ".mgh", ".brik")
AFFINE_TOLERANCE = LABEL_TOLERANCE = 1e-2
MAX_GRID_VOXEL_COUNT = 512**3


@dataclass
class VoxelMask:
    """A subset of the voxels of a grid."""

    coordinates: np.ndarray  # (voxels, 3)
    grid: Grid
    affine: np.ndarray | None
    name: str  # for error messages

    @cached_property
    def fortran_indices(self) -> np.ndarray:
        return np.ravel_multi_index(tuple(self.coordinates.T), self.grid, order="F")

    def reorient(self, affine: np.ndarray | None) -> "VoxelMask":
        """Return the same voxels in the same order, as indices of a grid whose axes point as those of `affine`."""
        if self.affine is None or (orientation := _find_orientation(self.affine, affine)) is None:
            return self
        transform = inv_ornt_aff(orientation, self.grid)
        coordinates = apply_affine(np.linalg.inv(transform), self.coordinates).round().astype(np.int64)
        x, y, z = (self.grid[axis] for axis in np.argsort(orientation[:, 0]))
        return replace(self, coordinates=coordinates, grid=(x, y, z), affine=self.affine @ transform)

    def require_grid(self, path: Path | str, grid: tuple[int, ...], affine: np.ndarray | None = None) -> None:
        """Raise `ValueError` unless the `grid` and `affine` of the file `path` are the mask's."""
        if tuple(grid) != self.grid:
            difference = f"its shape is {self.grid}, not {tuple(grid)}"
        elif (
            affine is not None
            and self.affine is not None
            and not np.allclose(affine, self.affine, atol=AFFINE_TOLERANCE)
        ):
            difference = f"its affine is {self.affine[:3].round(2).tolist()}, not {affine[:3].round(2).tolist()}"
        else:
            return
        raise ValueError(f"{self.name} is on another grid than {path}: {difference}. Resample one to the other.")


def _find_orientation(affine: np.ndarray, target: np.ndarray | None) -> np.ndarray | None:
    """Return nibabel's (3, 2) axis permutation and flips from `affine` to `target`, or None if none is needed."""
    if target is None or np.allclose(affine, target, atol=AFFINE_TOLERANCE):
        return None
    orientation = io_orientation(np.linalg.pinv(target) @ affine)
    return None if np.isnan(orientation).any() else orientation


def get_source_name(source: object, parameter: str) -> str:
    """Return the path of a file or of a loaded image, else the name of the `parameter`, for error messages."""
    if isinstance(source, str | Path):
        return str(source)
    return (isinstance(source, FileBasedImage) and source.get_filename()) or parameter


def load_image(source: ImageSource) -> FileBasedImage:
    """Open any file that nibabel reads. An image is returned as it is."""
    if isinstance(source, FileBasedImage):
        return source
    with wrap_read_errors(source, KeyError, TypeError, *NIBABEL_ERRORS):
        image = nibabel.load(source)
    if image.get_filename() is None:  # GIFTI's loader does not record it
        image.set_filename(str(source))
    return image


def load_volume(source: ImageSource, parameter: str) -> SpatialImage:
    image, name = load_image(source), get_source_name(source, parameter)
    if not isinstance(image, SpatialImage):
        raise ValueError(f"{name} is a GIFTI or CIFTI file; expected a volume, as the other inputs are.")
    require_size(name, math.prod(map(int, image.shape[:3])), MAX_GRID_VOXEL_COUNT, "voxels per volume")
    return image


def read_labels(source: MaskSource, target_affine: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray | None]:
    """Read a mask or atlas as (X, Y, Z) integers, and its affine, with its axes oriented as in `target_affine`.

    Negative values (NSD: not cortex) and NaN are 0. An array has no affine.
    """
    name, tolerance = get_source_name(source, "mask"), LABEL_TOLERANCE
    if isinstance(source, str | Path | FileBasedImage):
        image = load_volume(source, "mask")
        data, affine = image.dataobj, image.affine
        if isinstance(data, ArrayProxy) and data.dtype.kind in "iu":  # scaled integers are off by up to half a step
            tolerance += abs(float(data.slope)) / 2 % 0.5
    else:
        data, affine = convert_to_array(source, "mask"), None
    grid = tuple(map(int, data.shape))
    if len(grid) < 3 or math.prod(grid[3:]) != 1:
        raise ValueError(f"{name} has shape {grid}, but a mask is one 3-D volume.")
    with wrap_read_errors(name):
        values = np.nan_to_num(np.asarray(data, float), posinf=0).reshape(grid[:3]).clip(min=0)
    if not np.allclose(values, values.round(), atol=tolerance):
        raise ValueError(f"{name} holds fractions, but a mask holds integer labels. Threshold it first.")
    labels = values.round().astype(np.int64)
    if affine is not None and (orientation := _find_orientation(affine, target_affine)) is not None:
        return apply_orientation(labels, orientation), affine @ inv_ornt_aff(orientation, labels.shape)
    return labels, affine


def build_voxel_mask(labels: np.ndarray, affine: np.ndarray | None, path: Path | str) -> VoxelMask:
    """Select the voxels whose label (X, Y, Z) is not 0, in the order of `volume[mask]`."""
    if not labels.any():
        raise ValueError(f"{path} selects no voxel: none has a positive label.")
    return VoxelMask(np.argwhere(labels), labels.shape, affine, str(path))


def read_voxel_mask(source: MaskSource, target_affine: np.ndarray | None = None) -> tuple[VoxelMask, np.ndarray]:
    """As `read_labels`, but return the selected voxels and their labels (voxels,)."""
    labels, affine = read_labels(source, target_affine)
    return build_voxel_mask(labels, affine, get_source_name(source, "mask")), labels[labels > 0]


def open_volume_betas(source: ImageSource, mask: VoxelMask, divisor: float = 1) -> LazyArray:
    """Open an (X, Y, Z, trials) image as (trials, voxels), with values divided by `divisor`."""
    image, name = load_volume(source, "betas"), get_source_name(source, "betas")
    shape, data = tuple(map(int, image.shape)), image.dataobj
    if len(shape) < 3 or sum(size > 1 for size in shape[3:]) > 1:  # AFNI's trials are the fifth axis
        raise ValueError(f"{name} has shape {shape}, but betas are (X, Y, Z, trials).")
    mask = mask.reorient(image.affine)
    mask.require_grid(name, shape[:3], image.affine)
    if isinstance(data, ArrayProxy) and str(data.file_like).lower().endswith(GZIP_SUFFIXES + UNCOMPRESSED_SUFFIXES):
        reader = _VolumeReader(data, mask, divisor)
        return LazyArray((reader.trial_count, len(mask.coordinates)), reader)
    with wrap_read_errors(name):
        values = np.asarray(data)[tuple(mask.coordinates.T)].reshape(len(mask.coordinates), -1)
    return LazyArray.from_array(np.divide(values.T, divisor, dtype=np.float32))


class _VolumeReader:
    """Decompresses one volume at a time, and applies the mask while the volume is in the CPU cache."""

    file: io.BufferedIOBase | None = None  # stays open between reads, because a gzip seek decompresses from the start

    def __init__(self, proxy: ArrayProxy, mask: VoxelMask, divisor: float) -> None:
        self.path, self.proxy, self.divisor = Path(proxy.file_like), proxy, divisor
        self.trial_count = math.prod(map(int, proxy.shape[3:]))
        self.voxel_indices = mask.fortran_indices

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "file": None}

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        values = np.empty((len(rows), len(self.voxel_indices)), self.proxy.dtype)
        volume_bytes = math.prod(map(int, self.proxy.shape[:3])) * values.itemsize
        with wrap_read_errors(self.path):
            open_file = igzip.open if self.path.suffix.lower() in GZIP_SUFFIXES else open
            self.file = self.file or open_file(self.path, "rb")
            for index in np.argsort(rows):
                self.file.seek(self.proxy.offset + int(rows[index]) * volume_bytes)
                volume = self.file.read(volume_bytes)
                if len(volume) < volume_bytes:
                    raise EOFError(f"it ends before volume {rows[index] + 1} of {self.trial_count}")
                values[index] = np.frombuffer(volume, values.dtype)[self.voxel_indices]
            if rows.max() == self.trial_count - 1:
                self.file.read()  # gzip verifies its checksum only at the end
                self.file.close()
                self.file = None
        slope, intercept = float(self.proxy.slope), float(self.proxy.inter)
        scaled = values if (slope, intercept) == (1, 0) else values * slope + intercept
        if (volume_scales := getattr(self.proxy, "scaling", None)) is not None:  # only AFNI has them
            scaled = scaled * volume_scales[rows, None]
        return np.divide(scaled, self.divisor, dtype=np.float32)


def open_hdf5_betas(path: Path, key: str, mask: VoxelMask, reversed_axes: bool, divisor: float = 1) -> LazyArray:
    """As `open_volume_betas`, for an HDF5 array. With `reversed_axes`, it is MATLAB's (trials, Z, Y, X)."""
    shape = read_hdf5_shape(path, key)[:: -1 if reversed_axes else 1]
    mask.require_grid(path, shape[:-1])
    read_rows = partial(_read_hdf5_voxels, path, key, mask.coordinates, reversed_axes, divisor)
    return LazyArray((shape[-1], len(mask.coordinates)), read_rows)


def _read_hdf5_voxels(
    path: Path, key: str, coordinates: np.ndarray, reversed_axes: bool, divisor: float, rows: np.ndarray
) -> np.ndarray:
    """Read only the bounding box of each slab's voxels, because NSD stores each voxel as a separate chunk."""
    values = np.empty((len(rows), len(coordinates)), np.float32)
    with wrap_read_errors(path), open_hdf5(path) as file:
        betas = file[key]
        slab_thickness = betas.chunks[int(reversed_axes)] if betas.chunks else 1
        slab_indices = coordinates[:, 2 if reversed_axes else 0] // slab_thickness
        for slab_index in np.unique(slab_indices):
            voxels = coordinates[slab_indices == slab_index]
            box = (*map(slice, voxels.min(0), voxels.max(0) + 1), slice(rows.min(), rows.max() + 1))
            block = betas[box[::-1]].T if reversed_axes else betas[box]
            values[:, slab_indices == slab_index] = block[tuple((voxels - voxels.min(0)).T)].T[rows - rows.min()]
    return np.divide(values, divisor, out=values)
