"""The caption bank: the training stimuli, and how much a trial resembles each.

    w = softmax(exp(log_sharpness) * cosine(ridge prediction + query(CLS token), key))

A key is a stimulus's ridge target. `query` and each subject's `log_sharpness` minimize

    || sum_s w_s g_s - g ||²

where g is the mean TF-IDF n-gram vector of the trial's captions, and g_s that of another stimulus s.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .configuration_yomind import YoMindConfig
from .mixture import CONTEXT_LENGTH, NO_TOKEN, CaptionMixture, build_contexts
from .ngrams import NgramTable

MAX_STIMULUS_TOKENS = 256  # of one stimulus's captions, in a mixture
MAX_STIMULUS_CAPTIONS = 16  # of one stimulus, as candidates


def _expand_ranges(starts: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
    """The indices of each range, (..., largest size) padded with 0, and a mask that is False at the padding."""
    offsets = torch.arange(int(sizes.max()), device=sizes.device)
    mask = offsets < sizes[..., None]
    return (starts[..., None] + offsets) * mask, mask


class CaptionIndex:
    """Lookup tables for the captions of some stimuli. The arguments are those of `NgramTable`."""

    def __init__(self, tokens: Tensor, lengths: Tensor, counts: Tensor, eos_token_id: int) -> None:
        self.ngrams = NgramTable(tokens, lengths, counts)
        self.lengths, self.counts = lengths, counts
        self.first_captions = counts.cumsum(0) - counts
        self.caption_starts = F.pad((lengths + 1).cumsum(0), (1, 0))
        # Each caption is followed by the end token, which is also the start token of the next.
        self.tokens = torch.full((len(tokens) + len(lengths),), eos_token_id, device=tokens.device)
        self.tokens[torch.arange(len(tokens), device=tokens.device) + torch.repeat_interleave(lengths)] = tokens
        self.vocabulary, self.columns = self.tokens.unique(return_inverse=True)
        # For each token of the vocabulary, the fraction of its occurrences that end a caption.
        final_columns = self.columns[self.caption_starts[1:] - 2]
        self.final_fractions = final_columns.bincount(minlength=len(self.vocabulary)) / self.columns.bincount()
        contexts = build_contexts(self.tokens, eos_token_id)[:-1].int()
        is_start = contexts == eos_token_id
        self.contexts = contexts.masked_fill(is_start.cumsum(1) > is_start, NO_TOKEN)

    def get_captions(self, stimuli: Tensor) -> tuple[Tensor, Tensor]:
        """For (trials, n) stimuli: tokens, (trials, n, captions, length) padded with NO_TOKEN, and a caption mask."""
        counts = self.counts[stimuli].clamp(max=MAX_STIMULUS_CAPTIONS)
        captions, caption_mask = _expand_ranges(self.first_captions[stimuli], counts)
        indices, token_mask = _expand_ranges(self.caption_starts[captions], self.lengths[captions] * caption_mask)
        return self.tokens[indices].masked_fill(~token_mask, NO_TOKEN), caption_mask

    def build_mixture(self, stimuli: Tensor, log_prior: Tensor, coefficients: Tensor) -> CaptionMixture:
        first, counts = self.first_captions[stimuli], self.counts[stimuli]
        sizes = (self.caption_starts[first + counts] - self.caption_starts[first]).clamp(max=MAX_STIMULUS_TOKENS)
        indices, mask = _expand_ranges(self.caption_starts[first], sizes)
        tokens, scale = self.tokens[indices].masked_fill(~mask, NO_TOKEN), mask / counts[..., None]
        return CaptionMixture(log_prior, tokens, self.columns[indices], self.contexts[indices], scale, coefficients)


class CaptionBank(nn.Module):
    """A subject uses the first `known_stimuli` stimuli only, so adding subjects later changes nothing for it."""

    def __init__(self, config: YoMindConfig) -> None:
        super().__init__()
        self.eos_token_id, self.neighbor_count = config.end_token, config.mixture_neighbors
        self.keys = nn.Buffer(torch.zeros(config.bank_stimuli, config.feature_width))
        self.tokens = nn.Buffer(torch.zeros(config.bank_tokens, dtype=torch.int32))
        self.lengths = nn.Buffer(torch.zeros(config.bank_captions, dtype=torch.int32))
        self.counts = nn.Buffer(torch.zeros(config.bank_stimuli, dtype=torch.int32))
        self.query = nn.Linear(config.encoder_width, config.feature_width)
        # Flat, so that weight decay skips it.
        self.copy_coefficients = nn.Parameter(torch.zeros(2 * (CONTEXT_LENGTH + 1))) if self.neighbor_count else None
        self._indices: dict[int, CaptionIndex] = {}
        self._cached_buffers: list[Tensor] = []

    def get_index(self, stimulus_count: int) -> CaptionIndex:
        """The index of the first `stimulus_count` stimuli, rebuilt after any change to the captions."""
        # Compared by value, since no version counter sees a write through `.data`.
        buffers = [self.counts, self.lengths, self.tokens]
        if not self._cached_buffers or not all(
            cached.device == buffer.device and torch.equal(cached, buffer)
            for cached, buffer in zip(self._cached_buffers, buffers)
        ):
            self._indices, self._cached_buffers = {}, [buffer.clone() for buffer in buffers]
        if stimulus_count not in self._indices:
            counts = self.counts[:stimulus_count].long()
            lengths = self.lengths[: int(counts.sum())].long()
            tokens = self.tokens[: int(lengths.sum())].long()
            self._indices[stimulus_count] = CaptionIndex(tokens, lengths, counts, self.eos_token_id)
        return self._indices[stimulus_count]

    def forward(self, features: Tensor, states: Tensor, stimulus_count: int, log_scale: Tensor) -> Tensor:
        """The logits of w, (trials, stimulus_count)."""
        query = F.normalize(features.sum(1).float() + self.query(states[:, 0]).float(), dim=1)
        with torch.autocast(query.device.type, enabled=False):
            return query @ self.keys[:stimulus_count].float().T * log_scale.float().exp().reshape(-1, 1)

    def compute_loss(self, logits: Tensor, stimuli: Tensor) -> Tensor:
        """The loss above, as a mean over trials. `logits` must be -inf at each trial's entry of `stimuli`."""
        errors = logits.softmax(1) - F.one_hot(stimuli, logits.shape[1])
        with torch.autocast(logits.device.type, enabled=False):
            return self.get_index(logits.shape[1]).ngrams.compute_squared_norm(errors).mean()

    def build_mixture(self, logits: Tensor) -> CaptionMixture | None:
        """The mixture over each trial's most probable stimuli; None if the decoder is GPT-2 alone."""
        if self.copy_coefficients is None:
            return None
        neighbors = logits.detach().topk(min(self.neighbor_count, logits.shape[1]))
        return self.get_index(logits.shape[1]).build_mixture(
            neighbors.indices, neighbors.values.log_softmax(1), self.copy_coefficients.view(2, -1)
        )
