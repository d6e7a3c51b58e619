"""An image-text-to-text model that answers one prompt about many images."""

from collections.abc import Sequence

import torch
from transformers import AutoModelForImageTextToText, AutoProcessor, BatchFeature

from dataset_scripts.image_decoding import decode_image
from dataset_scripts.text_files import normalize_text
from yomind.core.devices import get_default_device, get_fast_dtype

# The input size of the paper's captioner. Some models would use thousands of tokens at full resolution.
MAX_IMAGE_SIDE = 512


class VisionLanguageModel:
    """Greedy decoding, so that an image's text does not depend on the others in its batch."""

    def __init__(self, name: str, prompt: str, max_new_tokens: int, trust_remote_code: bool = False) -> None:
        self.prompt, self.max_new_tokens, device = prompt, max_new_tokens, get_default_device()
        try:
            self.processor = AutoProcessor.from_pretrained(name, trust_remote_code=trust_remote_code)
            model = AutoModelForImageTextToText.from_pretrained(
                name, dtype=get_fast_dtype(device), use_safetensors=True, trust_remote_code=trust_remote_code
            )
        except ImportError as error:
            raise ValueError(f'{error} Run `pip install ".[describe]"` in a clone of Yo\'Mind.') from error
        except (OSError, ValueError) as error:
            cause = str(error).partition("\n")[0]  # the rest can list every architecture
            raise ValueError(
                f"{name} does not load as an image-text-to-text model: {cause} Choose another model, set "
                "trust_remote_code if you trust its custom code, or pass its text as import_file."
            ) from error
        self.model = model.to(device)
        tokenizer = self.processor.tokenizer
        tokenizer.padding_side = "right" if model.config.is_encoder_decoder else "left"
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    @torch.no_grad()
    def generate_texts(self, encoded_images: Sequence[bytes]) -> list[tuple[str, bool]]:
        """Return each image's text, and whether it was truncated at `max_new_tokens`."""
        inputs = self._build_inputs(encoded_images).to(self.model.device, self.model.dtype)
        tokenizer = self.processor.tokenizer
        # A repetition penalty would count the padding, which in some models is also a token that ends the text.
        sequences = self.model.generate(
            **inputs,
            max_new_tokens=self.max_new_tokens,
            do_sample=False,
            num_beams=1,
            repetition_penalty=1.0,
            pad_token_id=tokenizer.pad_token_id,
        )
        results = []
        for prompt_ids, output_ids in zip(inputs["input_ids"].tolist(), sequences.tolist()):
            if output_ids[: len(prompt_ids)] == prompt_ids:
                text = tokenizer.decode(output_ids[len(prompt_ids) :], skip_special_tokens=True)
            else:  # the model omits the prompt, or repeats it with other special tokens
                question, text = tokenizer.decode([prompt_ids, output_ids], skip_special_tokens=True)
                text = text.removeprefix(question)
            is_truncated = bool(tokenizer.decode(output_ids[-1:], skip_special_tokens=True))
            results.append((normalize_text(text), is_truncated))
        return results

    def _build_inputs(self, encoded_images: Sequence[bytes]) -> BatchFeature:
        images = [decode_image(image) for image in encoded_images]
        for image in images:
            image.thumbnail((MAX_IMAGE_SIDE, MAX_IMAGE_SIDE))
        if not self.processor.chat_template:
            return self.processor(images=images, text=[self.prompt] * len(images), return_tensors="pt")
        question = {"type": "text", "text": self.prompt}
        chats = [[{"role": "user", "content": [{"type": "image", "image": image}, question]}] for image in images]
        return self.processor.apply_chat_template(
            chats,
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            processor_kwargs={"padding": True},
        )
