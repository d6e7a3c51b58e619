"""A design with 8 images that recur in every run of two tasks, from `train` to `eval`, `explain` and `adapt`."""

import json

import numpy as np
import pandas as pd
import pytest
import torch

import yomind
from tests.data.test_dataset_categories import CATEGORIES, build_design
from tests.evaluation.helpers import QUICK, TRAINING, lines


def prepare_design(output_directory, subject="s", test_run=0):
    """Voxels respond to the category in perception, and are noise in imagery."""
    trials = pd.concat([build_design(2, task="imagery"), build_design(6, task="perception")], ignore_index=True)
    trials["split"] = np.where((trials.task == "imagery") | (trials.run == str(test_run)), "test", "train")
    generator = np.random.default_rng(list(subject.encode()))
    responses = 2 * generator.normal(size=(len(CATEGORIES), 40))[trials.category.map(CATEGORIES.index)]
    betas = generator.normal(size=responses.shape) + responses * (trials.task == "perception").to_numpy()[:, None]
    return yomind.prepare_arrays({subject: betas}, {subject: trials}, output_directory, simulated=True)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    directory = tmp_path_factory.mktemp("categories")
    data = prepare_design(directory / "data")
    return yomind.train(data, directory / "model", "tiny", **TRAINING), data


def test_each_task_is_scored_apart_and_seen_stimuli_are_reported(trained, tmp_path):
    result = yomind.evaluate(*trained, tmp_path, **QUICK)
    assert result == json.loads((tmp_path / "metrics.json").read_text())
    assert (result["task"], result["training_task"], *result["other_tasks"]) == ("perception", "perception", "imagery")
    accuracies = []
    for scores, directory, count in (
        (result, tmp_path, 8),
        (result["other_tasks"]["imagery"], tmp_path / "tasks/01-imagery", 16),
    ):
        assert scores["seen_in_training"] == {"total": count, "stimuli": count, "categories": count}
        assert f"{count} were also seen in training" in (directory / "report.html").read_text("utf-8")
        assert len(lines(directory / "predictions.jsonl")) == count and scores["not_evidence"] is None
        systems = scores["conditions"]["averaged"]["systems"]
        assert systems["constant"]["mean"]["accuracy"]["value"] == 25
        accuracies.append(systems["ridge_nearest"]["mean"]["accuracy"]["value"])
    assert accuracies[0] == 100 and accuracies[1] < 60
    assert len(yomind.explain(*trained, tmp_path / "maps", task="imagery", show=1).maps) == 16
    for path in (tmp_path / "maps/report.html", trained[0] / "README.md"):
        assert "a category design" in path.read_text("utf-8")


def test_training_trials_are_refused_as_test_trials(trained, tmp_path):
    with pytest.raises(ValueError, match="trained on 16 of the 16 test trials"):
        yomind.evaluate(trained[0], prepare_design(tmp_path / "data", test_run=1), tmp_path / "out", **QUICK)


def test_new_subject_may_have_other_held_out_runs_and_targets_in_memory(trained, tmp_path):
    data = prepare_design(tmp_path / "data", "t", test_run=1)
    targets = {f"{category}{index}": f"one {category}" for category in CATEGORIES for index in range(2)}
    model = yomind.adapt(trained[0], data, tmp_path / "model", targets=targets, **TRAINING)
    references = pd.DataFrame(targets.items(), columns=["stimulus", "caption"])
    result = yomind.evaluate(model, data, tmp_path / "out", references=references, **QUICK)
    assert result["constant_caption"] in targets.values()
    assert result["conditions"]["averaged"]["systems"]["ridge_nearest"]["mean"]["rouge_l"]["value"] == 100


def test_caption_takes_objects_in_place_of_files(run, scenes):
    directory = scenes / "subjects/sim01"
    expected = yomind.caption(run, directory / "betas.npy", "sim01", trials=directory / "trials.csv")
    betas, trials = torch.from_numpy(np.load(directory / "betas.npy")), pd.read_csv(directory / "trials.csv")
    assert yomind.caption(run, betas, "sim01", trials=trials) == expected
