"""Writing captions: the predictions file, and BrainHub's format."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from dataset_scripts.atomic import write_atomically
from dataset_scripts.caption_reader import CaptionFile, CaptionSource, read_caption_file
from dataset_scripts.messages import format_truncated_list
from yomind.core.caption_overlap.tokenization import tokenize

PredictionRecord = Mapping[
    str, Any
]  # text under `subject`, `stimulus` and `caption`; optionally more, such as `confidence`


def write_predictions(path: Path, rows: Iterable[PredictionRecord]) -> None:
    """Write `rows` as JSON Lines."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text("".join(json.dumps(dict(row), default=float) + "\n" for row in rows))


def write_brainhub(
    output_directory: Path,
    rows: Iterable[PredictionRecord],
    references: Mapping[str, Sequence[str]],
    numbered_like: CaptionSource | None = None,
) -> None:
    """Write to `output_directory` a `SUBJECT.json` for each subject and `references.json`, keyed by position.

    Positions follow the stimuli's first appearance in `rows`. To get those of BrainHub's own test set, pass its
    references as `numbered_like`: stimuli are matched by their reference captions.
    """
    captions: dict[str, dict[str, str]] = {}
    for row in rows:
        if row["stimulus"] in captions.setdefault(row["subject"], {}):
            raise ValueError(f"{row['subject']} has two captions for {row['stimulus']!r}; BrainHub's format holds one.")
        captions[row["subject"]][row["stimulus"]] = row["caption"]
    stimuli = list(dict.fromkeys(stimulus for subject_captions in captions.values() for stimulus in subject_captions))
    if numbered_like is None:
        order = {str(position): stimulus for position, stimulus in enumerate(stimuli)}
    else:
        order = _match_ids(read_caption_file(numbered_like, "references"), {name: references[name] for name in stimuli})
    if invalid_names := [name for name in captions if Path(name).name != name or name == "references"]:
        raise ValueError(
            f"The subjects {format_truncated_list(invalid_names)} cannot name a BrainHub file. Rename them."
        )
    files: dict[str, Mapping[str, Sequence[str]]] = {
        **captions,
        "references": {name: list(references[name]) for name in stimuli},
    }
    for name, content in files.items():
        with write_atomically(output_directory / f"{name}.json") as temporary_path:
            temporary_path.write_text(
                json.dumps({key: content[item] for key, item in order.items() if item in content})
            )


def _match_ids(brainhub_file: CaptionFile, references: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """Map each id of `brainhub_file` to the stimulus of `references` that has more than half of its captions."""
    stimuli_by_tokens: dict[tuple[str, ...], set[str]] = {}
    for stimulus, texts in references.items():
        for text in texts:
            stimuli_by_tokens.setdefault(tuple(tokenize(text)), set()).add(stimulus)
    votes: dict[str, Counter[str]] = {}
    for _, key, text in brainhub_file.entries:
        votes.setdefault(key, Counter()).update(stimuli_by_tokens.get(tuple(tokenize(text)), ()))
    sizes = Counter(entry.stimulus for entry in brainhub_file.entries)
    matches = {key: [name for name, count in votes[key].items() if 2 * count > sizes[key]] for key in votes}
    if ambiguous_ids := [key for key, names in matches.items() if len(names) != 1]:
        raise ValueError(
            f"No single test stimulus has the captions of the ids {format_truncated_list(ambiguous_ids)} "
            f"in {brainhub_file.name}."
        )
    return {brainhub_file.image_ids.get(key, key): names[0] for key, names in matches.items()}
