"""The dataset's Parquet files. Trials are stored so that a row of `fmri` can be read by its byte offset."""

import functools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from xxhash import xxh3_64

from dataset_scripts.lazy_array import LazyArray
from dataset_scripts.manifest import SHARDS, Shard, VoxelEntry
from dataset_scripts.messages import wrap_read_errors
from dataset_scripts.outputs import hash_content
from dataset_scripts.records import Voxels

MAX_GROUP_VALUES, MAX_GROUP_ROWS = 2**21, 4096  # per row group; below pyarrow's limit on the rows of a page
IMAGES_PER_GROUP = 32
FMRI_DTYPE = np.dtype("<f4")
STIMULUS_COLUMN_TYPES = {
    "stimulus": pa.string(),
    "captions": pa.list_(pa.string()),
    "image": pa.struct([("bytes", pa.binary()), ("path", pa.string())]),
    "image_hash": pa.string(),
    "image_fingerprint": pa.string(),
}


def write_shard(directory: Path, stem: str, table: pa.Table, **options: int | str) -> Shard:
    """Write a file named by its content, so that no cache or open reader can mistake new data for old."""
    temporary_path = directory / SHARDS / f"{stem}.part"
    temporary_path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, temporary_path, **options)
    path = temporary_path.replace(directory / SHARDS / f"{stem}-{hash_content(temporary_path, xxh3_64)}.parquet")
    return Shard(path=path.relative_to(directory).as_posix(), bytes=path.stat().st_size, rows=len(table))


def verify_shard(directory: Path, shard: Shard) -> Path:
    """Return the path of `shard`, after checking its size and the hash in its name."""
    path, advice = directory / shard.path, "Copy or prepare the dataset again."
    if not path.is_file():
        raise FileNotFoundError(f"The dataset is incomplete: {path} is missing. {advice}")
    if (size := path.stat().st_size) != shard.bytes:
        raise ValueError(f"{path} is truncated or was changed: it has {size:,} bytes, not {shard.bytes:,}. {advice}")
    if not path.stem.endswith(hash_content(path, xxh3_64)):
        raise ValueError(f"{path} is damaged or was changed: its content does not have the hash in its name. {advice}")
    return path


def write_trials(directory: Path, stem: str, subject: str, trials: pd.DataFrame, fmri: np.ndarray) -> Shard:
    """Write `fmri`, (trials, voxels) float32, in the layout that `open_fmri_column` assumes, and read it back."""
    voxel_count = fmri.shape[1]
    names = ["stimulus", "session", "run", *(["task"] if "task" in trials and (trials.task != "").any() else [])]
    table = pa.table(
        {
            "subject": pa.array([subject] * len(trials), pa.string()),
            **{name: pa.array(trials[name].tolist(), pa.string()) for name in names},
            "time_index": pa.array(trials.time_index.tolist(), pa.int64()),
            "fmri": pa.ListArray.from_arrays(np.arange(len(fmri) + 1, dtype=np.int32) * voxel_count, fmri.ravel()),
        }
    )
    shard = write_shard(
        directory,
        stem,
        table,
        row_group_size=max(1, min(MAX_GROUP_ROWS, MAX_GROUP_VALUES // voxel_count)),
        data_page_size=2**30,
        compression="none",
        use_dictionary=False,
        write_statistics=False,
    )
    # The footer does not state the page count, so only a comparison detects a second page in a row group.
    stored = open_fmri_column([directory / shard.path], voxel_count)[:]
    if not np.array_equal(stored.view(np.uint32), fmri.view(np.uint32)):
        raise RuntimeError(f"pyarrow {pa.__version__} writes a Parquet layout that Yo'Mind cannot read. Report this.")
    return shard


def open_fmri_column(paths: Sequence[Path], voxel_count: int) -> LazyArray:
    """Return the `fmri` column of files from `write_trials`, without decoding and without a second copy on disk.

    Each row group has one uncompressed, plainly encoded page, which ends with its values as little-endian floats.
    So row i of n starts at `page_end - (n - i) * voxel_count * 4`.
    """
    locations = [np.empty((0, 2), np.int64)]  # per row: the index in `paths`, and the byte offset
    for file_index, path in enumerate(paths):
        with wrap_read_errors(path):
            footer = pq.read_metadata(path)
            for group in map(footer.row_group, range(footer.num_row_groups)):
                column = group.column(group.num_columns - 1)
                layout = (column.physical_type, column.compression, set(column.encodings) - {"RLE"}, column.num_values)
                if layout != ("FLOAT", "UNCOMPRESSED", {"PLAIN"}, group.num_rows * voxel_count):
                    raise ValueError(f"fmri must be {voxel_count} uncompressed, plain floats per row, not {layout}")
                page_end = column.data_page_offset + column.total_compressed_size
                offsets = page_end - np.arange(group.num_rows, 0, -1) * voxel_count * FMRI_DTYPE.itemsize
                locations.append(np.stack([np.full_like(offsets, file_index), offsets], axis=1))
    read = functools.partial(_read_rows, paths, np.concatenate(locations), voxel_count)
    return LazyArray((sum(map(len, locations)), voxel_count), read)


def _read_rows(paths: Sequence[Path], locations: np.ndarray, voxel_count: int, rows: np.ndarray) -> np.ndarray:
    """Return (rows, voxels). No file stays open, so the array can be pickled, forked and shared between threads."""
    values = np.empty((len(rows), voxel_count), FMRI_DTYPE)
    file_indices, offsets = locations[rows].T
    for file_index in np.unique(file_indices):
        path = paths[file_index]
        if not path.exists():
            raise FileNotFoundError(f"{path} no longer exists: the dataset was replaced or deleted while in use.")
        with path.open("rb", buffering=0) as file:
            for index in np.flatnonzero(file_indices == file_index):
                file.seek(offsets[index])
                if file.readinto(values[index].data) != values[index].nbytes:
                    raise ValueError(f"{path} was truncated while in use.")
    return values


def write_stimuli(directory: Path, stem: str, rows: Sequence[Mapping[str, object]]) -> Shard:
    """Each row has the keys of `STIMULUS_COLUMN_TYPES`, and the source's attributes."""
    columns = {name: pa.array([row[name] for row in rows], STIMULUS_COLUMN_TYPES.get(name)) for name in rows[0]}
    # This metadata makes `datasets` decode the column as images.
    features = {"huggingface": json.dumps({"info": {"features": {"image": {"_type": "Image"}}}})}
    table = pa.table(columns, metadata=features)
    return write_shard(directory, stem, table, row_group_size=IMAGES_PER_GROUP, use_dictionary=False)


def write_voxels(directory: Path, stem: str, voxels: Voxels, counts: Mapping[str, int]) -> VoxelEntry:
    """`counts` is the result of `VoxelFindings.count_voxels`."""
    axes = {} if voxels.coordinates is None else dict(zip("xyz", voxels.coordinates.T.astype(np.int32)))
    return VoxelEntry(
        file=write_shard(directory, stem, pa.table({"region": voxels.regions, **axes})),
        count=len(voxels.regions),
        region_order=voxels.region_order,
        grid=voxels.grid,
        affine=None if voxels.affine is None else voxels.affine.tolist(),
        units=voxels.units,
        order=voxels.order,
        surface=voxels.surface,
        **counts,
    )


def read_voxels(paths: Sequence[Path], entry: VoxelEntry) -> Voxels:
    columns = read_columns(paths)
    return Voxels(
        regions=columns["region"],
        region_order=entry.region_order,
        coordinates=np.array([columns[axis] for axis in "xyz"]).T if "x" in columns else None,
        grid=entry.grid,
        affine=None if entry.affine is None else np.array(entry.affine),
        units=entry.units,
        order=entry.order,
        surface=entry.surface,
    )


def read_columns(paths: Sequence[Path]) -> dict[str, list[Any]]:
    """Return every column of the concatenated files, except the large ones, `fmri` and `image`."""
    tables = []
    for path in paths:
        with wrap_read_errors(path), pq.ParquetFile(path) as file:
            tables.append(file.read([name for name in file.schema_arrow.names if name not in ("fmri", "image")]))
    return pa.concat_tables(tables).to_pydict() if tables else {}
