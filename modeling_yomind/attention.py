"""The pre-norm transformer block that both the fMRI encoder and GPT-2 use."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def _is_cpu_bfloat16(values: Tensor) -> bool:
    return values.is_cpu and values.dtype == torch.bfloat16


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
    """Attend with (batch, heads, length, head width) inputs, and concatenate the heads: (batch, length, width)."""
    if _is_cpu_bfloat16(query):
        # The fused kernel is several times slower there, at the length of a caption.
        scores = (query * query.shape[3] ** -0.5) @ key.mT
        attended = (scores if mask is None else scores.masked_fill_(~mask, -torch.inf)).softmax(3) @ value
    else:
        attended = F.scaled_dot_product_attention(query, key, value, attn_mask=mask)
    return attended.transpose(1, 2).flatten(2)


class Block(nn.Module):
    """The weights of one block. Subclasses decide what attends to what."""

    def __init__(self, width: int, heads: int, activation: str, dropout: float = 0.0) -> None:
        super().__init__()
        self.heads, self.activation = heads, activation
        self.attention_norm = nn.LayerNorm(width)
        self.query_key_value = nn.Linear(width, 3 * width)
        self.attention_out = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp_in = nn.Linear(width, 4 * width)
        self.mlp_dropout = nn.Dropout(dropout)
        self.mlp_out = nn.Linear(4 * width, width)

    def split_heads(self, projections: Tensor) -> tuple[Tensor, ...]:
        """(batch, length, 3 * width) to queries, keys and values of (batch, heads, length, head width)."""
        return projections.unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4).unbind()

    def feed_forward(self, hidden: Tensor) -> Tensor:
        intermediate = self.mlp_in(self.mlp_norm(hidden))
        # Exact GELU is five times faster in bfloat16 on a CPU than GPT-2's tanh form,
        # and differs from it by less than the rounding error.
        intermediate = F.gelu(intermediate, approximate="none" if _is_cpu_bfloat16(intermediate) else self.activation)
        return hidden + self.mlp_out(self.mlp_dropout(intermediate))
