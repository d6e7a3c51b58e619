"""A user's table of gaze positions: `subject`, `stimulus`, `x`, `y`, and optionally `duration`."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from dataset_scripts.captions import match_names
from dataset_scripts.messages import format_truncated_list, require_size
from dataset_scripts.store import PreparedDataset
from dataset_scripts.tables import read_table
from dataset_scripts.text_files import MAX_TEXT_BYTES, MISSING_VALUES

ALIASES = {
    "subject": ("participant", "participant_id"),
    "stimulus": ("stim_file", "image"),
    "x": ("gaze_x", "fix_x", "fixation_x", "current_fix_x"),
    "y": ("gaze_y", "fix_y", "fixation_y", "current_fix_y"),
}
# Matched against the words of a header: `Duration [ms]`, EyeLink's CURRENT_FIX_DURATION, Tobii's event duration.
DURATION_HEADER = re.compile(
    r"((current ?)?fix(ation)? ?|gaze ?(event ?)?)?(dur(ation)?|dwell( ?time)?)( ?(in )?([mµu]?s(ec)?|\w*seconds))?"
)
MISSING_POSITION_VALUES = ("", ".", *MISSING_VALUES)  # EyeLink writes a dot during a blink


def read_gaze_table(path: Path, data: PreparedDataset) -> pd.DataFrame:
    """Return the rows that have a stimulus and a position, with names as in `data`. `duration` is 1 by default."""
    advice = "Keep the test stimuli only, or give fixations with a duration in place of samples."
    require_size(path, path.stat().st_size, MAX_TEXT_BYTES, advice=advice)
    columns = ["subject", "stimulus", "x", "y"]
    table = read_table(path, columns, ALIASES)
    table.attrs = {}  # pandas would copy them in every operation
    duration_column = _find_duration_column(path, list(table.columns))
    table = table[columns].assign(duration=table[duration_column] if duration_column else "1")
    is_missing = {column: table[column].str.lower().isin(MISSING_POSITION_VALUES) for column in columns[1:]}
    table = table[~(is_missing["x"] | is_missing["y"] | (is_missing["stimulus"] & ~table.stimulus.isin(data.stimuli)))]
    numbers = {column: _parse_numbers(path, table[column]) for column in ("x", "y", "duration")}
    if (negative := numbers["duration"] < 0).any():
        raise ValueError(f"{path}: the duration is below 0 on line {format_truncated_list(table.index[negative])}.")
    subjects = _resolve_names(path, table["subject"], data.subjects, data.name)
    stimuli = _resolve_names(path, table["stimulus"], data.stimuli, data.name)
    return pd.DataFrame({"subject": subjects, "stimulus": stimuli, **numbers})


def _find_duration_column(path: Path, headers: Sequence[str]) -> str | None:
    """Return the header of the row weights. A possible duration is never ignored, as that changes the result."""
    if "duration" in headers:
        return "duration"
    words = {header: " ".join(re.findall(r"[^\W_]+", header)) for header in headers}
    matches = [header for header in headers if DURATION_HEADER.fullmatch(words[header])]
    candidates = matches or [header for header in headers if re.search(r"duration|dwell|\bdur\b", words[header])]
    if candidates and len(matches) != 1:
        raise ValueError(
            f"{path}: it is unclear whether {format_truncated_list(candidates)} holds the fixations' durations. "
            "Name that column `duration`, or remove these columns to weight all rows equally."
        )
    return matches[0] if matches else None


def _parse_numbers(path: Path, cells: pd.Series) -> pd.Series:
    # 1.459 is parsed as a decimal, unless the column also has three-digit integers.
    with_separator = cells[cells.str.contains("[,.]" if cells.str.fullmatch(r"[-+−]?\d{3}").any() else ",")]
    if len(with_separator) and with_separator.str.fullmatch(r"[-+−]?[1-9]\d{0,2}[,.]\d{3}").all():
        raise ValueError(
            f"{path}, line {with_separator.index[0]}: {with_separator.iloc[0]!r} may have decimals or thousands. "
            f"Save {cells.name} with no thousands separator, and with a decimal point in every value or in none."
        )
    numbers = pd.to_numeric(cells.str.replace(",", ".").str.replace("−", "-"), errors="coerce").astype(float)
    if len(invalid := cells[~np.isfinite(numbers)]):
        raise ValueError(
            f"{path}: {cells.name} must be a plain number, but is {invalid.iloc[0]!r} "
            f"on line {format_truncated_list(invalid.index)}."
        )
    return numbers


def _resolve_names(path: Path, cells: pd.Series, valid_names: Sequence[str], dataset_name: str) -> pd.Series:
    names = cells.map({cell: name for name, cell in match_names(cells.unique(), valid_names).items()})
    if len(unknown := cells[names.isna()]):
        raise ValueError(
            f"{path}, line {unknown.index[0]}: {dataset_name} has no {cells.name} "
            f"{format_truncated_list(map(repr, unknown.unique()))}; "
            f"it has {format_truncated_list(valid_names)}. "
            "Spell each name in one way, as the dataset does, or remove those rows."
        )
    return names
