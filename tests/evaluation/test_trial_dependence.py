"""Resampling units and the leak check, in designs whose trial order does or does not predict the captions."""

import numpy as np
import pytest

from benchmarks.null import SCENARIOS, count_outcomes
from dataset_scripts.lazy_array import LazyArray
from dataset_scripts.store import Trials
from yomind.core.resampling_units import find_resampling_units
from yomind.core.time_leak import Timeline, describe_leak

WORDS = ["dog", "cat", "horse", "bird", "sheep", "cow", "zebra", "bear"]
TIMES = np.arange(800)  # 10 runs of 8 blocks of 10 trials


def create_block_labels(seed):
    generator = np.random.default_rng(seed)
    return np.concatenate([np.repeat(generator.permutation(8), 10) for _ in range(10)])


def create_texts(labels):
    return {str(index): [f"a photo of a {WORDS[label]}"] for index, label in enumerate(labels)}


def create_timeline(labels, is_test, has_times=True, session_length=80):
    training, test = (
        Trials(
            list(map(str, times)),
            list(map(str, times // session_length)),
            LazyArray.from_array(np.zeros((len(times), 1))),
            run=list(map(str, times // 80)),
            time_index=times.tolist() if has_times else None,
        )
        for times in (TIMES[~is_test], TIMES[is_test])
    )
    return Timeline([training], test, create_texts(labels))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("is_predicted", [False, True])
def test_blocks_of_references_or_predictions_become_units(seed, is_predicted):
    blocks, constant = create_texts(create_block_labels(seed)[:80]), create_texts([0] * 80)
    units = find_resampling_units([list(blocks)], *((constant, blocks) if is_predicted else (blocks, constant)))
    captions_by_unit = {(unit, blocks[stimulus][0]) for stimulus, unit in units.items()}
    assert 8 <= len(set(units.values())) == len(captions_by_unit) <= 10


def test_stimuli_in_random_order_stay_units():
    texts = create_texts(np.random.default_rng(0).integers(8, size=200))
    assert len(set(find_resampling_units([list(texts)], texts, texts).values())) == 200


def test_subjects_with_different_block_orders_share_units():
    generator, texts = np.random.default_rng(0), create_texts(np.repeat(range(8), 10))
    blocks = np.array(list(texts)).reshape(8, 10)
    sequences = [generator.permuted(generator.permutation(blocks), axis=1).ravel().tolist() for _ in range(4)]
    assert list(find_resampling_units(sequences, texts, texts).values()) == np.repeat(range(8), 10).tolist()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("is_test", "expected"),
    [(TIMES % 10 == 4, True), (TIMES % 10 >= 5, True), (TIMES % 80 // 10 == 3, False), (TIMES >= 560, False)],
    ids=["single trials", "half blocks", "whole blocks", "whole runs"],
)
def test_only_splits_within_blocks_leak(seed, is_test, expected):
    labels = create_block_labels(seed)
    assert create_timeline(labels, is_test).has_leak(len(set(TIMES[is_test] // 10))) == expected
    assert not create_timeline(np.random.default_rng(seed).permutation(labels), is_test).has_leak(is_test.sum())


def test_held_out_runs_leak_only_if_their_session_predicts_the_captions():
    is_test = TIMES // 80 % 5 == 2
    assert create_timeline(TIMES // 400, is_test, session_length=400).has_leak(2)
    assert not create_timeline(create_block_labels(0), is_test, session_length=400).has_leak(16)


def test_slow_noise_in_blocks_is_rarely_significant_and_an_effect_usually_is():
    counts = count_outcomes(SCENARIOS["slow noise, blocks"], 50)
    assert max(counts[f"null, p < 0.05, {control}"] for control in ("shuffled", "constant", "ridge")) <= 4
    assert counts["planted effect, p < 0.05, shuffled"] >= 40 and counts["reported as a leak"] == 0


def test_block_design_without_times_is_evidence_only_with_held_out_sessions():
    labels = create_block_labels(0)
    assert "no trial times" in describe_leak({"a": create_timeline(labels, TIMES % 10 == 4, has_times=False)}, 80)
    assert describe_leak({"a": create_timeline(labels, TIMES >= 560, has_times=False)}, 24) is None


def test_nearest_training_trial_is_of_the_same_run_if_possible():
    timeline = create_timeline(create_block_labels(0), np.isin(TIMES, [80, 81, 82, 200, 201]) | (TIMES >= 720))
    assert timeline.find_nearest_stimuli(single=True) == ["83"] * 3 + ["199", "202"] + ["719"] * 80


def test_large_randomized_design_is_seldom_merged_into_blocks():
    generator, stimuli, merged_count = np.random.default_rng(0), [str(index) for index in range(300)], 0
    for _ in range(40):
        texts = {stimulus: [" ".join(generator.choice(list("abcdefghijkl"), 3))] for stimulus in stimuli}
        sequences = [generator.permutation(stimuli).tolist() for _ in range(15)]
        merged_count += len(set(find_resampling_units(sequences, texts, texts).values())) < len(stimuli)
    assert merged_count <= 3
