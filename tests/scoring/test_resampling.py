import itertools

import numpy as np
import pytest
from scipy import stats

from yomind.core.statistics import Resampler, compute_tail_probability, draw_random_cycle, to_additive_score
from yomind.evaluation.comparison import Comparison
from yomind.evaluation.metrics import FAST_METRICS, References


def build_system(values):
    return {"m": values}


def draw_sentences(generator, count):
    return [" ".join(generator.choice(list("abcdef"), generator.integers(3, 9))) for _ in range(count)]


def test_paired_test_rejects_five_percent_of_true_nulls():
    """Three subjects share each stimulus's random effect, which would inflate a test over single captions."""
    generator = np.random.default_rng(0)
    subjects, stimuli = np.repeat(list("abc"), 40), np.tile(np.arange(40), 3)
    rejected = 0
    for seed in range(500):
        first, second = (
            to_additive_score(generator.exponential(size=40)[stimuli] + generator.random(120)) for _ in range(2)
        )
        rejected += Resampler(subjects, stimuli, 199, seed).compute_p_values([(first, second)])[0, -1] <= 0.05
    assert 15 <= rejected <= 35


def test_p_value_of_corpus_bleu_matches_rescoring_every_swap():
    generator = np.random.default_rng(1)
    references = References([draw_sentences(generator, 2) for _ in range(6)])
    pairs = np.array([draw_sentences(generator, 2) for _ in range(6)])
    differences = [
        np.subtract(*(references.score(pairs[range(6), side]).values["bleu2"] for side in (swap, 1 - swap)))
        for swap in np.array(list(itertools.product([0, 1], repeat=6)))
    ]
    exact = np.mean(np.abs(differences) >= abs(differences[0]) - 1e-9)
    first, second = (references.score(captions).statistics["bleu2"] for captions in pairs.T)
    different, same = Resampler([""] * 6, range(6)).compute_p_values([(first, second), (first, first)])
    assert 0.05 < exact < 0.95
    assert different[-1] == pytest.approx(exact, abs=0.02)
    assert same[-1] == 1


@pytest.mark.parametrize(
    ("subjects", "shared", "reduction"), [("aaaa", True, 1), ("abcd", True, 1), ("abcd", False, 2), ("aaaa", False, 2)]
)
def test_intervals_narrow_only_with_new_stimuli(subjects, shared, reduction):
    values = np.random.default_rng(2).normal(50, 10, 400)
    stimuli = np.tile(np.arange(400), 4) if shared else np.arange(1600)
    [intervals] = Resampler(np.repeat(list(subjects), 400), stimuli, 4000).compute_intervals(
        [to_additive_score(np.tile(values, 4))]
    )
    margin = 1.96 * values.std() / 20 / reduction
    assert intervals[-1] == pytest.approx([values.mean() - margin, values.mean() + margin], abs=0.1 * margin)


@pytest.mark.filterwarnings("error")
def test_one_unit_has_a_score_but_no_interval():
    resampler = Resampler(list("aaabb"), list("vwxyz"), 200, units=dict(zip("vwxyz", [0, 1, 2, 3, 3])))
    [estimates] = resampler.compute_estimates([build_system([1, 2, 3, 8, 10])])
    assert estimates["subjects"]["b"]["m"] == {"value": pytest.approx(9), "low": None, "high": None}
    assert 5 <= estimates["mean"]["m"]["low"] < estimates["mean"]["m"]["high"] <= 6


def test_stimuli_of_one_unit_count_once():
    first, second = np.random.default_rng(0).random((2, 12))
    stimuli = list(map(str, range(60)))
    grouped = Resampler([""] * 60, stimuli, 500, units={name: int(name) // 5 for name in stimuli})
    actual = grouped.compute_estimates([build_system(first.repeat(5)), build_system(second.repeat(5))], paired=True)
    expected = Resampler([""] * 12, range(12), 500).compute_estimates(
        [build_system(first), build_system(second)], paired=True
    )
    assert actual[1]["mean"]["m"] == pytest.approx(expected[1]["mean"]["m"])


def test_intervals_of_eight_units_cover_the_mean():
    """Plain percentile intervals cover it in 88% of samples."""
    resampler, samples = Resampler([""] * 8, range(8), 1000), np.random.default_rng(0).standard_normal((1000, 8))
    limits = np.array(resampler.compute_intervals(list(map(to_additive_score, samples))))[:, -1]
    assert 0.92 <= np.mean((limits[:, 0] < 0) & (limits[:, 1] > 0)) <= 0.97


@pytest.mark.parametrize("count", [2, 3, 4, 5, 8, 30, 1000])
def test_tail_probability_matches_scipy(count):
    expected = stats.norm.cdf(np.sqrt(count / (count - 1)) * stats.t.ppf(0.025, count - 1))
    assert compute_tail_probability(count) == pytest.approx(expected, abs=1e-5)  # a tenth of one of 10,000 resamples


def test_comparison_scores_each_subject_as_separate_corpus():
    generator = np.random.default_rng(3)
    references = {name: draw_sentences(generator, 3) for name in "uvwxyz"}
    rows = [("b", name) for name in "uvwxuvwx"] + [("a", name) for name in "wxyz"]
    captions = {"model": draw_sentences(generator, 12), "other": draw_sentences(generator, 12)}
    order = generator.permutation(12)
    shuffled = {system: [texts[row] for row in order] for system, texts in captions.items()}
    comparison = Comparison(*zip(*(rows[row] for row in order)), shuffled, references, FAST_METRICS, resamples=100)
    summary = comparison.summary()
    for system, texts in captions.items():
        parts = [("uvwx", texts[:4]), ("uvwx", texts[4:8]), ("wxyz", texts[8:])]
        cider = np.concatenate(
            [References([references[n] for n in names]).score(part).per_caption("cider") for names, part in parts]
        )
        assert comparison.scores[system].per_caption("cider") == pytest.approx(cider[order])
        estimates = summary["systems"][system]
        assert estimates["subjects"]["b"]["cider"]["value"] == pytest.approx(cider[:8].mean())
        assert estimates["mean"]["cider"]["value"] == pytest.approx((cider[:8].mean() + cider[8:].mean()) / 2)
        assert ("p_value" in estimates["mean"]["cider"]) == (system == "other")


def test_random_cycle_is_a_derangement():
    for count in range(2, 30):
        partners = draw_random_cycle(count, np.random.default_rng(count))
        assert sorted(partners) == list(range(count)) and (partners != np.arange(count)).all()


def test_comparison_summarizes_copies_bins_and_identification():
    references = {name: ["a dog"] for name in "wxyz"}
    comparison = Comparison(["s"] * 4, list("wxyz"), {"model": ["A dog.", "a dog", "no", ""]}, references, ["rouge_l"])
    assert comparison.summary(["a DOG", ""])["systems"]["model"]["copied"] == 50
    low, high = comparison.by_bin([4, 3, 2, 1], "rouge_l", bins=2)["bins"]
    assert (low["to"], low["systems"]["model"]["value"]) == (2, 0)
    assert (high["from"], high["systems"]["model"]["value"]) == (3, pytest.approx(100))
    assert [part["captions"] for part in comparison.by_bin([1, 1, 1, 1], "rouge_l")["bins"]] == [4]
    assert comparison.identification([100, 0, 0, 0], pool=4, chance=25)["subjects"]["s"]["value"] == 25
