"""The decoder's distribution over captions: a mixture over the training stimuli that a trial resembles.

    p(caption | fMRI) = sum_s w_s prod_t p_s(token_t | prefix)

    p_s(token | prefix) = (q(token) + sum_j e_j [token_j = token]) / (1 + sum_j e_j)
    e_j = exp(a[m_j] + b[m_j] log q(token_j)) / (number of captions of s)

w is the bank's softmax over stimuli, and q is GPT-2's distribution given the prefix and the fMRI tokens. j runs over
the tokens of stimulus s's captions, and m_j counts the tokens before j, up to 4, that equal the end of the prefix.
a and b are learned. The sum over s is outside the product, so a likely caption describes one scene throughout.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

CONTEXT_LENGTH = 4
NO_TOKEN = -1
# a and b for each match length, as fitted to COCO captions. Training adjusts them.
INITIAL_COEFFICIENTS = ((-1.5, 1.0, 0.85, 0.85, 2.5), (0.7, 0.35, 0.1, 0.1, 0.5))


def build_contexts(tokens: Tensor, start_token: int) -> Tensor:
    """(..., length) to (..., length + 1, CONTEXT_LENGTH): the tokens before each position, the nearest first."""
    padded = F.pad(F.pad(tokens, (1, 0), value=start_token), (CONTEXT_LENGTH - 1, 0), value=NO_TOKEN)
    return padded.unfold(-1, CONTEXT_LENGTH, 1).flip(-1)


@dataclass(frozen=True)
class CaptionMixture:
    """The captions of each trial's neighbors, one after another. Below, n counts prefixes of one trial."""

    log_prior: Tensor  # (trials, neighbors): log w
    tokens: Tensor  # (trials, neighbors, length), each caption followed by the end token; NO_TOKEN at padding
    columns: Tensor  # (trials, neighbors, length): each token's index in the vocabulary
    contexts: Tensor  # (trials, neighbors, length, CONTEXT_LENGTH)
    scale: Tensor  # (trials, neighbors, length): 1 / the number of captions; 0 at padding
    coefficients: Tensor  # (2, CONTEXT_LENGTH + 1): a and b

    def select_trials(self, indices: Tensor) -> Self:
        names = ("log_prior", "tokens", "columns", "contexts", "scale")
        return replace(self, **{name: getattr(self, name)[indices] for name in names})

    def compute_copy_weights(self, log_q: Tensor, contexts: Tensor) -> Tensor:
        """e, (trials, n, neighbors, length), from log q, (trials, n, vocabulary), and (trials, n, 4) contexts."""
        intercepts, slopes = self.coefficients.float()
        intercept, slope, is_match = intercepts[0], slopes[0], log_q.new_ones((), dtype=torch.bool)
        contexts = contexts.int().masked_fill(contexts == NO_TOKEN, NO_TOKEN - 1)  # so that padding matches nothing
        for distance in range(CONTEXT_LENGTH):
            is_match = is_match & (self.contexts[:, None, ..., distance] == contexts[:, :, distance, None, None])
            intercept = torch.where(is_match, intercepts[distance + 1], intercept)
            slope = torch.where(is_match, slopes[distance + 1], slope)
        token_log_q = log_q.gather(2, self._expand_columns(log_q)).unflatten(2, self.columns.shape[1:])
        return intercept.addcmul(slope, token_log_q).exp() * self.scale[:, None]

    def score_tokens(self, copy_weights: Tensor, tokens: Tensor, token_log_q: Tensor) -> Tensor:
        """log p_s, (trials, n, neighbors), of one next token per prefix. `tokens` and `token_log_q` are (trials, n)."""
        copied = (copy_weights * (self.tokens[:, None] == tokens[..., None, None])).sum(3)
        return token_log_q[..., None].logaddexp(copied.clamp(min=1e-37).log()) - copy_weights.sum(3).log1p()

    def compute_log_probabilities(self, log_q: Tensor, copy_weights: Tensor, prefix_scores: Tensor) -> Tensor:
        """Return log p of every next token, (trials, n, vocabulary). `prefix_scores` is log p_s(prefix)."""
        weights = (self.log_prior[:, None] + prefix_scores).softmax(2) / (1 + copy_weights.sum(3))
        probabilities = log_q.exp() * weights.sum(2, keepdim=True)
        copied = (copy_weights * weights[..., None]).flatten(2)
        return probabilities.scatter_add_(2, self._expand_columns(log_q), copied).clamp_(min=1e-37).log_()

    def _expand_columns(self, log_q: Tensor) -> Tensor:
        return self.columns.flatten(1)[:, None].expand(-1, log_q.shape[1], -1)
