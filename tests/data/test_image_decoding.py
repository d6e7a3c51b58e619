"""Images of any mode and bit depth."""

import io

import numpy as np
import pytest
from PIL import Image

from dataset_scripts import image_decoding, images
from dataset_scripts.image_decoding import decode_image

GRAY = np.arange(256, dtype=np.uint8).reshape(16, 16)


def encode_image(image, file_format, **options):
    buffer = io.BytesIO()
    image.save(buffer, file_format, **options)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("values", "file_format"),
    [
        *((GRAY.astype(np.uint16) * 257, file_format) for file_format in ("PNG", "TIFF", "PPM")),
        ((GRAY.astype(np.uint16) * 257).astype(">u2"), "TIFF"),
        (GRAY.astype(np.int32), "TIFF"),
        (GRAY.astype(np.int32) * 2**23, "TIFF"),
        (GRAY.astype(np.float32), "TIFF"),
        (GRAY.astype(np.float32) / 255, "TIFF"),
        (GRAY.astype(np.float32) / 127.5 - 1, "TIFF"),
    ],
)
def test_every_bit_depth_equals_the_8_bit_image(values, file_format):
    decoded = decode_image(encode_image(Image.fromarray(values), file_format))
    np.testing.assert_array_equal(decoded, np.dstack([GRAY] * 3))


@pytest.mark.parametrize("mode", ["L", "P", "LA", "RGBA", "CMYK", "LAB"])
def test_opaque_modes_preserve_gray_levels(mode):
    image = Image.fromarray(GRAY).convert("RGB" if mode == "LAB" else "L").convert(mode)
    np.testing.assert_allclose(np.asarray(decode_image(encode_image(image, "TIFF")), int)[..., 1], GRAY, atol=2)


@pytest.mark.parametrize("foreground", [0, 255])
@pytest.mark.parametrize("mode", ["RGBA", "LA", "palette", "16-bit"])
def test_drawing_on_a_transparent_background_stays_visible(mode, foreground):
    is_foreground = np.eye(8, dtype=bool)
    if mode == "palette":
        image, options = Image.fromarray(is_foreground.astype(np.uint8)), {"transparency": 0}
        image.putpalette([foreground] * 6)
    elif mode == "16-bit":
        image, options = (
            Image.fromarray(np.where(is_foreground, foreground * 257, 1).astype(np.uint16)),
            {"transparency": 1},
        )
    else:
        image, options = Image.new(mode[:-1], (8, 8), (foreground,) * (len(mode) - 1)), {}
        image.putalpha(Image.fromarray(is_foreground))
    decoded = np.asarray(decode_image(encode_image(image, "PNG", **options)))
    np.testing.assert_array_equal(decoded[..., 0], np.where(is_foreground, foreground, 128))


@pytest.mark.parametrize(("module", "limit"), [(image_decoding, "MAX_PIXEL_COUNT"), (images, "MAX_IMAGE_BYTES")])
def test_error_names_the_oversized_image(module, limit, tmp_path, monkeypatch):
    monkeypatch.setattr(module, limit, 20)
    Image.fromarray(GRAY).save(tmp_path / "large.png")
    with pytest.raises(ValueError, match="large.png.* the limit is 20"):
        images.encode_image(images.find_images(tmp_path, ["large"]), "large")
