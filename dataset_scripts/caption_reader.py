"""The only reader of caption files: a dataset's captions, training targets, references and predictions."""

import ast
import json
import math
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from dataset_scripts.directories import list_files
from dataset_scripts.messages import format_truncated_list
from dataset_scripts.text_files import MISSING_VALUES, WORKBOOK_SUFFIXES, normalize_header, normalize_integer, read_text

# A path, what `json.load` would return for a file, a dict of columns, or a pandas DataFrame or Series.
CaptionSource = str | Path | Mapping[Any, Any] | Iterable[Any]

MAX_CAPTION_FILE_BYTES = 500_000_000

# Field names, each tuple in order of preference.
NAME_FIELDS = ("file_name", "filename", "image", "stim_file", "image_name", "image_path", "image_file", "img")
IMAGE_ID_FIELDS = ("image_id", "cocoid", "coco_id", "imgid", "img_id", "imageid")
KEY_FIELDS = (
    "stimulus", *NAME_FIELDS, *IMAGE_ID_FIELDS, "stimulus_id", "video_id", "videoid", "video",
    "clip_id", "id", "image_url",
)  # fmt: skip
TEXT_FIELDS = (
    "caption", "description", "text", "raw", "sentence", "comment", "caption_str",
    "text_description", "encap", "phrase", "regions",
)  # fmt: skip
PREDICTION_FIELDS = ("prediction", "pred", "predicted", "generated", "decoded", "hypothesis", "candidate", "output")
REFERENCE_FIELDS = ("reference", "ref", "ground_truth", "gt")
TEXT_FIELD_SUFFIXES = ("", "s", "_caption", "_captions", "_text")
COLLECTION_FIELDS = ("annotations", "sentences", "data", "images")  # COCO, MSR-VTT, TextCaps, Karpathy's splits

QUOTED_STRING = r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'"""
STRING_LIST = re.compile(rf"(?:\[|c?\()\s*+(?:(?:{QUOTED_STRING})[,\s]*+)*+[\])]")  # as Python, NumPy and R print it
# A line of a file without a header: Flickr's NAME#NUMBER, or an image's or video's file name, and then its caption.
CAPTION_LINE = re.compile(r"(?i)(?:(\S+)#\d+|([^\s,;|]+\.(?:jpe?g|png|mp4|avi)))[ \t]++(?![,;|])([^\t\n]*+)\t*$", re.M)


class Entry(NamedTuple):
    subject: str  # empty if the file names none
    stimulus: str
    caption: str


@dataclass
class CaptionFile:
    name: str
    entries: list[Entry] = field(default_factory=list)
    image_ids: dict[str, str] = field(default_factory=dict)  # stimulus -> image id; equal if it has no file name
    uncaptioned: list[str] = field(default_factory=list)  # stimuli of records that have only missing values


def read_caption_file(source: CaptionSource, role: str = "captions", *, is_predictions: bool = False) -> CaptionFile:
    """Read any layout of docs/input-files.md. `role` names a `source` that is not a path, for messages.

    Missing values are skipped, except that with `is_predictions` an empty caption is an entry.
    """
    parser = _Parser(CaptionFile(str(source) if isinstance(source, str | Path) else f"the {role}"), is_predictions)
    try:
        if isinstance(source, str | Path):
            parser.add_path(Path(source))
        elif hasattr(source, "columns"):  # a DataFrame
            parser.add_table(source)
        else:
            parser.add_document(source)
    except (_ContentError, RecursionError) as error:
        raise ValueError(f"{parser.file.name}: {error}") from None
    if not parser.file.entries:
        raise ValueError(f"There are no captions in {parser.file.name}.")
    return parser.file


def split_caption_cell(cell: str, location: str = "A table") -> list[str]:
    """Return the captions in a table's cell, which may hold a serialized list. `location` is for error messages."""
    if not re.match(r"""\[\s*[\]"']|c?\(\s*["']""", cell):
        return [cell]
    with suppress(ValueError, TypeError):
        return [str.strip(item) for item in json.loads(cell) if item is not None]
    with suppress(SyntaxError):
        if STRING_LIST.fullmatch(cell):
            return [ast.literal_eval(item.replace("\n", " ")) for item in re.findall(QUOTED_STRING, cell)]
    if cell.startswith("["):
        raise ValueError(f"{location}: {cell[:80]!r} is not a complete list of quoted captions. Write one per row.")
    return [cell]


class _ContentError(Exception):
    """An error in a file's content. Its message lacks the file's name."""


class _Layout(NamedTuple):
    """The names, as a record spells them, of the fields that are read."""

    keys: dict[str, Hashable]  # by the name in KEY_FIELDS
    texts: list[Hashable]
    subject: Hashable


class _Parser:
    def __init__(self, file: CaptionFile, is_predictions: bool) -> None:
        self.file, self.is_predictions = file, is_predictions
        self.file_names: dict[str, str] = {}  # by image id

    def add_path(self, path: Path) -> None:
        if path.is_dir():  # NAME.txt beside each image, with a caption per line
            for file in list_files(path):
                if file.suffix.lower() == ".txt":
                    self._add_captions(
                        "", file.relative_to(path).with_suffix("").as_posix(), read_text(file).splitlines()
                    )
        elif path.suffix.lower() in (*WORKBOOK_SUFFIXES, ".parquet"):
            self.add_table(path)
        else:
            self._add_text(path, read_text(path, MAX_CAPTION_FILE_BYTES))

    def _add_text(self, path: Path, text: str) -> None:
        prefix = text[:10_000].lstrip()
        if prefix.startswith(("#", "//", "/*", "```", "~~~")) and re.search(r'(?m)(^|\*/)[ \t]*[\[{]\s*["{]', prefix):
            raise _ContentError(
                f"it starts with {prefix.splitlines()[0]!r:.60}, but JSON allows no comments or Markdown fences. "
                "Remove them."
            )
        if not prefix or prefix.startswith(("{", "[")) or path.suffix.lower() in (".json", ".jsonl"):
            for document in _iterate_json_values(path, text):
                self.add_document(document)
        elif CAPTION_LINE.match(prefix):
            for line in filter(str.strip, text.split("\n")):
                if not (match := CAPTION_LINE.match(line.lstrip())):
                    raise _ContentError(
                        f"expected NAME#NUMBER or a file name, and then a caption, but found {line!r:.120}."
                    )
                self._add_captions("", match[1] or match[2], match[3])
        else:
            self.add_table(path, text)

    def add_document(self, document: object) -> None:
        if not isinstance(document, Mapping) and (iterate_items := getattr(document, "items", None)):  # a Series
            for stimulus, captions in iterate_items():
                self._add_captions("", _parse_id(stimulus), captions)
            return
        if not isinstance(document, Mapping):
            for record in document if isinstance(document, Iterable) and not isinstance(document, str) else [document]:
                self._add_record(record)
            return
        layout = _find_layout(tuple(document), self.is_predictions)
        keys = [document[name] for name in layout.keys.values()]
        if layout.texts and keys and all(isinstance(key, Iterable) and not isinstance(key, str) for key in keys):
            self.add_table(document)  # columns, as pandas and datasets export them
        elif (layout.keys and layout.texts) or "stimulus" in layout.keys or "image_id" in layout.keys:
            self._add_record(document)
        elif collection := next((name for name in COLLECTION_FIELDS if _is_record_list(document.get(name))), None):
            for image in document["images"] if _is_record_list(document.get("images")) else ():
                if isinstance(image, Mapping) and "file_name" in image and "id" in image:
                    self._link_image_id(_parse_id(image["file_name"]), _parse_id(image["id"]))
            self.add_document(document[collection])
        else:
            for stimulus, captions in document.items():
                self._add_captions("", _parse_id(stimulus), captions)

    def add_table(self, source: CaptionSource, text: str | None = None) -> None:
        from dataset_scripts.tables import parse_table, read_table  # imports pandas

        headers = _list_headers(TEXT_FIELDS + (PREDICTION_FIELDS if self.is_predictions else REFERENCE_FIELDS))
        numbered_headers = [header + suffix for header in headers for suffix in ("_1", "1", "_0", "0", ".1")]
        aliases = {"stimulus": KEY_FIELDS[1:], "caption": [*headers[1:], *numbered_headers]}
        path, required = self.file.name, ["stimulus", "caption"]
        table = (
            read_table(source, required, aliases, path) if text is None else parse_table(path, text, required, aliases)
        )
        columns = tuple(table.attrs["headers"][name] for name in table)
        layout = _find_layout(columns, self.is_predictions)
        for line, *cells in zip(table.index, *(table[name].tolist() for name in table)):
            row = dict(zip(columns, cells))
            row |= {name: split_caption_cell(row[name], f"{path}, line {line}") for name in layout.texts}
            if any(row[name] for name in layout.keys.values()):
                self._add_record(row | {name: normalize_integer(row[name]) for name in layout.keys.values()})
            elif any(row[name] != [""] for name in layout.texts):
                raise _ContentError(f"the caption on line {line} has no stimulus. Fill it in.")

    def _add_record(self, value: object) -> None:
        record = value if isinstance(value, Mapping) else {}
        layout = _find_layout(tuple(record), self.is_predictions)
        keys = {name: record[spelling] for name, spelling in layout.keys.items() if record[spelling] not in (None, "")}
        if not (keys and layout.texts):
            raise _ContentError(f'expected {{"stimulus": ..., "caption": ...}}, but found {value!r:.120}.')
        key_field = next(iter(keys))
        stimulus = _parse_id(keys[key_field])
        if key_field != "stimulus" and (id_field := next((name for name in IMAGE_ID_FIELDS if name in keys), None)):
            if key_field == id_field:
                stimulus = self.file_names.get(stimulus, stimulus)
            self.file.image_ids.setdefault(stimulus, _parse_id(keys[id_field]))
        subject = "" if record.get(layout.subject) in (None, "") else _parse_id(record[layout.subject])
        self._add_captions(subject, stimulus, [record[name] for name in layout.texts])

    def _link_image_id(self, stimulus: str, image_id: str) -> None:
        if self.file.image_ids.setdefault(stimulus, image_id) != image_id:
            raise _ContentError(f"the file name {stimulus!r} has two image ids. Keep one.")
        if self.file_names.setdefault(image_id, stimulus) != stimulus:
            raise _ContentError(f"the image id {image_id!r} has two file names. Keep one.")

    def _add_captions(self, subject: str, stimulus: str, value: object) -> None:
        captions = [text for text in self._iterate_texts(stimulus, value) if not _is_missing(text)]
        if not captions and not self.is_predictions:
            self.file.uncaptioned.append(stimulus)
        self.file.entries += [Entry(subject, stimulus, text) for text in captions or [""] * self.is_predictions]

    def _iterate_texts(self, stimulus: str, value: object) -> Iterator[str]:
        """Yield the strings of a caption, a list, a record, or a mapping from a label to a list of captions."""
        if isinstance(value, str):
            yield value
        elif convert_to_list := getattr(value, "tolist", None):  # an array
            yield from self._iterate_texts(stimulus, convert_to_list())
        elif isinstance(value, list | tuple):
            for item in value:
                yield from self._iterate_texts(stimulus, item)
        elif isinstance(value, Mapping) and (names := _find_layout(tuple(value), self.is_predictions).texts):
            yield from self._iterate_texts(stimulus, [value[name] for name in names])
        elif isinstance(value, Mapping) and all(isinstance(item, list) for item in value.values()):
            yield from self._iterate_texts(stimulus, list(value.values()))
        elif self.is_predictions or not (value is None or (isinstance(value, float) and math.isnan(value))):
            raise _ContentError(f"the caption of {stimulus!r} should be text, but is {value!r:.80}.")


@lru_cache  # a file's records usually have the same fields
def _find_layout(names: tuple[Hashable, ...], is_predictions: bool) -> _Layout:
    fields = {normalize_header(str(name)): name for name in names}
    keys = {name: fields[name] for name in KEY_FIELDS if name in fields}
    generic = _select_fields(fields, TEXT_FIELDS)
    specific = _select_fields(fields, PREDICTION_FIELDS if is_predictions else REFERENCE_FIELDS)
    if keys and generic and specific and not is_predictions:
        raise _ContentError(f"both {generic[0]!r} and {specific[0]!r} may hold the captions. Keep one.")
    # In a record with a `prediction` field, `caption` is the reference.
    return _Layout(keys, specific or generic, fields.get("subject"))


def _list_headers(names: Sequence[str]) -> list[str]:
    return [name + suffix for name in names for suffix in TEXT_FIELD_SUFFIXES]


def _select_fields(fields: Mapping[str, Hashable], names: Sequence[str]) -> list[Hashable]:
    """Return the fields of the first of `names` that occurs, including numbered ones such as `caption_2`."""
    stems = {name: name.rstrip("0123456789").rstrip("._") for name in fields}
    header = next((header for header in _list_headers(names) if header in stems.values()), None)
    return [fields[name] for name, stem in stems.items() if stem == header]


def _is_record_list(value: object) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], Mapping)


def _is_missing(caption: str) -> bool:
    return caption.strip().lower() in ("", "<na>", *MISSING_VALUES)


def _iterate_json_values(path: Path, text: str) -> Iterator[object]:
    """Yield the value of a JSON file, or each value of a JSON Lines file."""
    decoder, non_space, end = json.JSONDecoder(object_pairs_hook=_build_object), re.compile(r"\S"), 0
    while match := non_space.search(text, end):
        try:
            value, end = decoder.raw_decode(text, match.start())
        except ValueError as error:
            raise ValueError(f"{path} is truncated (cut short) or is not valid JSON: {error}.") from None
        yield value


def _build_object(pairs: list[tuple[str, object]]) -> dict[str, object]:
    if len(mapping := dict(pairs)) < len(pairs):
        duplicates = [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]
        raise _ContentError(f"duplicate ids or keys: {format_truncated_list(duplicates)}. Keep one of each.")
    return mapping


def _parse_id(value: object) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if value is None or isinstance(value, float | bool | list | dict) or not str(value).strip():
        raise _ContentError(f"an id should be text or an integer, but one is {value!r:.80}.")
    return str(value).strip()
