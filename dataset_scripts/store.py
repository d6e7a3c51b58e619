"""The reader of the dataset format. It writes no cache: every value comes from the dataset's files."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from dataset_scripts.captions import match_captions, match_integer_ids
from dataset_scripts.categories import SOURCE_STIMULUS
from dataset_scripts.hub import download_dataset_files, is_hub_id
from dataset_scripts.image_copies import compute_fingerprint
from dataset_scripts.lazy_array import LazyArray
from dataset_scripts.manifest import MANIFEST, Shard, SubjectEntry, read_manifest
from dataset_scripts.messages import format_truncated_list, wrap_read_errors
from dataset_scripts.records import SPLITS, Voxels
from dataset_scripts.shards import (
    IMAGES_PER_GROUP,
    STIMULUS_COLUMN_TYPES,
    open_fmri_column,
    read_columns,
    read_voxels,
    verify_shard,
)


@dataclass
class Trials:
    stimulus: list[str]
    session: list[str]
    fmri: LazyArray  # (trials, voxels)
    run: list[str] = field(default_factory=list)  # the scan run within its session; "" where it is unknown
    time_index: list[int] | None = None  # the row among all the subject's rows, rests included; None if it is unknown
    task: list[str] = field(default_factory=list)  # "" where it is not stated

    def __post_init__(self) -> None:
        self.run, self.task = self.run or [""] * len(self.stimulus), self.task or [""] * len(self.stimulus)

    def __len__(self) -> int:
        return len(self.stimulus)

    def take_first(self, count: int) -> "Trials":
        """Return the first `count` trials, or all if there are fewer. No row is read."""
        if count < 0:
            raise ValueError(f"The trial count must be 0 or more, not {count}.")
        return self.select_rows(range(min(count, len(self))))

    def select_rows(self, rows: Sequence[int]) -> "Trials":
        """Return the trials at the ascending indices `rows`. No row is read."""
        fmri = LazyArray((len(rows), self.fmri.shape[1]), partial(_read_selected_rows, self.fmri, np.array(rows, int)))
        stimulus, session, run, task = (
            [column[row] for row in rows] for column in (self.stimulus, self.session, self.run, self.task)
        )
        time_index = None if self.time_index is None else [self.time_index[row] for row in rows]
        return Trials(stimulus, session, fmri, run, time_index, task)


def _read_selected_rows(fmri: LazyArray, selected_rows: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return fmri.read(selected_rows[rows])


class PreparedDataset:
    """A directory that `prepare` wrote, or its Hub id. Files on the Hub are downloaded on first use."""

    def __init__(self, name_or_path: str | Path) -> None:
        self.name = str(name_or_path)
        self._is_on_hub = not Path(name_or_path).exists() and is_hub_id(self.name)
        self.root = download_dataset_files(self.name, [MANIFEST]) if self._is_on_hub else Path(name_or_path).resolve()
        if not (self.root / MANIFEST).is_file():
            problem = f"is not a complete dataset: it has no {MANIFEST}" if self.root.exists() else "does not exist"
            raise FileNotFoundError(f"{self.name} {problem}. Run `yomind prepare`, which resumes an interrupted run.")
        self._manifest = manifest = read_manifest(self.root / MANIFEST)
        self.subjects, self.has_images = list(manifest.subjects), manifest.has_images
        self.source, self.credit, self.terms = manifest.source, manifest.credit, manifest.terms
        self.simulated, self.origin = manifest.simulated, manifest.origin
        self.is_category_design = manifest.is_category_design
        self.training_task: str | None = None  # both are set by `select_tasks`
        self.test_task: str | None = None

    def list_tasks(self, split: str) -> list[str]:
        """Return the stated tasks that have trials in `split`, in order of first appearance."""
        return [task for task, counts in self._manifest.tasks.items() if counts.get(split)]

    def select_tasks(self, training_task: str | None = None, test_task: str | None = None) -> "PreparedDataset":
        """Return a view with one task's training and validation trials, and one task's test trials.

        Args:
            training_task: by default the task with the most training trials
            test_task: by default `training_task` or, if it has no test trials, the first task that has some
        """
        training_tasks, test_tasks = self.list_tasks("train"), self.list_tasks("test")
        for task, tasks, split in ((training_task, training_tasks, "train"), (test_task, test_tasks, "test")):
            if task is not None and task not in tasks:
                available = format_truncated_list(tasks) or "no stated task"
                raise ValueError(f"task is {task!r}, but the {split} split of {self.name} has {available}.")
        view, counts = copy.copy(self), self._manifest.tasks
        if len(counts) > 1:
            view.training_task = training_task or max(counts, key=lambda task: counts[task].get("train", 0))
            default_test_task = view.training_task if view.training_task in test_tasks else next(iter(test_tasks), None)
            view.test_task = test_task or default_test_task
        return view

    def voxels(self, subject: str) -> Voxels:
        entry = self._get_subject_entry(subject).voxels
        return read_voxels(self._fetch_shards([entry.file]), entry)

    def trials(self, subject: str, split: str) -> Trials:
        """Return one split's trials in the source's order. No other split's files are read."""
        if split not in SPLITS:
            raise ValueError(f"There is no split {split!r}; choose from {', '.join(SPLITS)}.")
        entry = self._get_subject_entry(subject)
        paths = self._fetch_shards(entry.trials[split])
        columns = read_columns(paths)
        time_index = columns.get("time_index") if paths else []
        trials = Trials(
            columns.get("stimulus", []),
            columns.get("session", []),
            open_fmri_column(paths, entry.voxels.count),
            columns.get("run", []),
            None if time_index is None or None in time_index else time_index,
            columns.get("task", []),
        )
        if (task := self.test_task if split == "test" else self.training_task) is None:
            return trials
        return trials.select_rows([row for row, name in enumerate(trials.task) if name == task])

    @property
    def stimuli(self) -> list[str]:
        """Every stimulus, of all subjects and splits."""
        return list(self._stimulus_indices)

    @property
    def attribute_names(self) -> list[str]:
        """The optional columns: `nsd_id` and `coco_id` for NSD, `category`, and `source_stimulus`."""
        return [name for name in self._columns if name not in STIMULUS_COLUMN_TYPES]

    def get_attribute(self, name: str, stimuli: Iterable[str]) -> list[Any]:
        if name not in self._columns:
            raise ValueError(f"The stimuli of {self.name} have no {name!r}.")
        return [self._columns[name][index] for index in self.get_indices(stimuli)]

    def get_source_names(self, stimuli: Sequence[str]) -> list[str]:
        """Return the name that the source gave each stimulus. In a category design, several may share one."""
        return self.get_attribute(SOURCE_STIMULUS if SOURCE_STIMULUS in self._columns else "stimulus", stimuli)

    def captions(self, stimuli: Sequence[str]) -> list[list[str]]:
        return [list(captions) for captions in self.get_attribute("captions", stimuli)]

    def match_captions(self, captions: Mapping[str, list[str]]) -> dict[str, list[str]]:
        """Return the result of `read_captions`, keyed by this dataset's stimuli. Uncaptioned stimuli are absent."""
        if "coco_id" in self._columns:
            return match_captions(captions, self.stimuli, dict(zip(self.stimuli, self._columns["coco_id"])))
        source_names = dict(zip(self.stimuli, self.get_source_names(self.stimuli)))
        names = list(dict.fromkeys(source_names.values()))
        matched = match_captions(captions, names) or match_integer_ids(captions, names)
        return {
            stimulus: texts
            for stimulus, name in source_names.items()
            if (texts := captions.get(stimulus) or matched.get(name))
        }

    def get_image_hashes(self, stimuli: Sequence[str]) -> list[str | None]:
        """Return the SHA-256 of each encoded image."""
        return self.get_attribute("image_hash", stimuli)

    def get_image_fingerprints(self, stimuli: Sequence[str]) -> dict[str, str]:
        """Return `compute_fingerprint` by stimulus, computing it if it was not stored. Empty without images."""
        if not self.has_images:
            return {}
        if "image_fingerprint" in self._columns:
            return dict(zip(stimuli, self.get_attribute("image_fingerprint", stimuli)))
        fingerprints = {stimulus: compute_fingerprint(content) for stimulus, content in self.images(stimuli)}
        return {stimulus: fingerprints[stimulus] for stimulus in stimuli}

    def images(self, stimuli: Iterable[str]) -> Iterator[tuple[str, bytes]]:
        """Yield each stimulus once, with its encoded image, in stored order."""
        if not self.has_images:
            raise ValueError(f"{self.name} has no images. Prepare it with `images`.")
        locations = [self._image_locations[index] for index in sorted(set(self.get_indices(stimuli)))]
        for (name, group_index), members in groupby(locations, key=lambda location: location[:2]):
            with wrap_read_errors(self.root / name), pq.ParquetFile(self.root / name) as file:
                table = file.read_row_group(group_index, ["stimulus", "image"]).take([row for *_, row in members])
            yield from ((record["stimulus"], record["image"]["bytes"]) for record in table.to_pylist())

    @cached_property
    def _columns(self) -> dict[str, list[Any]]:
        return read_columns(self._fetch_shards(self._manifest.stimuli))

    @cached_property
    def _stimulus_indices(self) -> dict[str, int]:
        return {stimulus: index for index, stimulus in enumerate(self._columns["stimulus"])}

    @cached_property
    def _image_locations(self) -> list[tuple[str, int, int]]:
        """For each stimulus: its shard's path, the index of its row group, and its row in that group."""
        shards = self._manifest.stimuli
        return [(shard.path, *divmod(row, IMAGES_PER_GROUP)) for shard in shards for row in range(shard.rows)]

    def get_indices(self, stimuli: Iterable[str]) -> list[int]:
        """Return the index of each of `stimuli` in `self.stimuli`. Raise `ValueError` for an unknown one."""
        stimuli = list(stimuli)
        if unknown := [stimulus for stimulus in stimuli if stimulus not in self._stimulus_indices]:
            raise ValueError(f"{self.name} has no stimulus {format_truncated_list(unknown)}.")
        return [self._stimulus_indices[stimulus] for stimulus in stimuli]

    def _get_subject_entry(self, subject: str) -> SubjectEntry:
        if subject not in self.subjects:
            raise ValueError(
                f"{self.name} has no subject {subject!r}; it has {format_truncated_list(self.subjects, 20)}."
            )
        return self._manifest.subjects[subject]

    def _fetch_shards(self, shards: Sequence[Shard]) -> list[Path]:
        """Return the verified local paths of `shards`, downloading them if necessary."""
        if self._is_on_hub and not all((self.root / shard.path).exists() for shard in shards):
            # A snapshot's directory is named by its commit.
            download_dataset_files(self.name, [shard.path for shard in shards], revision=self.root.name)
        return [verify_shard(self.root, shard) for shard in shards]
