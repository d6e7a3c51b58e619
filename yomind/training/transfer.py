"""Correcting a new subject's ridge layer with a base model that was trained on many more stimuli."""

import torch
from torch import Tensor

from modeling_yomind.input_layers import RidgeInput


def compute_covariance_correction(subject_keys: Tensor, bank_keys: Tensor) -> Tensor:
    """Return the (width, width) map from predictions fitted on `subject_keys` to those that more stimuli would give.

    Ridge's predictions follow the second moments of its targets, which few stimuli estimate badly. With S and B the
    second moments of the unit rows `subject_keys`, (n, width), and `bank_keys` (Ledoit and Wolf 2004):

        shrinkage = min(1, (1 - |S|²) / (n |S - B|²))
        correction = (S + I / width)⁻¹ (S + shrinkage (B - S) + I / width)

    So S moves only as far as sampling error explains the difference, and stimuli of another kind retain theirs.
    """
    moments, bank_moments = (keys.T @ keys / len(keys) for keys in (subject_keys, bank_keys))
    sampling_error = (1 - moments.square().sum()).clamp(min=0) / len(subject_keys)
    shrinkage = (sampling_error / (moments - bank_moments).square().sum()).nan_to_num(0).clamp(max=1)
    regularizer = torch.eye(len(moments)) / len(moments)  # the mean eigenvalue
    return torch.linalg.solve(moments + regularizer, moments.lerp(bank_moments, shrinkage) + regularizer)


@torch.no_grad()
def apply_correction(layer: RidgeInput, features: Tensor, correction: Tensor) -> Tensor:
    """Correct and rescale the layer, and return its held-out `features`, (trials, patches, width), to match."""
    offset = layer.offset / features.shape[1]
    corrected = (features - offset) @ correction
    # With few trials ridge shrinks strongly, and the frozen encoder's own term would dominate the prediction.
    # So its root mean square r becomes sqrt(r), the geometric mean of r and the targets' 1.
    gain = corrected.sum(1).square().mean().clamp(min=1e-4) ** -0.25
    layer.ridge.copy_(gain * layer.ridge @ correction)
    return (gain * corrected + offset).to(features.dtype)
