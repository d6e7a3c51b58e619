"""Trial tables: which stimulus, session, run, split, category and task each row of a betas file belongs to."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from dataset_scripts.caption_reader import split_caption_cell
from dataset_scripts.captions import IMAGE_SUFFIX
from dataset_scripts.messages import format_truncated_list
from dataset_scripts.run_order import RunOrder, label_runs, parse_entities, sort_runs
from dataset_scripts.tables import MissingColumnError, TableSource, read_table
from dataset_scripts.text_files import MISSING_VALUES, normalize_header, normalize_integer, normalize_text

REST_NAMES = ("n/a", "#n/a")
SPLIT_NAMES = {
    "train": "train", "training": "train",
    "validation": "validation", "val": "validation", "valid": "validation", "dev": "validation",
    "test": "test", "testing": "test",
}  # fmt: skip
ALIASES = {
    "stimulus": ("stim_file", "stimuli"),
    "session": ("sessions", "session_id", "ses"),
    "run": ("runs", "run_id", "run_number"),
    "split": ("splits",),
    "caption": ("captions",),
    "category": (),
    "task": (),
}
DEFAULTS = {"stimulus": "", "session": "1", "split": "", "caption": "", "run": "", "category": "", "task": ""}

RowFilter = Mapping[str, Sequence[str]]  # a column's name, and its accepted values

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrialOptions:
    """How to read a trial table or events files. See the parameters of `sources.table.read`."""

    stimulus_column: str = "stimulus"
    run_column: str = "run"
    category_column: str = "category"
    task_column: str = "task"
    where: RowFilter | None = None
    test_where: RowFilter | None = None
    # The names in MISSING_VALUES that have a caption or an image, or None if there are neither captions nor images.
    known_stimuli: Collection[str] | None = None


@dataclass(frozen=True)
class EventFiles:
    paths: Sequence[Path]
    run_order: RunOrder | None = None


class TrialCountError(ValueError):
    """A table lists another number of trials than the betas have."""

    row_counts: tuple[int, ...] = ()  # of all rows, and of those with a stimulus

    @classmethod
    def from_table(cls, message: str, table: pd.DataFrame) -> "TrialCountError":
        error = cls(message)
        error.row_counts = len(table), int(_find_trials(table).sum())
        return error


def read_trials(
    source: TableSource,
    trial_count: int,
    required: Sequence[str] = ("stimulus",),
    options: TrialOptions | None = None,
    subject: str = "",
) -> pd.DataFrame:
    """Read `trial_count` trials, with the text columns of DEFAULTS. A rest has the stimulus "".

    In a table with runs and no sessions, each run is a session. In one with categories and no stimuli, each trial is
    its own stimulus, whose name starts with `subject`.
    """
    name = str(source) if isinstance(source, str | Path) else f"{subject} trials".strip()
    if isinstance(source, pd.Series) and normalize_header(str(source.name)) in ALIASES:
        source = source.to_frame()
    table = _read_columns(source, name, required, options or TrialOptions(), {}, subject)
    if "run" in table and (table.run != "").any() and ("session" not in table or (table.session == "").all()):
        table["session"] = table.run
    description = f"{name}, after `where`," if options and options.where else name
    return _complete_columns(name, _align_rows(description, table, trial_count))


def read_events(
    files: EventFiles, trial_count: int, options: TrialOptions | None = None, subject: str = ""
) -> pd.DataFrame:
    """As `read_trials`, from BIDS events files, whose rows follow their onsets."""
    options = options or TrialOptions()
    runs, labels, column_errors = {}, label_runs(files.paths), []
    for path in files.paths:
        entities = parse_entities(path)
        prefix = "_".join(filter(None, [subject, entities.get("ses"), labels[path]]))
        try:
            table = _read_columns(path, str(path), ["onset", "stimulus"], options, entities, prefix)
        except MissingColumnError as error:  # such as a localizer's; the trial count shows whether it has betas
            column_errors.append(error)
            continue
        table = table[(table.stimulus != "") | (table.onset.str.lower() != "n/a")]
        onsets = parse_seconds(path, table.onset)
        if "session" not in table and "ses" in entities:
            table = table.assign(session=entities["ses"])
        has_several_runs = "run" in table and table.run[table.run != ""].nunique() > 1
        table = table.assign(run=labels[path] + "/" + table.run if has_several_runs else labels[path])
        runs[path] = _complete_columns(path, table.loc[onsets.sort_values(kind="stable").index])
    if not runs:
        raise column_errors[0]
    order = sort_runs([path for path in runs if len(runs[path])], files.run_order)
    events = pd.concat([runs[path] for path in order or runs], ignore_index=True)
    stimulus_events = events[events.stimulus != ""].reset_index(drop=True)
    omission = f" {len(column_errors)} other file(s) are omitted: {column_errors[0]}" if column_errors else ""
    if trial_count not in (len(events), len(stimulus_events)):
        raise TrialCountError.from_table(
            f"The {len(runs)} events file(s) from {next(iter(runs))} on list {len(events):,} events"
            f"{' that meet `where`' if options.where else ''}, {len(stimulus_events):,} of them with a stimulus, but "
            f"the betas have {trial_count:,} trials. Select the modeled events with `where`.{omission}",
            events,
        )
    if omission and not options.where:
        logger.warning("%d events file(s) list all %d trials.%s", len(runs), trial_count, omission)
    return events if len(events) == trial_count else stimulus_events


def match_rows(table: pd.DataFrame, where: RowFilter, entities: Mapping[str, str]) -> pd.Series:
    """Return which rows meet all of `where`. The BIDS `entities` of the file's name substitute for absent columns."""
    is_match = pd.Series(True, table.index)
    for header, values in where.items():
        name = normalize_header(header)
        items = values if isinstance(values, Collection) and not isinstance(values, str) else [values]
        accepted = [normalize_integer(str(item)) for item in items]
        if name in table:
            is_match &= table[name].map(normalize_integer).isin(accepted)
        else:
            is_match &= entities[name].lstrip("0") in [value.lstrip("0") for value in accepted]
    return is_match


def list_filter_columns(filters: Sequence[RowFilter | None], entities: Mapping[str, str]) -> list[str]:
    """List the columns that a table needs for `match_rows`."""
    names = [normalize_header(header) for where in filters for header in where or ()]
    return [name for name in names if name not in entities]


def get_labels(table: pd.DataFrame, column: str) -> pd.Series:
    """Return a column with "" for missing values, or only "" if it is absent."""
    if column not in table:
        return pd.Series("", table.index, dtype=str)
    labels = table[column].map(normalize_integer).astype(str)
    return labels.mask(labels.str.lower().isin(MISSING_VALUES), "")


def parse_seconds(path: Path, cells: pd.Series, minimum: float = -np.inf) -> pd.Series:
    seconds = pd.to_numeric(cells.str.replace(",", "."), errors="coerce").astype(float)
    if (is_invalid := ~np.isfinite(seconds) | (seconds < minimum)).any():
        line = cells.index[is_invalid][0]
        raise ValueError(f"{path}, line {line}: the {cells.name} is {cells[line]!r}; expected a number of seconds.")
    return seconds


def parse_splits(path: Path | str, cells: pd.Series) -> pd.Series:
    """Return the standard name of each trial's split. Either all `cells` or none may be empty."""
    splits = cells.str.lower().map(SPLIT_NAMES)
    if (cells != "").any() and splits.isna().any():
        line = cells.index[splits.isna()][0]
        raise ValueError(f"{path}, line {line}: the split is {cells[line]!r}; expected train, validation or test.")
    return splits.fillna("").astype(str)


def _read_columns(
    source: TableSource,
    path: str,
    required: Sequence[str],
    options: TrialOptions,
    entities: Mapping[str, str],
    stimulus_prefix: str,
) -> pd.DataFrame:
    """Read the rows that meet `options.where`, with standard column names. `path` names `source` in errors."""
    needs_stimuli = "stimulus" in required
    headers = {name: getattr(options, f"{name}_column") for name in ("stimulus", "run", "category", "task")}
    overrides = {name: normalize_header(header) for name, header in headers.items() if normalize_header(header) != name}
    filter_columns = list_filter_columns([options.where, options.test_where], entities)
    required = [*(overrides.get(name, name) for name in required), *overrides.values()]
    aliases = {
        name: () if name in overrides else tuple(alias for alias in names if alias not in overrides.values())
        for name, names in ALIASES.items()
    }
    standard_names = {alias: name for name, names in aliases.items() for alias in names}
    required = list(dict.fromkeys([*required, *(standard_names.get(name, name) for name in filter_columns)]))
    # Runs substitute for sessions, and categories for stimuli.
    substitutes = {name: other for name, other in [("session", "run"), ("stimulus", "category")] if name in required}
    for name, substitute in substitutes.items():
        if substitute in overrides or substitute in required:
            required.remove(name)
        else:
            aliases[name] += (substitute,)
    table = read_table(source, required, aliases, path)
    for name, substitute in substitutes.items():
        if table.attrs["headers"].get(name) == substitute:
            table = table.rename(columns={name: substitute})
    for header in set(filter_columns) - set(table):  # an alias, which `read_table` has renamed
        table[header] = table[standard_names[header]]
    if options.where:
        table = table[match_rows(table, options.where, entities)]
    if options.test_where:
        table["split"] = np.where(match_rows(table, options.test_where, entities), "test", "train")
    table = table.assign(**{name: table[header] for name, header in overrides.items()})
    for name in set(ALIASES) & set(table) - {"stimulus"}:
        table[name] = get_labels(table, name)
    if "stimulus" in table:
        table["stimulus"] = table.stimulus.map(normalize_integer).astype(str)
        _clear_missing_stimuli(path, table, options.known_stimuli if needs_stimuli else ())
    elif needs_stimuli and "category" not in overrides:
        _reject_image_columns(path, table)
    if needs_stimuli and "category" in table and ("stimulus" not in table or (table.stimulus == "").all()):
        names = pd.Series(
            [f"{stimulus_prefix}_trial-{index + 1:04d}".lstrip("_") for index in range(len(table))],
            table.index,
            dtype=str,
        )
        table["stimulus"] = names.where(table.category != "", "")
    return table


def _reject_image_columns(path: str, table: pd.DataFrame) -> None:
    """If each trial were its own stimulus, an image in both the training and the test split would go unnoticed."""
    for name in table:
        if any(map(IMAGE_SUFFIX.search, table[name])):
            raise ValueError(f"{path} has no column 'stimulus', but {name!r} names images. Set stimulus_column to it.")


def _find_trials(table: pd.DataFrame) -> pd.Series:
    return table.stimulus != "" if "stimulus" in table else pd.Series(True, table.index)


def _clear_missing_stimuli(path: Path | str, table: pd.DataFrame, known_stimuli: Collection[str] | None) -> None:
    """Clear the stimulus of each rest. NA and nan mark a rest, unless they have a caption or an image."""
    captioned = set(table.stimulus[table.caption != ""]) if "caption" in table else set()
    is_missing = table.stimulus.str.lower().isin(MISSING_VALUES) & ~table.stimulus.isin(
        [*captioned, *(known_stimuli or ())]
    )
    is_rest = table.stimulus.str.lower().isin(REST_NAMES)
    if known_stimuli is None and not captioned:
        has_split = table.split != "" if "split" in table and (table.split != "").any() else True
        if len(ambiguous := table.stimulus[is_missing & ~is_rest & has_split]):
            raise ValueError(
                f"{path}, line {format_truncated_list(ambiguous.index)}: the stimulus {ambiguous.iloc[0]!r} may be "
                "a rest or a name. Write n/a for a rest; for a name, pass the captions or images that include it."
            )
    table["stimulus"] = table.stimulus.mask(is_missing | is_rest, "")


def _align_rows(path: Path | str, table: pd.DataFrame, trial_count: int) -> pd.DataFrame:
    """Return `trial_count` rows, by restoring a class of empty rows as rests, or dropping all without a stimulus."""
    cell_counts: dict[int, int] = table.attrs.pop("empty_rows")
    last_line = max(table.index, default=0)
    separator_lines = [line for line, cell_count in cell_counts.items() if cell_count > 1]
    # Blank lines that end a table of several columns are never trials: they would hide a missing row.
    candidates = [line for line in cell_counts if cell_counts[line] > 1 or line < last_line or table.shape[1] == 1]
    for rest_lines in ([], separator_lines, candidates):
        if len(table) + len(rest_lines) == trial_count:
            return table.reindex(sorted([*table.index, *rest_lines]), fill_value="")
    if _find_trials(table).sum() == trial_count:
        return table[_find_trials(table)]
    hint = (
        f" It also has {len(candidates):,} empty row(s) (line {format_truncated_list(candidates)}), and which of them "
        "are rest trials is unclear: write n/a as the stimulus of each rest, and delete the others."
    )
    raise TrialCountError.from_table(
        f"{path} has {len(table):,} rows, but the betas have {trial_count:,} trials. It needs one row per trial, in "
        f"the betas' order.{hint if len(table) < trial_count <= len(table) + len(candidates) else ''}",
        table,
    )


def _complete_columns(path: Path | str, table: pd.DataFrame) -> pd.DataFrame:
    """Validate the optional columns, and fill absent ones with their defaults."""
    has_stimulus = _find_trials(table)
    for name in ("session", "run", "split"):
        if name in table and (table[name] == "").all():
            table = table.drop(columns=name)
        elif name in table and (is_blank := has_stimulus & (table[name] == "")).any():
            raise ValueError(
                f"{path}: the {name} is empty on line {format_truncated_list(table.index[is_blank])}. "
                "Fill in every trial."
            )
    if "split" in table:
        table = table.assign(split=parse_splits(path, table.split[has_stimulus]).reindex(table.index, fill_value=""))
    table = table.assign(**{name: value for name, value in DEFAULTS.items() if name not in table})
    table = table.assign(caption=[normalize_text(caption) for caption in table.caption])
    for line, caption in table.caption.items():
        split_caption_cell(caption, f"{path}, line {line}")  # raises an error for a malformed list
    return table[list(DEFAULTS)].reset_index(drop=True)
