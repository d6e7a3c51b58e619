"""Stable Diffusion: its autoencoder, and image-to-image sampling."""

import hashlib
from collections.abc import Sequence

import numpy as np
import torch
from diffusers import AutoencoderKL, DDIMScheduler, StableDiffusionImg2ImgPipeline
from PIL import Image

from yomind.core.devices import get_default_device, get_fast_dtype
from yomind.reconstruction.settings import Settings, resize_to_square


class StableDiffusion:
    """Latents are flat, and omit Stable Diffusion's scale factor, which a linear map would absorb.

    With `latents_only`, only the autoencoder is loaded. Weights must be safetensors.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings, device = settings, get_default_device()
        options = {"dtype": get_fast_dtype(device), "use_safetensors": True}
        name, subfolder = (settings.vae, None) if settings.vae else (settings.diffusion_model, "vae")
        self.vae = AutoencoderKL.from_pretrained(name, subfolder=subfolder, **options).to(device)
        if not settings.latents_only:
            # The safety checker replaces images with black ones, which would be scored as reconstructions.
            self.pipeline = StableDiffusionImg2ImgPipeline.from_pretrained(
                settings.diffusion_model, vae=self.vae, safety_checker=None, requires_safety_checker=False, **options
            ).to(device)
            self.pipeline.scheduler = DDIMScheduler.from_config(self.pipeline.scheduler.config, clip_sample=False)
            self.pipeline.set_progress_bar_config(disable=True)
            self.vae.enable_slicing()

    @torch.no_grad()
    def encode_images(self, images: Sequence[Image.Image]) -> torch.Tensor:
        """Return (images, latent_size), the mean of each posterior."""
        pixels = torch.from_numpy(
            np.stack([np.asarray(resize_to_square(image, self.settings.size)) for image in images])
        )
        inputs = (pixels.permute(0, 3, 1, 2) / 127.5 - 1).to(self.vae.device, self.vae.dtype)
        return self.vae.encode(inputs).latent_dist.mode().flatten(1).float().cpu()

    @torch.no_grad()
    def decode_latent(self, latent: torch.Tensor) -> Image.Image:
        """Return the image of one `latent`, (latent_size,)."""
        side = self.settings.size // 2 ** (len(self.vae.config.block_out_channels) - 1)
        pixels = self.vae.decode(latent.view(1, -1, side, side).to(self.vae.device, self.vae.dtype)).sample[0]
        return _convert_to_image((pixels.float().permute(1, 2, 0).cpu().numpy() + 1) / 2)

    def sample_images(self, initial_image: Image.Image, caption: str, stimulus: str) -> list[Image.Image]:
        """Return samples that start from `initial_image` and are conditioned on `caption`."""
        # One CPU generator per stimulus, so that its noise depends neither on other stimuli nor on the device.
        seed = int.from_bytes(hashlib.sha256(f"{self.settings.seed} {stimulus}".encode()).digest()[:7])
        samples = self.pipeline(
            prompt=caption,
            image=[resize_to_square(initial_image, self.settings.output_size)] * self.settings.samples,
            strength=self.settings.strength,
            num_inference_steps=self.settings.steps,
            guidance_scale=self.settings.guidance,
            num_images_per_prompt=self.settings.samples,
            eta=0.0,
            generator=torch.Generator().manual_seed(seed),
            output_type="np",
        ).images
        return [_convert_to_image(pixels) for pixels in samples]


def _convert_to_image(pixels: np.ndarray) -> Image.Image:
    """Convert (height, width, 3) values from 0 to 1. NaN is refused, as it would be saved and scored as black."""
    if not np.isfinite(pixels).all():
        raise FloatingPointError("The decoded image has NaN values. Lower guidance, or check vae and diffusion_model.")
    return Image.fromarray((255 * pixels.clip(0, 1)).round().astype(np.uint8))
