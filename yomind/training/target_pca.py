"""The space that ridge input layers predict into: principal components of each stimulus's CLIP summary.

A summary has four parts: the image embedding, the text embedding, the mean word, and the mean patch. The last
is weighted by the subject's own attention, and has components of its own.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm.auto import tqdm

from modeling_yomind.alignment import Alignment, SemanticSpace
from yomind.semantics.sets import SemanticSets, compute_mean_direction

SAMPLE_STIMULI = 2000  # enough to estimate means and patch components
PATCH_DIMENSIONS = 3 / 7  # of the features, where there are images
PATCH_VARIANCE = 1 / 4


class StimulusSummaries(NamedTuple):
    """Stimuli as features. Patch components are the last of the feature width."""

    features: Tensor  # (stimuli, feature width), with every patch attended equally
    patches: Tensor  # (stimuli, image patches, patch components)

    def apply_attention(self, stimuli: Tensor, attention: Tensor) -> Tensor:
        """Features of `stimuli` with patches weighted by `attention`, (stimuli, image patches)."""
        change = ((attention - 1 / attention.shape[1])[:, None] @ self.patches[stimuli])[:, 0]
        return self.features[stimuli] + F.pad(change, (self.features.shape[1] - change.shape[1], 0))


def _sample_indices(count: int) -> range:
    return range(0, count, -(-count // SAMPLE_STIMULI))


def fit_element_mean(alignment: Alignment, sets: SemanticSets, count: int) -> None:
    """Centre patches and words on the first `count` stimuli. Uncentred, all CLIP tokens of a kind look alike."""
    sums, counts = torch.zeros(2, sets.width), torch.zeros(2, 1)
    for elements in map(sets.__getitem__, _sample_indices(count)):
        sums += torch.stack([elements.patches.sum(0), elements.words.sum(0)])
        counts += torch.tensor([[len(elements.patches)], [len(elements.words)]])
    alignment.element_mean.copy_(sums / counts.clamp(min=1))


def _compute_summary(alignment: Alignment, sets: SemanticSets, index: int) -> tuple[Tensor, Tensor]:
    """A stimulus's summary, (4 * CLIP width,), and its unit patches, (image patches, CLIP width)."""
    elements, (patch_mean, word_mean) = sets[index], alignment.element_mean
    patches = F.normalize(elements.patches - patch_mean, dim=1)
    return torch.cat(
        [compute_mean_direction(x) for x in (elements.image, elements.texts, elements.words - word_mean, patches)]
    ), patches


def _compute_components(moments: Tensor, count: int) -> Tensor:
    """The leading eigenvectors, (width, count), half whitened. Directions with no variance are zero."""
    values, vectors = (part.flip(-1)[..., :count] for part in torch.linalg.eigh(moments.double()))
    scaled = vectors * torch.where(values > 1e-6 * values[0], values**-0.25, 0)
    return F.pad(scaled, (0, count - len(values))).float()


def _compute_rms_norm(centered: Tensor) -> Tensor:
    return centered.square().sum(1).mean().sqrt().clamp(min=1e-6)


def fit_semantic_space(alignment: Alignment, space: SemanticSpace, sets: SemanticSets, count: int) -> None:
    """Fit the space to the first `count` stimuli:  features = (summary - mean) V diag(eigenvalues)^(-1/4).

    V holds the leading principal components. Features are then scaled to a mean square of 1.
    """
    _, features, width = space.readout.shape
    summaries, patch_moments, sample = torch.empty(count, 4 * width), torch.zeros(width, width), _sample_indices(count)
    for index in tqdm(range(count), desc="Semantic space", unit="stimulus"):
        summaries[index], patches = _compute_summary(alignment, sets, index)
        if index in sample:
            patch_moments.addmm_(patches.T, patches)
    space.mean.copy_(summaries.mean(0))
    summaries -= space.mean
    global_parts, mean_patch = summaries[:, :-width], summaries[:, -width:]

    part_scales = torch.cat([(1 / _compute_rms_norm(part)).expand(width) for part in global_parts.split(width, 1)])
    patch_dimensions, patch_variance = (round(PATCH_DIMENSIONS * features), PATCH_VARIANCE) if sets.grid else (0, 0)
    global_basis = part_scales[:, None] * _compute_components(
        part_scales[:, None] * (global_parts.T @ global_parts) * part_scales, features - patch_dimensions
    )
    patch_basis = _compute_components(patch_moments, patch_dimensions) if sets.grid else torch.zeros(width, 0)
    global_basis *= (features * (1 - patch_variance)) ** 0.5 / _compute_rms_norm(global_parts @ global_basis)
    patch_basis *= (features * patch_variance) ** 0.5 / _compute_rms_norm(mean_patch @ patch_basis)
    space.basis.copy_(torch.block_diag(global_basis, patch_basis))

    # The inverse map, by least squares. It is block-diagonal, since attention changes only the patch block.
    projected = global_parts @ global_basis
    gram = projected.T @ projected + 1e-3 * count * torch.eye(projected.shape[1])
    readout = torch.block_diag(torch.linalg.solve(gram, projected.T @ global_parts), torch.linalg.pinv(patch_basis))
    space.readout.copy_(torch.stack(readout.split(width, 1)))


def summarize_stimuli(alignment: Alignment, space: SemanticSpace, sets: SemanticSets, count: int) -> StimulusSummaries:
    """The first `count` stimuli in a fitted space."""
    _, features, width = space.readout.shape
    patch_basis = space.basis[-width:, features - (round(PATCH_DIMENSIONS * features) if sets.grid else 0) :]
    summaries = StimulusSummaries(torch.empty(count, features), torch.empty(count, sets.grid**2, patch_basis.shape[1]))
    for index in tqdm(range(count), desc="Semantic targets", unit="stimulus"):
        summary, patches = _compute_summary(alignment, sets, index)
        # A new subject's data may lack a modality that the space has. That part counts as average.
        summaries.features[index] = ((summary - space.mean) * (summary != 0)) @ space.basis
        summaries.patches[index] = patches @ patch_basis
    return summaries
