"""Synthetic scenes with captions: one colored shape on one of a few backgrounds."""

from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

IMAGE_SIDE = 224
COLORS = {"red": "#d62828", "yellow": "#ffd60a", "purple": "#8338ec", "white": "#ffffff", "black": "#111111"}
SHAPES = ("ball", "box", "triangle", "star", "cross")
BACKGROUNDS = {"on the grass": "#52a447", "in the sky": "#8ecae6", "on the sand": "#e3c08d", "in the sea": "#14527a"}
CAPTION_TEMPLATES = (
    "A {color} {shape} {background}.",
    "There is a {color} {shape} {background}.",
    "A {shape} that is {color} {background}.",
)


class Scene(NamedTuple):
    color: str
    shape: str
    background: str
    x: float  # the shape's center and radius, as fractions of the image's side
    y: float
    radius: float

    @property
    def captions(self) -> list[str]:
        return [template.format(**self._asdict()) for template in CAPTION_TEMPLATES]


def random_scene(rng: np.random.Generator) -> Scene:
    color, shape, background = (str(rng.choice(list(options))) for options in (COLORS, SHAPES, BACKGROUNDS))
    x, y = rng.uniform(0.28, 0.72, 2)
    return Scene(color, shape, background, x, y, rng.uniform(0.16, 0.26))


def draw(scene: Scene) -> Image.Image:
    image = Image.new("RGB", (IMAGE_SIDE, IMAGE_SIDE), BACKGROUNDS[scene.background])
    canvas, fill = ImageDraw.Draw(image), COLORS[scene.color]
    x, y, radius = IMAGE_SIDE * scene.x, IMAGE_SIDE * scene.y, IMAGE_SIDE * scene.radius
    if scene.shape == "ball":
        canvas.ellipse((x - radius, y - radius, x + radius, y + radius), fill)
    elif scene.shape == "cross":
        canvas.rectangle((x - radius, y - radius / 3, x + radius, y + radius / 3), fill)
        canvas.rectangle((x - radius / 3, y - radius, x + radius / 3, y + radius), fill)
    elif scene.shape == "star":
        vertices = [(radius if index % 2 else 0.4 * radius, index * np.pi / 5) for index in range(10)]
        canvas.polygon(
            [(x + distance * np.sin(angle), y + distance * np.cos(angle)) for distance, angle in vertices], fill
        )
    else:
        canvas.regular_polygon((x, y, radius), 4 if scene.shape == "box" else 3, fill=fill)
    return image
