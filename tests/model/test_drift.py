"""Drift removal and the input check on simulated voxels, whose drift and signal are known."""

import numpy as np
import pytest

from dataset_scripts.lazy_array import LazyArray
from dataset_scripts.store import Trials
from modeling_yomind.drift import estimate_offsets, subtract_drift
from modeling_yomind.input_check import describe_mismatch
from modeling_yomind.voxel_statistics import group_rows, summarize_runs
from yomind.core.drift_fit import fit_statistics

VOXEL_COUNT, CATEGORY_COUNT = 300, 8


class SimulatedSubject:
    def __init__(self, seed=0):
        self.rng = np.random.default_rng(seed)
        self.responses = self.rng.normal(0, 0.5, (CATEGORY_COUNT, VOXEL_COUNT))
        self.responses -= self.responses.mean(0)
        self.gain, self.baseline = self.rng.lognormal(0, 0.4, VOXEL_COUNT), self.rng.normal(1, 1, VOXEL_COUNT)

    def simulate_run(self, categories, drift=1.0):
        """One run, with and without its drift."""
        noise = self.rng.standard_normal((len(categories), VOXEL_COUNT))
        clean = (self.responses[categories] + noise) * self.gain + self.baseline
        return np.float32(clean + self.rng.normal(0, drift, VOXEL_COUNT) * self.gain), np.float32(clean)

    def simulate_session(self, categories):
        """Training trials of one session, from (runs, trials) categories."""
        fmri = np.concatenate([self.simulate_run(row)[0] for row in categories])
        runs = np.repeat(np.arange(len(categories)), categories.shape[1]).astype(str).tolist()
        return Trials(categories.ravel().astype(str).tolist(), ["day"] * len(fmri), LazyArray.from_array(fmri), runs)


@pytest.fixture
def subject():
    return SimulatedSubject()


@pytest.fixture
def statistics(subject):
    return fit_statistics(subject.simulate_session(np.tile(np.arange(8), (50, 1))))


def remove_drift(statistics, fmri, runs=None):
    keys = [("new", str(run)) for run in ([""] * len(fmri) if runs is None else runs)]
    offsets = estimate_offsets(statistics, summarize_runs(fmri, group_rows(keys)))
    return subtract_drift(statistics, fmri, [offsets[key] for key in keys])


def measure_error(subject, actual, expected):
    return np.sqrt(np.square((actual - expected) / subject.gain).mean())


def test_training_measures_drift_between_short_runs(subject, statistics):
    assert statistics.run_variance == pytest.approx(1 / 1.29, rel=0.25)  # the variance within a run is 1 + 0.29
    assert len(statistics.offsets) == 50 and statistics.drift_exponent <= 0.25


@pytest.mark.parametrize("count", [1, 2, 8, 12, 100])
def test_drift_error_is_near_posterior_deviation_at_any_run_length(subject, statistics, count):
    fmri, clean = subject.simulate_run(np.arange(count) % 8)
    posterior_deviation = np.sqrt(1 / (1 + count))
    assert measure_error(subject, remove_drift(statistics, fmri), clean) < posterior_deviation + 0.1


@pytest.mark.parametrize("drift", [0, 1])
def test_run_of_one_category_keeps_its_response(subject, statistics, drift):
    fmri, _ = subject.simulate_run([3] * 30, drift)
    response = (remove_drift(statistics, fmri).mean(0) - subject.baseline) / subject.gain
    assert response @ subject.responses[3] / np.square(subject.responses[3]).sum() > 0.7


def test_session_drift_is_removed_from_runs_of_one_category_each(subject, statistics):
    categories = np.repeat(np.arange(8), 20)
    fmri, clean = subject.simulate_run(categories, drift=2)
    assert measure_error(subject, remove_drift(statistics, fmri, categories), clean) < 0.25


@pytest.mark.parametrize("factor", [100, 1e30])
def test_artifact_trial_changes_no_other_trial(subject, statistics, factor):
    fmri, _ = subject.simulate_run(np.arange(12) % 8)
    expected = remove_drift(statistics, fmri[1:])
    fmri[0] *= factor
    corrected = remove_drift(statistics, fmri)
    np.testing.assert_allclose(corrected[1:], expected, atol=1e-4)
    assert measure_error(subject, corrected[0], subject.baseline) < 5
    assert not describe_mismatch(statistics, fmri, [("new", "")] * 12)


@pytest.mark.parametrize("run_length", [2, 16])
def test_artifact_trial_changes_no_training_statistic(subject, run_length):
    trials = subject.simulate_session(np.arange(320).reshape(-1, run_length) % 8)
    expected, fmri = fit_statistics(trials), trials.fmri[:]
    fmri[5] *= 1000
    actual = fit_statistics(Trials(trials.stimulus, trials.session, LazyArray.from_array(fmri), trials.run))
    assert measure_error(subject, actual.mean, expected.mean) < 0.02
    assert measure_error(subject, actual.scale, expected.scale) < 0.02


def test_training_runs_of_one_stimulus_keep_their_response(subject):
    categories = np.repeat(np.arange(24) % 8, 10)
    runs = (np.arange(240) // 10).astype(str).tolist()
    trials = Trials(
        categories.astype(str).tolist(), runs, LazyArray.from_array(subject.simulate_run(categories, drift=0)[0])
    )
    offsets = np.array(list(fit_statistics(trials).offsets.values()))
    assert measure_error(subject, offsets, 0) < 0.25  # the responses have a deviation of 0.47


@pytest.mark.parametrize("count", [1, 5, 40])
def test_correct_input_passes(subject, statistics, count):
    for _ in range(50):
        fmri, _ = subject.simulate_run(subject.rng.integers(8, size=count))
        averaged = np.mean([subject.simulate_run(np.arange(count) % 8)[0] for _ in range(6)], axis=0)
        assert not any(describe_mismatch(statistics, values, [("new", "")] * count) for values in (fmri, averaged))


@pytest.mark.parametrize("count", [1, 40])
def test_wrong_input_is_refused_with_its_cause(subject, statistics, count):
    fmri, _ = subject.simulate_run(np.arange(40) % 8)
    causes = {
        "300": [fmri / 300, fmri * 300, fmri * 1e30],
        "raw BOLD": [1000 + fmri, 1000 + 10 * fmri],
        "z-scored": [(fmri - fmri.mean(0)) / fmri.std(0)],
        "voxel order": [fmri[:, ::-1], fmri.reshape(40, 15, 20).reshape(40, -1, order="F")],
        "another subject": [SimulatedSubject(seed=1).simulate_run(np.arange(40) % 8)[0]],
    }
    for cause, inputs in causes.items():
        for values in inputs:
            assert cause in describe_mismatch(statistics, values[:count], [("new", "")] * count)


def test_one_session_in_other_units_is_named(subject, statistics):
    fmri, _ = subject.simulate_run(np.arange(60) % 8)
    fmri[-5:] /= 300
    assert "session 'late'" in describe_mismatch(statistics, fmri, [("early", "")] * 55 + [("late", "")] * 5)
