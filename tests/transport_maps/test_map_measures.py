"""Agreement, spread and visualization, on maps with known values."""

import base64
import io
import re

import numpy as np
import pytest
from PIL import Image

from yomind.transport_maps import visualization
from yomind.transport_maps.gaze import measure_gaze_agreement
from yomind.transport_maps.measures import (
    BaselineComparer,
    Observation,
    compute_correlation,
    compute_spread,
    measure_agreement,
)
from yomind.transport_maps.records import Plan, SplitHalfPlans, StimulusMap, build_map_arrays

COMPARER = BaselineComparer(0, {str(index): index for index in range(400)})


def create_plan(image, region="[CLS]"):
    return Plan(np.reshape(image, (1, 49)), {region: 1}, 7, [])


def simulate_maps(shared, personal):
    """Maps with equal variance from the image alone and from noise, plus what the brain's response adds."""
    rng, maps = np.random.default_rng(0), []
    for stimulus in range(150):
        image, common = rng.standard_normal((2, 49))
        for subject in "ab":
            response = shared * common + personal * rng.standard_normal(49)
            unrelated = np.hypot(shared, personal) * rng.standard_normal(49)
            mean, first, second, control = (
                create_plan(20 + image + part + rng.standard_normal(49))
                for part in (response, response, response, unrelated)
            )
            maps.append(StimulusMap(subject, str(stimulus), mean, control, "", SplitHalfPlans(first, second, control)))
    return maps


@pytest.mark.parametrize(("shared", "personal"), [(0, 0), (1, 0), (0, 1)])
def test_agreement_separates_image_shared_and_personal_variance(shared, personal):
    actual, variance = measure_agreement(simulate_maps(shared, personal), Plan.image, COMPARER), 2 + shared + personal
    for kind, signal in (("repeats", shared + personal), ("subjects", shared), ("subjects_all_repeats", shared)):
        mean = actual[kind]["mean"]
        assert mean["control"]["value"] == pytest.approx(1 / variance, abs=0.03)
        assert mean["over_control"]["value"] == pytest.approx(signal / variance, abs=0.03)


def test_intervals_resample_stimuli_and_need_min_unit_count():
    values = np.random.default_rng(0).normal(0.3, 0.2, 400)
    observations = [Observation(name, str(index), (x, x - 0.1)) for index, x in enumerate(values) for name in "abcd"]
    actual = COMPARER.compare_observations([*observations, Observation("a", "flat", (np.nan, 0))], ["control"])["mean"]
    assert actual["stimuli"] == 400
    assert actual["own"]["high"] - actual["own"]["low"] == pytest.approx(2 * 1.96 * values.std() / 20, rel=0.05)
    assert list(actual["over_control"].values()) == pytest.approx([0.1] * 3)
    assert COMPARER.compare_observations(observations[:8], ["control"])["mean"]["own"]["low"] is None


def test_correlation_and_spread():
    first, second = np.random.default_rng(0).random((2, 49))
    assert compute_correlation(first * 1e-30, second) == pytest.approx(np.corrcoef(first, second)[0, 1])
    assert np.isnan(compute_correlation(1 + 1e-7 * first, second))
    np.testing.assert_allclose(compute_spread(np.array([[2.0, 2, 2, 0], [0, 0, 5, 0], [0, 0, 0, 0]])), [3, 1, np.nan])


def test_habit_baseline_excludes_the_scored_stimulus():
    maps = [item for item in simulate_maps(0, 0)[:6] if item.subject == "a"]
    gaze = {("a", str(index)): np.array([[(index + 0.5) / 7, 0.5, 1]]) for index in range(3)}
    actual, patches = measure_gaze_agreement(maps, gaze, COMPARER)["mean"], np.eye(49)
    assert actual["habit"]["value"] == pytest.approx(np.corrcoef(patches[0], patches[1] + patches[2])[0, 1])


def test_missing_region_is_nan():
    plans = {"a": create_plan(np.ones(49), "early"), "b": create_plan(np.ones(49), "ventral")}
    arrays = build_map_arrays([StimulusMap(name, "x", item, item, "y", None) for name, item in plans.items()])
    np.testing.assert_array_equal(arrays["region_mass"][:, :, 0, 0], [[1, np.nan], [np.nan, 1]])


def test_overlay_is_transparent_and_outlined_at_maximum_mass():
    mass = np.full((7, 7), 0.001)
    mass[1, 5] = 1
    svg = str(visualization.render_overlay(mass))
    opacity = np.array(Image.open(io.BytesIO(base64.b64decode(re.search(r'base64,([^"]+)', svg)[1]))))[..., 3]
    assert np.argwhere(opacity < 100).tolist() == [[1, 5]]
    assert 'd="M5 1h1M5 2h1M5 1v1M6 1v1"' in svg
    assert visualization.compute_top_mass_mask(np.array([0.5, 0.1, 0.35, 0.05])).tolist() == [True, False, True, False]
    assert visualization.compute_top_mass_mask(np.ones(49)).all()


def test_block_intervals_are_as_wide_as_those_of_the_block_means():
    block_values = np.random.default_rng(0).normal(0.3, 0.2, 100)
    observations = [Observation("a", str(index), (value, 0)) for index, value in enumerate(block_values.repeat(9))]
    comparer = BaselineComparer(0, {str(index): index // 9 for index in range(900)})
    actual = comparer.compare_observations(observations, ["control"])["mean"]
    assert (actual["stimuli"], actual["units"]) == (900, 100)
    assert actual["own"]["high"] - actual["own"]["low"] == pytest.approx(2 * 1.96 * block_values.std() / 10, rel=0.06)


@pytest.mark.parametrize("follows_attention", [True, False])
def test_maps_beat_the_gaze_baselines_only_if_both_follow_planted_attention(follows_attention):
    rng, maps, gaze = np.random.default_rng(0), [], {}
    for index in range(100):
        attended, control_attended, unrelated = rng.integers(7, size=(3, 2))
        plans = [create_plan(rng.random(49) + 5 * np.eye(49)[7 * y + x]) for x, y in (attended, control_attended)]
        maps.append(StimulusMap("a", str(index), *plans, "", None))
        positions = ((attended if follows_attention else unrelated) + rng.normal(0.5, 0.4, (20, 2))) / 7
        gaze["a", str(index)] = np.column_stack([positions, np.ones(20)])
    actual = measure_gaze_agreement(maps, gaze, COMPARER)["mean"]
    assert [actual[f"over_{name}"]["low"] > 0.1 for name in ("control", "centre", "habit")] == [follows_attention] * 3
