"""`cross_validate_model` from a dataset to its files, with the `tiny` preset."""

import json

import numpy as np
import pandas as pd
import pytest

import yomind
from tests.data.test_dataset_categories import CATEGORIES, build_design
from yomind import cli
from yomind.cross_validation import trainings

OPTIONS = {"preset": "tiny", "fold_count": 2, "resamples": 200, "disable_tqdm": True}


def read_predictions(path):
    return pd.read_json(path, lines=True)


def test_category_design_resumes_and_pools_its_folds(tmp_path, monkeypatch, capsys):
    trials = build_design(8).drop(columns="split")
    generator = np.random.default_rng(0)
    patterns = dict(zip(CATEGORIES, generator.normal(size=(4, 32))))
    betas = np.array([patterns[name] for name in trials.category]) + generator.normal(size=(len(trials), 32))
    data, directory = yomind.prepare_arrays(betas, trials, tmp_path / "data"), tmp_path / "results"
    options = OPTIONS | {"metrics": "fast", "max_steps": 10}

    run_job, job_names = trainings.NewModelJob.run, []

    def interrupt_second_job(job):
        job_names.append(job.output_directory.name)
        if len(job_names) == 2:
            raise KeyboardInterrupt
        return run_job(job)

    monkeypatch.setattr(trainings.NewModelJob, "run", interrupt_second_job)
    with pytest.raises(KeyboardInterrupt):
        yomind.cross_validate_model(data, directory, **options)
    assert {path.suffix for path in directory.rglob("*") if path.is_file()} == {".json"}  # no weights and no betas
    with pytest.raises(FileExistsError, match="differs in max_steps"):
        yomind.cross_validate_model(data, directory, **options | {"max_steps": 11})
    flags = [f"--{key}={value}" for key, value in options.items()]
    cli.main(["crossval", "--data", str(data), "--out", str(directory), "--group_by", "run", *flags])
    assert job_names == ["fold1", "fold2", "fold2"]

    metrics = json.loads((directory / "metrics.json").read_text())
    predictions = read_predictions(directory / "predictions.jsonl")
    assert predictions.fold.tolist() == [int(name[-1]) // 4 + 1 for name in predictions.stimulus]
    assert len(predictions) == 64 and len(read_predictions(directory / "predictions_single.jsonl")) == 128
    labels = predictions.stimulus.str.extract("([a-z]+)")[0]
    correct_count = (predictions.caption == "a picture of a " + labels).sum()
    systems, summary = metrics["conditions"]["averaged"]["systems"], metrics["cross_validation"]
    accuracy = {system: scores["mean"]["accuracy"]["value"] for system, scores in systems.items()}
    assert accuracy["model"] == pytest.approx(100 * correct_count / 64) == summary["permutation_test"]["accuracy"]
    assert min(accuracy["model"], accuracy["ridge_consensus"]) > 80 and accuracy["shuffled"] < 45
    assert accuracy["constant"] == 25 and systems["constant"]["copied"] == 100
    assert summary["permutation_test"]["p_value"] == 1 / 201
    assert np.trace(pd.read_csv(directory / "confusion_matrix.csv", index_col=0)) == correct_count
    for text in (capsys.readouterr().out, (directory / "report.html").read_text()):
        assert f"{correct_count} of 64 captions name the right category" in text
    assert not any(path.is_dir() for path in directory.iterdir())
    with pytest.raises(FileExistsError, match="already exists"):
        yomind.cross_validate_model(data, directory, **options)


def test_caption_data_by_stimulus_scores_every_stimulus_once(scenes, data, tmp_path):
    options = OPTIONS | {"metrics": "clip", "single_trials": False, "max_steps": 2, "subjects": ["sim02"]}
    metrics = yomind.cross_validate_model(data, tmp_path, group_by="stimulus", **options)
    predictions, condition = read_predictions(tmp_path / "predictions.jsonl"), metrics["conditions"]["averaged"]
    assert predictions.stimulus.is_unique and set(predictions.subject) == {"sim02"}
    expected_count = pd.read_csv(scenes / "subjects/sim02/trials.csv").stimulus.nunique()
    assert condition["captions"] == len(predictions) == expected_count
    assert {"caption_two_way", "clip_score"} <= condition["systems"]["ridge_consensus"]["mean"].keys()
    assert "by_distance" in condition and "identification" in condition["skipped"]
    assert not list(tmp_path.glob("confusion*"))


@pytest.mark.parametrize("options", [{"group_by": "trial"}, {"fold_count": 1}, {"push_to_hub": True}])
def test_invalid_option_is_refused_before_the_data_is_read(tmp_path, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        yomind.cross_validate_model(tmp_path / "absent", tmp_path / "results", **options)
