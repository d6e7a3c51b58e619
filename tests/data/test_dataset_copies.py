"""Copies of a stimulus, in `prepare` and in a model's record of the stimuli that it saw."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from dataset_scripts.image_copies import compute_fingerprint, group_copies
from dataset_scripts.prepare import prepare
from dataset_scripts.store import PreparedDataset
from yomind.demo.scenes import draw, random_scene
from yomind.trained_models.provenance import find_seen_stimuli, hash_stimuli

COCO_IMAGES = Path(__file__).parents[3] / "shared/data/coco/images"
LONG_CAPTION = "a tired brown dog number {} sleeps under the old wooden table in our kitchen"


def create_texture(seed):
    pixels = np.random.default_rng(seed).integers(256, size=(12, 12, 3), dtype=np.uint8)
    return Image.fromarray(pixels).resize((160, 120), Image.Resampling.BICUBIC)


def create_scene(seed):
    return draw(random_scene(np.random.default_rng(seed)))


def encode_image(image, image_format="PNG", scale=1, **options):
    buffer = io.BytesIO()
    image.resize((int(image.width * scale), int(image.height * scale))).save(buffer, image_format, **options)
    return buffer.getvalue()


def count_distinct(contents):
    fingerprints = {str(index): compute_fingerprint(content) for index, content in enumerate(contents)}
    return len(set(group_copies(fingerprints).values()))


def prepare_stimuli(directory, stimuli, split, captions="", images=None):
    (directory / "scans").mkdir(parents=True)
    np.save(directory / "scans/betas.npy", np.random.default_rng(0).normal(size=(len(stimuli), 3)))
    pd.DataFrame({"stimulus": stimuli, "split": split, "caption": captions}).to_csv(directory / "scans/trials.csv")
    for name, content in zip(stimuli, images or []):
        (directory / name).write_bytes(content)
    return PreparedDataset(prepare("table", directory / "scans", directory / "data", images=images and directory))


@pytest.mark.parametrize("create_image", [create_texture, create_scene])
@pytest.mark.parametrize("options", [("BMP", 1), ("JPEG", 1), ("WEBP", 1), ("PNG", 0.5), ("JPEG", 0.6), ("JPEG", 2)])
def test_copies_are_grouped_with_their_originals(create_image, options):
    images = [create_image(seed) for seed in range(10)]
    assert count_distinct([*map(encode_image, images), *(encode_image(image, *options) for image in images)]) == 10


def test_similar_drawings_and_gratings_are_distinct():
    scene = random_scene(np.random.default_rng(0))
    shifted = [draw(scene._replace(x=scene.x + pixels / 224)) for pixels in range(10)]
    phases = np.arange(224) * np.ones((224, 1))
    gratings = [Image.fromarray(np.uint8(128 + 100 * np.sin(phases + shift))) for shift in range(5)]
    assert count_distinct(map(encode_image, shifted + gratings)) == 15


@pytest.mark.skipif(not COCO_IMAGES.exists(), reason="needs the COCO photographs in ../shared")
def test_photographs_are_distinct_but_their_copies_are_not():
    contents = [path.read_bytes() for path in sorted(COCO_IMAGES.iterdir())[:300]]
    copies = [encode_image(Image.open(io.BytesIO(content)), "JPEG", 0.5, quality=40) for content in contents[:50]]
    assert count_distinct(contents) == count_distinct(contents + copies) == 300


def test_prepare_rejects_resized_copy_in_the_test_split(tmp_path):
    images = [*(encode_image(create_texture(seed)) for seed in range(6)), encode_image(create_texture(2), "JPEG", 0.5)]
    with pytest.raises(ValueError, match=r"2.png \(train\) = 6.png \(test\)"):
        prepare_stimuli(tmp_path, [f"{index}.png" for index in range(7)], ["train"] * 6 + ["test"], images=images)


def test_model_recognizes_copies_but_not_other_images_of_the_same_name(tmp_path):
    names = [f"{index}.png" for index in range(6)]
    images = [encode_image(create_texture(seed)) for seed in range(6)]
    training = prepare_stimuli(tmp_path / "training", names, "train", images=images)
    seen = torch.cat([hash_stimuli(training, names[:3]), hash_stimuli(training, names[3:])])
    images = [encode_image(create_texture(seed), "JPEG", 0.7) for seed in (10, 11, 5, 12, 0, 13)]
    assert find_seen_stimuli(seen, prepare_stimuli(tmp_path / "new", names, "test", images=images), names) == [
        "2.png",
        "4.png",
    ]


@pytest.mark.parametrize(
    ("new_name", "caption", "is_seen"),
    [
        ("X{}", "", True),
        ("photos/x{}.png", "dog {}", True),
        ("renamed{}", LONG_CAPTION, True),
        ("renamed{}", "a photo of a dog", False),
        ("renamed{}", LONG_CAPTION.format("one"), False),
    ],
)
def test_model_recognizes_renamed_stimuli_but_not_shared_captions(new_name, caption, is_seen, tmp_path):
    old_names, new_names, captions = ([text.format(i) for i in range(6)] for text in ("x{}.jpg", new_name, caption))
    seen = hash_stimuli(prepare_stimuli(tmp_path / "training", old_names, "train", captions), old_names)
    renamed = prepare_stimuli(tmp_path / "new", new_names, "test", captions)
    assert find_seen_stimuli(seen, renamed, new_names) == new_names * is_seen
