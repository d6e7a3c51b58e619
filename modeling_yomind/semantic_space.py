"""The space that ridge input layers predict into: principal components of each stimulus's CLIP summary."""

import torch
from torch import Tensor, nn

# The parts of a summary: CLIP's image and text embeddings, the mean word and the attended image patch.
SUMMARY_PARTS = 4
IMAGE, TEXT, WORD, PATCH = range(SUMMARY_PARTS)


class SemanticSpace(nn.Module):
    """features = (summary - mean) @ basis, and `readout` is the least-squares inverse. Fitted once, never trained."""

    def __init__(self, clip_width: int, feature_width: int) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.zeros(SUMMARY_PARTS * clip_width))
        self.basis = nn.Buffer(torch.zeros(SUMMARY_PARTS * clip_width, feature_width))
        self.readout = nn.Buffer(torch.zeros(SUMMARY_PARTS, feature_width, clip_width))

    def forward(self, features: Tensor, part: int) -> Tensor:
        """Map (..., feature width) to one part of the centered summary, (..., CLIP width)."""
        return features.float() @ self.readout[part].float()


def prepend_patch_sum(features: Tensor) -> Tensor:
    """Map (trials, patches, width) to (trials, 1 + patches, width), with the whole ridge prediction first."""
    return torch.cat([features.sum(1, keepdim=True), features], 1)
