"""The strategies of transformers' `generate` that search.py and consensus.py do not implement."""

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache, GenerationConfig, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from .decoder import Decoder
from .generation import STEPWISE_OPTIONS, Options
from .mixture import CaptionMixture, build_contexts
from .ngrams import search_keys


class GenerationAdapter(PreTrainedModel, GenerationMixin):
    """A temporary wrapper that gives a decoder the interface that transformers' `generate` needs."""

    _supports_sdpa = True

    def __init__(
        self,
        decoder: Decoder,
        prompt: list[int],
        vocabulary: Tensor | None,
        mixture: CaptionMixture | None,
        mean_token: Tensor | None,
    ) -> None:
        """`mean_token`, (width,), was subtracted from the decoder's token embeddings, unless it is None."""
        # A mixture needs the final states of the whole prefix, which one more layer of the cache holds.
        layer_count = len(decoder.blocks) + (mixture is not None)
        super().__init__(PreTrainedConfig(vocab_size=decoder.tokens.num_embeddings, num_hidden_layers=layer_count))
        self.decoder, self.prompt, self.vocabulary = decoder, prompt, vocabulary
        self.mixture, self.mean_token = mixture, mean_token

    def search(self, memory: Tensor, options: Options) -> dict[str, Tensor]:
        """Return the fields of `CaptionOutput`. The sequences exclude the prompt."""
        self.generation_config = GenerationConfig(
            **{f"{name}_token_id": self.prompt[0] for name in ("bos", "eos", "pad")}
        )
        ids = torch.tensor(self.prompt, device=memory.device).repeat(len(memory), 1)
        defaults = {"length_penalty": 0.0} if options.get("num_beams", 1) > 1 else {}
        output = self.generate(
            ids, attention_mask=torch.ones_like(ids), memory=memory, return_dict_in_generate=True, **defaults | options
        )
        keys = ("sequences_scores", "scores", "logits", "beam_indices") if options.keys() & STEPWISE_OPTIONS else ()
        return {"sequences": output.sequences[:, len(self.prompt) :], **{key: output.get(key) for key in keys}}

    def prepare_inputs_for_generation(self, input_ids: Tensor, **kwargs: Tensor | Cache | bool | None) -> Options:
        return super().prepare_inputs_for_generation(input_ids, **kwargs) | {"prefix": input_ids[:, len(self.prompt) :]}

    def _mix_captions(self, mixture: CaptionMixture, vocabulary: Tensor, states: Tensor, prefix: Tensor) -> Tensor:
        """Return next-token log-probabilities, (rows, 1, vocabulary), from the states before each token of `prefix`."""
        trials = torch.arange(len(states), device=states.device) * len(mixture.tokens) // len(states)
        mixture = mixture.select_trials(trials)
        log_q = F.linear(states, self.decoder.get_output_weights(vocabulary)).float().log_softmax(2)
        copy_weights = mixture.compute_copy_weights(log_q, build_contexts(prefix, self.prompt[0]))
        token_log_q = log_q.gather(2, search_keys(vocabulary, prefix)[0][..., None])[..., 0]
        prefix_scores = mixture.score_tokens(copy_weights[:, :-1], prefix, token_log_q).sum(1, keepdim=True)
        return mixture.compute_log_probabilities(log_q[:, -1:], copy_weights[:, -1:], prefix_scores)

    def forward(
        self,
        input_ids: Tensor,
        memory: Tensor,
        prefix: Tensor,
        cache: Cache | None = None,
        attention_mask: Tensor | None = None,
        **_: Tensor | bool | None,
    ) -> CausalLMOutputWithPast:
        states = self.decoder(input_ids, memory, cache=cache).unflatten(0, input_ids.shape)
        if self.mixture is not None and self.vocabulary is not None:
            if cache is not None:
                states = cache.update(states[:, None], states[:, None], len(self.decoder.blocks))[0][:, 0]
            logits = self._mix_captions(self.mixture, self.vocabulary, states[:, len(self.prompt) - 1 :], prefix)
        else:
            logits = F.linear(states[:, -1:], self.decoder.get_output_weights(self.vocabulary))
            if self.mean_token is not None:  # options such as `repetition_penalty` depend on the logits' sign
                logits = logits + (states[:, -1:] * self.mean_token).sum(2, keepdim=True)
        if self.vocabulary is not None:
            all_logits = logits.new_full((len(logits), 1, self.config.vocab_size), -torch.inf)
            logits = all_logits.index_copy_(2, self.vocabulary, logits)
        return CausalLMOutputWithPast(logits=logits, cache=cache)
