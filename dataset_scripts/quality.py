"""Voxels without a signal. A voxel that has no value throughout a session is stored as 0 there, as in NSD."""

import numpy as np
import pandas as pd
from pydantic import BaseModel

NONFINITE_MESSAGE = (
    "{file} has NaN or infinite values ({location}, counting from 1; session {session}). Only voxels that have no "
    "value in a whole session are accepted. Omit invalid trials by emptying their stimulus, or mask the voxels."
)


class VoxelFindings(BaseModel):
    """The voxels without a signal in some blocks of a subject. Stored, so that a resumed run rereads no block."""

    constant: set[tuple[int, float]] | None = None  # voxel index and value; None before the first block
    missing: dict[str, set[int]] = {}  # voxel indices, by session

    def merge(self, other: "VoxelFindings", file: str) -> None:
        """Add the findings for a block of `file`. The blocks of a session must agree on the missing voxels."""
        self.constant = other.constant if self.constant is None else self.constant.intersection(other.constant or ())
        for session, voxels in other.missing.items():
            if differing := self.missing.setdefault(session, voxels) ^ voxels:
                location = f"voxel {min(differing) + 1}"
                raise ValueError(NONFINITE_MESSAGE.format(file=file, location=location, session=session))

    def count_voxels(self) -> dict[str, int]:
        always_missing = set.intersection(*self.missing.values())
        return {
            "constant": len(self.constant or ()) - len(always_missing),
            "always_missing": len(always_missing),
            "missing_in_some_sessions": len(set.union(*self.missing.values()) - always_missing),
        }


def inspect_voxels(fmri: np.ndarray, sessions: pd.Series, file: str) -> VoxelFindings:
    """Set the missing voxels of `fmri`, (trials, voxels), to 0 in place. `sessions` is indexed by the file's rows."""
    missing: dict[str, set[int]] = {session: set() for session in sessions.unique()}
    is_nonfinite = ~np.isfinite(fmri)
    if is_nonfinite.any():
        for session, rows in sessions.groupby(sessions.to_numpy()).indices.items():
            is_missing = is_nonfinite[rows].all(0)
            if (is_invalid := is_nonfinite[rows] & (is_missing.all() | ~is_missing)).any():
                row, voxel = np.unravel_index(is_invalid.argmax(), is_invalid.shape)
                location = f"trial {sessions.index[rows[row]] + 1}, voxel {voxel + 1}"
                raise ValueError(NONFINITE_MESSAGE.format(file=file, location=location, session=session))
            missing[session] = set(np.flatnonzero(is_missing).tolist())
        fmri[is_nonfinite] = 0
    constant = np.flatnonzero((fmri == fmri[0]).all(0))
    return VoxelFindings(constant=set(zip(constant.tolist(), fmri[0, constant].tolist())), missing=missing)
