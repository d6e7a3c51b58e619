"""The Kamitani lab's bdpy files: one matrix of voxel and label columns, which are selected by metadata keys."""

from functools import partial
from pathlib import Path

import numpy as np

from dataset_scripts.hdf5 import open_hdf5, read_hdf5_rows
from dataset_scripts.lazy_array import LazyArray
from dataset_scripts.messages import wrap_read_errors


class BdpyFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        with wrap_read_errors(path, KeyError), open_hdf5(path) as file:
            nodes = {name.lower(): name for name in file}  # older files have dataSet and metaData
            self.matrix_key, metadata = nodes["dataset"], file[nodes["metadata"]]
            self.sample_count = len(file[self.matrix_key])
            self.metadata = {key.decode(): row for key, row in zip(metadata["key"][()], metadata["value"][()])}
            self.label_names = {
                key: {float(label): node[()].decode() for label, node in group.items()}
                for key, group in file.get("vmap", {}).items()
            }

    def get_column_mask(self, key: str) -> np.ndarray:
        """Return (columns,) booleans that select `key`. Other columns hold 0 or NaN, and `bool(nan)` is true."""
        return self.metadata[key] == 1

    def read_labels(self, key: str) -> np.ndarray:
        """Return (samples, columns) in float64, because float32 would round the stimulus ids."""
        with wrap_read_errors(self.path), open_hdf5(self.path) as file:
            return file[self.matrix_key][:, np.flatnonzero(self.get_column_mask(key))]

    def open_columns(self, column_mask: np.ndarray) -> LazyArray:
        return LazyArray((self.sample_count, int(column_mask.sum())), partial(self._read_columns, column_mask))

    def _read_columns(self, column_mask: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return read_hdf5_rows(self.path, self.matrix_key, rows)[:, column_mask]
