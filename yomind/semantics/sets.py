"""The semantic set of each stimulus (the paper's section 3.1): CLIP tokens of its image and of its text."""

import math
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence

from dataset_scripts.store import PreparedDataset
from yomind.semantics.cache import ClipCache


class SemanticSet(NamedTuple):
    """Raw CLIP tokens. An unused modality has no rows."""

    image: torch.Tensor  # (1 or 0, clip_width), CLIP's embedding
    patches: torch.Tensor  # (image patches, clip_width)
    texts: torch.Tensor  # (texts, clip_width), CLIP's embedding of each
    words: torch.Tensor  # (text tokens, clip_width), of all texts in order


class SemanticSets:
    """A sequence of semantic sets. The constructor fills the cache, and indexing reads one set from disk.

    Args:
        texts: each stimulus's captions or descriptions
        modalities: "image", "text" or both. With both, a dataset that has no images gives text alone.
    """

    def __init__(
        self,
        data: PreparedDataset,
        stimuli: Sequence[str],
        texts: Sequence[Sequence[str]],
        clip: str,
        modalities: Sequence[str] = ("image", "text"),
    ) -> None:
        if "text" not in modalities and not data.has_images:
            raise ValueError(
                f"{data.name} has no images to align to. Prepare it with images, or add text to modalities."
            )
        self.cache = ClipCache(clip)
        self._image_keys = self.cache.add_images(data, stimuli) if "image" in modalities and data.has_images else None
        texts = texts if "text" in modalities else [[] for _ in stimuli]
        keys = iter(self.cache.add_texts([text for stimulus_texts in texts for text in stimulus_texts]))
        self._text_keys = [list(islice(keys, len(stimulus_texts))) for stimulus_texts in texts]
        self.width, self.grid = self[0].words.shape[1], math.isqrt(len(self[0].patches))

    def __len__(self) -> int:
        return len(self._text_keys)

    def __getitem__(self, index: int) -> SemanticSet:
        texts = [self.cache.read_tokens(key) for key in self._text_keys[index]]
        image = self.cache.read_tokens(self._image_keys[index]) if self._image_keys else texts[0][:0]
        texts = texts or [image[:0]]  # no rows, but the right width
        text_embeddings, text_tokens = torch.cat([text[:1] for text in texts]), torch.cat([text[1:] for text in texts])
        return SemanticSet(image[:1], image[1:], text_embeddings, text_tokens)

    def batch(self, indices: Sequence[int]) -> dict[str, torch.Tensor]:
        """Return the model's `elements`, `element_mask` and `clip_embedding` for the stimuli at `indices`."""
        sets = [self[index] for index in indices]
        elements = [torch.cat([item.patches, item.words]) for item in sets]
        return {
            "elements": pad_sequence(elements, batch_first=True),
            "element_mask": pad_sequence([torch.ones(len(rows), dtype=torch.bool) for rows in elements], True),
            "clip_embedding": torch.stack([(item.image if len(item.image) else item.texts).mean(0) for item in sets]),
        }


def compute_mean_direction(vectors: torch.Tensor) -> torch.Tensor:
    """Return the mean of the unit vectors of (count, clip_width) `vectors`, or zeros if there are none."""
    return torch.nn.functional.normalize(vectors, dim=1).sum(0) / max(len(vectors), 1)
