"""A dataset's captions, and the matching of their keys to stimulus names."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from dataset_scripts.caption_reader import CaptionSource, read_caption_file
from dataset_scripts.messages import format_truncated_list
from dataset_scripts.text_files import normalize_text

IMAGE_SUFFIX = re.compile(r"\.(jpe?g|png|bmp|gif|tiff?|webp|ppm|pgm)$", re.IGNORECASE)
MAX_COMPARED_DIRECTORIES = 32


def read_captions(path: CaptionSource, coco_file_names: bool = True) -> dict[str, list[str]]:
    """Read captions by the file's keys. An image id is replaced by its file name, or else padded to 12 digits."""
    file, captions = read_caption_file(path), defaultdict(list)
    for _, key, caption in file.entries:
        if (image_id := file.image_ids.get(key)) and (image_id == key or not coco_file_names):
            # COCO's file name format, so that an image id never matches a stimulus of another numbering.
            key = image_id.zfill(12) if image_id.isdecimal() else image_id
        captions[key].append(normalize_text(caption))
    return dict(captions)


def read_stimulus_captions(
    path: CaptionSource, stimuli: list[str], file_captions: Mapping[str, list[str]] | None = None
) -> dict[str, list[str]]:
    """Match a file's captions (`file_captions`, if already read) to `stimuli`. At least one must match."""
    file_captions = file_captions or read_captions(path)
    matched = match_captions(file_captions, stimuli) or match_integer_ids(file_captions, stimuli)
    if not matched:
        raise ValueError(
            f"{path if isinstance(path, str | Path) else 'captions'} names {format_truncated_list(file_captions, 3)}, "
            f"but the stimuli are {format_truncated_list(stimuli, 3)}."
        )
    return matched


def match_captions(
    captions: Mapping[str, list[str]], stimuli: Iterable[str], coco_ids: Mapping[str, int] | None = None
) -> dict[str, list[str]]:
    """Return the captions of each stimulus that `match_names` matches. A dataset has a method of this name."""
    return {stimulus: captions[key] for stimulus, key in match_names(captions, stimuli, coco_ids).items()}


def match_integer_ids(captions: Mapping[str, list[str]], stimuli: list[str]) -> dict[str, list[str]]:
    """Match stimuli such as 139 or 139.jpg as COCO ids, only if all match: other integers match partly by chance."""
    ids = {stimulus: int(_get_stem(stimulus)) for stimulus in stimuli if _get_stem(stimulus).isdecimal()}
    matched = match_captions(captions, ids, ids)
    return matched if len(matched) == len(stimuli) else {}


def match_names(
    keys: Iterable[str], stimuli: Iterable[str], coco_ids: Mapping[str, int] | None = None
) -> dict[str, str]:
    """Map each stimulus to its key: by exact text, else by path, file name or stem, else by COCO id.

    A stimulus that is an integer may be an NSD id, so its COCO id is taken only from `coco_ids`.
    """
    keys, stimuli = dict.fromkeys(keys), list(dict.fromkeys(stimuli))
    matches = {stimulus: stimulus for stimulus in stimuli if stimulus in keys}
    has_integer_stimuli = any(stimulus.isdecimal() for stimulus in stimuli)

    def parse_key_id(key: str) -> int | None:
        return int(key) if key.isdecimal() and not has_integer_stimuli else _parse_coco_id(key)

    def get_stimulus_id(stimulus: str) -> int | None:
        return (coco_ids or {}).get(stimulus, _parse_coco_id(stimulus))

    steps: list[tuple[Callable[[str], object], Callable[[str], object]]] = [
        (_normalize_path, _normalize_path),
        (_get_file_name, _get_file_name),
        (_get_stem, _get_stem),
        (parse_key_id, get_stimulus_id),
    ]
    for normalize_key, normalize_stimulus in steps:
        if len(matches) == len(stimuli):
            break
        matched_keys = set(matches.values())
        key_forms = {key: normalize_key(key) for key in keys if key not in matched_keys}
        stimulus_forms = {stimulus: normalize_stimulus(stimulus) for stimulus in stimuli if stimulus not in matches}
        matches |= _pair_names(key_forms, stimulus_forms)
    return {stimulus: matches[stimulus] for stimulus in stimuli if stimulus in matches}


def _pair_names(key_forms: Mapping[str, object], stimulus_forms: Mapping[str, object]) -> dict[str, str]:
    """Pair equal forms if one's directories are a suffix of the other's: cats/1.jpg and 1.jpg, not dogs/1.jpg."""
    keys_by_directories, keys_by_suffix = defaultdict(list), defaultdict(list)
    for key, form in key_forms.items():
        directories, *suffixes = _list_directory_suffixes(key)
        keys_by_directories[form, directories].append(key)
        for suffix in suffixes:
            keys_by_suffix[form, suffix].append(key)
    stimulus_by_key: dict[str, str] = {}
    for stimulus, form in stimulus_forms.items():
        if form is None:
            continue
        suffixes = _list_directory_suffixes(stimulus)
        keys = keys_by_suffix[form, suffixes[0]] + [
            key for suffix in suffixes for key in keys_by_directories[form, suffix]
        ]
        conflicts = [stimulus_by_key[key] for key in keys if key in stimulus_by_key]
        if conflicts or len(keys) > 1:
            raise ValueError(
                f"It is unclear how the stimuli {format_truncated_list([*conflicts, stimulus])} pair with "
                f"{format_truncated_list(keys)}. Spell each name the same way in both files."
            )
        stimulus_by_key |= dict.fromkeys(keys, stimulus)
    return {stimulus: key for key, stimulus in stimulus_by_key.items()}


def _normalize_path(name: str) -> str:
    return normalize_text(name).replace("\\", "/").removeprefix("./").casefold()


def _get_file_name(name: str) -> str:
    return _normalize_path(name).rpartition("/")[2]


def _get_stem(name: str) -> str:
    return IMAGE_SUFFIX.sub("", _get_file_name(name))


def _list_directory_suffixes(name: str) -> list[tuple[str, ...]]:
    """For a/b/1.jpg: (a, b), (b,) and ()."""
    directories = tuple(_normalize_path(name).split("/")[-MAX_COMPARED_DIRECTORIES - 1 : -1])
    return [directories[start:] for start in range(len(directories) + 1)]


def _parse_coco_id(name: str) -> int | None:
    match = re.fullmatch(r"(?:coco_[a-z]+\d{4}_)?(\d{12})", _get_stem(name))
    return int(match[1]) if match else None
