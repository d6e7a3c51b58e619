"""The default decoding of a model with a caption bank: a minimum-Bayes-risk choice among finished sentences.

    caption = argmax_c  sum_s w_s CIDEr(c, captions of s) + fluency_weight * log(p(c) / p(likeliest sentence))

The candidates c are the sentences that the decoder's beam search finishes, and the captions of the likeliest stimuli
(which get no fluency term). CIDEr has no part in writing them, so it cannot break one.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .bank import CaptionIndex
from .mixture import NO_TOKEN
from .ngrams import ExpectedCider
from .search import Beams

VOTER_COUNT = 48  # stimuli in the sum over s
CANDIDATE_STIMULUS_COUNT = 20
COPY_FACTOR = 0.9  # on a training caption's score: the best of so many candidates is overestimated
MIN_RELATIVE_PROBABILITY = 0.03  # of a token, against the likeliest one
MIN_EOS_PROBABILITY = 0.1
MIN_FINAL_FRACTION = 0.03  # a sentence cannot end in a token, such as a preposition, that seldom ends a caption
MAX_LENGTH_RATIO = 1.15  # of a generated sentence, against the voters' mean length
REPETITION_WINDOW = 12  # tokens within which a content token may not recur
MAX_CONTENT_FREQUENCY = 0.4  # a content token is one that a smaller fraction of the stimuli use
VIOLATION_PENALTY = 1e3  # finite, so that a search with a minimum length always has a beam


class Consensus:
    """The bank's vote for a batch of trials, given its (trials, stimuli) logits."""

    def __init__(self, index: CaptionIndex, logits: Tensor) -> None:
        voters = logits.topk(min(VOTER_COUNT, logits.shape[1]))
        self.index, self.stimuli, self.weights = index, voters.indices, voters.values.softmax(1)
        self.expected_cider = ExpectedCider(index.ngrams, self.stimuli, self.weights)

    @torch.inference_mode()
    def search(self, beams: Beams, num_beams: int, min_length: int, fluency_weight: float) -> Tensor:
        """Each trial's caption, (trials, length), padded with the end token."""
        copies, copy_scores = self._score_training_captions(min_length, beams.max_length)
        has_copy = copy_scores.amax(1).isfinite()
        sentences, log_probabilities = self._generate_sentences(beams, num_beams, max(min_length, 1), has_copy)
        fluency = log_probabilities - log_probabilities.amax(1, keepdim=True)
        scores = self.expected_cider(sentences) + fluency_weight * fluency / self.index.ngrams.length_scale
        scores = scores.masked_fill(log_probabilities < -VIOLATION_PENALTY, -torch.inf)
        # The last resort is the search's best beam, cut at the length limit.
        fallback = beams.best_tokens[:, None], torch.full_like(scores[:, :1], torch.finfo(scores.dtype).min)
        groups = [(copies, copy_scores), (sentences, scores), fallback]
        length = beams.max_length
        candidates = torch.cat(
            [F.pad(tokens, (0, length - tokens.shape[2]), value=NO_TOKEN) for tokens, _ in groups], 1
        )
        best = candidates.take_along_dim(torch.cat([score for _, score in groups], 1).argmax(1)[:, None, None], 1)[:, 0]
        return best.masked_fill(best == NO_TOKEN, beams.eos_token_id)

    def _score_training_captions(self, min_length: int, max_length: int) -> tuple[Tensor, Tensor]:
        """Tokens, (trials, candidates, length), and scores, (trials, candidates)."""
        stimuli, weights = (values[:, :CANDIDATE_STIMULUS_COUNT] for values in (self.stimuli, self.weights))
        tokens, mask = self.index.get_captions(stimuli)
        counts, lengths = self.index.counts[stimuli], (tokens != NO_TOKEN).sum(3)
        # A caption's match with itself says nothing of other people's words, unless it is its stimulus's only one.
        self_votes = (weights / counts * (counts > 1))[..., None]
        scores = self.expected_cider(tokens.flatten(1, 2), self_votes.expand_as(mask).flatten(1))
        is_valid = (mask & (lengths >= min_length) & (lengths <= max_length)).flatten(1)
        return tokens.flatten(1, 2), (COPY_FACTOR * scores).masked_fill(~is_valid, -torch.inf)

    def _generate_sentences(
        self, beams: Beams, num_beams: int, min_length: int, has_copy: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Every sentence that a beam search finishes: (trials, candidates, length), and its log-probability."""
        trial_count, table = len(has_copy), self.index.ngrams
        mean_lengths = (table.mean_lengths[self.stimuli] * self.weights).sum(1)
        sentences = beams.tokens.new_full((trial_count, beams.max_length, num_beams, beams.max_length), NO_TOKEN)
        sentence_scores = self.weights.new_full(sentences.shape[:3], -torch.inf)
        for step in range(beams.max_length):
            log_probabilities = beams.compute_log_probabilities()
            eos, beam_count = log_probabilities[..., beams.eos_index].float(), beams.tokens.shape[1]
            may_end = (eos.exp() > MIN_EOS_PROBABILITY) & (step >= min_length)
            if step:
                final_columns = torch.searchsorted(beams.vocabulary, beams.tokens[..., -1].contiguous())
                may_end &= self.index.final_fractions[final_columns] >= MIN_FINAL_FRACTION
            sentences[beams.active_trials, step, :beam_count, :step] = beams.tokens
            sentence_scores[beams.active_trials, step, :beam_count] = (beams.beam_scores + eos).where(
                may_end, -torch.inf
            )

            top = log_probabilities.topk(min(num_beams + 1, len(beams.vocabulary)))
            proposals = beams.vocabulary[top.indices]
            is_repeat = (proposals[..., None] == beams.tokens[:, :, None, -REPETITION_WINDOW:]).any(3)
            is_repeat &= table.get_frequencies(proposals) < MAX_CONTENT_FREQUENCY
            is_unlikely = (top.values - top.values[..., :1]).exp() < MIN_RELATIVE_PROBABILITY
            totals = beams.beam_scores[..., None] + top.values - VIOLATION_PENALTY * (is_repeat | is_unlikely)
            totals = totals.masked_fill(proposals == beams.eos_token_id, -torch.inf)
            if step == beams.max_length - 1:
                beams.update_best_hypotheses(proposals, totals)
                break
            best = totals.flatten(1).topk(min(num_beams, totals[0].numel()))
            has_candidate = has_copy | (sentence_scores.flatten(1).amax(1) > -VIOLATION_PENALTY)
            is_promising = (best.values[:, 0] > -VIOLATION_PENALTY) & (
                step < MAX_LENGTH_RATIO * mean_lengths[beams.active_trials]
            )
            if not beams.advance(proposals, totals, best.indices, is_promising | ~has_candidate[beams.active_trials]):
                break
        finished = sentence_scores.flatten(1).topk(max(int(sentence_scores.isfinite().sum((1, 2)).max()), 1))
        return sentences.flatten(1, 2)[..., : step + 1].take_along_dim(finished.indices[..., None], 1), finished.values
