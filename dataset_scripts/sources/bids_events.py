"""The events of one BIDS run: their timing, and which of them are trials."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from dataset_scripts.messages import format_truncated_list
from dataset_scripts.run_order import parse_entities
from dataset_scripts.tables import read_table
from dataset_scripts.text_files import normalize_header, normalize_text
from dataset_scripts.trial_tables import (
    ALIASES,
    RowFilter,
    get_labels,
    list_filter_columns,
    match_rows,
    parse_seconds,
    parse_splits,
)

BASELINE_NAMES = ("rest", "fixation", "baseline", "blank", "null", "iti", "isi")


@dataclass
class EventOptions:
    stimulus_column: str | None
    category_column: str | None
    task_column: str | None
    where: RowFilter
    test_where: RowFilter


def read_run_events(path: Path, run_stem: str, options: EventOptions) -> pd.DataFrame:
    """Return the events to model, by onset: `onset`, `duration`, `stimulus`, `category`, `task`, `split` and `caption`.

    An event that fails `where` is modeled, but has the stimulus "". Baseline rows are dropped.
    """
    entities = parse_entities(path)
    headers = options.stimulus_column, options.category_column, options.task_column
    named_columns = [normalize_header(header) for header in headers if header]
    filter_columns = list_filter_columns([options.where, options.test_where], entities)
    table = read_table(path, ["onset", "duration", *named_columns, *filter_columns])
    stimulus_column = _find_column(table, options.stimulus_column, "stimulus")
    category_column = _find_column(table, options.category_column, "category")
    if not stimulus_column and not category_column:
        raise ValueError(
            f"{path} has no stim_file column. Set stimulus_column or category_column to one of "
            f"{format_truncated_list(table.columns, 20)}."
        )
    events = pd.DataFrame(
        {
            "stimulus": get_labels(table, stimulus_column),
            "category": get_labels(table, category_column),
            "task": get_labels(table, _find_column(table, options.task_column, "task")),
            "split": get_labels(table, _find_column(table, None, "split")),
            "caption": get_labels(table, _find_column(table, None, "caption")).map(normalize_text),
        }
    )
    has_stimuli = (events.stimulus != "").any()
    names = events["stimulus" if has_stimuli else "category"]
    requested = {value for values in options.where.values() for value in values}
    is_modeled = (names != "") & ~_is_baseline(names, requested)
    for labels in (events.category, get_labels(table, "trial_type")):
        # With several stimuli, a type such as `fixation` names the subject's task, and not an empty screen.
        is_modeled &= ~(_is_baseline(labels, requested) & (names.groupby(labels).transform("nunique") == 1))
    table, events = table[is_modeled], events[is_modeled]

    events["onset"] = parse_seconds(path, table.onset)
    events["duration"] = parse_seconds(path, get_labels(table, "duration").replace("", "0").rename("duration"), 0)
    events = events.sort_values("onset", kind="stable")
    if not has_stimuli:
        events["stimulus"] = [f"{run_stem}_trial-{index + 1:03d}" for index in range(len(events))]
    events["stimulus"] = events.stimulus.where(match_rows(table, options.where, entities), "")
    if options.test_where:
        events["split"] = (
            match_rows(table, options.test_where, entities).map({True: "test", False: "train"}).astype(str)
        )
    trials = events[events.stimulus != ""]
    if (is_duplicate := trials.onset.duplicated(keep=False)).any():
        raise ValueError(
            f"{path}: lines {format_truncated_list(trials.index[is_duplicate])} have equal onsets, so their responses "
            "cannot be separated. Select one row per trial with `where`."
        )
    events["split"] = parse_splits(path, trials.split).reindex(events.index, fill_value="")
    return events


def _find_column(table: pd.DataFrame, header: str | None, default: str) -> str:
    candidates = [normalize_header(header)] if header else [default, *ALIASES.get(default, ())]
    return next((name for name in candidates if name in table), "")


def _is_baseline(labels: pd.Series, requested: Collection[str]) -> pd.Series:
    return labels.str.lower().isin(BASELINE_NAMES) & ~labels.isin(requested)
