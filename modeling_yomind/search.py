"""Beam search over the decoder's distribution: GPT-2's, or its mixture with the caption bank."""

import torch
from torch import Tensor

from .beam_cache import BeamCache
from .decoder import Decoder
from .mixture import CaptionMixture, build_contexts


class Beams:
    """The active hypotheses of a batch of trials, and each trial's best finished one.

    The prompt is computed once per trial, and a trial leaves the batch as soon as its result is final.
    """

    def __init__(
        self,
        decoder: Decoder,
        memory: Tensor,
        prompt: list[int],
        vocabulary: Tensor | None,
        mixture: CaptionMixture | None,
        max_length: int,
    ) -> None:
        eos_token_id, device, trial_count = prompt[0], memory.device, len(memory)
        self.mixture = mixture
        self.decoder, self.memory, self.eos_token_id, self.max_length = decoder, memory, eos_token_id, max_length
        self.output_weights = decoder.get_output_weights(vocabulary)
        self.vocabulary = torch.arange(len(self.output_weights), device=device) if vocabulary is None else vocabulary
        self.eos_index = int((self.vocabulary == eos_token_id).nonzero())
        self.cache = BeamCache(trial_count, len(prompt), device)
        self.next_inputs = torch.tensor(prompt, device=device).expand(trial_count, -1)
        self.active_trials = torch.arange(trial_count, device=device)
        self.tokens = torch.empty(trial_count, 1, 0, dtype=torch.long, device=device)
        self.beam_scores = torch.zeros(trial_count, 1, device=device)
        self.best_tokens = torch.full((trial_count, max_length), eos_token_id, device=device)
        self.best_scores = torch.full((trial_count,), -torch.inf, device=device)
        # log p_s(prefix), (active trials, beams, neighbors)
        self.prefix_scores = torch.zeros(trial_count, 1, 1, device=device)

    def compute_log_probabilities(self) -> Tensor:
        """Score each beam's next token: (active trials, beams, vocabulary). Call it once before each `advance`."""
        states = self.decoder(self.next_inputs, self.memory, cache=self.cache).unflatten(0, self.next_inputs.shape)
        states = states[:, -self.tokens.shape[1] :].flatten(0, 1).to(self.output_weights.dtype)
        logits = states @ self.output_weights.T
        if self.mixture is None:
            return torch.log_softmax(logits, 1, out=logits).unflatten(0, self.tokens.shape[:2])
        self.log_q = logits.float().log_softmax(1).unflatten(0, self.tokens.shape[:2])
        self.copy_weights = self.mixture.compute_copy_weights(
            self.log_q, build_contexts(self.tokens, self.eos_token_id)[:, :, -1]
        )
        return self.mixture.compute_log_probabilities(self.log_q, self.copy_weights, self.prefix_scores)

    def update_best_hypotheses(self, proposals: Tensor, scores: Tensor) -> None:
        """Store each trial's top-scoring proposal as its finished hypothesis, if it scores above the stored one."""
        score, indices = scores.flatten(1).max(1, keepdim=True)
        is_better = score[:, 0] > self.best_scores[self.active_trials]
        tokens = self._append_tokens(proposals, indices)[is_better, 0]
        self.best_tokens[self.active_trials[is_better], : tokens.shape[1]] = tokens
        self.best_scores[self.active_trials[is_better]] = score[is_better, 0]

    def advance(self, proposals: Tensor, totals: Tensor, indices: Tensor, is_active: Tensor) -> bool:
        """Make the flat indices `indices`, (active trials, beams), the new beams. Return whether a trial remains."""
        active_rows, parents = is_active.nonzero()[:, 0], indices // proposals.shape[2]
        tokens = self._append_tokens(proposals, indices)
        if self.mixture is not None:
            rows = torch.arange(len(parents), device=parents.device)[:, None]
            token_log_q = self.log_q[rows, parents, torch.searchsorted(self.vocabulary, tokens[..., -1].contiguous())]
            scores = self.mixture.score_tokens(self.copy_weights[rows, parents], tokens[..., -1], token_log_q)
            self.prefix_scores = (self.prefix_scores[rows, parents] + scores)[active_rows]
        if len(active_rows) < len(self.active_trials):
            self.cache.select_trials(active_rows)
            self.active_trials, self.memory = self.active_trials[active_rows], self.memory[active_rows]
            self.mixture = self.mixture and self.mixture.select_trials(active_rows)
        self.cache.add_beams(parents[active_rows] - self.tokens.shape[1])
        self.tokens = tokens[active_rows]
        self.beam_scores = totals.flatten(1).gather(1, indices)[active_rows]
        self.next_inputs = self.tokens[:, :, -1]
        return len(self.active_trials) > 0

    def _append_tokens(self, proposals: Tensor, indices: Tensor) -> Tensor:
        parents = self.tokens.take_along_dim((indices // proposals.shape[2])[..., None], 1)
        return torch.cat([parents, proposals.flatten(1).gather(1, indices)[..., None]], 2)


@torch.inference_mode()
def run_beam_search(beams: Beams, num_beams: int, min_length: int) -> Tensor:
    """Return the captions of transformers' greedy or beam search with `length_penalty=0`: (trials, max length)."""
    for step in range(beams.max_length):
        log_probabilities = beams.compute_log_probabilities()
        if step < min_length:
            log_probabilities[..., beams.eos_index] = -torch.inf
        best = log_probabilities.topk(min(num_beams + 1, len(beams.vocabulary)))
        proposals, totals = beams.vocabulary[best.indices], beams.beam_scores[..., None] + best.values
        is_finished = (proposals == beams.eos_token_id) | (step == beams.max_length - 1)
        beam_count = min(num_beams, totals[0].numel())
        threshold = totals.flatten(1).topk(beam_count).values[:, -1, None, None]
        beams.update_best_hypotheses(proposals, totals.masked_fill(~is_finished | (totals < threshold), -torch.inf))
        totals = totals.masked_fill(is_finished, -torch.inf)
        top = totals.flatten(1).topk(beam_count)
        # Log-probabilities only fall, so a finished caption that is the best now is final.
        if not beams.advance(proposals, totals, top.indices, top.values[:, 0] > beams.best_scores[beams.active_trials]):
            break
    return beams.best_tokens
