"""The transformer that all subjects share, from an input layer's features to fMRI tokens."""

from torch import Tensor, nn

from .attention import Block, attend
from .configuration_yomind import YoMindConfig
from .input_layers import SubjectInput


class EncoderBlock(Block):
    def forward(self, hidden: Tensor) -> Tensor:
        attended = attend(*self.split_heads(self.query_key_value(self.attention_norm(hidden))))
        return self.feed_forward(hidden + self.attention_out(attended))


class Encoder(nn.Module):
    def __init__(self, config: YoMindConfig, projection: nn.Module) -> None:
        super().__init__()
        self.input_class: type[SubjectInput] = config.input_layer_class
        self.project = projection
        self.positions = nn.Embedding(1 + config.num_patches, config.encoder_width)  # row 0 is the CLS token
        self.blocks = nn.Sequential(
            *(
                EncoderBlock(config.encoder_width, config.encoder_heads, "none", config.encoder_dropout)
                for _ in range(config.encoder_layers)
            )
        )
        self.norm = nn.LayerNorm(config.encoder_width)

    def forward(self, features: Tensor) -> Tensor:
        """Map (trials, patches, feature width) to fMRI tokens, (trials, 1 + patches, width), CLS first."""
        tokens = self.project(self.input_class.prepend_cls_token(features.to(self.positions.weight.dtype)))
        return self.norm(self.blocks(tokens + self.positions.weight)).tanh()
