"""The attention cache of `Beams`. Reordering transformers' cache at every step costs as much as the model."""

import torch
import torch.nn.functional as F
from torch import Tensor

SPARE_SLOTS = 36  # a dozen tokens of three beams


class BeamCache:
    """Keys and values of every token that a trial's beams have held, each written once and never reordered.

    The beams share one list of slots, and each attends to its ancestors in it. For the tokens that come next,
    `positions` is (tokens,) and `attention_mask` is (trials, tokens, slots). Spare slots are masked, as slicing
    them off would make the matrix products copy the rest.
    """

    def __init__(self, trial_count: int, prompt_length: int, device: torch.device) -> None:
        self.positions, self.used_slot_count = torch.arange(prompt_length, device=device), prompt_length
        slots = torch.arange(prompt_length + SPARE_SLOTS, device=device)
        self.attention_mask = (self.positions[:, None] >= slots).expand(trial_count, -1, -1)
        self._layers: dict[int, Tensor] = {}  # keys and values: (2, trials, heads, slots, head width)

    def update(self, key: Tensor, value: Tensor, layer: int) -> tuple[Tensor, Tensor]:
        """Store (trials, heads, tokens, head width) keys and values, and return those of all slots."""
        trial_count, head_count, token_count, head_width = key.shape
        if layer not in self._layers:
            self._layers[layer] = key.new_zeros(2, trial_count, head_count, self.attention_mask.shape[2], head_width)
        keys, values = self._layers[layer]
        slots = slice(self.used_slot_count - token_count, self.used_slot_count)
        keys[:, :, slots], values[:, :, slots] = key, value
        return keys, values

    def add_beams(self, parents: Tensor) -> None:
        """Allocate a slot per new beam. `parents`, (trials, beams), counts back from the last token, which is -1."""
        beam_count = parents.shape[1]
        self.positions, self.used_slot_count = (
            (self.positions[-1] + 1).expand(beam_count),
            self.used_slot_count + beam_count,
        )
        if self.used_slot_count > self.attention_mask.shape[2]:
            extra_slot_count = (
                self.used_slot_count - self.attention_mask.shape[2] + max(SPARE_SLOTS, self.used_slot_count // 4)
            )
            self.attention_mask = F.pad(self.attention_mask, (0, extra_slot_count))
            for layer, stored in self._layers.items():
                self._layers[layer] = F.pad(stored, (0, 0, 0, extra_slot_count))
        self.attention_mask = self.attention_mask.take_along_dim(self.attention_mask.shape[1] + parents[..., None], 1)
        self.attention_mask.diagonal(self.used_slot_count - beam_count, 1, 2).fill_(True)

    def select_trials(self, trials: Tensor) -> None:
        """Drop every trial that is not in `trials`."""
        self.attention_mask = self.attention_mask[trials]
        for layer, stored in self._layers.items():
            self._layers[layer] = stored.index_select(1, trials)
