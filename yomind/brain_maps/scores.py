"""How much of each text a trial holds, according to the model and according to its stimulus.

score = CLIP embedding · (the text's embedding - the mean embedding of the stimuli's texts)
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from dataset_scripts.lazy_array import LazyArray
from dataset_scripts.store import PreparedDataset
from modeling_yomind import YoMindModel
from modeling_yomind.semantic_space import TEXT
from yomind.core.trials import concatenate_trials, load_corrected_trials
from yomind.semantics.cache import ClipCache
from yomind.semantics.texts import get_stimulus_texts
from yomind.trained_models.loading import TrainedModel

# CLIP was trained on sentences, so it embeds a bare word far from all captions.
WORD_PROMPT = "a photo of {}"


class ScoredTrials(NamedTuple):
    fmri: LazyArray  # (trials, voxels)
    decoded_scores: np.ndarray  # (trials, texts)
    true_scores: np.ndarray  # (trials, texts)
    runs: list[np.ndarray]  # each run's row indices, in acquisition order
    is_test: np.ndarray  # (trials,)
    stimuli: list[str]  # of each trial


def score_trials(
    trained: TrainedModel,
    data: PreparedDataset,
    subject: str,
    splits: Sequence[str],
    texts: Sequence[str],
    clip: str,
    descriptions: str | Path | None,
) -> ScoredTrials:
    """Score the subject's trials of `splits`, of which at least one must have trials."""
    parts = {
        split: load_corrected_trials(data, subject, split, trained.processor)
        for split in splits
        if len(data.trials(subject, split))
    }
    trials = concatenate_trials([part.trials for part in parts.values()])
    stimulus_indices, stimuli = pd.factorize(np.array(trials.stimulus))
    model, cache = trained.model.eval(), ClipCache(clip)
    prompts = [WORD_PROMPT.format(text.strip()) if len(text.split()) == 1 else text for text in texts]
    directions = cache.read_embeddings(cache.add_texts(prompts))
    if directions.shape[1] != model.config.clip_width:
        raise ValueError(
            f"The CLIP {clip} has width {directions.shape[1]}, but {trained.name} needs {model.config.clip_width}. "
            "Pass the clip that it was trained with."
        )
    uses_text = not model.config.image_grid or "text" in trained.get_recipe(subject).modalities
    if uses_text:
        file = descriptions or trained.get_text_file([subject], "descriptions", "targets", parameter="descriptions")
        embeddings = _embed_text_groups(cache, get_stimulus_texts(data, stimuli.tolist(), file, "descriptions"))
        directions -= embeddings.mean(0)
    else:
        embeddings = cache.read_embeddings(cache.add_images(data, stimuli.tolist()))
    decoded_scores = [
        _predict_embeddings(model, fmri, subject, uses_text) @ directions.T
        for part in parts.values()
        for _, fmri in part.iterate_blocks()
    ]
    table = pd.DataFrame({"session": trials.session, "run": trials.run})
    table["time"] = [time for part in parts.values() for time in part.trials.time_index or [0] * len(part.trials)]
    runs = table.sort_values("time", kind="stable").groupby(["session", "run"], sort=False)
    return ScoredTrials(
        trials.fmri,
        torch.cat(decoded_scores).numpy(),
        (embeddings @ directions.T).numpy()[stimulus_indices],
        [run.index.to_numpy() for _, run in runs],
        np.concatenate([np.full(len(part.trials), split == "test") for split, part in parts.items()]),
        trials.stimulus,
    )


def _embed_text_groups(cache: ClipCache, groups: Sequence[Sequence[str]]) -> Tensor:
    """Return the mean embedding of each group, (groups, CLIP width)."""
    keys = cache.add_texts([text for group in groups for text in group])
    return torch.stack([part.mean(0) for part in cache.read_embeddings(keys).split([len(group) for group in groups])])


@torch.no_grad()
def _predict_embeddings(model: YoMindModel, fmri: Tensor, subject: str, uses_text: bool) -> Tensor:
    """Return (trials, CLIP width): the predicted text embedding if the model has one, else its semantic embedding."""
    if uses_text and (space := model.alignment.space) is not None:
        return space(model.compute_features(fmri, subject).sum(1), TEXT).cpu()
    if (embeddings := model.semantic_embedding(fmri, subject)) is None:
        raise ValueError("The model has alignment 'none', so it gives a text no score. Use a model aligned to CLIP.")
    return embeddings.float().cpu()
