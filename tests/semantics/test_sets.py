import io
import json

import pytest
import torch
from PIL import Image

from dataset_scripts.store import PreparedDataset
from yomind.semantics import clip
from yomind.semantics.cache import ClipCache
from yomind.semantics.clip import RANDOM, Clip
from yomind.semantics.sets import SemanticSets


@pytest.fixture
def float32_clip(monkeypatch):
    monkeypatch.setattr(clip, "get_fast_dtype", lambda device: torch.float32)
    return Clip(RANDOM)


@torch.no_grad()
def test_tokens_match_open_clip(float32_clip, scenes):
    (model, transform), tokenizer = float32_clip._model_and_transform, float32_clip.tokenizer
    texts, encoded = ["a dog", "two red balls on the grass"], (scenes / "images/scene0000.png").read_bytes()
    pixels = transform(Image.open(io.BytesIO(encoded)))[None].to(float32_clip.device)
    outputs = model.forward_intermediates(
        pixels, tokenizer(texts).to(float32_clip.device), image_indices=1, text_indices=1, normalize=False,
        normalize_intermediates=True, image_output_fmt="NLC",
    )  # fmt: skip
    image = torch.cat([outputs["image_features"], outputs["image_intermediates"][0][0] @ model.visual.proj])
    torch.testing.assert_close(float32_clip.images([encoded])[0], image.cpu())
    for index, (tokens, token_count) in enumerate(zip(float32_clip.texts(texts), (2, 6))):
        expected = outputs["text_intermediates"][0][index, 1 : 1 + token_count] @ model.text_projection
        torch.testing.assert_close(
            tokens, torch.cat([outputs["text_features"][index, None], expected]).cpu(), atol=1e-5, rtol=0
        )


def test_only_new_content_is_encoded(data, monkeypatch):
    dataset, stimuli = PreparedDataset(data), ["scene0001.png", "scene0002.png"]
    SemanticSets(dataset, stimuli, [["one"], ["two words"]], RANDOM)
    encoded, texts = [], Clip.texts
    monkeypatch.setattr(Clip, "images", lambda self, images: pytest.fail("The images are in the cache."))
    monkeypatch.setattr(Clip, "texts", lambda self, batch: encoded.extend(batch) or texts(self, batch))
    sets = SemanticSets(dataset, stimuli, [["two words", "and three more"], ["one"]], RANDOM)
    assert encoded == ["and three more"]
    assert sets.batch([0, 1])["element_mask"].sum(1).tolist() == [49 + 5, 49 + 1]


@pytest.mark.parametrize(("modalities", "count"), [(["image"], 49), (["text"], 2), (["image", "text"], 51)])
def test_modalities_determine_element_count(modalities, count, data):
    sets = SemanticSets(PreparedDataset(data), ["scene0001.png"], [["two words"]], RANDOM, modalities)
    assert sets.batch([0])["elements"].shape == (1, count, 32)


@pytest.mark.parametrize("position", [0, 0.5])
def test_damaged_cache_error_names_the_file(position, tmp_path):
    def open_cache():
        cache = ClipCache(RANDOM)
        cache.path = tmp_path / "cache.sqlite"
        return cache

    keys = open_cache().add_texts([f"{index} " + "word " * 300 for index in range(3)])
    content = bytearray((tmp_path / "cache.sqlite").read_bytes())
    start = int(position * len(content)) // 4096 * 4096 + 16
    content[start : start + 4000] = bytes(4000)
    (tmp_path / "cache.sqlite").write_bytes(content)
    with pytest.raises(OSError, match="cache.sqlite is damaged"):
        open_cache().read_embeddings(keys)


def test_a_clip_without_weights_is_refused(tmp_path):
    layers = {"layers": 1, "width": 64}
    config = {"model_cfg": {"embed_dim": 8, "vision_cfg": layers, "text_cfg": layers}}
    (tmp_path / "open_clip_config.json").write_text(json.dumps(config))
    with pytest.raises(OSError, match="could not be loaded"):
        Clip(f"local-dir:{tmp_path}").texts(["a dog"])
