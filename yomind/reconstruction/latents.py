"""Ridge regression from a subject's voxels to image latents, fitted on the training split only."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from dataset_scripts.store import Voxels
from yomind.core.ridge import Ridge
from yomind.core.trials import StimulusAverages


class LatentPrediction(NamedTuple):
    latents: torch.Tensor  # (test stimuli, latent_size)
    penalty: float
    explained_variance: float  # 1 - Σ (leave-one-out error)² / Σ (latent - mean latent)², on the training stimuli


def select_regions(subject: str, voxels: Voxels, regions: Sequence[str] | None) -> list[str]:
    """Match `regions` case-insensitively. The default is the region `early` if there is one, else all regions."""
    available = {name.casefold() for name in voxels.region_order}
    requested = {name.casefold() for name in regions or ()} or ({"early"} & available) or available
    if unknown := requested - available:
        raise ValueError(
            f"Subject {subject!r} has no region {', '.join(sorted(unknown))}; it has {', '.join(voxels.region_order)}."
        )
    return [name for name in voxels.region_order if name.casefold() in requested]


def predict_latents(
    train: StimulusAverages, test_fmri: torch.Tensor, encode_stimuli: Callable[[list[str]], torch.Tensor]
) -> LatentPrediction:
    """Fit z-scored voxels to the latents of the training stimuli, and predict from `test_fmri`, (stimuli, voxels).

    `train.fmri` is modified in place, to save memory.
    """
    std, mean = torch.std_mean(train.fmri, 0)
    # Rounding gives a constant voxel a tiny standard deviation, which must not be inverted.
    scale = torch.where(std > 1e-6 * mean.abs(), 1 / std, 0)
    # Ridge is constructed first, because it rejects invalid data in less time than encoding takes.
    ridge = Ridge(train.fmri.sub_(mean).mul_(scale).nan_to_num_(0))
    latents = encode_stimuli(train.stimuli)
    mean_latent = latents.mean(0)
    fit = ridge.fit(latents.sub_(mean_latent))
    return LatentPrediction(
        latents=((test_fmri - mean) * scale).nan_to_num(0) @ fit.weights + mean_latent,
        penalty=fit.penalty,
        explained_variance=1 - float(fit.held_out_error.square().sum() / latents.square().sum()),
    )
