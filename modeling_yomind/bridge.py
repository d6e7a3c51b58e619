"""From fMRI tokens to the keys and values of every cross-attention layer."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .configuration_yomind import YoMindConfig


class Bridge(nn.Module):
    """One shared projection, plus a low-rank correction for each subject that was added after training."""

    def __init__(self, config: YoMindConfig) -> None:
        super().__init__()
        self.shape = (config.decoder_layers, 2, config.decoder_heads, config.cross_head_width)
        width, size = config.encoder_width, torch.Size(self.shape).numel()
        self.key_value = nn.Linear(width, size)
        self.adapters = nn.ModuleDict(
            {
                str(index): nn.Sequential(nn.Linear(width, rank, bias=False), nn.Linear(rank, size, bias=False))
                for index, subject in enumerate(config.subjects)
                if (rank := subject["adapter_rank"])
            }
        )

    def forward(self, states: Tensor, subject_indices: Sequence[int]) -> Tensor:
        """Map (trials, tokens, width) to (trials, layers, 2, heads, tokens, head width)."""
        memory = self.key_value(states)
        for index, adapter in self.adapters.items():
            if rows := [row for row, subject in enumerate(subject_indices) if subject == int(index)]:
                memory = memory.index_add(0, torch.tensor(rows, device=states.device), adapter(states[rows]))
        return memory.unflatten(2, self.shape).movedim(1, 4).contiguous()
