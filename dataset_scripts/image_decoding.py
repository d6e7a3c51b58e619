"""The only decoder of image files, so that validation, CLIP and reports get the same pixels."""

import io

import numpy as np
from PIL import Image, ImageOps

MAX_PIXEL_COUNT = 80_000_000
BACKGROUND_GRAY = 128  # black and white drawings both stay visible on it
WHITE_LEVELS = (255, 2**16 - 1)


def decode_image(encoded: bytes) -> Image.Image:
    """Decode an image of any mode and bit depth as upright 8-bit RGB, with transparency composited onto gray."""
    image: Image.Image = Image.open(io.BytesIO(encoded))
    if image.width * image.height > MAX_PIXEL_COUNT:
        raise Image.DecompressionBombError(
            f"it has {image.width:,} x {image.height:,} pixels, and the limit is {MAX_PIXEL_COUNT:,}"
        )
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        image = _convert_to_8_bit(image)
    if not image.has_transparency_data:
        return image.convert("RGB")
    background = Image.new("RGBA", image.size, (BACKGROUND_GRAY,) * 3)
    return Image.alpha_composite(background, image.convert("RGBA")).convert("RGB")


def _convert_to_8_bit(image: Image.Image) -> Image.Image:
    """Scale by the smallest standard range that contains the values, else by their range. Pillow would clip."""
    values = np.nan_to_num(np.asarray(image, np.float32), posinf=0, neginf=0)
    black, maximum = min(float(values.min()), 0), float(values.max())
    # Resampling leaves floating-point images slightly outside 0 to 1.
    if image.mode == "F" and black > -0.1 and maximum < 1.1:
        black, white = 0, 1.0
    else:
        white = next((level for level in WHITE_LEVELS if black == 0 and maximum <= level), max(maximum, 0))
    gray = Image.fromarray(((values - black) * (255 / (white - black))).clip(0, 255).round().astype(np.uint8))
    if "transparency" in image.info:
        gray.putalpha(Image.fromarray(values != image.info["transparency"]))
    return gray
