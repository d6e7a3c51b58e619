"""The `tiny` preset on real fMRI (Haxby et al. 2001), where that data is present."""

from pathlib import Path

import numpy as np
import pytest

import yomind
from dataset_scripts.store import PreparedDataset
from yomind.trained_models.loading import load_trained_model

HAXBY = Path(__file__).parents[2] / "shared" / "data" / "haxby"
pytestmark = pytest.mark.skipif(not HAXBY.is_dir(), reason="../shared/data/haxby is absent")


def test_captions_are_whole_sentences_and_confidence_ranks_them(tmp_path):
    dataset = PreparedDataset(yomind.prepare("table", HAXBY, tmp_path / "data"))
    trained = load_trained_model(yomind.train(tmp_path / "data", tmp_path / "model", "tiny", disable_tqdm=True))
    trials = dataset.trials("sub01", "test")

    def decode_trials(fmri):
        inputs = trained.processor(fmri, session=trials.session, check_input=False)
        output = trained.model.generate(**inputs, return_dict_in_generate=True)
        captions = trained.processor.batch_decode(output.sequences, skip_special_tokens=True)
        return np.array(captions), output.confidence.numpy(force=True)

    fmri, references = trials.fmri[:], np.ravel(dataset.captions(trials.stimulus))
    captions, confidence = decode_trials(fmri)
    is_correct = captions == references
    assert np.isin(captions, references).mean() > 0.95
    assert is_correct.mean() > 0.45  # chance is 0.125
    assert (confidence[is_correct, None] > confidence[~is_correct]).mean() > 0.6  # the area under the ROC curve
    white_noise = np.random.default_rng(0).normal(fmri.mean(0), fmri.std(0), fmri.shape)
    assert decode_trials(white_noise)[1].mean() < confidence.mean() / 3
