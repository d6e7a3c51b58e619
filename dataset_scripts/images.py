"""Lookup, validation and encoding of the stimuli's images."""

import io
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image

from dataset_scripts.captions import IMAGE_SUFFIX, match_names
from dataset_scripts.directories import list_files
from dataset_scripts.image_decoding import decode_image
from dataset_scripts.messages import format_truncated_list, read_bytes, wrap_read_errors
from dataset_scripts.records import ImageLoader

MAX_IMAGE_BYTES = 200_000_000


def find_images(directory: Path, stimuli: Iterable[str]) -> ImageLoader:
    """Find each stimulus's file under `directory`, by path, file name or stem. A missing file is an error."""
    stimuli = list(dict.fromkeys(stimuli))
    names = {stimulus: stimulus for stimulus in stimuli if _contains_file(directory, Path(stimulus))}
    if len(names) < len(stimuli):
        names = match_names(list_images(directory), stimuli) | names
    if missing := [stimulus for stimulus in stimuli if stimulus not in names]:
        raise FileNotFoundError(
            f"{directory} has no image for {len(missing):,} of the stimuli: {format_truncated_list(missing, 20)}."
        )
    return open_image_files({stimulus: directory / name for stimulus, name in names.items()})


def list_images(directory: Path) -> list[str]:
    """List the relative paths of the image files under `directory`, recursively."""
    if not directory.is_dir():
        raise FileNotFoundError(f"There is no directory of images {directory}.")
    paths = list_files(directory)
    return [path.relative_to(directory).as_posix() for path in paths if IMAGE_SUFFIX.search(path.name)]


def open_image_files(paths: dict[str, Path]) -> ImageLoader:
    return ImageLoader(lambda stimulus: read_bytes(paths[stimulus], MAX_IMAGE_BYTES), paths.__getitem__)


def _contains_file(directory: Path, path: Path) -> bool:
    return not path.is_absolute() and ".." not in path.parts and (directory / path).is_file()


def encode_image(images: ImageLoader, stimulus: str) -> bytes:
    """Return the bytes of the stimulus's image file, after checking that they decode. An array is encoded as PNG."""
    with wrap_read_errors(f"{images.file(stimulus)} (stimulus {stimulus})", Image.DecompressionBombError, SyntaxError):
        content = images.load(stimulus)
        if isinstance(content, np.ndarray):
            buffer = io.BytesIO()
            Image.fromarray(content).save(buffer, "PNG", compress_level=1)
            return buffer.getvalue()
        decode_image(content)
    return content
