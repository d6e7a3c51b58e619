"""Maps as HTML: a translucent overlay on the image, and shaded words."""

import math
from itertools import groupby

import numpy as np
from markupsafe import Markup
from PIL import Image

from yomind.core.reporting import encode_data_uri
from yomind.transport_maps.measures import FLAT_TOLERANCE
from yomind.transport_maps.records import Plan

OUTLINED_MASS_FRACTION = 0.8  # as in the paper's figures
MAX_OPACITY, MAX_GAZE_POINTS, TOP_WORD_COUNT = 0.8, 40, 3


def normalize_by_maximum(mass: np.ndarray) -> np.ndarray:
    """Return `mass / mass.max()`, or zeros if the maximum is 0."""
    return mass / (mass.max(initial=0) or 1)


def compute_top_mass_mask(mass: np.ndarray) -> np.ndarray:
    """Select the fewest image patches that hold `OUTLINED_MASS_FRACTION`, and any that tie with the last of them."""
    descending = np.sort(mass, axis=None)[::-1].astype(float)
    threshold = descending[np.searchsorted(descending.cumsum(), OUTLINED_MASS_FRACTION * descending.sum())]
    return (mass >= threshold * (1 - FLAT_TOLERANCE)) & (mass > 0)


def render_overlay(mass: np.ndarray, gaze: np.ndarray | None = None) -> Markup:
    """Return an SVG for (grid, grid) `mass`: more opaque where there is less, with an outline and the gaze points."""
    grid, mask = len(mass), np.pad(compute_top_mass_mask(mass), 1)
    pixels = np.zeros((grid, grid, 4), np.uint8)
    pixels[..., 3] = np.round(255 * MAX_OPACITY * (1 - normalize_by_maximum(mass)))
    edges = [f"M{x - 1} {y}h1" for y, x in np.argwhere(mask[1:] != mask[:-1])]
    edges += [f"M{x} {y - 1}v1" for y, x in np.argwhere(mask[:, 1:] != mask[:, :-1])]
    points = np.empty((0, 2)) if gaze is None else grid * gaze[:: math.ceil(len(gaze) / MAX_GAZE_POINTS), :2]
    circles = Markup().join(Markup('<circle cx="{:.2f}" cy="{:.2f}" r="2%"/>').format(x, y) for x, y in points)
    return Markup(
        '<svg viewBox="0 0 {0} {0}"><image href="{1}" width="{0}" height="{0}"/><path d="{2}"/>{3}</svg>'
    ).format(grid, encode_data_uri(Image.fromarray(pixels), grid, "PNG"), "".join(edges), circles)


def _compute_mass_per_token(plan: Plan, region: str | None = None) -> np.ndarray:
    """Return (words,). Unlike `word_mass`, it is constant for a flat plan."""
    return plan.word_mass(region) / np.array([word.tokens for word in plan.words])


def compute_word_shades(plan: Plan) -> list[list[tuple[str, float]]]:
    """Return each text's words, each with a shade from 0 to 1."""
    pairs = zip(plan.words, normalize_by_maximum(_compute_mass_per_token(plan)).tolist())
    return [[(word.spelling, shade) for word, shade in text] for _, text in groupby(pairs, lambda pair: pair[0].text)]


def select_top_words(plan: Plan, region: str) -> list[str]:
    """Return the distinct words with the most mass per token, excluding any that tie with the minimum."""
    mass = _compute_mass_per_token(plan, region)
    indices = [index for index in np.argsort(-mass, kind="stable") if mass[index] > mass.min() * (1 + FLAT_TOLERANCE)]
    return list(dict.fromkeys(plan.words[index].spelling for index in indices))[:TOP_WORD_COUNT]
