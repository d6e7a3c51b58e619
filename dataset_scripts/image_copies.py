"""Recognizing an image after it was re-saved, resized or recompressed.

A fingerprint is the hexadecimal form of a hash of the pixels, a hash of the encoding, and a thumbnail. A binary
perceptual hash would be smaller, but it gives distinct drawings on a plain background equal values.
"""

import io
from collections.abc import Iterable, Mapping

import numpy as np
import scipy.sparse
import xxhash
from PIL import Image
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from dataset_scripts.image_decoding import decode_image

HASH_BYTES = 8
LUMA_SIZE, CHROMA_SIZE = 16, 4
THUMBNAIL_START, LUMA_BYTES = 2 * HASH_BYTES, LUMA_SIZE**2
FINGERPRINT_BYTES = THUMBNAIL_START + LUMA_BYTES + 2 * CHROMA_SIZE**2
CANDIDATE_COUNT = 8  # the nearest references that each image is compared with
BATCH_SIZE = 8192

# The largest difference between thumbnails, in levels of 255, and its RMS as a fraction of the image's contrast.
# Images with one size and codec setting probably come from one generator, so they must be almost equal.
SAME_ENCODING_LEVELS, SAME_ENCODING_FRACTION = 2, 0.02
PLAIN_LEVELS, DETAILED_LEVELS, MAX_FRACTION = 5, 16, 0.15


def compute_fingerprint(content: bytes) -> str:
    """Return the fingerprint of an encoded image."""
    with Image.open(io.BytesIO(content)) as encoded:
        encoding = repr((encoded.size, encoded.format, getattr(encoded, "quantization", None)))
    image = decode_image(content)
    luma, *chroma = image.resize((LUMA_SIZE, LUMA_SIZE), Image.Resampling.BILINEAR).convert("YCbCr").split()
    parts = [xxhash.xxh3_64_digest(image.tobytes(), seed=image.width), xxhash.xxh3_64_digest(encoding.encode())]
    parts += [luma.tobytes(), *(plane.reduce(LUMA_SIZE // CHROMA_SIZE).tobytes() for plane in chroma)]
    return b"".join(parts).hex()


def decode_fingerprints(fingerprints: Iterable[str]) -> np.ndarray:
    """Return (images, FINGERPRINT_BYTES) uint8."""
    return np.frombuffer(bytearray.fromhex("".join(fingerprints)), np.uint8).reshape(-1, FINGERPRINT_BYTES)


def find_copies(queries: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Return (pairs, 2) indices into two results of `decode_fingerprints`, with a pair or more per copied query."""
    if not len(queries) or not len(references):
        return np.empty((0, 2), np.int64)
    by_pixels = {row[:HASH_BYTES].tobytes(): index for index, row in enumerate(references)}
    exact_matches = np.array([by_pixels.get(row[:HASH_BYTES].tobytes(), -1) for row in queries])
    copies = [np.stack([np.arange(len(queries)), exact_matches], axis=1)[exact_matches >= 0]]
    # Noise averages out over a cell, so the cells of a copy differ by a few levels at most.
    distances, neighbors = KDTree(_compute_cells(references)).query(
        _compute_cells(queries), CANDIDATE_COUNT, distance_upper_bound=2 * DETAILED_LEVELS
    )
    is_near = np.isfinite(distances)
    candidates = np.stack([np.nonzero(is_near)[0], np.asarray(neighbors)[is_near]], axis=1)
    for start in range(0, len(candidates), BATCH_SIZE):
        pairs = candidates[start : start + BATCH_SIZE]
        copies.append(pairs[_compare_thumbnails(queries[pairs[:, 0]], references[pairs[:, 1]])])
    return np.concatenate(copies)


def group_copies(fingerprints: Mapping[str, str]) -> dict[str, str]:
    """Map each stimulus to the first, in sorted order, of the stimuli that show its image."""
    names = sorted(fingerprints)
    decoded = decode_fingerprints(fingerprints[name] for name in names)
    pairs = find_copies(decoded, decoded)
    links = scipy.sparse.coo_array((np.ones(len(pairs)), tuple(pairs.T)), (len(names), len(names)))
    representatives: dict[int, str] = {}
    components = connected_components(links, directed=False)[1]
    return {name: representatives.setdefault(component, name) for name, component in zip(names, components)}


def format_layout_words(fingerprint: str) -> list[str]:
    """Return a word per cell of the image for its coarse brightness or color. Similar images share words."""
    cells = _compute_cells(decode_fingerprints([fingerprint]))[0]
    return [f"cell{index}_{level // 32:.0f}" for index, level in enumerate(cells)]


def _compute_cells(fingerprints: np.ndarray) -> np.ndarray:
    """Return (images, 24): the mean luma of 4 by 4 cells, and the mean chroma of 4 rows in each of two planes."""
    thumbnails = fingerprints[:, THUMBNAIL_START:]
    luma = thumbnails[:, :LUMA_BYTES].reshape(-1, 4, LUMA_SIZE // 4, 4, LUMA_SIZE // 4).mean((2, 4))
    return np.hstack([luma.reshape(-1, 16), thumbnails[:, LUMA_BYTES:].reshape(-1, 8, CHROMA_SIZE).mean(2)])


def _compare_thumbnails(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return (pairs,) whether two rows of fingerprints show one image. Flat thumbnails never match."""
    thumbnails = first[:, THUMBNAIL_START:].astype(np.float32)
    differences = thumbnails - second[:, THUMBNAIL_START:]
    luma = thumbnails[:, :LUMA_BYTES]
    is_detailed = np.median(np.abs(luma - np.median(luma, axis=1, keepdims=True)), axis=1) > PLAIN_LEVELS
    is_same_encoding = (first[:, HASH_BYTES:THUMBNAIL_START] == second[:, HASH_BYTES:THUMBNAIL_START]).all(1)
    max_levels = np.select([is_same_encoding, is_detailed], [SAME_ENCODING_LEVELS, DETAILED_LEVELS], PLAIN_LEVELS)
    max_fractions = np.where(is_same_encoding, SAME_ENCODING_FRACTION, MAX_FRACTION)
    # Rounding to whole levels adds noise, which also hides the differences between images of low contrast.
    errors = np.maximum(_compute_contrast(differences), 0.3)
    return (np.abs(differences).max(1) <= max_levels) & (errors <= max_fractions * _compute_contrast(thumbnails))


def _compute_contrast(thumbnails: np.ndarray) -> np.ndarray:
    """Return (images,) the root of the summed variances of the three planes."""
    planes = np.split(thumbnails, [LUMA_BYTES, LUMA_BYTES + CHROMA_SIZE**2], axis=1)
    return np.sqrt(np.sum([plane.var(1) for plane in planes], axis=0))
