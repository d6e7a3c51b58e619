"""A subject's input layer, from voxels to the features of each voxel patch. `INPUT_LAYERS` lists the variants."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from itertools import groupby
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .alignment import Alignment
from .semantic_space import IMAGE, TEXT, SemanticSpace, prepend_patch_sum

if TYPE_CHECKING:
    from .configuration_yomind import SubjectRecord, YoMindConfig

INITIAL_LOG_SHARPNESS = 2.5


class SubjectInput(nn.Module, ABC):
    """One subject's voxel scaling and grouping into patches.

    A variant's `forward` maps (trials, voxels) to (trials, patches, feature width). Its static methods define how
    the parts that all subjects share read those features.
    """

    def __init__(self, config: "YoMindConfig", subject: "SubjectRecord") -> None:
        super().__init__()
        self.patch_sizes, self.scaling = subject["patch_sizes"], config.voxel_scaling
        regions = groupby(zip(subject["patch_names"], self.patch_sizes), key=lambda patch: patch[0])
        self.region_sizes = [sum(size for _, size in patches) for _, patches in regions]
        # float32 bits in an integer buffer, so that casting the model to bfloat16 cannot round them.
        statistics = torch.tensor([[0.0], [1.0]], dtype=torch.float32).repeat(1, subject["voxels"])
        self.statistics = nn.Buffer(statistics.view(torch.int32))
        self.order = nn.Buffer(torch.arange(sum(self.patch_sizes)))
        self.coordinates = nn.Buffer(torch.zeros(subject["voxels"] if subject["grid"] else 0, 3, dtype=torch.int32))

    @property
    def mean(self) -> Tensor:
        return self.statistics.view(torch.float32)[0]

    @property
    def scale(self) -> Tensor:
        """Each voxel's standard deviation in training; 0 marks a voxel that is ignored."""
        return self.statistics.view(torch.float32)[1]

    def scale_voxels(self, fmri: Tensor) -> Tensor:
        """Map (trials, voxels) in the source's units to (trials, used voxels), ordered by patch."""
        if self.scaling == "standard":
            return ((fmri - self.mean) * torch.where(self.scale > 0, 1 / self.scale, 0))[:, self.order]
        regions = (fmri * (self.scale > 0))[:, self.order].split(self.region_sizes, 1)
        return torch.cat([F.normalize(region, dim=1) for region in regions], 1)

    def enable_training(self) -> None:
        """Require gradients for the parameters that gradient descent fits."""
        self.requires_grad_()

    @staticmethod
    @abstractmethod
    def validate_config(config: "YoMindConfig") -> None:
        """Raise `ValueError` if `config` has values that this variant does not support."""

    @staticmethod
    @abstractmethod
    def build_shared_modules(config: "YoMindConfig") -> tuple[nn.Module, SemanticSpace | None]:
        """Return the projection from features to the encoder's width, and the space of the features, if any."""

    @staticmethod
    @abstractmethod
    def prepend_cls_token(features: Tensor) -> Tensor:
        """Map (trials, patches, feature width) to (trials, 1 + patches, feature width)."""

    @staticmethod
    @abstractmethod
    def compute_embedding(features: Tensor, encoder: Callable[[Tensor], Tensor], alignment: Alignment) -> Tensor | None:
        """Return each trial's CLIP embedding, (trials, CLIP width), or None if nothing was fitted to CLIP."""


class LearnedInput(SubjectInput):
    """A ViT's patch embedding: one matrix for all voxel patches, which are zero-padded to the largest."""

    def __init__(self, config: "YoMindConfig", subject: "SubjectRecord") -> None:
        super().__init__(config, subject)
        self.embed = nn.Linear(max(self.patch_sizes), config.feature_width)

    def forward(self, fmri: Tensor) -> Tensor:
        patches = self.scale_voxels(fmri).split(self.patch_sizes, 1)
        padded = torch.stack([F.pad(patch, (0, self.embed.in_features - patch.shape[1])) for patch in patches], 1)
        return self.embed(padded.to(self.embed.weight.dtype))

    @staticmethod
    def validate_config(config: "YoMindConfig") -> None:
        if config.consensus:
            raise ValueError("consensus needs input_layer 'ridge'. Choose that, or set consensus to false.")
        if config.feature_width != config.encoder_width:
            raise ValueError(f"A learned input layer needs feature_width = encoder_width = {config.encoder_width}.")

    @staticmethod
    def build_shared_modules(config: "YoMindConfig") -> tuple[nn.Module, None]:
        return nn.Identity(), None

    @staticmethod
    def prepend_cls_token(features: Tensor) -> Tensor:
        return F.pad(features, (0, 0, 1, 0))

    @staticmethod
    def compute_embedding(features: Tensor, encoder: Callable[[Tensor], Tensor], alignment: Alignment) -> Tensor | None:
        return alignment.project_to_clip(encoder(features)[:, 0])


class RidgeInput(SubjectInput):
    """A closed-form regression from all voxels to the semantic space, split into each voxel patch's contribution:

    features_p = voxels_p @ ridge_p + offset / patch count
    """

    def __init__(self, config: "YoMindConfig", subject: "SubjectRecord") -> None:
        super().__init__(config, subject)
        self.ridge = nn.Parameter(torch.zeros(len(self.order), config.feature_width))
        self.offset = nn.Buffer(torch.zeros(config.feature_width))
        if config.consensus:
            self.log_sharpness = nn.Parameter(torch.tensor(INITIAL_LOG_SHARPNESS))  # log of the bank's logit scale

    def forward(self, fmri: Tensor) -> Tensor:
        patches = self.scale_voxels(fmri).to(self.ridge.dtype).split(self.patch_sizes, 1)
        parts = [patch @ weight for patch, weight in zip(patches, self.ridge.split(self.patch_sizes))]
        return torch.stack(parts, 1) + self.offset / len(parts)

    def compute_signal_fraction(self, fmri: Tensor) -> Tensor:
        """Return the fraction of the prediction's power that white noise does not explain: (trials,) from 0 to 1.

            1 - variance * (trace(G) + sqrt(2) ||G||) / ||voxels @ ridge||²,    G = ridge' ridge

        `variance` is the part of the trial that adjacent voxels do not share, since ridge cancels most shared noise.
        The noise power is taken one standard deviation above its mean, so that chance seldom counts as signal.
        """
        voxels, weights = self.scale_voxels(fmri), self.ridge.float()
        noise_variance = voxels.square().mean(1).fmin(voxels.diff(dim=1).square().mean(1) / 2)
        gram = weights.T @ weights
        noise_power = noise_variance * (gram.trace() + (2 * gram.square().sum()).sqrt())
        return (1 - noise_power / (voxels @ weights).square().sum(1)).nan_to_num(0).clamp(0, 1)

    def compute_noise_discount(self, fmri: Tensor) -> Tensor:
        """Return the factor of the confidence that is near 0 for white noise: (trials,) from 0 to 1.

        It is the larger of the signal fraction and (z - 3) / 3, where z is the correlation of adjacent voxels in
        standard errors. Real fMRI is smooth, and ridge cancels so much of it that its signal fraction is often 0.
        """
        voxels = self.scale_voxels(fmri)
        products = voxels[:, 1:] * voxels[:, :-1]
        z_score = (products.sum(1) / products.norm(dim=1)).nan_to_num(0)
        return self.compute_signal_fraction(fmri).maximum((z_score / 3 - 1).clamp(max=1))

    def enable_training(self) -> None:
        super().enable_training()
        self.ridge.requires_grad_(False)

    @staticmethod
    def validate_config(config: "YoMindConfig") -> None:
        if config.voxel_scaling != "standard":
            raise ValueError("A ridge input layer needs centered voxels. Set voxel_scaling to 'standard'.")

    @staticmethod
    def build_shared_modules(config: "YoMindConfig") -> tuple[nn.Module, SemanticSpace]:
        space = SemanticSpace(config.clip_width, config.feature_width)
        return nn.Linear(config.feature_width, config.encoder_width), space

    prepend_cls_token = staticmethod(prepend_patch_sum)

    @staticmethod
    def compute_embedding(features: Tensor, encoder: Callable[[Tensor], Tensor], alignment: Alignment) -> Tensor:
        return alignment.get_submodule("space")(features.sum(1), IMAGE if alignment.config.image_grid else TEXT)


INPUT_LAYERS: dict[str, type[SubjectInput]] = {"learned": LearnedInput, "ridge": RidgeInput}
