"""Semantic sets against a plain float32 open_clip loop over the same images and captions. Both load CLIP."""

import io
import time
from pathlib import Path

import open_clip
import torch
from PIL import Image

from benchmarks.inputs import write_table_source
from benchmarks.timing import run_python
from dataset_scripts.store import PreparedDataset
from yomind.core.devices import get_default_device
from yomind.semantics.cache import ClipCache
from yomind.semantics.clip import OPENAI_CLIP
from yomind.semantics.sets import SemanticSets


def measure(working_directory: Path, is_large: bool) -> dict[str, float]:
    source = write_table_source(
        working_directory / "source",
        1,
        train_trial_count=512 if is_large else 96,
        test_trial_count=2,
        repeat_count=1,
        image_size=224,
    )
    run_python("-m", "yomind", "prepare", "table", *source, "--out", working_directory / "data")
    data = PreparedDataset(working_directory / "data")
    captions = data.captions(data.stimuli)
    ClipCache().path.unlink(missing_ok=True)  # the runner points the cache at a temporary directory
    open_clip.create_model(OPENAI_CLIP)  # download before timing

    start = time.perf_counter()
    SemanticSets(data, data.stimuli, captions, OPENAI_CLIP)
    middle = time.perf_counter()
    _encode_with_open_clip([image for _, image in data.images(data.stimuli)], captions)
    duration, baseline_duration = middle - start, time.perf_counter() - middle
    return {
        "semantic sets (stimuli/s)": len(captions) / duration,
        "plain loop (stimuli/s)": len(captions) / baseline_duration,
        "ratio (x)": baseline_duration / duration,
    }


@torch.no_grad()
def _encode_with_open_clip(images: list[bytes], captions: list[list[str]]) -> None:
    device = get_default_device()
    model, _, transform = open_clip.create_model_and_transforms(OPENAI_CLIP, device=device)
    tokenizer = open_clip.get_tokenizer(OPENAI_CLIP)
    model.eval()
    for start in range(0, len(images), 32):
        pixels = torch.stack([transform(Image.open(io.BytesIO(image))) for image in images[start : start + 32]])
        tokens = tokenizer([text for stimulus_captions in captions[start : start + 32] for text in stimulus_captions])
        outputs = model.forward_intermediates(pixels.to(device), tokens.to(device), image_indices=1, text_indices=1)
        outputs["text_features"].cpu()
