"""The captions and images of a source's stimuli, and selection of the trials that have captions."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd

from dataset_scripts.caption_reader import CaptionSource, split_caption_cell
from dataset_scripts.captions import IMAGE_SUFFIX, read_stimulus_captions
from dataset_scripts.images import find_images, list_images
from dataset_scripts.records import ImageLoader, SourceSubject
from dataset_scripts.text_files import MISSING_VALUES

DEFAULT_CREDIT = "Not stated by whoever prepared this dataset."
DEFAULT_TERMS = "Not stated. Ask the owner of the data before using it or passing it on."


def find_known_stimuli(file_captions: Mapping[str, list[str]], images: Path | str | None) -> set[str] | None:
    """Return `TrialOptions.known_stimuli`."""
    names = [*file_captions, *([] if images is None else list_images(Path(images)))]
    stems = {IMAGE_SUFFIX.sub("", name).rpartition("/")[2] for name in names}
    return {stem for stem in stems if stem.lower() in MISSING_VALUES} if names else None


def require_test_trials(subjects: Sequence[SourceSubject], test_where: Mapping[str, Sequence[str]] | None) -> None:
    """Otherwise a misspelled value would put the intended test trials in the training split."""
    if test_where and not any((subject.trials.split == "test").any() for subject in subjects):
        raise ValueError(f"test_where is {dict(test_where)}, which selects no trial. Check its values.")


def collect_stimuli(
    subjects: Sequence[SourceSubject],
    captions: CaptionSource | None,
    images: Path | str | None,
    captioned_only: bool,
    file_captions: Mapping[str, list[str]] | None = None,
) -> tuple[dict[str, list[str]], ImageLoader | None]:
    """Return `Source.captions` and `Source.images`. The trials are modified in place.

    Captions come from the trials' `caption` column, and from the file `captions` (`file_captions`, if already read).
    """
    _unify_label_case([recording.trials for subject in subjects for recording in subject.recordings])
    trials = pd.concat([subject.trials for subject in subjects]).reindex(columns=["stimulus", "caption"], fill_value="")
    stimuli = trials.stimulus.unique().tolist()
    texts: dict[str, list[str]] = defaultdict(list)
    for stimulus, cell in trials[trials.caption != ""].drop_duplicates().to_numpy():
        texts[stimulus] += filter(None, split_caption_cell(cell))
    if captions is not None:
        for stimulus, file_texts in read_stimulus_captions(captions, stimuli, file_captions).items():
            texts[stimulus] = [text for text in texts[stimulus] if text not in file_texts] + file_texts
    if captioned_only:
        stimuli = [stimulus for stimulus in stimuli if texts.get(stimulus)]
        if not stimuli:
            raise ValueError("captioned_only is set, but no stimulus has a caption. Pass `captions`.")
        for recording in (recording for subject in subjects for recording in subject.recordings):
            recording.trials.loc[~recording.trials.stimulus.isin(stimuli), "stimulus"] = ""
    return dict(texts), None if images is None else find_images(Path(images), stimuli)


def _unify_label_case(tables: Sequence[pd.DataFrame]) -> None:
    """Give `Face` and `face` the first spelling. Single letters stay distinct, since they may be what was shown."""
    for column in ("category", "task"):
        spellings: dict[str, str] = {}
        for table in tables:
            if column in table:
                table[column] = [
                    spellings.setdefault(label.casefold(), label) if len(label) > 1 else label
                    for label in table[column]
                ]
