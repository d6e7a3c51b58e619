"""The elements that a model was aligned to, rebuilt for test stimuli, and the words of its text elements."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from dataset_scripts.store import PreparedDataset
from yomind.semantics.clip import Clip
from yomind.semantics.sets import SemanticSets
from yomind.semantics.texts import get_stimulus_texts
from yomind.trained_models.loading import TrainedModel
from yomind.transport_maps.records import Word


class Elements(NamedTuple):
    sets: SemanticSets
    texts: dict[str, list[str]]  # by stimulus, in the order of `sets`
    words: dict[str, list[Word]]


def rebuild_elements(
    trained: TrainedModel,
    data: PreparedDataset,
    stimuli: Sequence[str],
    descriptions: str | Path | None = None,
    clip: str | None = None,
    modalities: Sequence[str] | None = None,
    subjects: Sequence[str] | None = None,
) -> Elements:
    """Build the semantic sets as in the training of `subjects`, by default all that the model and `data` share.

    `descriptions`, `clip` and `modalities` override the values in the model's recipe.
    """
    config, encoder = trained.model.config, Clip(trained.get_clip_name(clip))
    if config.image_grid and not data.has_images:
        raise ValueError(f"{trained.name} was aligned to images, but {data.name} has none. Prepare it with images.")
    aligned_modalities = ["image"] if config.image_grid else []
    texts: list[list[str]] = [[] for _ in stimuli]
    if not config.image_grid or "text" in (modalities or trained.get_recipe().modalities):
        aligned_modalities.append("text")
        subjects = subjects or [subject for subject in data.subjects if subject in config.subject_names]
        file = descriptions or trained.get_text_file(subjects, "descriptions", "targets", parameter="descriptions")
        texts = get_stimulus_texts(data, stimuli, file, "descriptions")
    sets = SemanticSets(data, stimuli, texts, encoder.name, aligned_modalities)
    if (sets.width, sets.grid) != (config.clip_width, config.image_grid):
        raise ValueError(
            f"The CLIP {encoder.name} gives elements of width {sets.width} on a grid of {sets.grid}, but "
            f"{trained.name} needs {config.clip_width} and {config.image_grid}. Pass the clip that it was trained with."
        )
    words = [list(split_words(encoder, stimulus_texts)) for stimulus_texts in texts]
    return Elements(sets, dict(zip(stimuli, texts)), dict(zip(stimuli, words)))


def split_words(clip: Clip, texts: Sequence[str]) -> Iterator[Word]:
    """Group CLIP's tokens into words. The last token of each word decodes with a trailing space."""
    for text_index, text in enumerate(texts):
        token_ids, start = clip.tokenizer.encode(text), 0
        for stop, token_id in enumerate(token_ids, 1):
            if stop == len(token_ids) or clip.tokenizer.decode([token_id]).endswith(" "):
                yield Word(clip.tokenizer.decode(token_ids[start:stop]).strip(), text_index, stop - start)
                start = stop
