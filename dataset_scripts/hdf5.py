"""Access to HDF5 files. h5py is optional, so it is imported only when such a file is read."""

from pathlib import Path
from typing import Any

import numpy as np

from dataset_scripts.messages import MissingPackageError, wrap_read_errors

SIGNATURE = b"\x89HDF\r\n\x1a\n"
MATLAB_HEADER_BYTES = 512


def open_hdf5(path: Path) -> Any:
    """Open `path` as a read-only `h5py.File`."""
    try:
        import h5py
    except ImportError as error:
        raise MissingPackageError(
            f"{path} is an HDF5 or MATLAB v7.3 file, and reading it requires h5py. Run `pip install h5py`. "
            "If h5py has no build for your Python version, use Python 3.14."
        ) from error
    return h5py.File(path)


def is_hdf5(path: Path) -> bool:
    """Return whether a `.mat` file is HDF5, with or without the header of MATLAB v7.3."""
    with path.open("rb") as file:
        header = file.read(MATLAB_HEADER_BYTES + len(SIGNATURE))
    return header.startswith(SIGNATURE) or header[MATLAB_HEADER_BYTES:] == SIGNATURE


def read_hdf5_shape(path: Path, key: str) -> tuple[int, ...]:
    with wrap_read_errors(path, KeyError), open_hdf5(path) as file:
        return file[key].shape


def read_hdf5_rows(path: Path, key: str, rows: np.ndarray, axis: int = 0) -> np.ndarray:
    """Read the indices `rows` of `axis`, which becomes the first axis of the result."""
    # h5py accepts only increasing indices, and reads a slice faster than a list.
    index = (*[slice(None)] * axis, slice(rows.min(), rows.max() + 1))
    with wrap_read_errors(path), open_hdf5(path) as file:
        return np.moveaxis(file[key][index], axis, 0)[rows - rows.min()]
