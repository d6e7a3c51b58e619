"""The frozen language model: its tokenizer, its weights under the decoder's names, and tokenized captions."""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import torch
from tokenizers import ByteLevelBPETokenizer
from torch import Tensor
from transformers import (
    AutoConfig,
    AutoTokenizer,
    GPT2Config,
    GPT2LMHeadModel,
    PreTrainedConfig,
    PreTrainedTokenizerFast,
)

from modeling_yomind.ngrams import TOKEN_BITS
from yomind.core.pretrained_names import RANDOM

END = "<|endoftext|>"
BLOCK_NAMES = {
    "ln_1": "attention_norm",
    "attn.c_attn": "query_key_value",
    "attn.c_proj": "attention_out",
    "ln_2": "mlp_norm",
    "mlp.c_fc": "mlp_in",
    "mlp.c_proj": "mlp_out",
}


class LanguageModel(NamedTuple):
    tokenizer: PreTrainedTokenizerFast
    config: dict[str, int]  # for YoMindConfig
    weights: dict[str, Tensor]  # for the decoder; empty if it is to stay random


def normalize_caption(caption: str) -> str:
    """Normalize the first letter and final period, so that "A dog." and "a dog" give the same tokens."""
    text = " ".join((caption.lower() if caption.isupper() else caption).split()).removesuffix(".").rstrip()
    is_acronym = text[:2].isalpha() and text[:2].isupper()
    return " " + (text if is_acronym else text[:1].lower() + text[1:])


def tokenize_captions(
    tokenizer: PreTrainedTokenizerFast, captions: Sequence[Sequence[str]], max_length: int
) -> list[list[list[int]]]:
    """Return token ids for each caption of each stimulus, at full length and without the end token."""
    texts = [normalize_caption(caption) for group in captions for caption in group]
    ids = tokenizer(texts, add_special_tokens=False, split_special_tokens=True, verbose=False)["input_ids"]
    if len(longest := max(ids, key=len)) > max_length:
        raise ValueError(
            f"A caption has {len(longest):,} tokens, and the language model takes at most {max_length:,}. Shorten "
            f"{texts[ids.index(longest)][:60].strip()!r}..."
        )
    remaining = iter(ids)
    return [list(islice(remaining, len(group))) for group in captions]


def load_language_model(name: str, training_captions: Sequence[Sequence[str]]) -> LanguageModel:
    """Load a GPT-2. "random" has no weights, and a small tokenizer fitted to the training captions."""
    if name == RANDOM:
        bpe = ByteLevelBPETokenizer()
        texts = (normalize_caption(caption) for group in training_captions for caption in group)
        bpe.train_from_iterator(texts, vocab_size=2000, special_tokens=[END], show_progress=False)
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=bpe, eos_token=END, bos_token=END)
        return LanguageModel(tokenizer, {"vocab_size": len(tokenizer), "end_token": tokenizer.eos_token_id}, {})

    source = AutoConfig.from_pretrained(name, trust_remote_code=False)
    _require_standard_gpt2(name, source)
    gpt2, loading_info = GPT2LMHeadModel.from_pretrained(
        name, use_safetensors=True, dtype="float32", output_loading_info=True
    )
    if missing_keys := sorted(loading_info["missing_keys"]):
        raise ValueError(f"language_model {name} lacks {len(missing_keys)} weights, such as {missing_keys[0]}.")
    if not torch.equal(gpt2.lm_head.weight, gpt2.transformer.wte.weight):
        raise ValueError(
            f"language_model {name} has an untied output layer, but the decoder needs tie_word_embeddings = True. "
            "Use a standard GPT-2, such as openai-community/gpt2."
        )
    tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if tokenizer.eos_token_id not in range(source.vocab_size):
        raise ValueError(
            f"The tokenizer of language_model {name} has eos_token_id = {tokenizer.eos_token_id}; expected an id "
            f"below vocab_size = {source.vocab_size}."
        )
    config = {"vocab_size": source.vocab_size, "end_token": tokenizer.eos_token_id, "max_positions": source.n_positions}
    config |= {"decoder_width": source.n_embd, "decoder_layers": source.n_layer, "decoder_heads": source.n_head}
    return LanguageModel(tokenizer, config, convert_gpt2_weights(gpt2))


def _require_standard_gpt2(name: str, config: PreTrainedConfig) -> None:
    """Raise `ValueError` if the decoder would compute `config` differently from transformers."""
    advice = "Use a standard GPT-2, such as openai-community/gpt2."
    if not isinstance(config, GPT2Config) or config.vocab_size >= 2**TOKEN_BITS:
        raise ValueError(f"language_model {name} is not a GPT-2 with under {2**TOKEN_BITS:,} tokens. {advice}")
    supported_values = {
        "activation_function": ("gelu_new", "gelu_fast", "gelu_pytorch_tanh"),  # all are GELU's tanh form
        "n_inner": (4 * config.n_embd, None),
        "layer_norm_epsilon": (1e-5,),
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
    }
    for key, values in supported_values.items():
        if getattr(config, key) not in values:
            raise ValueError(
                f"language_model {name} has {key} = {getattr(config, key)!r}, but the decoder computes only "
                f"{values[0]!r}. {advice}"
            )


def convert_gpt2_weights(gpt2: GPT2LMHeadModel) -> dict[str, Tensor]:
    """Return GPT-2's weights as the decoder's state dict. GPT-2 stores the transpose of an `nn.Linear` weight."""
    source = gpt2.transformer.state_dict()
    weights = {"tokens.weight": source["wte.weight"], "positions.weight": source["wpe.weight"]}
    for suffix in ("weight", "bias"):
        weights[f"norm.{suffix}"] = source[f"ln_f.{suffix}"]
        for layer in range(gpt2.config.n_layer):
            for gpt2_name, decoder_name in BLOCK_NAMES.items():
                weights[f"blocks.{layer}.{decoder_name}.{suffix}"] = source[f"h.{layer}.{gpt2_name}.{suffix}"].t()
    return weights
