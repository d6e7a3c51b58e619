"""Datasets and models of format 1, as commit 044ff51 wrote them, give the values that it gave."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from dataset_scripts.store import PreparedDataset
from yomind.trained_models.loading import load_trained_model

FIXTURES = Path(__file__).parent / "fixtures" / "format1"
EXPECTED = json.loads((FIXTURES / "expected.json").read_bytes())
DECODINGS = {"greedy": {"num_beams": 1}, "three_beams": {"num_beams": 3}}


def test_released_dataset_opens_whole():
    dataset = PreparedDataset(FIXTURES / "dataset")
    assert (dataset.subjects, dataset.origin) == (["sim01", "sim02"], "simulated")
    for subject, splits in EXPECTED["trials"].items():
        for split, expected in splits.items():
            trials = dataset.trials(subject, split)
            assert (len(trials), trials.stimulus[0]) == (expected["count"], expected["first_stimulus"])
            assert np.sum(trials.fmri[:], dtype=np.float64) == pytest.approx(expected["fmri_sum"])
            assert trials.fmri.shape[1] == len(dataset.voxels(subject).regions)
    assert len(dataset.stimuli) == 60 and all(dataset.captions(dataset.stimuli))
    hashes = {stimulus: hashlib.sha256(image).hexdigest() for stimulus, image in dataset.images(dataset.stimuli)}
    assert [hashes[stimulus] for stimulus in dataset.stimuli] == dataset.get_image_hashes(dataset.stimuli)


@pytest.mark.parametrize("name", EXPECTED["captions"])
def test_released_model_gives_released_captions(name):
    trained, dataset = load_trained_model(FIXTURES / name), PreparedDataset(FIXTURES / "dataset")
    model, processor = trained.model.cpu(), trained.processor
    stored, loaded = load_file(FIXTURES / name / "model.safetensors"), model.state_dict()
    torch.testing.assert_close({key: loaded[key] for key in stored}, stored, rtol=0, atol=0)
    assert trained.training_record.model_dump(exclude_unset=True) == json.loads(
        (FIXTURES / name / "recipe.json").read_bytes()
    )
    assert [test.subject for test in trained.load_test_trials(dataset)] == list(EXPECTED["captions"][name])
    for subject, expected in EXPECTED["captions"][name].items():
        trials = dataset.trials(subject, "test")
        inputs = processor(trials.fmri[:], subject=subject, session=trials.session)
        assert len(set(processor.batch_decode(model.generate(**inputs), skip_special_tokens=True))) >= 8
        for decoding, options in DECODINGS.items():
            assert len(set(expected[decoding])) >= 8
            captions = processor.batch_decode(model.generate(**inputs, **options), skip_special_tokens=True)
            assert captions == expected[decoding]
