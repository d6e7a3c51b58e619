"""Alignment of fMRI tokens to a stimulus's CLIP elements: the paper's equation 4, and its baselines.

To add a variant, subclass `ClipAlignment` and add a line to `ALIGNMENTS`.
"""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .semantic_space import PATCH, TEXT, WORD, SemanticSpace, prepend_patch_sum
from .transport import compute_kept_mass, solve_dustbin_transport

if TYPE_CHECKING:
    from .configuration_yomind import YoMindConfig

REGRESSION_WEIGHT = 10.0  # MindGPT's and Mind-SA's weight on the mean squared error
CHANCE_MASS = 0.01  # the kept mass that the dustbin is trained to give a negated prediction

type LossAndPlan = tuple[Tensor, Tensor]  # a mean over trials, and (trials, 1 + patches, elements) with CLS first


class Alignment(nn.Module):
    """No alignment: a loss of 0 and a uniform plan. Every variant holds the statistics that are fitted to CLIP."""

    label = "none"  # for tables and reports

    def __init__(self, config: "YoMindConfig", space: SemanticSpace | None) -> None:
        super().__init__()
        self.config, self.space = config, space
        self.element_mean = nn.Buffer(torch.zeros(2, config.clip_width))  # of image patches and of words

    def project_to_clip(self, states: Tensor) -> Tensor | None:
        """Map (..., width) fMRI tokens to (..., CLIP width). Return None if they are not aligned to CLIP."""
        return None

    def forward(
        self, features: Tensor, states: Tensor, elements: Tensor, mask: Tensor, embedding: Tensor
    ) -> LossAndPlan:
        """Align in float32, also under autocast.

        Args:
            features: (trials, patches, feature width) from the input layer
            states: (trials, 1 + patches, width) fMRI tokens
            elements: (trials, elements, CLIP width) raw CLIP tokens, image patches first
            mask: (trials, elements), False at padding
            embedding: (trials, CLIP width), CLIP's CLS token
        """
        return states.new_zeros((), dtype=torch.float32), _build_uniform_plan(mask, states.shape[1])


class ClipAlignment(Alignment, ABC):
    """The base of the variants that project fMRI tokens into CLIP's space."""

    def __init__(self, config: "YoMindConfig", space: SemanticSpace | None) -> None:
        super().__init__(config, space)
        self.to_clip = nn.Linear(config.encoder_width, config.clip_width)

    def project_to_clip(self, states: Tensor) -> Tensor:
        return self.to_clip(states).float()

    def forward(
        self, features: Tensor, states: Tensor, elements: Tensor, mask: Tensor, embedding: Tensor
    ) -> LossAndPlan:
        tokens = self.project_to_clip(states)
        with torch.autocast(states.device.type, enabled=False):
            return self.align(features, tokens, elements, mask, embedding)

    @abstractmethod
    def align(self, features: Tensor, tokens: Tensor, elements: Tensor, mask: Tensor, embedding: Tensor) -> LossAndPlan:
        """As `forward`, but `tokens` are projected: (trials, 1 + patches, CLIP width)."""


class GlobalAlignment(ClipAlignment):
    """MindGPT: the fMRI CLS token regresses CLIP's."""

    label = "global"

    def align(self, features: Tensor, tokens: Tensor, elements: Tensor, mask: Tensor, embedding: Tensor) -> LossAndPlan:
        loss = REGRESSION_WEIGHT * F.mse_loss(tokens[:, 0], embedding.float())
        return loss, _build_uniform_plan(mask, tokens.shape[1])


class TopKAlignment(ClipAlignment):
    """Mind-SA: the CLS token also regresses the mean of the elements that straight-through Gumbel top-k selects."""

    label = "top-k"

    def __init__(self, config: "YoMindConfig", space: SemanticSpace | None) -> None:
        super().__init__(config, space)
        width = config.clip_width
        self.transform = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))

    def align(self, features: Tensor, tokens: Tensor, elements: Tensor, mask: Tensor, embedding: Tensor) -> LossAndPlan:
        keys, embedding = (self.transform(x.to(self.to_clip.weight.dtype)).float() for x in (elements, embedding))
        scores = (keys @ tokens[:, :1].mT)[..., 0]
        if self.training:
            scores = scores - torch.empty_like(scores).exponential_().clamp(min=1e-20).log()
        scores = scores.masked_fill(~mask, -torch.inf)
        top_indices = scores.topk(min(self.config.top_k_elements, scores.shape[1])).indices
        hard = F.normalize(torch.zeros_like(scores).scatter(1, top_indices, 1.0) * mask, p=1, dim=1)
        soft = scores.softmax(1)
        weights = (hard + (soft - soft.detach()))[:, None]
        # The target is untransformed: `transform` could otherwise collapse it to a constant.
        loss = F.mse_loss(tokens[:, :1], weights @ elements.float()) + F.mse_loss(tokens[:, 0], embedding)
        return REGRESSION_WEIGHT * loss, weights.expand(-1, tokens.shape[1], -1)


class UniformAlignment(ClipAlignment):
    """Equation 4, sum_i ||r_i - sum_j plan_ij e_j||² for unit fMRI tokens r and elements e, with a uniform plan."""

    label = "uniform"

    def align(self, features: Tensor, tokens: Tensor, elements: Tensor, mask: Tensor, embedding: Tensor) -> LossAndPlan:
        tokens, elements = F.normalize(tokens, dim=2), self._normalize_elements(elements)
        plan_loss, plan = self.compute_plan(features, tokens, elements, mask)
        return plan_loss + (tokens - plan @ elements).square().sum((1, 2)).mean(), plan

    def compute_plan(self, features: Tensor, tokens: Tensor, elements: Tensor, mask: Tensor) -> LossAndPlan:
        """Return a loss to add to equation 4, and the plan. `tokens` and `elements` have unit length."""
        return tokens.new_zeros(()), _build_uniform_plan(mask, tokens.shape[1])

    def _normalize_elements(self, elements: Tensor) -> Tensor:
        patches, words = elements.float().tensor_split([self.config.image_grid**2], 1)
        patches, words = (F.normalize(x - mean, dim=2) for x, mean in zip((patches, words), self.element_mean))
        if self.config.element_smoothing and self.config.image_grid:
            # Attention covers areas rather than single image patches, so a Gaussian kernel blurs them.
            axis = torch.arange(self.config.image_grid, device=elements.device)
            kernel = (-0.5 * ((axis[:, None] - axis) / self.config.element_smoothing).square()).softmax(1)
            patches = F.normalize(torch.kron(kernel, kernel) @ patches, dim=2)
        return torch.cat([patches, words], 1)


class TransportAlignment(UniformAlignment):
    """The paper's method: equation 4 with the differentiable plan Sinkhorn(cost = 1 - r_i · e_j)."""

    label = "transport (learned plan)"

    def __init__(self, config: "YoMindConfig", space: SemanticSpace | None) -> None:
        super().__init__(config, space)
        self.dustbin = nn.Parameter(torch.tensor(float(config.initial_dustbin_cost)))

    def compute_plan(self, features: Tensor, tokens: Tensor, elements: Tensor, mask: Tensor) -> LossAndPlan:
        return tokens.new_zeros(()), self._solve_plan(tokens @ elements.mT, mask)

    def _solve_plan(self, similarity: Tensor, mask: Tensor) -> Tensor:
        epsilon, max_iterations = self.config.epsilon, self.config.sinkhorn_iterations
        return solve_dustbin_transport(1 - similarity, self.dustbin, mask, epsilon, max_iterations).plan


class RidgeTransportAlignment(TransportAlignment):
    """Equation 4 with a fixed plan, which is computed from the ridge prediction instead of the fMRI tokens.

    Voxel patch i predicts an attended image patch p_i, a text embedding t_i and a mean word w_i. Row 0 is the sum.

        a_i  = p_i / ||p_0|| - t_i / ||t_0||
        S_ij = a_i · e_j / sqrt(||a_i|| ||a_0||)    for an image patch e_j
               w_i · e_j / sqrt(||w_i|| ||w_0||)    for a word e_j
        plan = Sinkhorn(1 - S), without gradient
        loss = equation 4 + epsilon * log²(kept mass of Sinkhorn(1 + S) / CHANCE_MASS)

    t is subtracted because, in CLIP, the image patches that show what a text names are the least similar to that
    text. A voxel patch with a small prediction has a short row, and loses its mass to the dustbin. The second term
    alone trains the dustbin: equation 4 would lower the dustbin's mass for every row, and tokens that determined
    their own targets would stop depending on the voxels.
    """

    label = "transport (ridge plan)"

    def compute_plan(self, features: Tensor, tokens: Tensor, elements: Tensor, mask: Tensor) -> LossAndPlan:
        patch, text, word = (self.get_submodule("space")(prepend_patch_sum(features), i) for i in (PATCH, TEXT, WORD))
        patch = patch / _compute_norms(patch)[:, :1] - text / _compute_norms(text)[:, :1]
        queries = [rows / (_compute_norms(rows) * _compute_norms(rows)[:, :1]).sqrt() for rows in (patch, word)]
        modalities = elements.tensor_split([self.config.image_grid**2], 1)
        similarity = torch.cat([query @ keys.mT for query, keys in zip(queries, modalities)], 2)
        chance_mass = compute_kept_mass(self._solve_plan(-similarity, mask)).clamp(min=1e-30)
        loss = self.config.epsilon * (chance_mass / CHANCE_MASS).log().square().mean()
        return loss, self._solve_plan(similarity, mask).detach()


# Keyed by the config's (alignment, input_layer). None matches every input layer.
ALIGNMENTS: dict[tuple[str, str | None], type[Alignment]] = {
    ("transport", "learned"): TransportAlignment,
    ("transport", "ridge"): RidgeTransportAlignment,
    ("uniform", None): UniformAlignment,
    ("global", None): GlobalAlignment,
    ("top_k", None): TopKAlignment,
    ("none", None): Alignment,
}


def get_alignment_class(alignment: str, input_layer: str) -> type[Alignment]:
    classes = {name: variant for (name, layer), variant in ALIGNMENTS.items() if layer in (input_layer, None)}
    if alignment not in classes:
        raise ValueError(
            f"alignment is {alignment!r}; with input_layer {input_layer!r}, choose one of {', '.join(classes)}."
        )
    return classes[alignment]


def get_alignment_label(alignment: str, input_layer: str) -> str:
    """Return the name, for tables and reports, of the algorithm that these two config values select."""
    return get_alignment_class(alignment, input_layer).label


def _build_uniform_plan(mask: Tensor, row_count: int) -> Tensor:
    return (mask / mask.sum(1, keepdim=True))[:, None].expand(-1, row_count, -1)


def _compute_norms(rows: Tensor) -> Tensor:
    return rows.norm(dim=2, keepdim=True).clamp(min=1e-9)
