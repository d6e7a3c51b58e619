"""Folds leak neither through a stimulus nor through time. Voxel 0 holds each trial's row in its table."""

import pickle
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from dataset_scripts.records import SPLITS, ImageLoader
from tests.data import trees
from tests.data.test_dataset_categories import build_design, get_source_rows, write_trials
from yomind.cross_validation.folds import build_folds, load_source


def build_fold_views(data, group_by, fold_count):
    data = data.select_tasks()
    source = load_source(data, [])
    stimuli = source.concatenate_trials().stimulus.unique().tolist()
    return build_folds(data, source, dict(zip(stimuli, data.captions(stimuli))), group_by, fold_count)


def get_split_rows(fold, trials, subject="s"):
    return [get_source_rows(fold, trials, split, subject) for split in SPLITS]


def build_randomized_design(seed=0):
    """60 stimuli, each shown three times at random in 6 runs of 3 sessions."""
    rows, stimuli = np.arange(180), np.random.default_rng(seed).permutation(np.arange(180) % 60)
    table = {"stimulus": stimuli, "session": rows // 60, "run": rows // 30 % 2, "split": ""}
    return pd.DataFrame(table).astype(str)


def build_block_design(topics, sessions, runs):
    """Each trial has its own stimulus, with the caption of its topic."""
    trials = pd.DataFrame({"stimulus": range(len(topics)), "session": sessions, "run": runs, "split": ""}).astype(str)
    return trials, {name: [f"topic{topic}"] for name, topic in zip(trials.stimulus, topics)}


def test_consecutive_runs_form_a_fold_and_each_trial_is_tested_once(tmp_path):
    tables = {"s": build_design(12), "t": build_design(10, seed=1)}
    folds = build_fold_views(write_trials(tmp_path, tables), "run", 4)
    for subject, trials in tables.items():
        for index, fold in enumerate(folds):
            train, validation, test = get_split_rows(fold, trials, subject)
            assert test.index.tolist() == trials.index[trials.run.astype(int) // 3 == index].tolist()
            assert sorted([*train.index, *validation.index, *test.index]) == trials.index.tolist()
            assert len(validation) and set(validation.run).isdisjoint(train.run)
    trials = folds[0].trials("s", "train")
    assert np.array_equal(pickle.loads(pickle.dumps(trials)).fmri[:], trials.fmri[:])


@pytest.mark.parametrize(
    ("group_by", "columns"), [("run", ["session", "run"]), ("session", ["session"]), ("stimulus", ["stimulus"])]
)
def test_no_stimulus_image_or_group_is_in_both_test_and_training(tmp_path, group_by, columns):
    tables = {"s": build_randomized_design(0), "t": build_randomized_design(1)}
    captions = {str(index): [f"word{index}"] for index in range(60)}
    images = ImageLoader(lambda name: trees.build_image(int(name) % 50), lambda _: Path(__file__))  # with copies
    folds = build_fold_views(write_trials(tmp_path, tables, captions=captions, images=images), group_by, 3)
    test_images, test_count = [], 0
    for fold in folds:
        parts = [get_split_rows(fold, trials, subject) for subject, trials in tables.items()]
        split_images = [{int(name) % 50 for rows in split for name in rows.stimulus} for split in zip(*parts)]
        assert all(first and first.isdisjoint(second) for first, second in combinations(split_images, 2))
        for train, validation, test in parts:
            assert test.merge(pd.concat([train, validation]), on=columns).empty
            test_count += len(test)
        test_images += split_images[-1]
    assert sorted(test_images) == list(range(50))
    assert (test_count == 360) == (group_by == "stimulus")


def test_folds_by_stimulus_leave_a_gap_in_a_block_design(tmp_path):
    trials, captions = build_block_design(np.arange(300) // 9 % 8, "1", "")
    trials["split"] = np.where(trials.index % 10, "train", "test")  # this stated split leaks, and is ignored
    trials.loc[1, "split"] = "validation"
    for fold in build_fold_views(write_trials(tmp_path, {"s": trials}, captions=captions), "stimulus", 3):
        train, validation, test = get_split_rows(fold, trials)
        assert len(test) == 100 and len(train) > 120
        assert np.abs(np.subtract.outer([*train.index, *validation.index], test.index.to_numpy())).min() >= 9


def test_runs_that_share_their_sessions_topic_are_refused(tmp_path):
    rows = np.arange(360)
    trials, captions = build_block_design(rows // 60, rows // 60, rows // 20 % 3)
    data = write_trials(tmp_path, {"s": trials}, captions=captions)
    with pytest.raises(ValueError, match="Set group_by to 'session'"):
        build_fold_views(data, "run", 4)
    assert len(build_fold_views(data, "session", 3)) == 3


def test_category_design_by_stimulus_holds_out_images_of_each_category(tmp_path):
    trials = build_design()
    for fold in build_fold_views(write_trials(tmp_path, {"s": trials}), "stimulus", 2):
        train, validation, test = get_split_rows(fold, trials)
        assert set(test.stimulus).isdisjoint([*train.stimulus, *validation.stimulus])
        assert test.category.value_counts().tolist() == [20] * 4


@pytest.mark.parametrize(
    ("group_by", "fold_count", "message"),
    [("run", 11, "more than 10 group"), ("session", 2, "more than 1 group"), ("stimulus", 2, "its test categories")],
)
def test_impossible_folds_are_refused(tmp_path, group_by, fold_count, message):
    trials = build_design()
    with pytest.raises(ValueError, match=message):
        build_fold_views(write_trials(tmp_path, {"s": trials.assign(stimulus=trials.category)}), group_by, fold_count)


def test_only_the_training_task_is_divided(tmp_path):
    trials = pd.concat([build_design(5, task="imagery"), build_design(8, task="perception")], ignore_index=True)
    for fold in build_fold_views(write_trials(tmp_path, {"s": trials}), "run", 2):
        assert sorted(pd.concat(get_split_rows(fold, trials)).index) == list(range(80, 208))
