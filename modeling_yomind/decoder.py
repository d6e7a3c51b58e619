"""GPT-2 with narrow cross-attention to the fMRI tokens.

Tokens are processed as one packed list, so that the matrix products do no work on padding.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache

from .attention import Block, attend
from .beam_cache import BeamCache
from .configuration_yomind import YoMindConfig
from .mixture import CaptionMixture, build_contexts
from .ngrams import search_keys

IGNORE_INDEX = -100  # the label of padding
# Allocators request each block over 32 MiB from the system, which takes longer than a softmax over it.
LOGITS_BYTES = 30 * 2**20

type DecoderCache = Cache | BeamCache | None


class Packing:
    """Converts between (batch, length, ...) and the (tokens, ...) list of the positions that `mask` keeps."""

    def __init__(self, shape: torch.Size, mask: Tensor | None) -> None:
        self.shape = shape
        self.index = None if mask is None else mask.flatten().nonzero()[:, 0]

    def pack(self, padded: Tensor) -> Tensor:
        flat = padded.flatten(0, 1)
        return flat if self.index is None else flat.index_select(0, self.index)

    def pad(self, packed: Tensor) -> Tensor:
        if self.index is not None:
            packed = packed.new_zeros(self.shape.numel(), packed.shape[1]).index_copy_(0, self.index, packed)
        return packed.unflatten(0, self.shape)


class CrossAttention(nn.Module):
    """The query side of one layer. Keys and values for all layers come from the model's `bridge`."""

    def __init__(self, width: int, inner_width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.query = nn.Linear(width, inner_width)
        self.out = nn.Linear(inner_width, width)

    def forward(self, hidden: Tensor, memory: Tensor, packing: Packing) -> Tensor:
        """`memory` is (trials, 2, heads, fMRI tokens, head width). A trial's beams are adjacent and share it."""
        trial_count, _, head_count, _, head_width = memory.shape
        query = (
            packing.pad(self.query(self.norm(hidden))).reshape(trial_count, -1, head_count, head_width).transpose(1, 2)
        )
        attended = attend(query, *memory.to(query.dtype).unbind(1))
        return hidden + self.out(packing.pack(attended.reshape(*packing.shape, -1)))


class DecoderBlock(Block):
    def __init__(self, config: YoMindConfig, index: int) -> None:
        super().__init__(config.decoder_width, config.decoder_heads, "tanh")
        self.index = index
        inner_width = config.decoder_heads * config.cross_head_width
        self.cross_attention = CrossAttention(config.decoder_width, inner_width)

    def forward(
        self, hidden: Tensor, memory: Tensor, attention_mask: Tensor, packing: Packing, cache: DecoderCache
    ) -> Tensor:
        query, key, value = self.split_heads(packing.pad(self.query_key_value(self.attention_norm(hidden))))
        if cache is not None:
            key, value = cache.update(key, value, self.index)
        hidden = hidden + self.attention_out(packing.pack(attend(query, key, value, attention_mask)))
        return self.feed_forward(self.cross_attention(hidden, memory[:, self.index], packing))


class Decoder(nn.Module):
    def __init__(self, config: YoMindConfig) -> None:
        super().__init__()
        self.tokens = nn.Embedding(config.vocab_size, config.decoder_width)
        self.positions = nn.Embedding(config.max_positions, config.decoder_width)
        self.blocks = nn.ModuleList(DecoderBlock(config, index) for index in range(config.decoder_layers))
        self.norm = nn.LayerNorm(config.decoder_width)

    def forward(self, ids: Tensor, memory: Tensor, mask: Tensor | None = None, cache: DecoderCache = None) -> Tensor:
        """Return the final states, (unmasked tokens, width), in row-major order.

        Args:
            ids: (batch, length), following whatever `cache` holds; (trials, beams) with a `BeamCache`
            memory: (trials, layers, 2, heads, fMRI tokens, head width); batch is a multiple of trials
            mask: (batch, length), False at the padding on the right
        """
        if isinstance(cache, BeamCache):
            positions, attention_mask = cache.positions, cache.attention_mask[:, None]
        else:
            past_length = 0 if cache is None else cache.get_seq_length()
            slots = torch.arange(past_length + ids.shape[1], device=ids.device)
            positions, attention_mask = slots[past_length:], slots[past_length:, None] >= slots
        packing = Packing(ids.shape, mask)
        hidden = packing.pack(self.tokens(ids).to(self.norm.weight.dtype) + self.positions(positions))
        for block in self.blocks:
            hidden = block(hidden, memory, attention_mask, packing, cache)
        return self.norm(hidden)

    def get_output_weights(self, vocabulary: Tensor | None) -> Tensor:
        """Return the (tokens, width) output weights of the ids in `vocabulary`, or of all if it is None."""
        return self.tokens.weight if vocabulary is None else self.tokens.weight[vocabulary]

    def compute_caption_losses(
        self,
        prompt: list[int],
        labels: Tensor,
        memory: Tensor,
        vocabulary: Tensor | None,
        mixture: CaptionMixture | None = None,
    ) -> Tensor:
        """Return equation 5 per token, (captions,), for (captions, length) labels. Only labeled positions get logits.

        A label in the closed `vocabulary` is scored by the softmax over that vocabulary, as in generation. Any other
        label is scored by the softmax over all of GPT-2's tokens.
        """
        ids = torch.cat([labels.new_tensor(prompt).expand(len(labels), -1), labels[:, :-1].clamp(min=0)], 1)
        label_mask = labels != IGNORE_INDEX
        input_mask = F.pad(label_mask, (len(prompt) - 1, 0), value=True)
        states = self(ids, memory, input_mask)[F.pad(label_mask, (len(prompt) - 1, 0))[input_mask]]
        targets = labels[label_mask]
        indices, in_vocabulary = (targets, None) if vocabulary is None else search_keys(vocabulary, targets)
        losses = compute_cross_entropies(states, self.get_output_weights(vocabulary), indices)
        if in_vocabulary is not None and (is_outside := ~in_vocabulary).any():
            losses = losses.masked_scatter(
                is_outside,
                compute_cross_entropies(states[is_outside], self.get_output_weights(None), targets[is_outside]),
            )
        packing = Packing(labels.shape, label_mask)
        losses = packing.pad(losses[:, None])[..., 0]
        if mixture is None:
            return losses.sum(1) / label_mask.sum(1)
        log_q = packing.pad(F.linear(states, self.get_output_weights(vocabulary)).float().log_softmax(1))
        copy_weights = mixture.compute_copy_weights(log_q, build_contexts(labels, prompt[0])[:, :-1])
        scores = (mixture.score_tokens(copy_weights, labels, -losses) * label_mask[..., None]).sum(1)
        return -(mixture.log_prior + scores).logsumexp(1) / label_mask.sum(1)

    def compute_mean_probability(self, prompt: list[int], tokens: Tensor, memory: Tensor) -> Tensor:
        """Return the geometric mean of each caption's token probabilities, up to its first end token: (captions,)."""
        is_padding = F.pad(tokens == prompt[0], (1, 0)).cumsum(1)[:, :-1] > 0
        return (-self.compute_caption_losses(prompt, tokens.masked_fill(is_padding, IGNORE_INDEX), memory, None)).exp()


def compute_cross_entropies(states: Tensor, head: Tensor, targets: Tensor) -> Tensor:
    """Return the loss of each target, an index into `head`: (tokens,). The logits have the dtype of `head`."""
    block_count = math.ceil(len(states) * len(head) * head.itemsize / LOGITS_BYTES)
    pairs = zip(states.chunk(block_count), targets[:, None].chunk(block_count))
    return -torch.cat([F.linear(block, head).log_softmax(1).gather(1, indices) for block, indices in pairs])[
        :, 0
    ].float()
