"""Every source reaches scores, and nothing of the test split reaches the weights."""

import json

import numpy as np
import pytest

import yomind
from dataset_scripts.store import PreparedDataset
from tests.data.trees import PREPARED
from tests.evaluation.helpers import QUICK, TRAINING, copy_scenes, lines, prepare_scenes


@pytest.mark.parametrize("source", PREPARED)
def test_each_source_runs_through_train_and_eval(source, tmp_path):
    data = PREPARED[source](tmp_path)
    run = yomind.train(data, tmp_path / "run", "tiny", **TRAINING)
    condition = yomind.evaluate(run, data, tmp_path / "out", **QUICK)["conditions"]["averaged"]
    assert len(condition["systems"]) == 5
    assert list(condition["skipped"]) == (["accuracy"] if source == "dir" else [])  # DIR has synset numbers
    dataset = PreparedDataset(data)
    expected = {(subject, name) for subject in dataset.subjects for name in dataset.trials(subject, "test").stimulus}
    actual = [(line["subject"], line["stimulus"]) for line in lines(tmp_path / "out/predictions.jsonl")]
    assert sorted(actual) == sorted(expected)


def test_test_betas_and_captions_change_no_weight_but_training_betas_do(scenes, data, tmp_path):
    def train_weights(data, name):
        run = yomind.train(data, tmp_path / name, "tiny", **TRAINING)
        with np.load(run / "session_means.npz") as means:
            return (run / "model.safetensors").read_bytes(), [means[key].tobytes() for key in means]

    def prepare_modified_dataset(split):
        def scramble(trials, betas):
            betas[trials.split == split] = 5 + 3 * betas[trials.split == split][::-1]
            return trials, betas

        directory = copy_scenes(scenes, tmp_path / split, scramble)
        captions = json.loads((directory / "captions.json").read_text())
        captions |= dict.fromkeys(PreparedDataset(data).trials("sim01", "test").stimulus, ["zebra quartz " * 20])
        (directory / "captions.json").write_text(json.dumps(captions))
        return prepare_scenes(directory, directory / "data")

    original = train_weights(data, "original")
    assert train_weights(prepare_modified_dataset("test"), "other test") == original
    assert train_weights(prepare_modified_dataset("train"), "other train")[0] != original[0]
