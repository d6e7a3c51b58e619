"""CLIP's image patch tokens and text tokens, mapped by its final norm and projection into the joint space."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import batched, islice
from typing import TYPE_CHECKING

import torch
from PIL.Image import Image
from safetensors import SafetensorError

from dataset_scripts.image_decoding import decode_image
from yomind.core.devices import get_default_device, get_fast_dtype
from yomind.core.pretrained_names import OPENAI_CLIP, RANDOM

if TYPE_CHECKING:
    import open_clip


class Clip:
    """An open_clip ViT by name, or a tiny untrained one for "random". Each component is loaded on first use."""

    def __init__(self, name: str = OPENAI_CLIP) -> None:
        self.name, self.device = name, get_default_device()

    @cached_property
    def tokenizer(self) -> "open_clip.SimpleTokenizer":
        import open_clip  # takes seconds, and is not needed if all tokens are cached

        return open_clip.SimpleTokenizer() if self.name == RANDOM else open_clip.get_tokenizer(self.name)

    @cached_property
    def _model_and_transform(self) -> tuple["open_clip.CLIP", Callable[..., torch.Tensor]]:
        import open_clip

        # Building a model draws random numbers, and the global state must not depend on what was cached.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            if self.name == RANDOM:
                vision_config = {"layers": 1, "width": 64, "patch_size": 8, "image_size": 56}
                model = open_clip.CLIP(32, vision_config, {"layers": 1, "width": 32, "heads": 2})
                transform = open_clip.image_transform(56, is_train=False)
            elif self.name.startswith(("hf-hub:", "local-dir:")):
                try:
                    # Without require_pretrained, a failed download leaves the weights random.
                    model, _, transform = open_clip.create_model_and_transforms(self.name, require_pretrained=True)
                except (RuntimeError, SafetensorError) as error:
                    cause = str(error).partition("\n")[0][:200]
                    raise OSError(
                        f"clip={self.name!r} could not be loaded ({cause}). Check the name and its files; a model "
                        "on the Hub needs a network connection the first time."
                    ) from error
            else:  # open_clip would give a bare architecture name random weights
                raise ValueError(f"clip is {self.name!r}; expected hf-hub:OWNER/NAME or local-dir:DIRECTORY.")
        if not (isinstance(model, open_clip.CLIP) and hasattr(model.visual, "class_embedding")):
            raise ValueError(f"{self.name} is not a CLIP with a ViT and a causal text tower, such as {OPENAI_CLIP}.")
        return model.eval().to(self.device, get_fast_dtype(self.device)), transform

    @torch.no_grad()
    def images(self, images: Sequence[bytes | Image]) -> list[torch.Tensor]:
        """Return (1 + image patches, clip_width) per image: its embedding, then its patches in row-major order."""
        model, transform = self._model_and_transform
        decoded_images = (image if isinstance(image, Image) else decode_image(image) for image in images)
        pixels = torch.stack([transform(image) for image in decoded_images]).to(model.visual.proj)
        outputs = model.visual.forward_intermediates(pixels, indices=1, normalize_intermediates=True, output_fmt="NLC")
        image_patches = outputs["image_intermediates"][0] @ model.visual.proj
        return list(torch.cat([outputs["image_features"][:, None], image_patches], 1).cpu())

    @torch.no_grad()
    def texts(self, texts: Sequence[str]) -> list[torch.Tensor]:
        """Return (1 + tokens, clip_width) per text: its embedding, then its tokens.

        A text that exceeds CLIP's context length is encoded in segments, and its embedding is their mean.
        """
        model, tokenizer = self._model_and_transform[0], self.tokenizer
        segments_by_text = [list(batched(tokenizer.encode(text), model.context_length - 2)) or [()] for text in texts]
        sequences = [
            torch.tensor([tokenizer.sot_token_id, *segment, tokenizer.eot_token_id])
            for segments in segments_by_text
            for segment in segments
        ]
        # The tower is causal, so omitting the padding after the longest sequence changes no state.
        token_ids = torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True).to(self.device)
        length = token_ids.shape[1]
        hidden = model.token_embedding(token_ids) + model.positional_embedding[:length]
        hidden = model.transformer(hidden, attn_mask=model.attn_mask[:length, :length])
        padded_states = (model.ln_final(hidden) @ model.text_projection).cpu()
        states = (padded[: len(sequence)] for padded, sequence in zip(padded_states, sequences))
        return [_join_segments(list(islice(states, len(segments)))) for segments in segments_by_text]


def _join_segments(segment_states: list[torch.Tensor]) -> torch.Tensor:
    """Return the mean of the end tokens' states, which is CLIP's embedding, then the states of the text's tokens."""
    embedding = torch.stack([states[-1] for states in segment_states]).mean(0, keepdim=True)
    return torch.cat([embedding, *(states[1:-1] for states in segment_states)])
