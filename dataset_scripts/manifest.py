"""The schema of a dataset's manifest, `yomind.json`. Field names are stored keys."""

import json
from collections.abc import Mapping
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from dataset_scripts.messages import format_truncated_list, read_bytes, wrap_read_errors
from dataset_scripts.records import Grid, Origin
from dataset_scripts.surfaces import SurfaceGeometry

FORMAT_VERSION = 1
MANIFEST, CARD, SHARDS = "yomind.json", "README.md", "shards"
MAX_MANIFEST_BYTES = 100_000_000


class Shard(BaseModel):
    """A Parquet file, whose name ends with the hash of its content."""

    path: str = Field(pattern=rf"^{SHARDS}(/[\w-]+)+\.parquet$")  # cannot lead out of the dataset directory
    bytes: int
    rows: int


class VoxelEntry(BaseModel):
    """A subject's `Voxels`, with the per-voxel values in `file`, and the counts of voxels without a signal."""

    file: Shard
    count: int
    region_order: list[str]
    grid: Grid | None
    affine: list[list[float]] | None
    units: str
    order: str
    surface: SurfaceGeometry | None = None
    constant: int
    always_missing: int
    missing_in_some_sessions: int


class SubjectEntry(BaseModel):
    voxels: VoxelEntry
    stimuli: dict[str, int]  # the count of distinct stimuli, by split
    left_out: int  # the count of the source's rows that are not stored
    trials: dict[str, list[Shard]]  # by split

    def count_trials(self, split: str) -> int:
        return sum(shard.rows for shard in self.trials[split])


def _infer_origin(fields: Mapping[str, object]) -> Origin:
    """Return the origin for a manifest without one. Every source but `table` read a published study."""
    return "simulated" if fields.get("simulated") else "unstated" if fields.get("source") == "table" else "real"


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    source: str
    credit: str
    terms: str
    simulated: bool
    origin: Origin = Field(default_factory=_infer_origin)
    has_images: bool
    is_category_design: bool = False
    tasks: dict[str, dict[str, int]] = {}  # the trial count by task and split; empty if no task is stated
    stimuli: list[Shard]
    subjects: dict[str, SubjectEntry]

    def list_shards(self) -> list[Shard]:
        voxel_shards = [entry.voxels.file for entry in self.subjects.values()]
        shard_lists = [shards for entry in self.subjects.values() for shards in entry.trials.values()]
        return self.stimuli + voxel_shards + [shard for shards in shard_lists for shard in shards]


def read_manifest(path: Path) -> Manifest:
    """Raise `ValueError` if the file has a newer format version, or does not match the schema."""
    with wrap_read_errors(path, KeyError, TypeError):
        fields = json.loads(read_bytes(path, MAX_MANIFEST_BYTES))
        version = int(fields["format_version"])
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, but this Yo'Mind reads up to {FORMAT_VERSION}. Upgrade Yo'Mind."
        )
    try:
        return Manifest.model_validate(fields)
    except ValidationError as error:
        keys = format_truncated_list(".".join(map(str, problem["loc"])) for problem in error.errors())
        raise ValueError(f"{path} is damaged: no valid {keys}. Copy or prepare the dataset again.") from error
