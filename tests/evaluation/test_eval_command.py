"""`yomind eval` from end to end, with the tiny model."""

import json
import shutil
from unittest.mock import Mock

import pytest

import yomind
from dataset_scripts.outputs import open_output
from dataset_scripts.store import PreparedDataset
from tests.evaluation.helpers import QUICK, TRAINING, copy_scenes, lines, prepare_scenes
from yomind.cli import main
from yomind.evaluation.comparison import Comparison
from yomind.evaluation.errors import IncompleteEvaluationError
from yomind.evaluation.run import EVALUATION
from yomind.evaluation.training_set import TrainingSet
from yomind.trained_models.loading import load_trained_model

SYSTEMS = ["model", "shuffled", "constant", "ridge_nearest", "ridge_consensus"]


@pytest.fixture(scope="module")
def evaluated(run, data, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("eval")
    return output_directory, yomind.evaluate(run, data, output_directory, metrics="clip", brainhub=True, resamples=500)


def test_model_and_ridge_outscore_shuffled_and_constant_controls(evaluated):
    output_directory, result = evaluated
    assert result == json.loads((output_directory / "metrics.json").read_text())
    assert (result["simulated"], result["clip"], result["references"]) == (True, "random", "the dataset's captions")
    assert (result["origin"], result["not_evidence"]) == ("simulated", None)
    for name, captions in (("averaged", 36), ("single", 72)):
        condition = result["conditions"][name]
        assert (list(condition["systems"]), condition["captions"], condition["skipped"]) == (SYSTEMS, captions, {})
        cider = {system: scores["mean"]["cider"] for system, scores in condition["systems"].items()}
        for system in ("model", "ridge_nearest", "ridge_consensus"):
            assert cider[system]["low"] > max(cider["shuffled"]["value"], cider["constant"]["value"])
        assert cider["shuffled"]["p_value"] < 0.01
        two_way = {system: scores["mean"]["caption_two_way"] for system, scores in condition["systems"].items()}
        assert two_way["model"]["low"] > two_way["constant"]["value"] == 50
        assert [condition["systems"][system]["copied"] for system in SYSTEMS[2:]] == [100] * 3
        assert condition["identification"]["retrieval"]["pool"] == 18
        assert condition["identification"]["two_way"]["mean"]["low"] > 50
        for binned in ("by_distance", "by_confidence"):
            assert sum(part["captions"] for part in condition[binned]["bins"]) == captions
    page = (output_directory / "report.html").read_text("utf-8")
    assert page.count('<article class="card"') == 36
    assert "RefCLIPScore" in page and "random (untrained)" in page


def test_output_files_reproduce_captions_and_scores(evaluated, run, data, scenes):
    output_directory, result = evaluated
    cider = result["conditions"]["averaged"]["systems"]["model"]
    scored = yomind.score(
        output_directory / "predictions.jsonl", scenes / "captions.json", metrics="cider", subset=True
    )
    assert scored["cider"] == pytest.approx(cider["mean"]["cider"]["value"])
    scored = yomind.score(
        output_directory / "brainhub/sim02.json", output_directory / "brainhub/references.json", metrics="cider"
    )
    assert scored["cider"] == pytest.approx(cider["subjects"]["sim02"]["cider"]["value"])

    trained, test = load_trained_model(run), PreparedDataset(data).trials("sim02", "test")
    ids = trained.model.generate(**trained.processor(test.fmri[:], subject="sim02", session=test.session))
    expected = zip(range(len(test)), test.stimulus, trained.processor.batch_decode(ids, skip_special_tokens=True))
    single = [line for line in lines(output_directory / "predictions_single.jsonl") if line["subject"] == "sim02"]
    assert [(line["trial"], line["stimulus"], line["caption"]) for line in single] == list(expected)


def test_eval_requires_overwrite_and_removes_stale_files(evaluated, run, data, tmp_path, capsys):
    output_directory = shutil.copytree(evaluated[0], tmp_path / "out")
    (output_directory / "notes.txt").write_text("mine")
    command = f"eval --model {run} --data {data} --out {output_directory}".split()
    command += ["--subjects", "sim01", "--metrics", "fast", "--no_single_trials"]
    with pytest.raises(SystemExit, match="overwrite"):
        main(command)
    assert len(lines(output_directory / "predictions.jsonl")) == 36
    main([*command, "--overwrite"])
    files = {file.name for file in output_directory.rglob("[!.]*") if file.is_file()}
    assert files == {"notes.txt", "predictions.jsonl", "metrics.json", "report.html"}
    model = evaluated[1]["conditions"]["averaged"]["systems"]["model"]["subjects"]["sim01"]["cider"]["value"]
    assert f" {model:.1f} " in next(line for line in capsys.readouterr().out.splitlines() if line.startswith("Model"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metrics": "bert"}, "Unknown metric 'bert'"),
        ({"resamples": 5}, "resamples must"),
        ({"seed": -1}, "seed"),
        ({"subjects": ["sim09"]}, "does not know subject 'sim09'"),
        ({"references": "absent.json"}, "absent.json"),
        ({"brainhub": "absent.json"}, "absent.json"),
    ],
)
def test_invalid_options_raise_before_writing_output(run, data, tmp_path, options, message):
    with pytest.raises((ValueError, OSError), match=message):
        yomind.evaluate(run, data, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("overwrite", [False, True])
def test_output_path_must_not_be_a_file(run, data, tmp_path, overwrite):
    (output_directory := tmp_path / "scores.json").write_text("mine")
    with pytest.raises(FileExistsError, match="is a file"):
        yomind.evaluate(run, data, output_directory, overwrite=overwrite)
    with pytest.raises(FileExistsError, match="is a file"):
        yomind.ablate("alignment", data, output_directory, preset="tiny", overwrite=overwrite)
    assert output_directory.read_text() == "mine"


@pytest.mark.parametrize("failure", [KeyboardInterrupt, OSError("Java crashed")])
def test_failed_slow_metric_preserves_other_results(run, data, tmp_path, monkeypatch, failure):
    original = Comparison.add_text_metrics

    def fail_on_spice(self, metrics, *arguments):
        if "spice" in metrics:
            raise failure
        original(self, metrics, *arguments)

    monkeypatch.setattr(Comparison, "add_text_metrics", fail_on_spice)
    options = QUICK | {"metrics": "spice"}
    with pytest.raises(KeyboardInterrupt if failure is KeyboardInterrupt else IncompleteEvaluationError):
        yomind.evaluate(run, data, tmp_path, **options)
    assert list(json.loads((tmp_path / "metrics.json").read_text())["conditions"]["averaged"]["systems"]) == SYSTEMS
    assert len(lines(tmp_path / "predictions.jsonl")) == 36 and (tmp_path / "report.html").exists()


def test_custom_references_are_named_and_escaped(run, data, tmp_path):
    file = tmp_path / "other.json"
    file.write_text(json.dumps(dict.fromkeys(PreparedDataset(data).stimuli, "<script>zebra()</script>")))
    result = yomind.evaluate(run, data, tmp_path / "out", references=file, **QUICK)
    assert result["references"] == "other.json"
    assert result["conditions"]["averaged"]["systems"]["model"]["mean"]["rouge_l"]["value"] == 0
    page = (tmp_path / "out/report.html").read_text("utf-8")
    assert "&lt;script&gt;zebra()" in page and "<script>zebra" not in page


def test_text_only_data_without_captions_uses_the_models_targets(scenes, tmp_path):
    data = yomind.prepare("table", scenes / "subjects", tmp_path / "data", simulated=True)
    targets = shutil.copy(scenes / "captions.json", tmp_path / "targets.json")
    run = yomind.train(data, tmp_path / "run", "tiny", targets=targets, regions=["colour"], max_trials=60, **TRAINING)
    result = yomind.evaluate(run, data, tmp_path / "out", **QUICK | {"metrics": "clip"})
    condition = result["conditions"]["averaged"]
    assert result["references"].startswith("targets.json, the model's own")
    assert list(condition["systems"]) == SYSTEMS and "by_distance" in condition
    assert "no images" in condition["skipped"]["clip_score"]
    assert all("caption_two_way" in scores["mean"] for scores in condition["systems"].values())
    targets.write_text(targets.read_text().replace("a ", "one "))
    with pytest.raises(ValueError, match="content has changed"):
        yomind.evaluate(run, data, tmp_path / "again")
    targets.unlink()
    with pytest.raises(FileNotFoundError, match="new path as references"):
        yomind.evaluate(run, data, tmp_path / "again")


def test_dataset_without_training_split_skips_fitted_controls(run, scenes, tmp_path):
    def select_first_test_trials(trials, betas):
        mask = (trials.split == "test") & ~trials.stimulus.duplicated()
        return trials[mask], betas[mask]

    data = prepare_scenes(copy_scenes(scenes, tmp_path / "in", select_first_test_trials), tmp_path / "data")
    conditions = yomind.evaluate(run, data, tmp_path / "out", metrics="fast", resamples=100)["conditions"]
    assert list(conditions) == ["averaged"] and list(conditions["averaged"]["systems"]) == ["model", "shuffled"]
    assert all("no training trials" in conditions["averaged"]["skipped"][system] for system in SYSTEMS[2:])


def test_update_card_writes_scores_and_requires_recipe(run, data, tmp_path):
    assert "test" not in json.loads((run / "recipe.json").read_text())
    copy = shutil.copytree(run, tmp_path / "run")
    result = yomind.evaluate(copy, data, tmp_path / "first", update_card=True, **QUICK)
    cider = result["conditions"]["averaged"]["systems"]["ridge_consensus"]["mean"]["cider"]["value"]
    assert json.loads((copy / "recipe.json").read_text())["test"]["scores"]["ridge_consensus"]["cider"] == cider
    assert f"{cider:.1f}" in (copy / "README.md").read_text("utf-8")

    (copy / "recipe.json").unlink()
    with pytest.raises(ValueError, match="needs a local model directory"):
        yomind.evaluate(copy, data, tmp_path / "second", update_card=True)
    condition = yomind.evaluate(copy, data, tmp_path / "second", **QUICK)["conditions"]["averaged"]
    assert list(condition["systems"]) == SYSTEMS[:3] and "recipe.json" in condition["skipped"]["ridge_nearest"]


def test_block_design_split_within_blocks_is_not_evidence(run, scenes, data, tmp_path, capsys):
    captions = json.loads((scenes / "captions.json").read_text())

    def sort_by_caption(trials, betas):
        order = trials.stimulus.map(lambda name: str(captions[name])).argsort(kind="stable")
        return trials.iloc[order].assign(session=1), betas[order]

    ordered = prepare_scenes(copy_scenes(scenes, tmp_path / "in", sort_by_caption), tmp_path / "data")
    main(f"eval --model {run} --data {ordered} --out {tmp_path}/out --metrics fast --resamples 100".split())
    result = json.loads((tmp_path / "out/metrics.json").read_text())
    assert "sim01, sim02 lie next to training trials" in result["not_evidence"].replace("'", "")
    for text in (capsys.readouterr().out, (tmp_path / "out/report.html").read_text("utf-8")):
        assert "This result is not evidence" in text and "Nearest trial in time" in text
    for condition in result["conditions"].values():
        cider = {system: scores["mean"]["cider"] for system, scores in condition["systems"].items()}
        assert cider["nearest_in_time"]["low"] > cider["constant"]["value"] and condition["units"] < 18

    model_copy = shutil.copytree(run, tmp_path / "run")
    with pytest.raises(ValueError, match="not evidence"):
        yomind.evaluate(model_copy, ordered, tmp_path / "alone", controls=False, update_card=True, **QUICK)
    assert (model_copy / "README.md").read_bytes() == (run / "README.md").read_bytes()


@pytest.mark.parametrize("error", [RuntimeError("CUDA out of memory"), ValueError("shape"), OSError("offline")])
def test_failed_control_raises_after_saving_the_rest(run, data, tmp_path, monkeypatch, error):
    with monkeypatch.context() as patch:
        patch.setattr(TrainingSet, "caption_by_ridge", Mock(side_effect=error))
        with pytest.raises(IncompleteEvaluationError, match=f"ridge_nearest, ridge_consensus.*{error}"):
            yomind.evaluate(run, data, tmp_path, **QUICK)
    condition = json.loads((tmp_path / "metrics.json").read_text())["conditions"]["averaged"]
    assert (list(condition["systems"]), list(condition["failed"]), condition["skipped"]) == (
        SYSTEMS[:3],
        SYSTEMS[3:],
        {},
    )
    assert len(lines(tmp_path / "predictions.jsonl")) == 36
    assert str(error) in (tmp_path / "report.html").read_text("utf-8")
    assert yomind.evaluate(run, data, tmp_path, **QUICK)["conditions"]["averaged"]["failed"] == {}


def test_foreign_files_and_a_locked_directory_are_refused(run, data, tmp_path):
    with open_output(tmp_path, EVALUATION, overwrite=False), pytest.raises(OSError, match="other process"):
        yomind.evaluate(run, data, tmp_path, overwrite=True, **QUICK)
    (tmp_path / "metrics.json").write_text('{"accuracy": 1}')
    with pytest.raises(FileExistsError, match="never replaced"):
        yomind.evaluate(run, data, tmp_path, overwrite=True, **QUICK)
    assert (tmp_path / "metrics.json").read_text() == '{"accuracy": 1}'
