"""Users' tables, as files or objects, with any common separator, a title above the header, or empty rows."""

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import batched, islice, tee
from pathlib import Path
from typing import Any

import pandas as pd

from dataset_scripts.messages import format_truncated_list, read_bytes, require_size, wrap_read_errors
from dataset_scripts.text_files import MAX_TEXT_BYTES, WORKBOOK_SUFFIXES, normalize_header, normalize_integer, read_text

SEPARATORS = ",\t;|"
MAX_HEADER_LINE = 50
MAX_ROW_COUNT, MAX_COLUMN_COUNT = 10_000_000, 2_000
BATCH_CELL_COUNT = 200_000  # cells are Python objects only within a batch, which bounds memory

Aliases = Mapping[str, Sequence[str]]
type TableObject = pd.DataFrame | Mapping[str, object] | Iterable[object]  # columns, records or stimulus names
type TableSource = str | Path | TableObject


class MissingColumnError(ValueError):
    """No line of a table names all required columns."""


def read_table(
    source: TableSource, required: Sequence[str], aliases: Aliases | None = None, name: str = "the table"
) -> pd.DataFrame:
    """Read a table as trimmed strings, with lower-case headers and line numbers as its index.

    `source` is a text, workbook or Parquet file, or an object, which error messages call `name`.
    The header is the first line that names the `required` columns. `aliases` gives other names for a column, in
    order of preference. Empty rows are dropped; `attrs["empty_rows"]` maps their line numbers to
    their cell counts, and `attrs["headers"]` gives each column's name in the file.
    """
    aliases = aliases or {}
    if not isinstance(source, str | Path):
        return parse_table(name, _format_csv(source, name), required, aliases)
    path = Path(source)
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        return _read_workbook(path, required, aliases)
    if path.suffix.lower() == ".parquet":
        with wrap_read_errors(path):
            frame = pd.read_parquet(io.BytesIO(read_bytes(path, MAX_TEXT_BYTES)))
        return read_table(frame, required, aliases, str(path))
    return parse_table(source, read_text(source), required, aliases)


def read_label_names(path: Path | None, labels: Sequence[int]) -> dict[int, str]:
    """Name an atlas's `labels` by the columns `index` and `name` of a BIDS lookup table, if there is one."""
    if path is None:
        return {label: f"label{label}" if len(labels) > 1 else "all" for label in labels}
    table = read_table(path, ["index", "name"])
    names = {normalize_integer(index): name for index, name in zip(table["index"], table["name"]) if name}
    if unnamed := [label for label in labels if str(label) not in names]:
        raise ValueError(f"{path} has no name for the mask's label {format_truncated_list(unnamed)}.")
    return {label: names[str(label)] for label in labels}


def _format_csv(source: TableObject, name: str) -> str:
    """Objects are parsed as text, so that they follow the same rules as files."""
    try:
        if isinstance(source, Mapping):
            frame = pd.DataFrame({header: _convert_to_builtin(column) for header, column in source.items()})
        elif isinstance(source, pd.DataFrame) or getattr(getattr(source, "dtype", None), "names", None):
            frame = pd.DataFrame(source)
        else:
            frame = pd.DataFrame(list(_convert_to_builtin(source))).rename(columns={0: "stimulus"})
    except (ValueError, TypeError) as error:
        raise ValueError(f"{name} is not a DataFrame, a dict of columns or a list of rows: {error}.") from None
    if frame.index.names == [None] and pd.api.types.is_string_dtype(frame.index):
        frame = frame.rename_axis("id")
    frame = frame.reset_index([level for level in frame.index.names if level and level not in frame])
    # Quoting keeps a carriage return inside its cell, and a missing value of a single column as a row.
    return frame.astype(object).map(_convert_to_builtin).to_csv(index=False, quoting=csv.QUOTE_ALL, lineterminator="\n")


def _convert_to_builtin(value: Any) -> Any:
    """Convert an array or tensor to a list, and decode the bytes that HDF5 files give for text."""
    if isinstance(value, bytes):
        return value.decode()
    return value.tolist() if hasattr(value, "tolist") else value


def _read_workbook(path: Path, required: Sequence[str], aliases: Aliases) -> pd.DataFrame:
    """Read the one sheet that has the `required` columns."""
    from python_calamine import CalamineError, CalamineWorkbook

    has_merged_cells = path.suffix.lower() != ".ods"  # calamine cannot read those of OpenDocument
    with wrap_read_errors(path, CalamineError):
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(read_bytes(path, MAX_TEXT_BYTES)))
        sheets = {
            name: workbook.get_sheet_by_name(name, load_merged_cells=has_merged_cells) for name in workbook.sheet_names
        }
    tables, errors = {}, []
    for name, sheet in sheets.items():
        rows = sheet.to_python(skip_empty_area=False)
        for (first_row, column), (last_row, _) in sheet.merged_cell_ranges if has_merged_cells else ():
            for row in rows[first_row + 1 : last_row + 1]:  # a merged cell's value holds for each of its rows
                row[column : column + 1] = rows[first_row][column : column + 1]
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(
            [normalize_integer(str(cell)) if isinstance(cell, float) else cell for cell in row] for row in rows
        )
        try:
            tables[name] = parse_table(path, text.getvalue(), required, aliases)
        except MissingColumnError as error:
            errors.append(error)
    if len(tables) > 1:
        raise ValueError(f"{path} has such a table in the sheets {format_truncated_list(tables)}. Keep one.")
    if not tables:
        raise errors[0]
    return next(iter(tables.values()))


def parse_table(path: Path | str, text: str, required: Sequence[str], aliases: Aliases) -> pd.DataFrame:
    """As `read_table`, from the file's `text`."""
    require_size(path, text.count("\n"), MAX_ROW_COUNT, "lines")
    first_lines = list(islice(_iterate_lines(text), MAX_HEADER_LINE))
    header_index, separator, file_header = _find_header(path, first_lines, required, aliases)
    require_size(path, len(file_header), MAX_COLUMN_COUNT, "columns")
    header = _apply_aliases(file_header, aliases)
    if duplicates := [name for name, count in Counter(header).items() if name and count > 1]:
        raise ValueError(
            f"{path} has more than one column named {format_truncated_list(sorted(duplicates))}. Keep one."
        )

    empty_rows: dict[int, int] = {}
    rows = _iterate_rows(path, text, header_index, separator, len(header), empty_rows)
    batches = [
        pd.DataFrame([cells for _, cells in batch], [line for line, _ in batch], header, dtype=str)
        for batch in batched(rows, BATCH_CELL_COUNT // len(header))
    ]
    table = pd.concat(batches) if batches else pd.DataFrame(columns=header, dtype=str)
    table = table[[name for name in header if name]]
    table.attrs = {"empty_rows": empty_rows, "headers": dict(zip(header, file_header))}
    return table


def _iterate_lines(text: str) -> Iterator[str]:
    return (match[0] for match in re.finditer(r".*\n|.+", text))


def _iterate_rows(
    path: Path | str, text: str, header_index: int, separator: str, column_count: int, empty_rows: dict[int, int]
) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and cells of each row below the header. Empty rows are added to `empty_rows` instead."""
    lines = islice(_iterate_lines(text), header_index, None)
    header_line = next(lines).removesuffix("\n")
    parsed_lines, raw_lines = tee(lines)
    reader = csv.reader(parsed_lines, delimiter=separator, skipinitialspace=True)
    line = first_line = header_index + 2
    try:
        for row in reader:
            row_lines = list(islice(raw_lines, first_line + reader.line_num - line))
            cells = [unicodedata.normalize("NFC", cell.strip()) for cell in row]
            if any(cells[column_count:]):
                raise csv.Error(f"it has {len(cells)} cells, but the header has {column_count}")
            if len(row_lines) > 1 and _has_open_quote(row, "".join(row_lines)):
                raise csv.Error("a quotation mark opens there and is not closed")
            if not any(cells):
                empty_rows[line] = len(cells)
            elif row_lines[0].removesuffix("\n") != header_line:  # concatenated files repeat their header
                yield line, (cells + [""] * column_count)[:column_count]
            line += len(row_lines)
    except csv.Error as error:
        raise ValueError(
            f"{path}, line {line}: {error}. Put text that contains {separator!r} between quotation marks."
        ) from error


def _has_open_quote(row: list[str], text: str) -> bool:
    """Return whether a multiline cell of `row` is not properly quoted in `text`, the row's source."""
    return any("\n" in cell and '"' + cell.replace('"', '""') + '"' not in text for cell in row)


def _apply_aliases(header: list[str], aliases: Aliases) -> list[str]:
    for name, alternatives in aliases.items():
        alias = next((alias for alias in (name, *alternatives) if alias in header), name)
        header = [name if cell == alias else cell for cell in header]
    return header


def _parse_header(line: str, separator: str) -> list[str]:
    cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True))
    return [normalize_header(cell) for cell in cells]


def _find_header(
    path: Path | str, lines: list[str], required: Sequence[str], aliases: Aliases
) -> tuple[int, str, list[str]]:
    """Return the header's line index, the separator that gives it the most columns, and its normalized cells."""
    expected = {normalize_header(name) for name in required}
    for index, line in enumerate(lines):
        headers = {separator: _parse_header(line, separator) for separator in SEPARATORS}
        for separator in sorted(headers, key=lambda separator: -len(headers[separator])):
            if expected <= set(_apply_aliases(headers[separator], aliases)):
                return index, separator, headers[separator]
    first_line = next((line.strip() for line in lines if line.strip()), "")
    names = " and ".join(" or ".join(map(repr, [name, *aliases.get(name, ())[:3]])) for name in required)
    raise MissingColumnError(f"{path} needs a header line that names {names}; it starts with {first_line[:120]!r}.")
