"""The files of each run in a raw BIDS dataset and its fMRIPrep derivatives."""

import json
import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

from dataset_scripts.messages import format_truncated_list, wrap_read_errors
from dataset_scripts.run_order import parse_entities, sort_runs
from dataset_scripts.text_files import read_text

BOLD_FILE = re.compile(r"sub-.*(_desc-preproc_bold\.nii(\.gz)?|_hemi-[LR]_.*bold\.func\.gii|_bold\.dtseries\.nii)")
DERIVATIVE_ENTITIES = ("space", "cohort", "res", "den", "hemi", "desc")
PREFERRED_SPACES = ("T1w", "MNI152NLin2009cAsym")

Entities = dict[str, str]

logger = logging.getLogger(__name__)


class Sidecar(TypedDict, total=False):
    RepetitionTime: float
    StartTime: float
    SliceTiming: list[float]
    SliceTimingCorrected: bool


@dataclass
class Run:
    """One run in one output space."""

    entities: Entities
    bold_files: list[Path]  # one, or a GIFTI file per hemisphere
    events_file: Path
    sidecar_files: list[Path]  # in increasing order of precedence

    @property
    def stem(self) -> str:
        """The entities that the run's derivatives share, such as `sub-01_task-faces_run-1`."""
        return _format_stem(self.bold_files[0])

    @property
    def label(self) -> str:
        """A label that is unique within the session, such as `task-faces_run-1`."""
        return "_".join(part for part in self.stem.split("_") if not part.startswith(("sub-", "ses-")))

    @property
    def is_surface(self) -> bool:
        return _is_surface(self.bold_files[0])

    def find_brain_mask(self) -> Path:
        bold_file = self.bold_files[0]
        prefix = bold_file.name.partition("_desc-preproc_bold")[0]
        for suffix in (".nii.gz", ".nii"):
            if (path := bold_file.with_name(f"{prefix}_desc-brain_mask{suffix}")).exists():
                return path
        raise FileNotFoundError(f"{bold_file} has no brain mask: expected {prefix}_desc-brain_mask.nii.gz beside it.")

    def read_sidecar(self) -> Sidecar:
        sidecar = Sidecar()
        for path in self.sidecar_files:
            text = read_text(path)
            with wrap_read_errors(path, TypeError):
                sidecar.update(json.loads(text))
        return sidecar


def find_runs(
    root: Path, derivatives: Path, subjects: Sequence[int | str] | None, tasks: Sequence[str] | None, space: str | None
) -> dict[str, list[Run]]:
    """Return each subject's runs in acquisition order, by its name with the prefix `sub-`."""
    paths = [path for path in _list_functional_files(derivatives, "sub-*_bold.*") if BOLD_FILE.fullmatch(path.name)]
    files = {path: parse_entities(path) for path in paths}
    files = {path: entities for path, entities in files.items() if _is_combined_magnitude(entities)}
    if not files:
        raise FileNotFoundError(
            f"{derivatives} has no preprocessed runs, such as sub-01/func/*_desc-preproc_bold.nii.gz. "
            "Set derivatives_directory to fMRIPrep's output directory."
        )
    if subjects:
        files = _filter_files(files, "sub", subjects, "subjects")
    events_files = [*root.glob("task-*_events.tsv"), *_list_functional_files(root, "sub-*_events.tsv")]
    files = _filter_files(files, "task", tasks or [_infer_task(files.values(), events_files, root)], "task_label")

    selected_space = _select_space(files, space)
    files_by_stem: dict[str, list[Path]] = {_format_stem(path): [] for path in files}
    for path in files:
        if _format_space(path) == selected_space:
            files_by_stem[_format_stem(path)].append(path)
    if missing := [stem for stem, run_files in files_by_stem.items() if not run_files]:
        raise FileNotFoundError(
            f"{derivatives} has no time series in the space {selected_space} for {format_truncated_list(missing)}. "
            "Set space_label to a space that every run has."
        )
    index, runs = _MetadataIndex(), defaultdict(list)
    for run_files in files_by_stem.values():
        runs[f"sub-{files[run_files[0]]['sub']}"].append(_build_run(run_files, root, derivatives, index))
    _warn_of_unprocessed_runs(events_files, [run for subject_runs in runs.values() for run in subject_runs])
    return {name: _sort_by_acquisition(subject_runs, root) for name, subject_runs in runs.items()}


class _MetadataIndex:
    """Finds metadata files by BIDS's inheritance principle, and lists each directory once."""

    def __init__(self) -> None:
        self.listings: dict[tuple[Path, str], dict[Path, Entities]] = {}

    def find_files(self, root: Path, relative_directory: Path, pattern: str, entities: Entities) -> list[Path]:
        """Return the files whose entities are a subset of `entities`, the most specific one last."""
        paths = []
        for directory in [root / part for part in (*reversed(relative_directory.parents), relative_directory)]:
            if (directory, pattern) not in self.listings:
                self.listings[directory, pattern] = {path: parse_entities(path) for path in directory.glob(pattern)}
            listing = self.listings[directory, pattern]
            matches = [path for path, required in listing.items() if required.items() <= entities.items()]
            paths += sorted(matches, key=lambda path: (len(parse_entities(path)), path))
        return paths


def _build_run(bold_files: list[Path], root: Path, derivatives: Path, index: _MetadataIndex) -> Run:
    first_file = bold_files[0]
    if len(bold_files) != (2 if first_file.suffix == ".gii" else 1):
        raise ValueError(
            f"{first_file.parent} has {format_truncated_list(path.name for path in bold_files)} for one run; "
            "expected one NIfTI or CIFTI file, or a GIFTI file for each hemisphere."
        )
    entities, directory = parse_entities(first_file), first_file.parent.relative_to(derivatives)
    events_files = index.find_files(root, directory, "[!.]*_events.tsv", entities)
    if not events_files:
        raise FileNotFoundError(
            f"{root / directory} has no {_format_stem(first_file)}_events.tsv. path must be the raw BIDS dataset, "
            "with the events of every preprocessed run."
        )
    sidecar_files = [
        path for tree in (root, derivatives) for path in index.find_files(tree, directory, "[!.]*_bold*.json", entities)
    ]
    return Run(entities, bold_files, events_files[-1], sidecar_files)


def _list_functional_files(root: Path, pattern: str, subject: str = "sub-*") -> list[Path]:
    return sorted([*root.glob(f"{subject}/func/{pattern}"), *root.glob(f"{subject}/ses-*/func/{pattern}")])


def _is_combined_magnitude(entities: Entities) -> bool:
    return "task" in entities and "echo" not in entities and entities.get("part", "mag") == "mag"


def _is_surface(path: Path) -> bool:
    return path.name.endswith((".gii", ".dtseries.nii"))


def _format_stem(path: Path) -> str:
    return "_".join(part for part in path.name.split("_")[:-1] if part.partition("-")[0] not in DERIVATIVE_ENTITIES)


def _format_space(path: Path) -> str:
    """Return the space as fMRIPrep's `--output-spaces` writes it, such as `MNI152NLin6Asym:res-2`."""
    entities = parse_entities(path)
    modifiers = [f"{key}-{entities[key]}" for key in ("cohort", "res", "den") if key in entities]
    return ":".join([entities.get("space", "func"), *modifiers])


def _filter_files(
    files: dict[Path, Entities], key: str, requested: Sequence[int | str], parameter: str
) -> dict[Path, Entities]:
    """Keep the files whose entity `key` is in `requested`, where the prefix and zero padding are optional."""
    available = sorted({entities[key] for entities in files.values()})
    selected = set()
    for value in requested:
        label = str(value).removeprefix(f"{key}-")
        matches = [label] if label in available else [name for name in available if name.lstrip("0") == label]
        if not matches:
            raise ValueError(f"{parameter} has {value!r}; expected one of {format_truncated_list(available, 20)}.")
        selected.update(matches)
    return {path: entities for path, entities in files.items() if entities[key] in selected}


def _infer_task(files: Iterable[Entities], events_files: list[Path], root: Path) -> str:
    tasks = sorted({entities["task"] for entities in files} & {parse_entities(p).get("task", "") for p in events_files})
    if not tasks:
        raise FileNotFoundError(f"{root} has no *_events.tsv for a preprocessed task. path must be a raw BIDS dataset.")
    if len(tasks) > 1:
        raise ValueError(f"{root} has the tasks {format_truncated_list(tasks, 20)}. Select with task_label.")
    return tasks[0]


def _select_space(paths: Iterable[Path], space: str | None) -> str:
    is_surface = {_format_space(path): _is_surface(path) for path in paths}
    available = sorted(is_surface)
    if space is None:
        selected = min(
            available, key=lambda name: ([name.partition(":")[0] != p for p in PREFERRED_SPACES], is_surface[name])
        )
        if len(available) > 1:
            logger.info("Using the space %s of %s. Set space_label for another.", selected, ", ".join(available))
        return selected
    matches = [space] if space in available else [name for name in available if name.startswith(f"{space}:")]
    if len(matches) != 1:
        raise ValueError(f"space_label is {space!r}; expected one of {', '.join(matches or available)}.")
    return matches[0]


def _warn_of_unprocessed_runs(events_files: list[Path], runs: list[Run]) -> None:
    used_files = {run.events_file for run in runs}
    selected = {(run.entities["sub"], run.entities["task"]) for run in runs}
    unused = [
        path.name
        for path, entities in zip(events_files, map(parse_entities, events_files))
        if path not in used_files and (entities.get("sub"), entities.get("task")) in selected
    ]
    if unused:
        logger.warning(
            "Omitted %d run(s) with events and no derivatives: %s.", len(unused), format_truncated_list(unused)
        )


def _sort_by_acquisition(runs: list[Run], root: Path) -> list[Run]:
    """`sort_runs` looks up times by the raw file names, whose run numbers may be padded unlike the derivatives'."""
    subject = f"sub-{runs[0].entities['sub']}"
    raw_files = _list_functional_files(root, "sub-*", subject)
    raw_stems = {frozenset(parse_entities(path).items()): _format_stem(path) for path in raw_files}
    by_path = {}
    for run in runs:
        stem = raw_stems.get(frozenset(parse_entities(Path(run.stem)).items()), run.stem)
        session = f"ses-{run.entities['ses']}" if "ses" in run.entities else ""
        by_path[root / subject / session / "func" / f"{stem}_events.tsv"] = run
    try:
        paths = sort_runs(list(by_path), "time")
    except ValueError:  # unlike given betas, these cannot be paired with the wrong events, so this is not an error
        logger.warning("%s has no valid acquisition times in *_scans.tsv, so its runs are ordered by name.", subject)
        paths = sort_runs(list(by_path), "name")
    return [by_path[path] for path in paths]
