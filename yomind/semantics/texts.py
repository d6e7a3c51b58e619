"""The texts of each stimulus: the dataset's captions, or descriptions in a file or in memory."""

import json
from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import cached_assets_path

from dataset_scripts.atomic import write_atomically
from dataset_scripts.caption_reader import CaptionSource
from dataset_scripts.captions import read_captions
from dataset_scripts.messages import format_truncated_list
from dataset_scripts.outputs import hash_json
from dataset_scripts.store import PreparedDataset


def resolve_text_file(source: CaptionSource | None) -> str | Path | None:
    """Return a path unchanged. Save captions in memory in the Hub's assets directory, and return that file.

    Its name has the hash of its content, so a record that names it identifies the captions, and can read them again.
    """
    if source is None or isinstance(source, str | Path):
        return source
    records = [{"stimulus": key, "caption": text} for key, texts in read_captions(source).items() for text in texts]
    path = cached_assets_path("yomind", "texts") / f"in-memory-{hash_json(records)[:16]}.jsonl"
    with write_atomically(path) as temporary_path:
        temporary_path.write_text("".join(json.dumps(record) + "\n" for record in records), "utf-8")
    return path


def get_stimulus_texts(
    data: PreparedDataset, stimuli: Sequence[str], file: str | Path | None, parameter: str
) -> list[list[str]]:
    """Return each stimulus's texts from `file`, or from `data` if it is None.

    Raises:
        ValueError: a stimulus has no text. The message names `parameter`, the caller's name for `file`.
    """
    if file is None:
        texts = data.captions(stimuli)
    else:
        texts_by_stimulus = data.match_captions(read_captions(file))
        texts = [texts_by_stimulus.get(stimulus, []) for stimulus in stimuli]
    if missing := [stimulus for stimulus, stimulus_texts in zip(stimuli, texts) if not stimulus_texts]:
        advice = "Pass" if file else "Prepare the dataset with `captions` and `captioned_only`, or pass"
        raise ValueError(
            f"{file or data.name} has no text for {len(missing):,} of {len(stimuli):,} stimuli: "
            f"{format_truncated_list(missing)}. {advice} {parameter} a file that covers them, as from `describe`."
        )
    return texts
