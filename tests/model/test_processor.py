import shutil

import nibabel
import numpy as np
import pytest
import torch

import yomind
from dataset_scripts.store import PreparedDataset
from modeling_yomind import FmriToTextPipeline, YoMindProcessor
from tests.test_released_formats import FIXTURES
from yomind.cli import main
from yomind.trained_models.loading import load_trained_model


@pytest.fixture(scope="module")
def processor(run):
    return load_trained_model(run).processor


@pytest.fixture(scope="module")
def betas(scenes):
    return np.load(scenes / "subjects/sim01/betas.npy")


def test_known_session_is_shifted_by_its_training_trials_alone(processor, data, betas):
    train = PreparedDataset(data).trials("sim01", "train")
    values, in_second = train.fmri[:], np.array(train.session) == "2"
    offset = betas[-1] - processor(betas[-1], subject="sim01", session=2)["fmri"][0].numpy()
    expected = values[in_second].mean(0) - values.mean(0)
    assert np.linalg.norm(offset - expected) < 0.2 * np.linalg.norm(expected)
    others = processor(betas[-9:], subject="sim01", session=2)["fmri"].numpy()
    np.testing.assert_allclose(betas[-9:] - others, np.tile(offset, (9, 1)), atol=1e-5)


def test_drift_is_removed_per_run(processor, betas):
    drift = np.repeat(np.random.default_rng(0).normal(0, 2, (2, 160)), 10, axis=0)
    runs = ["a"] * 10 + ["b"] * 10
    for names in ({"run": runs}, {"session": "new", "run": runs}):
        corrected = processor(betas[:20] + drift, subject="sim01", **names)["fmri"].numpy()
        assert np.std(corrected[:10].mean(0) - corrected[10:].mean(0)) < 0.3


@pytest.mark.parametrize("factor", [1 / 300, 300, 1e30])
def test_other_units_are_refused_everywhere_unless_check_is_off(run, betas, factor, tmp_path, capsys):
    trained, fmri = load_trained_model(run), factor * betas[:12]
    pipeline = FmriToTextPipeline(trained.model, processor=trained.processor)
    np.save(path := tmp_path / "betas.npy", fmri)
    for call in (
        trained.processor,
        trained.model.generate,
        pipeline,
        lambda _, subject: yomind.caption(run, path, subject),
    ):
        with pytest.raises(ValueError, match="likely cause is other units.*check_input=False"):
            call(fmri, subject="sim01")
    assert all(0 <= row["confidence"] <= 1 for row in pipeline(fmri, subject="sim01", check_input=False))
    capsys.readouterr()
    main(["caption", "--model", str(run), "--subject", "sim01", "--no_check_input", str(path)])
    assert len(capsys.readouterr().out.splitlines()) == 12


def test_released_model_refuses_other_voxel_order():
    processor = YoMindProcessor.from_pretrained(FIXTURES / "ridge")
    trials = PreparedDataset(FIXTURES / "dataset").trials("sim01", "train")
    processor(trials.fmri[:40], subject="sim01")
    with pytest.raises(ValueError, match="voxel order"):
        processor(trials.fmri[:40][:, ::-1], subject="sim01")


def test_released_processor_works_without_its_model(tmp_path):
    directory = shutil.copytree(FIXTURES / "ridge", tmp_path / "processor", ignore=shutil.ignore_patterns("model.*"))
    (directory / "config.json").unlink()
    YoMindProcessor.from_pretrained(directory).save_pretrained(tmp_path / "copy")
    reference = load_trained_model(FIXTURES / "ridge")
    train = PreparedDataset(FIXTURES / "dataset").trials("sim01", "train")
    fmri = train.fmri[:]
    expected = reference.processor(fmri, session=train.session)["fmri"]
    drift = 3 * fmri.std(0) * np.random.default_rng(0).standard_normal(fmri.shape[1])
    for processor in map(YoMindProcessor.from_pretrained, (directory, tmp_path / "copy")):
        torch.testing.assert_close(processor(fmri, session=train.session)["fmri"], expected)
        assert np.std(processor(fmri + drift)["fmri"].numpy() - fmri) < 0.05 * drift.std()
        with pytest.raises(ValueError, match="does not match the training data"):
            reference.model.generate(**processor(300 * fmri))


def test_files_of_one_trial_each_are_one_session(run, betas, tmp_path):
    trained, paths = load_trained_model(run), [tmp_path / f"{index}.npy" for index in range(8)]
    for path, trial in zip(paths, betas):
        np.save(path, trial)
    pipeline = FmriToTextPipeline(trained.model, processor=trained.processor)
    assert pipeline(paths, subject="sim01") == [[result] for result in pipeline(betas[:8], subject="sim01")]


def test_mistyped_keyword_is_an_error(run, betas):
    trained = load_trained_model(run)
    with pytest.raises(TypeError, match="sessions"):
        trained.processor(betas, subject="sim01", sessions="1")
    pipeline = FmriToTextPipeline(trained.model, processor=trained.processor)
    with pytest.raises(ValueError, match="'sessions'. Did you mean 'session'"):
        pipeline(betas, subject="sim01", sessions=np.zeros(len(betas)))


@pytest.mark.parametrize("name", ["session_means.npz", "processor_config.json", "tokenizer.json"])
def test_damaged_or_missing_file_is_named(run, name, tmp_path):
    path = shutil.copytree(run, tmp_path / "model") / name
    for content in (path.read_bytes()[:40], b""):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=f"{name} is damaged"):
            YoMindProcessor.from_pretrained(path.parent)
    path.unlink()
    with pytest.raises(OSError, match=name):
        YoMindProcessor.from_pretrained(path.parent)


def test_drift_is_removed_from_new_scan_with_reused_session_names(run, data, scenes, tmp_path):
    later = shutil.copytree(scenes / "subjects/sim01", tmp_path / "source/sim01")
    betas = np.load(later / "betas.npy")
    np.save(later / "betas.npy", betas + np.random.default_rng(0).normal(0, 3, 160).astype(np.float32))
    inputs = {"images": scenes / "images", "captions": scenes / "captions.json"}
    drifted, trained = yomind.prepare("table", later.parent, tmp_path / "data", **inputs), load_trained_model(run)
    averages = [
        trained.load_test_trials(PreparedDataset(path), ["sim01"])[0].average_repeats().fmri for path in (data, drifted)
    ]
    assert (averages[0] - averages[1]).std() < 0.1  # of a drift of 3

    original_captions = yomind.caption(run, scenes / "subjects/sim01/betas.npy", "sim01", trials=later / "trials.csv")
    drifted_captions = yomind.caption(run, later / "betas.npy", "sim01", trials=later / "trials.csv")
    assert np.mean([a.text == b.text for a, b in zip(original_captions, drifted_captions)]) > 0.7


def test_mixed_subjects_keep_their_order(processor):
    rows = [torch.full((160,), -1.0), torch.full((168,), 2.0), torch.full((160,), 3.0)]
    inputs = processor(rows, subject=["sim01", "sim02", "sim01"], check_input=False)
    assert inputs["subject"] == ["sim01", "sim02", "sim01"]
    assert [len(row) for row in inputs["fmri"]] == [160, 168, 160]
    torch.testing.assert_close(inputs["fmri"][2] - inputs["fmri"][0], rows[2] - rows[0])


def test_nan_is_refused_before_drift_removal(processor):
    fmri = np.zeros((30, 160))
    fmri[7, 3] = np.nan
    with pytest.raises(ValueError, match="1 NaN or infinite values, first in trial 7, voxel 3"):
        processor(fmri, subject="sim01")


def test_volumes_with_ignored_voxels_match_array_captions(scenes, tmp_path, capsys):
    source = tmp_path / "source" / "sub"
    source.mkdir(parents=True)
    rows = np.load(scenes / "subjects/sim01/betas.npy")
    rows[:, 5], rows[:, 9] = np.nan, 7.3
    mask = np.random.default_rng(0).permutation(np.arange(210) < 160).reshape(5, 6, 7)
    volumes = np.zeros((*mask.shape, len(rows)), np.float32)
    volumes[mask] = rows.T
    nibabel.save(nibabel.Nifti1Image(volumes, np.eye(4)), source / "betas.nii.gz")
    nibabel.save(nibabel.Nifti1Image(mask.astype(np.uint8), np.eye(4)), source / "mask.nii.gz")
    (source / "trials.csv").write_bytes((scenes / "subjects/sim01/trials.csv").read_bytes())
    data = yomind.prepare("table", source.parent, tmp_path / "data", captions=scenes / "captions.json")
    trained = load_trained_model(yomind.train(data, tmp_path / "run", "tiny", max_steps=5, disable_tqdm=True))
    assert trained.model.get_subject_input("sub").scale.eq(0).nonzero()[:, 0].tolist() == [5, 9]

    pipeline = FmriToTextPipeline(trained.model, processor=trained.processor)
    expected = pipeline(rows)
    assert len({row["caption"] for row in expected}) > 5
    assert pipeline(str(source / "betas.nii.gz")) == expected == pipeline(list(rows))
    capsys.readouterr()
    main(["caption", "--model", str(tmp_path / "run"), str(source / "betas.nii.gz")])
    assert capsys.readouterr().out.splitlines() == [f"{row['caption']}\t{row['confidence']:.3f}" for row in expected]

    nibabel.save(nibabel.Nifti1Image(volumes, np.diag([2, 2, 2, 1])), tmp_path / "other.nii")
    with pytest.raises(ValueError, match="Resample"):
        pipeline(str(tmp_path / "other.nii"))
