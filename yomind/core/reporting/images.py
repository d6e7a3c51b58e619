"""Images embedded in a page."""

import base64
import io
from pathlib import Path

from markupsafe import Markup
from PIL import Image

from dataset_scripts.image_decoding import decode_image

ImageSource = Image.Image | bytes | Path | str


def encode_data_uri(image: ImageSource, size: int = 224, format: str = "JPEG") -> str:
    """Return `image` as a `data:` URI, at most `size` pixels a side. PNG keeps a PIL image's transparency."""
    if not isinstance(image, Image.Image):
        image = decode_image(image if isinstance(image, bytes) else Path(image).read_bytes())
    thumbnail = image.convert("RGBA" if format == "PNG" else "RGB")
    thumbnail.thumbnail((size, size))
    buffer = io.BytesIO()
    thumbnail.save(buffer, format, quality=75)
    return f"data:image/{format.lower()};base64,{base64.b64encode(buffer.getvalue()).decode()}"


class Thumbnails:
    """Images embedded once each, as CSS classes, however many cards show them."""

    def __init__(self, size: int = 224) -> None:
        self._size = size
        self._images: dict[str, tuple[int, str]] = {}  # by name: the index of the CSS class, and the data URI

    def add(self, name: str, image: ImageSource | None) -> None:
        """Embed `image` under `name`, unless that name already has one."""
        if image is not None and name not in self._images:
            self._images[name] = len(self._images), encode_data_uri(image, self._size)

    def tag(self, name: str) -> Markup:
        """Return an element that displays the image `name`, or empty markup if there is no such image."""
        if name not in self._images:
            return Markup()
        element = Markup('<div class="thumbnail image{}" role="img" aria-label="{}"></div>')
        return element.format(self._images[name][0], name)

    def render_css(self) -> Markup:
        return Markup(
            "\n".join(f".image{index}{{background-image:url({uri})}}" for index, uri in self._images.values())
        )
