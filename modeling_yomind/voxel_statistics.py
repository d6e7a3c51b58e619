"""A subject's voxel statistics from training, and artifact-robust summaries of the trials in each scan run."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import batched
from typing import NamedTuple, Protocol, Self

import numpy as np

BLOCK_TRIALS = 512
REFERENCE_TRIALS = 15
# A trial is an artifact beyond this multiple of the typical trial's distance from the center.
ARTIFACT_DISTANCE = 4.0

RunKey = tuple[str, str]  # (session, run); the run is "" where it is unknown


class TrialMatrix(Protocol):
    """(trials, voxels) values, in memory or read on demand."""

    def __getitem__(self, index: np.ndarray, /) -> np.ndarray: ...


@dataclass
class VoxelStatistics:
    """Variances are in units of `scale`², so that a trial within its run has variance 1 per voxel."""

    mean: np.ndarray  # (voxels,)
    scale: np.ndarray  # (voxels,) standard deviation within runs; 0 for an ignored voxel, NaN if unknown
    # Principal components within runs, (components, voxels), and their variances. The last variance is that of every
    # remaining direction.
    components: np.ndarray = field(default_factory=lambda: np.zeros((0, 0), np.float32))
    variances: np.ndarray = field(default_factory=lambda: np.ones(1))
    session_variance: float = 0.0  # of the drift between sessions
    run_variance: float = 0.0  # of the drift between the runs of a session
    drift_exponent: float = 0.5  # the drift's covariance is proportional to the trials' covariance to this power
    slope_error: float = float("nan")  # standard deviation of a trial's regression slope on `mean`
    offsets: dict[RunKey, np.ndarray] = field(default_factory=dict)  # each training run's drift, (voxels,)

    @cached_property
    def inverse_scale(self) -> np.ndarray:
        return np.divide(1, self.scale, out=np.zeros_like(self.scale), where=self.scale > 0)

    @cached_property
    def voxel_count(self) -> int:
        """The number of voxels that are not ignored."""
        return int(np.count_nonzero(self.scale))

    def estimate_scale(self, fmri: np.ndarray) -> Self:
        """Return a copy in which every voxel's scale is the median distance of `fmri` from the training mean."""
        is_used = self.scale != 0
        distance = np.median(np.sqrt(np.square((fmri - self.mean)[:, is_used], dtype=np.float64).mean(1)))
        return replace(self, scale=is_used * np.float32(distance or 1))

    def project(self, standardized: np.ndarray) -> np.ndarray:
        """(..., voxels) to (..., components)."""
        return standardized @ self.components.reshape(-1, len(self.mean)).T


class RunSummary(NamedTuple):
    """Of the trials that are not artifacts."""

    rows: list[int]
    mean: np.ndarray  # (voxels,)
    squared_deviation: np.ndarray  # (voxels,) summed over the trials


def group_rows[Key: Hashable](keys: Sequence[Key]) -> dict[Key, list[int]]:
    """The row indices of each key, in order of first appearance."""
    groups = defaultdict(list)
    for row, key in enumerate(keys):
        groups[key].append(row)
    return dict(groups)


def sample_evenly(rows: Sequence[int], max_count: int) -> np.ndarray:
    return np.asarray(rows)[np.linspace(0, len(rows) - 1, min(len(rows), max_count)).astype(int)]


def summarize_runs(fmri: TrialMatrix, groups: dict[RunKey, list[int]]) -> dict[RunKey, RunSummary]:
    """Summarize the rows of each group, reading one block at a time."""
    summaries, pooled_reference = {}, None
    for key, rows in groups.items():
        if len(rows) >= 3:
            center, max_distance = _fit_reference(fmri, rows)
        else:  # two trials cannot tell which of them is the artifact
            pooled_reference = pooled_reference or _fit_reference(fmri, [r for each in groups.values() for r in each])
            center, max_distance = pooled_reference
        valid_rows, total, squares = [], np.zeros_like(center), np.zeros_like(center)
        for block in batched(rows, BLOCK_TRIALS):
            deviations = fmri[np.array(block)] - center
            is_valid = np.linalg.norm(deviations, axis=1) <= max_distance
            valid_rows += np.compress(is_valid, block).tolist()
            total += is_valid @ deviations
            squares += is_valid @ np.square(deviations, out=deviations)
        shift = total / max(len(valid_rows), 1)
        summaries[key] = RunSummary(valid_rows, center + shift, (squares - shift * total).clip(min=0))
    return summaries


def _fit_reference(fmri: TrialMatrix, rows: list[int]) -> tuple[np.ndarray, float]:
    """The median trial, and the distance from it beyond which a trial is an artifact."""
    sample = fmri[sample_evenly(rows, REFERENCE_TRIALS)].astype(np.float64)
    center = np.median(sample, axis=0)
    return center, float(ARTIFACT_DISTANCE * np.median(np.linalg.norm(sample - center, axis=1))) or np.inf
