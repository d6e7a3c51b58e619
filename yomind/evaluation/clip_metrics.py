"""CLIPScore and RefCLIPScore (Hessel et al. 2021), and identification of the stimulus from a caption or embedding."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import batched
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm.auto import tqdm

from dataset_scripts.store import PreparedDataset
from modeling_yomind.voxel_statistics import group_rows
from yomind.evaluation.errors import NotApplicableError
from yomind.semantics.cache import TEXT_BATCH
from yomind.semantics.clip import Clip
from yomind.semantics.stimulus_space import BLOCK_ROWS, embed_stimuli

PROMPT, WEIGHT = "A photo depicts ", 2.5
TIE_TOLERANCE = 1e-6  # cosines closer than this differ by rounding alone


class IdentificationTask(NamedTuple):
    accuracy: Tensor  # (rows,)
    pool: int
    chance: float


class ClipScorer:
    """The test images and their references, embedded once for all systems. `identify_captions` needs no images."""

    def __init__(self, data: PreparedDataset, references: Mapping[str, Sequence[str]], clip: str) -> None:
        self._references, self._clip = references, Clip(clip)
        self._indices = {stimulus: index for index, stimulus in enumerate(references)}
        self._data, self._texts = data, dict[str, Tensor]()

    @cached_property
    def _images(self) -> Tensor:
        return embed_stimuli(self._data, list(self._references), None, self._clip.name).points

    def identify_captions(self, subjects: Sequence[str], stimuli: Sequence[str], captions: Sequence[str]) -> Tensor:
        """Return each caption's `caption_two_way`, (rows,). See `compute_two_way_accuracy`."""
        if any(len({stimuli[row] for row in rows}) < 2 for rows in group_rows(subjects).values()):
            raise NotApplicableError("Identification needs at least 2 test stimuli per subject, but one has 1.")
        self._embed_texts([*captions, *(text for group in self._references.values() for text in group)])
        means = [torch.stack([self._texts[text] for text in group]).mean(0) for group in self._references.values()]
        return compute_two_way_accuracy(
            subjects,
            torch.stack([self._texts[caption] for caption in captions]),
            torch.stack(means),
            torch.tensor([self._indices[name] for name in stimuli]),
        )

    def score_captions(self, stimuli: Sequence[str], captions: Sequence[str]) -> dict[str, Tensor]:
        """Return each caption's `clip_score` and `ref_clip_score` ×100, (rows,). An empty caption scores zero."""
        self._embed_texts([*captions, *(text for group in self._references.values() for text in group)])
        candidates = torch.stack([self._texts[caption] * bool(caption.strip()) for caption in captions])
        image = WEIGHT * (candidates * self._images[[self._indices[name] for name in stimuli]]).sum(1).clamp(min=0)
        references = {
            name: torch.stack([self._texts[text] for text in group]) for name, group in self._references.items()
        }
        text = torch.stack(
            [(references[name] @ candidate).max() for name, candidate in zip(stimuli, candidates)]
        ).clamp(min=0)
        return {"clip_score": 100 * image, "ref_clip_score": 200 * image * text / (image + text).clamp(min=1e-12)}

    def identify_stimuli(
        self, subjects: Sequence[str], stimuli: Sequence[str], embeddings: Tensor
    ) -> dict[str, IdentificationTask]:
        return identify_images(
            subjects, embeddings, self._images, torch.tensor([self._indices[name] for name in stimuli])
        )

    def _embed_texts(self, texts: Sequence[str]) -> None:
        """Embed the new `texts` in memory. Decoded captions rarely recur, so they bypass the disk cache."""
        new_texts = sorted(set(texts) - self._texts.keys(), key=lambda text: (len(text), text))
        for batch in tqdm(list(batched(new_texts, TEXT_BATCH)), desc="CLIPScore", unit="batch", disable=not new_texts):
            tokens = self._clip.texts([PROMPT + text for text in batch])
            self._texts |= {text: F.normalize(features[0].float(), dim=0) for text, features in zip(batch, tokens)}


def compute_two_way_accuracy(
    subjects: Sequence[str], embeddings: Tensor, references: Tensor, reference_indices: Tensor
) -> Tensor:
    """Return (rows,): the percentage of the subject's other stimuli that are further from a row than its own is.

    Rows and references are each centered within a subject, and compared by cosine. A tie counts half, so chance is 50.

    Args:
        embeddings: (rows, size)
        references: (stimuli, size)
        reference_indices: (rows,) each row's stimulus
    """
    accuracy = torch.empty(len(embeddings), dtype=torch.double)
    for rows in group_rows(subjects).values():
        pool_indices, target_indices = reference_indices[rows].unique(return_inverse=True)
        queries, pool = (
            F.normalize(vectors - vectors.mean(0), dim=1, eps=TIE_TOLERANCE)
            for vectors in (embeddings[rows].double(), references[pool_indices].double())
        )
        for block in torch.arange(len(rows)).split(BLOCK_ROWS):
            cosines = queries[block] @ pool.T
            margins = cosines.gather(1, target_indices[block, None]) - cosines
            signs = margins.sign() * (margins.abs() > TIE_TOLERANCE)
            accuracy[torch.tensor(rows)[block]] = 50 + 50 * signs.sum(1) / (len(pool) - 1)
    return accuracy


def identify_images(
    subjects: Sequence[str], embeddings: Tensor, images: Tensor, image_indices: Tensor
) -> dict[str, IdentificationTask]:
    """Rank all images by cosine with each row's embedding, both centered. A tie is a miss.

    Args:
        embeddings: (rows, size), centered here within each subject
        images: (pool, size)
        image_indices: (rows,) each row's image
    """
    if (pool := len(images)) < 2:
        raise NotApplicableError("Identification needs at least 2 test images, but there is 1.")
    images = F.normalize(images.double() - images.double().mean(0), dim=1, eps=TIE_TOLERANCE)
    outranked_counts = torch.empty(len(image_indices), dtype=torch.long)
    for rows in group_rows(subjects).values():
        center = embeddings[rows].double().mean(0)
        for block in map(list, batched(rows, BLOCK_ROWS)):
            cosines = F.normalize(embeddings[block] - center, dim=1, eps=TIE_TOLERANCE) @ images.T
            outranked_counts[block] = (cosines < cosines.gather(1, image_indices[block, None]) - TIE_TOLERANCE).sum(1)
    cutoffs = {name: cutoff for name, cutoff in (("retrieval", 1), ("retrieval_top5", 5)) if cutoff < pool}
    tasks = {
        name: IdentificationTask(100.0 * (outranked_counts >= pool - cutoff), pool, 100 * cutoff / pool)
        for name, cutoff in cutoffs.items()
    }
    return tasks | {"two_way": IdentificationTask(100 * outranked_counts / (pool - 1), 2, 50.0)}
