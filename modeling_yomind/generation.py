"""The options and the output of `YoMindModel.generate`."""

from dataclasses import dataclass
from difflib import get_close_matches
from inspect import signature
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin
from transformers.utils import ModelOutput

BATCH_TRIALS = 64
# Options that transformers' `generate` takes without declaring them.
UNDECLARED_OPTIONS = {"tokenizer", "assistant_tokenizer", "trust_remote_code"}
STEPWISE_OPTIONS = {"output_scores", "output_logits"}

type Options = dict[str, Any]  # keywords of transformers' `generate`


@dataclass
class CaptionOutput(ModelOutput):
    sequences: Tensor | None = None  # (rows, length)
    confidence: Tensor | None = None  # (rows,) from 0 to 1
    sequences_scores: Tensor | None = None
    scores: tuple[Tensor, ...] | None = None
    logits: tuple[Tensor, ...] | None = None
    beam_indices: Tensor | None = None


def resolve_options(options: Options, defaults: GenerationConfig, eos_token_id: int, max_length: int) -> Options:
    """Validate `options` and merge them over a `GenerationConfig`. Lengths become counts of new tokens."""
    valid_keys = {*vars(GenerationConfig()), *signature(GenerationMixin.generate).parameters, *UNDECLARED_OPTIONS}
    for key in options.keys() - valid_keys:
        if key in ("session", "run"):
            raise ValueError(f"generate takes no {key!r}. Pass it to the processor, which removes drift.")
        matches = get_close_matches(key, [*valid_keys, "subject", "session", "run", "check_input"], 1)
        raise ValueError(f"Unknown keyword {key!r}." + "".join(f" Did you mean {match!r}?" for match in matches))
    # An option with one of these values has no effect, and must not count as selecting a strategy.
    neutral: Options = {"use_cache": True, "num_return_sequences": 1}
    neutral |= {f"{name}_token_id": eos_token_id for name in ("bos", "eos", "pad")}
    neutral |= {f"output_{name}": False for name in ("attentions", "hidden_states", "scores", "logits")}
    merged = (options.get("generation_config") or defaults).to_diff_dict() | options
    options = {key: value for key, value in merged.items() if value not in (None, neutral.get(key))}
    for key in ("generation_config", "transformers_version", "_from_model_config"):
        options.pop(key, None)
    for total_key, new_key in (("max_length", "max_new_tokens"), ("min_length", "min_new_tokens")):
        if total_key in options:
            options.setdefault(new_key, max(options.pop(total_key) - 1, 0))
    if not 1 <= options.get("max_new_tokens", 1) <= max_length:
        raise ValueError(f"max_new_tokens is {options['max_new_tokens']}; it must be from 1 to {max_length}.")
    if options.keys() & STEPWISE_OPTIONS and not options.keys() & {"num_beams", "do_sample"}:
        raise ValueError("The default decoding has no scores per step. Select a strategy too, such as num_beams=3.")
    if options.get("num_beams", 1) < 1:
        raise ValueError(f"num_beams is {options['num_beams']}; it must be 1 or more.")
    return options


def concatenate_outputs(outputs: list[dict[str, Tensor]], rows: list[int], eos_token_id: int) -> CaptionOutput:
    """Join the batches of the trials `rows` in ascending order of trial, and prepend the start token."""
    length = max(output["sequences"].shape[1] for output in outputs)
    batches = [output["sequences"] for output in outputs]
    sequences = torch.cat([F.pad(batch, (0, length - batch.shape[1]), value=eos_token_id) for batch in batches])
    order = torch.tensor(rows).repeat_interleave(len(sequences) // len(rows)).argsort(stable=True)
    length = int((sequences != eos_token_id).sum(1).max()) + 1
    # Scores per step are requested only when there is a single batch.
    fields: Options = {**outputs[0], "sequences": F.pad(sequences[order, :length], (1, 0), value=eos_token_id)}
    if "confidence" in outputs[0]:
        fields["confidence"] = torch.cat([output["confidence"] for output in outputs])[order]
    return CaptionOutput(**fields)
