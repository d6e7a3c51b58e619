"""Which captions a test split is scored against."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from dataset_scripts.caption_reader import CaptionSource
from dataset_scripts.store import PreparedDataset
from yomind.semantics.texts import get_stimulus_texts, resolve_text_file


class ReferenceSelection(NamedTuple):
    texts: dict[str, list[str]]  # by stimulus
    file: str | Path | None
    source: str  # a description, for the output


def choose_references(
    data: PreparedDataset, stimuli: Sequence[str], references: CaptionSource | None, targets: str | Path | None
) -> ReferenceSelection:
    """Select `references`, else the dataset's captions or, if it has none, the file `targets`."""
    stimuli, file = list(dict.fromkeys(stimuli)), resolve_text_file(references)
    source = "the dataset's captions" if file is None else Path(file).name
    if references is None and targets and not any(data.captions(stimuli)):
        if not Path(targets).is_file():
            raise FileNotFoundError(
                f"{data.name} has no captions, and the model's targets, {targets}, do not exist. Pass references."
            )
        file, source = targets, f"{Path(targets).name}, the model's own training targets"
    return ReferenceSelection(dict(zip(stimuli, get_stimulus_texts(data, stimuli, file, "references"))), file, source)
