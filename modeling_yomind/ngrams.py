"""CIDEr in token space: what a caption is expected to score if the stimulus resembles certain training stimuli."""

from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

ORDERS = 4
LENGTH_SIGMA = 6.0  # of CIDEr-D's Gaussian penalty on a difference in length
REFERENCE_LENGTH = 12  # tokens in the short captions that CIDEr was designed for
TOKEN_BITS = 16  # four token ids make one int64 key


def compute_ngram_keys(tokens: Tensor) -> Tensor:
    """(..., length) to (..., length, ORDERS): a key for each n-gram that ends at a position.

    The key is 0 where an n-gram would cross the start or a negative id.
    """
    ids = (tokens + 1).clamp(min=0)
    keys, key, is_complete = [], torch.zeros_like(ids), torch.ones_like(ids, dtype=torch.bool)
    for distance in range(ORDERS):
        shifted_ids = F.pad(ids, (distance, 0))[..., : ids.shape[-1]]
        key, is_complete = key | (shifted_ids << (TOKEN_BITS * distance)), is_complete & (shifted_ids > 0)
        keys.append(key * is_complete)
    return torch.stack(keys, -1)


def search_keys(sorted_keys: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    """Return the index of each key in `sorted_keys`, and whether it is present."""
    indices = torch.searchsorted(sorted_keys, keys.contiguous()).clamp(max=len(sorted_keys) - 1)
    return indices, sorted_keys[indices] == keys


def sum_by_key(keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct keys in ascending order, and the sum of each one's values."""
    unique_keys, inverse = keys.unique(return_inverse=True)
    return unique_keys, values.new_zeros(len(unique_keys)).index_add_(0, inverse, values)


class NgramTable:
    """A sparse (stimuli, n-grams) matrix: the mean over a stimulus's captions of their unit TF-IDF vectors.

    Args:
        tokens: (all tokens,) the captions one after another
        lengths: (captions,)
        counts: (stimuli,) how many of the captions belong to each stimulus, in order
    """

    def __init__(self, tokens: Tensor, lengths: Tensor, counts: Tensor) -> None:
        stimulus_count, device = len(counts), tokens.device
        stimulus_indices = torch.arange(stimulus_count, device=device).repeat_interleave(counts)
        caption = torch.arange(len(lengths), device=device).repeat_interleave(lengths + 1)
        separated = torch.full_like(caption, -1)
        separated[caption == F.pad(caption[1:], (0, 1), value=-1)] = tokens
        keys = compute_ngram_keys(separated)
        position, order = keys.nonzero().unbind(1)
        self.keys, ngram = keys[position, order].unique(return_inverse=True)
        ngram_count = len(self.keys)

        entry, frequency = (caption[position] * ngram_count + ngram).unique(return_counts=True)
        order = order.new_zeros(ngram_count).scatter_(0, ngram, order)
        caption, ngram = entry // ngram_count, entry % ngram_count
        document_frequency = ((stimulus_indices[caption] * ngram_count + ngram).unique() % ngram_count).bincount()
        # The 0.5 keeps every weight positive, so that a dataset with one caption still has a consensus.
        self.unseen_idf = float(torch.tensor(stimulus_count + 0.5).log())
        self.idf = self.unseen_idf - document_frequency.log()
        weight = frequency * self.idf[ngram]
        vector = caption * ORDERS + order[ngram]
        norm = weight.new_zeros(len(lengths) * ORDERS).index_add_(0, vector, weight.square()).sqrt()
        entry, self.weight = sum_by_key(
            stimulus_indices[caption] * ngram_count + ngram, weight / norm[vector] / counts[stimulus_indices[caption]]
        )
        self.ngram = entry % ngram_count
        self.row_sizes = (entry // ngram_count).bincount(minlength=stimulus_count)
        self.row_starts = self.row_sizes.cumsum(0) - self.row_sizes
        self.mean_lengths = self.weight.new_zeros(stimulus_count).index_add_(
            0, stimulus_indices, lengths.float()
        ) / counts.clamp(min=1)
        # Longer texts vary more in length and cost more in log-probability, while a cosine stays below 1.
        self.length_scale = max(1.0, float(self.mean_lengths.mean()) / REFERENCE_LENGTH)

    def get_frequencies(self, tokens: Tensor) -> Tensor:
        """The fraction of the stimuli whose captions have each of `tokens`."""
        return self.idf[search_keys(self.keys, tokens + 1)[0]].neg().exp()

    def sum_rows(self, stimuli: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Sum the rows `stimuli` with weights `weights`, both (trials, neighbors).

        Returns the sparse result as ascending keys, trial * n-grams + n-gram, and their values.
        """
        sizes = self.row_sizes[stimuli].flatten()
        pair = torch.repeat_interleave(sizes)
        offset = torch.arange(len(pair), device=pair.device) - (sizes.cumsum(0) - sizes)[pair]
        entry = self.row_starts[stimuli].flatten()[pair] + offset
        keys = pair // stimuli.shape[1] * len(self.keys) + self.ngram[entry]
        return sum_by_key(keys, self.weight[entry] * weights.flatten()[pair])

    @cached_property
    def _sparse_columns(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The columns with several entries, as embedding bags, and each row's squared norm in the others."""
        stimulus = torch.repeat_interleave(self.row_sizes)
        sizes = self.ngram.bincount()
        is_shared = sizes[self.ngram] > 1
        unshared_squares = torch.zeros_like(self.mean_lengths).index_add_(
            0, stimulus, self.weight.square() * ~is_shared
        )
        order, sizes = self.ngram[is_shared].argsort(stable=True), sizes[sizes > 1]
        return (
            stimulus[is_shared][order],
            F.pad(sizes.cumsum(0), (1, 0)),
            self.weight[is_shared][order],
            unshared_squares,
        )

    def compute_squared_norm(self, weights: Tensor) -> Tensor:
        """(trials, stimuli) to (trials,): the squared length of `weights @ matrix`, differentiably."""
        stimulus, offsets, weight, unshared_squares = self._sparse_columns
        columns = F.embedding_bag(
            stimulus, weights.T.contiguous(), offsets, mode="sum", per_sample_weights=weight, include_last_offset=True
        )
        return (columns.square().sum(0) + weights.square() @ unshared_squares) / ORDERS


class ExpectedCider:
    """A caption's expected CIDEr-D, from 0 to 1, against `stimuli` drawn with `weights`, both (trials, voters)."""

    def __init__(self, table: NgramTable, stimuli: Tensor, weights: Tensor) -> None:
        self.table, self.weights = table, weights
        self.keys, self.values = table.sum_rows(stimuli, weights)
        self.lengths = table.mean_lengths[stimuli]

    def compute_agreement(self) -> Tensor:
        """(trials,) the expected similarity of two captions drawn from the mixture."""
        squares = self.values.new_zeros(len(self.weights))
        return squares.index_add_(0, self.keys // len(self.table.keys), self.values.square()) / ORDERS

    def __call__(self, tokens: Tensor, excluded_votes: Tensor | float = 0.0) -> Tensor:
        """(trials, candidates) scores of `tokens`, (trials, candidates, length) padded with negative ids."""
        keys = compute_ngram_keys(tokens).mT.contiguous().sort(3).values  # (trials, candidates, ORDERS, length)
        repeat_counts = torch.arange(keys.shape[3], device=keys.device) - torch.searchsorted(keys, keys)
        ngram_indices, in_table = search_keys(self.table.keys, keys)
        idf = torch.where(in_table, self.table.idf[ngram_indices], self.table.unseen_idf) * (keys != 0)
        trials = torch.arange(len(keys), device=keys.device)[:, None, None, None]
        indices, in_mixture = search_keys(self.keys, trials * len(self.table.keys) + ngram_indices)
        # A repeated n-gram adds to the norm alone.
        matches = (idf * self.values[indices] * (in_table & in_mixture & (repeat_counts == 0))).sum(3)
        norms = (idf.square() * (2 * repeat_counts + 1)).sum(3).sqrt().clamp(min=1e-6)
        length_errors = ((tokens >= 0).sum(2, keepdim=True) - self.lengths[:, None]) / self.table.length_scale
        length_factors = (torch.exp(-0.5 * (length_errors / LENGTH_SIGMA).square()) * self.weights[:, None]).sum(2)
        return ((matches / norms).mean(2) - excluded_votes) * length_factors
