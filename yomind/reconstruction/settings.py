"""The settings of image reconstruction. The defaults are those of Takagi and Nishimoto (2023)."""

from dataclasses import dataclass

from PIL import Image

VALID_SIDES = range(16, 2049, 8)
MAX_GUIDANCE = 100


@dataclass(frozen=True)
class Settings:
    """The `settings` of metrics.json. `reconstruct` documents each field."""

    diffusion_model: str = "CompVis/stable-diffusion-v1-4"
    vae: str | None = None
    latents_only: bool = False
    size: int = 320
    output_size: int = 512
    steps: int = 50
    strength: float = 0.8
    guidance: float = 5.0
    samples: int = 5
    seed: int = 42

    def __post_init__(self) -> None:
        if self.size not in VALID_SIDES or self.output_size not in VALID_SIDES:
            raise ValueError(
                f"size is {self.size} and output_size is {self.output_size}; each must be a multiple of 8 from "
                f"{VALID_SIDES[0]} to {VALID_SIDES[-1]}."
            )
        if not 0 < self.strength <= 1 or self.steps * self.strength < 1:
            raise ValueError(
                f"strength is {self.strength} and steps is {self.steps}; strength must lie in (0, 1], and their "
                "product, the number of steps that run, must be 1 or more."
            )
        if not 0 <= self.guidance <= MAX_GUIDANCE:
            raise ValueError(f"guidance is {self.guidance}; it must be from 0 to {MAX_GUIDANCE}.")
        if self.samples < 1 or self.seed < 0:
            raise ValueError(f"samples is {self.samples} and seed is {self.seed}; they must be at least 1 and 0.")


def resize_to_square(image: Image.Image, side: int) -> Image.Image:
    """Resize without cropping, since the subject saw the whole image."""
    return image.resize((side, side), Image.Resampling.LANCZOS)
