"""Stimuli as points in CLIP's space, for the ridge control, for distances and for clustering."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch.nn.functional import normalize

from dataset_scripts.store import PreparedDataset
from yomind.semantics.cache import ClipCache

BLOCK_ROWS = 512


class StimulusEmbeddings(NamedTuple):
    points: torch.Tensor  # (stimuli, modalities * clip_width): the image embedding, then the mean caption embedding
    captions: list[torch.Tensor]  # per stimulus, (its captions, clip_width)


def embed_stimuli(
    data: PreparedDataset, stimuli: Sequence[str], texts: Mapping[str, Sequence[str]] | None, clip: str
) -> StimulusEmbeddings:
    """Embed the images, if `data` has any, and `texts`. A stimulus without texts gets the others' mean embedding."""
    cache, captions = ClipCache(clip), []
    features = [cache.read_embeddings(cache.add_images(data, stimuli))] if data.has_images else []
    if texts is not None:
        keys = cache.add_texts([text for stimulus in stimuli for text in texts[stimulus]])
        captions = list(cache.read_embeddings(keys).split([len(texts[stimulus]) for stimulus in stimuli]))
        means = torch.stack([embeddings.mean(0) for embeddings in captions])
        features.append(torch.where(means.isnan(), means.nanmean(0), means))
    return StimulusEmbeddings(torch.cat(features, 1), captions)


def compute_nearest_distances(points: torch.Tensor, training_points: torch.Tensor) -> torch.Tensor:
    """Return (points,): 1 - max_j cos(point - m, training_points[j] - m), where m is the mean training point."""
    mean = training_points.mean(0)
    points, training_points = normalize(points - mean, dim=1), normalize(training_points - mean, dim=1)
    return torch.cat([1 - (block @ training_points.T).amax(1) for block in points.split(BLOCK_ROWS)]).clamp(min=0)
