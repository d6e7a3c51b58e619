"""A (trials, voxels) matrix whose rows are read from a file on demand."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

BLOCK_VALUES = 2**25  # 128 MB of float32: the largest block that `prepare` reads


@dataclass(frozen=True)
class LazyArray:
    """Index it as an array, with a slice, integers or a mask, to get float32 rows. It pickles if `read` does."""

    shape: tuple[int, int]
    read: Callable[[np.ndarray], np.ndarray]  # one or more row indices -> (rows, voxels)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: int | slice | Sequence[int] | np.ndarray) -> np.ndarray:
        rows = np.arange(len(self))[index]
        if rows.size == 0:
            return np.empty((0, self.shape[1]), np.float32)
        with np.errstate(over="ignore"):  # values beyond float32 become infinite, which is reported later
            return np.asarray(self.read(rows.ravel()), np.float32).reshape(*rows.shape, -1)

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def iterate_blocks(self) -> list[slice]:
        """Return consecutive slices that cover all rows, each of one row or at most `BLOCK_VALUES` values."""
        step = max(1, BLOCK_VALUES // self.shape[1])
        return [slice(start, min(start + step, len(self))) for start in range(0, len(self), step)]

    @classmethod
    def from_array(cls, array: np.ndarray) -> "LazyArray":
        return cls((array.shape[0], array.shape[1]), array.__getitem__)
