"""The order of a subject's BIDS events files, which determines the trial of each beta."""

import json
import os
import re
from collections import ChainMap, defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Literal

from natsort import natsorted

from dataset_scripts.messages import wrap_read_errors
from dataset_scripts.tables import read_table
from dataset_scripts.text_files import read_text

RunOrder = Literal["time", "name"]
Time = tuple[int, ...]  # the integers of a date, a time of day or a series number; empty if unknown


def parse_entities(path: Path) -> dict[str, str]:
    """Return the key-value pairs of a BIDS file name. Run numbers lose their zero padding, which varies."""
    entities = dict(re.findall(r"([a-z]+)-([^_.]+)", path.name))
    if entities.get("run", "").isdecimal():
        entities["run"] = str(int(entities["run"]))
    return entities


def get_session_label(path: Path) -> str:
    return parse_entities(path).get("ses", "")


def label_runs(paths: Sequence[Path]) -> dict[Path, str]:
    """Label each file uniquely within its session, by its other BIDS entities, such as `task-faces_run-1`."""
    labels = {}
    for path in paths:
        parts = path.name.removesuffix("events.tsv").split("_")
        labels[path] = "_".join(part for part in parts if part and not part.startswith(("sub-", "ses-")))
    if len({(get_session_label(path), label) for path, label in labels.items()}) == len(labels):
        return labels
    root = os.path.commonpath(paths)
    return {path: path.relative_to(root).as_posix() for path in paths}


def sort_runs(paths: Sequence[Path], run_order: RunOrder | None = None) -> list[Path]:
    """Sort by name or by acquisition time. Betas may follow either, so without `run_order` the two must agree."""
    if run_order not in (None, "time", "name"):
        raise ValueError(f"run_order is {run_order!r}; expected 'time' or 'name'.")
    by_name = natsorted(paths, key=Path.as_posix)
    if run_order == "name" or len(paths) < 2:
        return by_name
    by_time = _sort_by_time(by_name)
    if run_order is None and by_time != by_name:
        earlier, later = next(pair for pair in zip(by_time, by_name) if pair[0] != pair[1])
        raise ValueError(
            f"{earlier} was acquired before {later.name}, but its name sorts after it, so the order of the betas is "
            "ambiguous. Set run_order to 'time' if the betas follow the acquisition, or to 'name' if they follow "
            "the file names."
        )
    return by_time


def _sort_by_time(paths: list[Path]) -> list[Path]:
    """Sort the runs within each session, and then the sessions. `paths` is sorted by name."""
    read_times = cache(_read_times)
    timestamps = {path: _read_timestamps(path, read_times) for path in paths}
    sessions = defaultdict(list)
    for path in paths:
        sessions[get_session_label(path)].append(path)
    runs_by_first_run = {}
    for runs in sessions.values():
        patterns = [re.sub(r"(task-[^_]*)|\d+", r"\1", path.as_posix()) for path in runs]
        runs = _sort_paths(runs, timestamps, ["scan", "time_of_day", "series"], patterns)
        runs_by_first_run[runs[0]] = runs
    patterns = [re.sub(r"\d+", "", label) for label in sessions]
    first_runs = _sort_paths(list(runs_by_first_run), timestamps, ["scan", "session"], patterns)
    return [path for first_run in first_runs for path in runs_by_first_run[first_run]]


def _read_timestamps(path: Path, read_times: Callable[[Path], dict[str, str]]) -> dict[str, Time]:
    """Read a run's acquisition time according to each clock that BIDS records."""
    times = ChainMap(*map(read_times, path.absolute().parents[:3]))  # func, ses-*, sub-*
    sidecar = _read_sidecar(path)
    return {
        "scan": _parse_time(times.get(_get_prefix(path.name))) or _parse_time(sidecar.get("AcquisitionDateTime")),
        "session": _parse_time(times.get(f"ses-{get_session_label(path)}")),
        "time_of_day": _parse_time(sidecar.get("AcquisitionTime")),
        "series": _parse_time(sidecar.get("SeriesNumber")),
    }


def _sort_paths(
    paths: list[Path], timestamps: Mapping[Path, dict[str, Time]], clocks: Sequence[str], patterns: Sequence[str]
) -> list[Path]:
    """Sort by the first of `clocks` that has a distinct time for every path.

    Without such a clock, the name order is kept if all `patterns` (the names without digits) are equal.
    """
    for clock in clocks:
        times = [timestamps[path][clock] for path in paths]
        if all(times) and len(set(times)) == len(times):
            return [path for _, path in sorted(zip(times, paths))]
    for (first, first_pattern), (second, second_pattern) in pairwise(zip(paths, patterns)):
        if first_pattern != second_pattern:
            raise ValueError(
                f"The acquisition order of {first}, {second.name} is unknown. Set run_order to 'name' if the betas "
                "follow the file names. Otherwise add the BIDS *_scans.tsv files with acq_time, or the *_bold.json "
                "sidecars, or write a trials.csv."
            )
    return paths


def _get_prefix(name: str) -> str:
    """Return the part of a BIDS file name that a run's events and images share."""
    return re.sub(r"_(?:echo|part|rec)-[^_]+", "", name).rpartition("_")[0]


def _parse_time(value: object) -> Time:
    return tuple(map(int, re.findall(r"\d+", str(value))))


def _read_times(directory: Path) -> dict[str, str]:
    """Read `acq_time` by run prefix and by session id, from the directory's scans.tsv and sessions.tsv."""
    times: dict[str, str] = {}
    for path in directory.glob("sub-*_scans.tsv"):
        table = read_table(path, ["filename"])
        rows = zip(table["filename"], table.get("acq_time", ()))
        times |= {_get_prefix(Path(name).name): time for name, time in rows if "_bold." in name}
    for path in directory.glob("sub-*_sessions.tsv"):
        table = read_table(path, ["session_id"])
        times |= zip(table["session_id"], table.get("acq_time", ()))
    return times


def _read_sidecar(events_path: Path) -> dict[str, object]:
    for path in sorted(events_path.parent.glob("*_bold.json")):
        if _get_prefix(path.name) == _get_prefix(events_path.name):
            text = read_text(path)
            with wrap_read_errors(path, TypeError):
                return dict(json.loads(text))
    return {}
