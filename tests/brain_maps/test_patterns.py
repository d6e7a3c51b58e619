"""The statistics of brain maps, on simulated voxels."""

import numpy as np
import pytest

from benchmarks.brain_maps import DESIGNS, PLANTED_COUNT, Design, measure_false_positive_rate, simulate_patterns
from yomind.brain_maps import patterns
from yomind.brain_maps.patterns import compute_patterns, split_segments


@pytest.mark.parametrize(
    "design",
    [Design(4, 32, 1), Design(10, 8, 4, 0.9, 1.0), Design(1, 64, 4, 0.98, 1.0)],
    ids=["white", "slow", "one run"],
)
def test_noise_is_seldom_significant(design):
    assert measure_false_positive_rate(design, 200) <= 0.08


def test_planted_voxels_are_found():
    result = simulate_patterns(DESIGNS["blocks, slow noise"], seed=0, signal=4)
    assert np.flatnonzero(result.p_values[0] < 0.05).tolist() == list(range(PLANTED_COUNT))
    assert (result.values[0, :PLANTED_COUNT] > 0.5).all()


def test_voxel_that_only_cancels_noise_is_not_significant_despite_its_weight():
    scores, distractor, noise = np.random.default_rng(0).standard_normal((3, 400))
    fmri = np.column_stack([scores + distractor + 0.1 * noise, distractor])
    result = compute_patterns(fmri, fmri @ [[1], [-1]], scores[:, None], [np.arange(400)])
    np.testing.assert_allclose(result.values[0], [0.5**0.5, 0], atol=0.1)
    assert (result.p_values[0] < 0.05).tolist() == [True, False]


def test_pattern_is_the_correlation_within_runs_for_any_batch_size(monkeypatch):
    generator = np.random.default_rng(0)
    scores, fmri = generator.standard_normal((60, 2)), generator.standard_normal((60, 5))
    runs = np.split(generator.permutation(60), 3)
    for run in runs:
        fmri[run] -= fmri[run].mean(0)
        scores[run] -= scores[run].mean(0)
    expected = np.corrcoef(scores.T, fmri.T)[:2, 2:]
    fmri[runs[0]] += 1e4
    scores[runs[1]] += 3
    result = compute_patterns(fmri, scores, scores, runs, 200)
    monkeypatch.setattr(patterns, "BATCH_VALUES", 35)
    batched = compute_patterns(fmri, scores, scores, runs, 200)
    np.testing.assert_allclose([result.values, batched.values], [expected, expected], atol=1e-6)
    np.testing.assert_array_equal(batched.p_values, result.p_values)


def test_p_value_counts_sign_flips_and_texts_and_ignores_the_opposite_sign():
    scores = np.tile([1.0, 0, 0, 0], 4)[:, None]
    fmri, runs = np.hstack([scores, np.full_like(scores, 7)]), np.split(np.arange(16), 4)
    result = compute_patterns(fmri, np.hstack([scores, -scores]), np.hstack([scores, scores]), runs, 20_000)
    # 2 of the 16 sign patterns of 4 runs reach the observed value, and there are 2 texts.
    np.testing.assert_allclose(result.p_values, [[2 * 2 / 16, 1], [1, 1]], atol=0.015)
    assert result.min_p_values[0] == pytest.approx(result.p_values[0, 0])


def test_scores_that_vary_only_between_runs_cannot_be_tested():
    scores = np.repeat([0.1, 0.7], 20)[:, None]
    result = compute_patterns(np.hstack([scores, -scores]), scores, scores, np.split(np.arange(40), 2))
    assert (result.unit_counts[0], result.min_p_values[0], result.p_values.min()) == (0, 1, 1)


def test_segments_hold_whole_blocks_of_one_run():
    scores = np.repeat(np.random.default_rng(0).standard_normal(60), 7)
    segments = split_segments(scores, np.split(np.arange(420), [210]))
    starts = [segment[0] for segment in segments]
    assert np.concatenate(segments).tolist() == list(range(420))
    assert len(segments) > 8 and 210 in starts and all(start % 7 == 0 for start in starts)
