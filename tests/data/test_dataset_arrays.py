"""`prepare_arrays`: objects in memory give the same dataset as files."""

import json

import nibabel
import numpy as np
import pandas as pd
import pytest

import yomind
from dataset_scripts.store import PreparedDataset

STIMULI = [f"image{index}" for index in range(12)]


def build_betas(seed=0):
    return np.random.default_rng(seed).normal(size=(len(STIMULI), 8)).astype(np.float32)


def read_rows(directory, subject):
    """Return the stored values in the order of `STIMULI`."""
    splits = [PreparedDataset(directory).trials(subject, split) for split in ("train", "validation", "test")]
    rows = {name: row for trials in splits for name, row in zip(trials.stimulus, trials.fmri[:])}
    return np.stack([rows[name] for name in STIMULI])


def test_objects_give_the_same_files_as_a_table_source(tmp_path):
    betas, trials = {"a": build_betas(0), "b": build_betas(1)}, pd.DataFrame({"stimulus": STIMULI, "run": [1, 2] * 6})
    captions = {name: [f"the {name}"] for name in STIMULI}
    for name, values in betas.items():
        (directory := tmp_path / "scans" / name).mkdir(parents=True)
        np.save(directory / "betas.npy", values)
        trials.to_csv(directory / "trials.csv", index=False)
    (tmp_path / "captions.json").write_text(json.dumps(captions))
    expected = yomind.prepare("table", tmp_path / "scans", tmp_path / "files", captions=tmp_path / "captions.json")
    for index, table in enumerate([trials, trials.to_dict("list"), {"b": trials, "a": trials.to_dict("records")}]):
        actual = yomind.prepare_arrays(betas, table, tmp_path / str(index), captions=captions)
        assert (actual / "yomind.json").read_text() == (expected / "yomind.json").read_text()


def test_volumes_are_masked_and_arguments_are_not_modified(tmp_path):
    betas, mask = build_betas(), np.ones((2, 2, 2), np.int16)
    betas[:, 1], mask[0, 0, 0] = np.nan, 0
    yomind.prepare_arrays(betas, STIMULI, tmp_path / "matrix")
    assert np.isnan(betas[:, 1]).all()
    image, mask = (nibabel.Nifti1Image(values, np.eye(4)) for values in (betas.T.reshape(2, 2, 2, -1), mask))
    directory = yomind.prepare_arrays(image, STIMULI, tmp_path / "volume", mask=mask, subject="s")
    np.testing.assert_array_equal(read_rows(directory, "s"), np.nan_to_num(betas[:, 1:]))


def test_call_after_an_error_stores_its_own_values(tmp_path):
    invalid = build_betas()
    invalid[3, 3] = np.nan
    with pytest.raises(ValueError, match="betas of b has NaN"):
        yomind.prepare_arrays({"a": build_betas(), "b": invalid}, STIMULI, tmp_path)
    yomind.prepare_arrays({"a": build_betas(1), "b": build_betas()}, STIMULI, tmp_path)
    np.testing.assert_array_equal(read_rows(tmp_path, "a"), build_betas(1))


def test_dicts_must_have_the_same_subjects(tmp_path):
    with pytest.raises(ValueError, match="trials has the subjects"):
        yomind.prepare_arrays({"a": build_betas(), "b": build_betas()}, {"a": STIMULI}, tmp_path / "data")
    assert not (tmp_path / "data").exists()
