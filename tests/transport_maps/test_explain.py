"""`yomind explain` from end to end, on the tiny model."""

import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import norm

import yomind
from dataset_scripts.store import PreparedDataset
from yomind import cli
from yomind.core.split_assessment import SplitAssessment
from yomind.semantics.sets import SemanticSets
from yomind.trained_models.captioning import decode_captions
from yomind.trained_models.loading import load_trained_model


@pytest.fixture(scope="module")
def output_directory(run, data, tmp_path_factory):
    directory = tmp_path_factory.mktemp("maps") / "out"
    cli.main(["explain", "--model", str(run), "--data", str(data), "--out", str(directory), "--show", "2"])
    return directory


@pytest.fixture(scope="module")
def result(run, data):
    return yomind.explain(run, data)


def read_report_text(directory):
    return " ".join((directory / "report.html").read_text("utf-8").split())


def compute_expected_plan(trained, data, subject, stimulus, fmri):
    """Return the model's plan, (rows, elements), for a batch of one stimulus, which has no padding."""
    sets = SemanticSets(data, [stimulus], data.captions([stimulus]), "random")
    with torch.no_grad():
        return trained.model.eval()(fmri=fmri[None], subject=subject, **sets.batch([0])).plan[0].numpy()


def train_one_step(data, directory, **settings):
    return yomind.train(data, directory / "run", "tiny", max_steps=1, disable_tqdm=True, **settings)


def test_saved_maps_and_controls_equal_the_model_plans(run, data, output_directory):
    saved, trained, dataset = (
        dict(np.load(output_directory / "maps.npz")),
        load_trained_model(run),
        PreparedDataset(data),
    )
    mean_fmri = {
        (test.subject, stimulus): row
        for test in trained.load_test_trials(dataset)
        for stimulus, row in zip(*test.average_repeats())
    }
    keys = list(zip(saved["subject"].tolist(), saved["stimulus"].tolist()))
    assert sorted(keys) == sorted(mean_fmri)
    assert saved["mass"].shape == (len(keys), 7, 7)
    assert saved["region"].tolist() == ["[CLS]", *trained.model.config.subjects[0]["patch_names"]]
    for row in (0, 7, len(keys) - 1):
        subject, stimulus = keys[row]
        for prefix, source in (("", stimulus), ("control_", saved["control_stimulus"][row])):
            plan = compute_expected_plan(trained, dataset, subject, stimulus, mean_fmri[subject, source])
            words = saved["word_map"] == row
            starts = np.cumsum([0, *saved["word_tokens"][words]])[:-1]
            expected = np.add.reduceat(plan[:, 49:], starts, axis=1)
            np.testing.assert_allclose(saved[f"{prefix}mass"][row].ravel(), plan[:, :49].sum(0), atol=2e-3)
            np.testing.assert_allclose(saved[f"{prefix}region_mass"][row].reshape(-1, 49), plan[:, :49], atol=2e-3)
            np.testing.assert_allclose(saved[f"{prefix}word_mass"][words], expected.sum(0), atol=2e-3)
            np.testing.assert_allclose(saved[f"{prefix}region_word_mass"][words], expected.T, atol=2e-3)
        assert "".join(saved["word"][words]) == "".join(dataset.captions([stimulus])[0]).lower().replace(" ", "")


def test_control_stimuli_are_a_derangement(output_directory):
    saved = np.load(output_directory / "maps.npz")
    assert (saved["stimulus"] != saved["control_stimulus"]).all()
    for subject in set(saved["subject"]):
        mask = saved["subject"] == subject
        assert sorted(saved["control_stimulus"][mask]) == sorted(saved["stimulus"][mask])


def test_split_half_plans_use_disjoint_trials(run, data, result):
    trained, dataset = load_trained_model(run), PreparedDataset(data)
    test = trained.load_test_trials(dataset)[1]
    stimulus = test.trials.stimulus[3]
    rows = [row for row, name in enumerate(test.trials.stimulus) if name == stimulus]
    first, second, control = result.maps[test.subject, stimulus].halves
    for half, fmri in zip((first, second), test.read(rows), strict=True):
        np.testing.assert_allclose(
            half.mass, compute_expected_plan(trained, dataset, test.subject, stimulus, fmri), atol=2e-3
        )
    assert not np.allclose(control.mass, second.mass, atol=2e-3)


def test_subject_maps_are_independent_of_other_subjects(run, data, result):
    single_subject = yomind.explain(run, data, subjects=["sim02"])
    for key, actual in single_subject.maps.items():
        np.testing.assert_array_equal(actual.control.mass, result.maps[key].control.mass)
    assert list(single_subject.summary["agreement"]["image"]) == ["repeats"]


def test_report_has_notices_labels_and_decoded_captions(run, data, output_directory, result):
    page = read_report_text(output_directory)
    for statement in ("not measured attention", "needs the stimulus", "Simulated brain data", "2 of 18, drawn at"):
        assert statement in page
    assert "plan is flat" not in page
    assert result.summary["alignment_label"].startswith("transport (")
    assert f"alignment: {result.summary['alignment_label']}" in page
    assert page.count("<article") == 4
    assert json.loads((output_directory / "summary.json").read_text()) == result.summary

    trained = load_trained_model(run)
    stimuli, means = trained.load_test_trials(PreparedDataset(data))[0].average_repeats()
    stimulus, caption = re.search(r"<h3>(scene\d+\.png)</h3>.*?<span>sim01</span> “(.*?)”", page).groups()
    assert caption.strip() == decode_captions(trained, "sim01", means[[stimuli.index(stimulus)]])[0].text.strip()


def test_gaze_agreement_matches_an_independent_calculation(run, data, result, tmp_path):
    """The gaze is drawn without reference to the maps, in pixels with y growing upwards."""
    rng, rows, histograms = np.random.default_rng(0), [], {}
    for key in result.maps:
        histograms[key] = np.zeros((7, 7))
        for (row, column), duration in zip(rng.integers(1, 6, (6, 2)), rng.integers(100, 400, 6)):
            histograms[key][row, column] += duration
            rows.append((*key, 32 * column + 16, 224 - 32 * row - 16, duration))
        histograms[key] /= histograms[key].sum()
    pd.DataFrame(rows, columns=["subject", "stimulus", "x", "y", "duration"]).to_csv(tmp_path / "gaze.csv", index=False)
    options = {"gaze": tmp_path / "gaze.csv", "gaze_units": "pixels", "gaze_y": "up", "stimuli": ["scene0003.png"]}
    actual = yomind.explain(run, data, tmp_path / "out", **options).summary["gaze"]["agreement"]["mean"]

    gaussian = norm.pdf(np.arange(7), 3, 7 / 4)
    correlations = []
    for key, item in result.maps.items():
        habit = sum(histogram for other, histogram in histograms.items() if other[0] == key[0] and other != key)
        predictors = [item.own.image(), item.control.image(), np.outer(gaussian, gaussian), habit]
        correlations.append([np.corrcoef(values.ravel(), histograms[key].ravel())[0, 1] for values in predictors])
    expected = np.mean(correlations, axis=0)
    assert [actual[name]["value"] for name in ("own", "control", "centre", "habit")] == pytest.approx(expected)
    assert actual["over_centre"]["high"] < 0  # central gaze that ignores the maps favors the Gaussian
    assert "<h3>scene0003.png</h3>" in read_report_text(tmp_path / "out")
    assert "<circle" in read_report_text(tmp_path / "out")


def test_intervals_use_the_resampling_units_of_the_split(run, data, result, monkeypatch):
    def assess_as_blocks(data, subjects, predictions, texts):
        return SplitAssessment({stimulus: index // 6 for index, stimulus in enumerate(predictions)}, None)

    monkeypatch.setattr("yomind.core.split_assessment.assess_split", assess_as_blocks)
    randomized, blocked = (
        item.summary["agreement"]["image"]["repeats"]["mean"] for item in (result, yomind.explain(run, data))
    )
    assert (randomized["units"], blocked["units"], blocked["stimuli"]) == (18, 3, 18)
    assert randomized["own"]["low"] is not None and blocked["own"]["low"] is None


def test_global_alignment_gives_flat_image_maps(data, tmp_path):
    run = train_one_step(data, tmp_path, alignment="global", modalities=["image"], num_patches=6)
    actual = yomind.explain(run, data, tmp_path / "out", show=1)
    saved = np.load(tmp_path / "out/maps.npz")
    np.testing.assert_allclose(saved["mass"], 7 / 49, rtol=1e-5)
    # Six patches for four regions: two regions have two rows each.
    assert sorted(saved["region_mass"][0].sum((1, 2)).round(3)) == [1, 1, 1, 2, 2]
    assert not len(saved["word"])
    assert actual.summary["agreement"] == {"image": {}, "words": {}}
    for entry in actual.summary["regions"]["sim01"]:
        assert (entry["own"]["kept_mass"], entry["own"]["image_spread"]) == pytest.approx((1, 49))
    assert "plan is flat" in read_report_text(tmp_path / "out")


def test_top_k_alignment_maps_words_of_moved_descriptions(data, tmp_path):
    texts = {
        stimulus: f"<script> a café {index} zygomorphic" for index, stimulus in enumerate(PreparedDataset(data).stimuli)
    }
    (tmp_path / "texts.json").write_text(json.dumps(texts))
    settings = {"alignment": "top_k", "top_k_elements": 3, "modalities": ["text"]}
    run = train_one_step(data, tmp_path, descriptions=tmp_path / "texts.json", **settings)
    moved_path = (tmp_path / "texts.json").rename(tmp_path / "moved.json")
    with pytest.raises(FileNotFoundError, match="as descriptions"):
        yomind.explain(run, data)
    with pytest.raises(ValueError, match="text alone"):
        yomind.explain(run, data, gaze=moved_path, gaze_units="pixels")

    plan = (
        yomind.explain(run, data, tmp_path / "out", descriptions=moved_path, show=1).maps["sim01", "scene0002.png"].own
    )
    assert [word.spelling for word in plan.words] == ["<", "script", ">", "a", "café", "2", "zygomorphic"]
    assert plan.words[-1].tokens > 1
    assert np.count_nonzero(plan.get_token_mass()) == 3
    assert plan.word_mass().sum() == pytest.approx(5)
    assert np.load(tmp_path / "out/maps.npz")["mass"].shape == (36, 0, 0)
    page = read_report_text(tmp_path / "out")
    assert "hard choice" in page and ">&lt;</span>" in page and "<svg" not in page


def test_model_without_recipe_requires_clip(run, data, result, tmp_path):
    without_recipe = shutil.copytree(run, tmp_path / "run", ignore=shutil.ignore_patterns("recipe.json"))
    with pytest.raises(ValueError, match="pass clip"):
        yomind.explain(without_recipe, data)
    assert yomind.explain(without_recipe, data, clip="random").summary["regions"] == result.summary["regions"]


def test_existing_results_require_overwrite(run, data, output_directory):
    before = (output_directory / "maps.npz").read_bytes()
    with pytest.raises(FileExistsError, match="overwrite"):
        yomind.explain(run, data, output_directory, seed=1)
    assert (output_directory / "maps.npz").read_bytes() == before


def test_overwrite_preserves_unrelated_files(run, data, tmp_path):
    (tmp_path / "summary.json").write_text("{}")
    with pytest.raises(FileExistsError, match="summary.json"):
        yomind.explain(run, data, tmp_path, overwrite=True)
    assert (tmp_path / "summary.json").read_text() == "{}"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"show": 201}, "0 to 200"),
        ({"stimuli": ["scene0100.png"]}, "no test stimulus scene0100.png"),
        ({"gaze_units": "pixels"}, "Pass gaze"),
        ({"gaze": __file__}, "gaze_units is None"),
        ({"gaze": ".", "gaze_y": "up"}, "image_degrees is None"),
        ({"gaze": ".", "image_degrees": 8.4}, "gaze_y is None"),
    ],
)
def test_invalid_options_write_nothing(run, data, tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        yomind.explain(run, data, tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())
