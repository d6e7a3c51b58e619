"""Default splits of designs whose trial order carries information."""

import hashlib
import io

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from dataset_scripts.image_copies import compute_fingerprint
from dataset_scripts.lazy_array import LazyArray
from dataset_scripts.records import SPLITS, Recording, SourceDataset, SourceSubject, Voxels, build_trial_frame
from dataset_scripts.splits import assign_splits, collect_source_splits
from dataset_scripts.trial_order import CaptionAutocorrelation, has_repeat_blocks

ANIMALS = ["dog", "cat", "horse", "bird", "sheep", "cow", "zebra", "bear"]


def create_blocks(run_count, seed=0, block_size=10):
    """Return runs of 8 blocks. Each seed divides the same stimuli among the runs in another way."""
    rng = np.random.default_rng(seed)
    indices = {animal: rng.permutation(run_count * block_size).reshape(run_count, -1) for animal in ANIMALS}
    return [
        f"{animal}_{index}"
        for run in range(run_count)
        for animal in rng.permutation(ANIMALS)
        for index in indices[animal][run]
    ]


def create_captions(stimuli):
    return {name: [f"a photo of a {name.split('_')[0]}"] for name in stimuli}


def create_table(stimuli, run_count, session="1", split=""):
    return build_trial_frame(stimuli, session, split, np.arange(len(stimuli)) * run_count // len(stimuli))


def split_tables(*tables, has_captions=True, fingerprints=None):
    subjects = [
        SourceSubject(
            f"s{index}", Voxels(["all"]), [Recording(LazyArray.from_array(np.zeros((len(table), 1))), table, [])]
        )
        for index, table in enumerate(tables)
    ]
    captions = create_captions(pd.concat(tables).stimulus) if has_captions else {}
    source = SourceDataset("table", "", "", subjects, captions)
    trials = assign_splits(source, collect_source_splits(source), fingerprints or {})
    assert trials.groupby("stimulus").split.nunique().max() == 1
    assert (trials.groupby("subject").split.nunique() == len(SPLITS)).all()
    return trials


def count_units_per_split(trials, keys=("subject", "session", "run")):
    assert trials.groupby(list(keys)).split.nunique().max() == 1
    return [len(trials[trials.split == split].groupby(list(keys))) for split in SPLITS]


def compute_min_gap(trials):
    """Return the fewest omitted trials between two of different splits in one run."""
    following = trials.groupby(["subject", "session", "run"]).shift(-1)
    return (following.time_index - trials.time_index)[following.split != trials.split].min() - 1


@pytest.mark.parametrize("has_captions", [True, False])
@pytest.mark.parametrize("column", ["run", "session"])
def test_block_design_holds_out_whole_runs(column, has_captions):
    table = create_table(create_blocks(10), 10)
    if column == "session":
        table = table.assign(session=table.run, run="")
    trials = split_tables(table, has_captions=has_captions)
    assert count_units_per_split(trials) == [7, 1, 2]
    assert len(trials) == 800


def test_run_is_identified_with_its_session():
    table = build_trial_frame(create_blocks(10), np.arange(800) // 400, "", np.arange(800) // 80 % 5)
    assert count_units_per_split(split_tables(table)) == [7, 1, 2]


def test_sessions_are_held_out_where_they_predict_captions():
    stimuli = [f"{ANIMALS[index // 40 % 3]}_{index}" for index in range(360)]
    trials = split_tables(build_trial_frame(stimuli, np.arange(360) // 40, "", np.arange(360) // 10 % 4))
    assert count_units_per_split(trials, ["session"]) == [6, 1, 2]


def test_single_run_holds_out_segments_after_a_gap():
    trials = split_tables(create_table(create_blocks(10), 1))
    assert trials.split[trials.split != trials.split.shift()].tolist() == list(SPLITS)
    assert compute_min_gap(trials) >= 8
    assert (trials.split == "test").sum() == 160
    assert len(trials) >= 770


def test_validation_takes_one_run_of_the_source_training_split():
    trials = split_tables(create_table(create_blocks(12), 12, split=["train"] * 720 + ["test"] * 240))
    assert count_units_per_split(trials) == [8, 1, 3]


def test_validation_does_not_take_half_of_the_training_split():
    trials = split_tables(create_table(create_blocks(9), 3, split=["train"] * 480 + ["test"] * 240))
    assert (trials.split == "train").sum() > 440
    assert compute_min_gap(trials) >= 8


def test_subjects_with_reordered_runs_omit_no_trial():
    runs = np.reshape(create_blocks(10), (10, -1))
    orders = [np.random.default_rng(seed).permutation(runs).ravel() for seed in range(3)]
    trials = split_tables(*(create_table(order, 10) for order in orders))
    assert count_units_per_split(trials) == [21, 3, 6]
    assert len(trials) == 2400


@pytest.mark.parametrize("subject_count", [2, 4])
def test_subjects_with_unrelated_orders_hold_out_whole_runs(subject_count):
    trials = split_tables(*(create_table(create_blocks(10, seed), 10) for seed in range(subject_count)))
    assert count_units_per_split(trials) == [7 * subject_count, subject_count, 2 * subject_count]
    counts = trials.value_counts(["split", "subject"])
    assert counts["train"].min() > 400 and counts["test"].min() > 40


def test_repeated_runs_are_held_out_together():
    trials = split_tables(create_table(create_blocks(5) * 2, 10))
    assert count_units_per_split(trials) == [6, 2, 2]
    assert len(trials) == 800


def test_stimuli_in_every_run_are_tested_in_held_out_runs_only():
    trials = split_tables(create_table([name for seed in range(10) for name in create_blocks(1, seed)], 10))
    assert count_units_per_split(trials) == [7, 1, 2]
    assert trials[trials.split == "test"].stimulus.nunique() == 16


def test_catch_stimulus_in_every_run_omits_only_its_trials():
    stimuli = create_blocks(10)
    stimuli[40::80] = ["target_0"] * 10
    trials = split_tables(create_table(stimuli, 10))
    assert count_units_per_split(trials) == [7, 1, 2]
    assert (trials.stimulus != "target_0").sum() == 790


def test_sequence_repeated_in_every_run_holds_out_its_end():
    trials = split_tables(create_table(create_blocks(5) * 2, 2))
    assert compute_min_gap(trials) >= 8
    assert len(trials) > 740


def test_contiguous_repeats_hold_out_runs_without_captions():
    stimuli = np.repeat(np.random.default_rng(0).permutation(96), 9).astype(str)
    assert count_units_per_split(split_tables(create_table(stimuli, 12), has_captions=False)) == [9, 1, 2]


def test_blocks_of_similar_images_hold_out_runs_without_captions_or_informative_names():
    rng, fingerprints = np.random.default_rng(0), {}
    layouts = dict(zip(ANIMALS, rng.integers(40, 216, (8, 4, 4)).repeat(4, 1).repeat(4, 2)))
    for index, name in enumerate(create_blocks(5, block_size=4)):
        buffer, pixels = io.BytesIO(), layouts[name.split("_")[0]] + rng.integers(-40, 40, (16, 16))
        Image.fromarray(pixels.astype(np.uint8)).save(buffer, "PNG")
        fingerprints[str(index)] = compute_fingerprint(buffer.getvalue())
    trials = split_tables(create_table(list(fingerprints), 5), has_captions=False, fingerprints=fingerprints)
    assert count_units_per_split(trials) == [3, 1, 1]


def test_categories_as_stimuli_keep_all_trials_and_warn(caplog):
    rng = np.random.default_rng(0)
    stimuli = np.concatenate([np.repeat(rng.permutation(ANIMALS), 9) for _ in range(12)])
    assert len(split_tables(create_table(stimuli, 12))) == len(stimuli)
    assert "never trained on" in caplog.text


@pytest.mark.parametrize("seed", range(3))
def test_randomized_design_is_split_by_name_hashes(seed):
    def rank_names(names, split):
        return sorted(names, key=lambda name: hashlib.sha256(f"{split} {name}".encode()).digest())

    rng, names = np.random.default_rng(seed), create_blocks(5)
    order = np.tile(rng.permutation(names), 2)
    order = np.repeat(order, 1 + (rng.random(len(order)) < 0.1))  # a one-back task
    trials = split_tables(create_table(order, 10))
    ranked = rank_names(names, "test")
    assert set(trials.stimulus[trials.split == "test"]) == set(ranked[:40])
    assert set(trials.stimulus[trials.split == "validation"]) == set(rank_names(ranked[40:], "validation")[:18])
    assert len(trials) == len(order)


def test_order_test_detects_short_and_interleaved_blocks_but_not_random_orders():
    short = create_blocks(4, block_size=2)
    interleaved = np.stack([short[:32], short[32:]], axis=1).ravel().tolist()
    captions = create_captions(short)
    assert CaptionAutocorrelation(short, captions).is_significant()
    assert CaptionAutocorrelation(interleaved, captions).is_significant()
    shuffled = [np.random.default_rng(seed).permutation(short).tolist() for seed in range(20)]
    assert not any(CaptionAutocorrelation(order, captions).is_significant() for order in shuffled)
    assert not any(map(has_repeat_blocks, shuffled))
