"""Bootstrap intervals and a paired permutation test. Both resample units: stimuli, or groups of them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import NormalDist
from typing import NamedTuple, NotRequired, TypedDict

import numpy as np
from numpy.typing import ArrayLike

RESAMPLES = 10_000
MAX_RESAMPLES = 1_000_000
_WEIGHTS_PER_BATCH = 1 << 18  # bounds memory
# Student's t at 97.5% as a polynomial in 1 / degrees of freedom (Abramowitz and Stegun, 26.7.5). Importing SciPy for
# this one value would take longer than scoring a test set.
_T_QUANTILE_COEFFICIENTS = (1.589534, 2.555850, 2.822499, 2.372271, 1.959964)


class Interval(TypedDict):
    """A 95% interval. Its limits are None if there is only one resampling unit."""

    low: float | None
    high: float | None


class Estimate(Interval):
    value: float
    p_value: NotRequired[float]


class SystemEstimates(TypedDict):
    mean: dict[str, Estimate]  # by metric
    subjects: dict[str, dict[str, Estimate]]  # by subject, then by metric


class AdditiveScore(NamedTuple):
    """A score that is a function of sums over items, such as corpus BLEU, so that a resample needs only new sums."""

    terms: np.ndarray  # (items, terms)
    formula: Callable[[np.ndarray], np.ndarray]  # from (..., terms) sums to (...) scores

    def compute_value(self) -> float:
        return float(self.formula(self.terms.sum(axis=0)))

    def select_items(self, indices: np.ndarray | list[int]) -> "AdditiveScore":
        return AdditiveScore(self.terms[indices], self.formula)


def to_additive_score(values: AdditiveScore | ArrayLike) -> AdditiveScore:
    """Return the score that is the mean of `values`, (items,). An `AdditiveScore` is returned unchanged."""
    if isinstance(values, AdditiveScore):
        return values
    column = np.asarray(values, float)
    return AdditiveScore(np.column_stack([column, np.ones_like(column)]), lambda sums: sums[..., 0] / sums[..., 1])


def check_resampling(resamples: int, seed: int) -> None:
    if not 100 <= resamples <= MAX_RESAMPLES:
        raise ValueError(f"resamples must be from 100 to {MAX_RESAMPLES:,}, not {resamples}.")
    if seed < 0:
        raise ValueError(f"seed must be 0 or more, not {seed}.")


def draw_random_cycle(count: int, generator: np.random.Generator) -> np.ndarray:
    """Return a cyclic permutation, (count,). For a `count` of 2 or more it is a derangement: it has no fixed point."""
    order = generator.permutation(count)
    return np.roll(order, 1)[np.argsort(order)]


def compute_tail_probability(unit_count: int) -> float:
    """Return one tail of the expanded percentile interval (Hesterberg 2015): Φ(-√(n / (n - 1)) t[0.975, n - 1])."""
    quantile = np.polyval(_T_QUANTILE_COEFFICIENTS, 1 / (unit_count - 1))
    return NormalDist().cdf(-np.sqrt(unit_count / (unit_count - 1)) * quantile)


class Resampler:
    """Statistics of per-item scores. `subjects` and `stimuli` have one entry per item.

    The scores of one stimulus are correlated across subjects and repeats, so they are drawn or swapped together.
    Subjects are fixed. An axis of size subjects + 1 has the sorted subjects, and then their unweighted mean.

    Args:
        units: each stimulus's unit, from `assess_split`. By default, each stimulus is a unit.
    """

    def __init__(
        self,
        subjects: Sequence[str],
        stimuli: Sequence[str],
        resamples: int = RESAMPLES,
        seed: int = 0,
        units: Mapping[str, int] | None = None,
    ) -> None:
        if not len(stimuli) or len(subjects) != len(stimuli):
            raise ValueError(f"Got {len(subjects)} subjects and {len(stimuli)} stimuli. Give one of each per caption.")
        check_resampling(resamples, seed)
        unit_names = np.asarray(stimuli if units is None else [units[stimulus] for stimulus in stimuli])
        distinct_units, self._unit_indices = np.unique(unit_names, return_inverse=True)
        self.unit_count, self._resamples, self._seed = len(distinct_units), resamples, seed
        self.subjects: list[str] = np.unique(subjects).tolist()
        self.rows = [np.flatnonzero(np.asarray(subjects) == subject) for subject in self.subjects]
        self._subject_units = [np.unique(self._unit_indices[rows]) for rows in self.rows]

    def compute_estimates(
        self, systems: Sequence[Mapping[str, AdditiveScore | ArrayLike]], paired: bool = False
    ) -> list[SystemEstimates]:
        """Return each system's estimates. A system maps each metric to its values, (items,), or to its score.

        If `paired`, the estimates of the later systems have a "p_value" against the first system's same metric.
        """
        scores = {
            (index, metric): to_additive_score(values)
            for index, system in enumerate(systems)
            for metric, values in system.items()
        }
        tables: list[list[dict[str, Estimate]]] = [[{} for _ in range(len(self.subjects) + 1)] for _ in systems]
        for ((index, metric), score), intervals in zip(scores.items(), self.compute_intervals(list(scores.values()))):
            for table, value, (low, high) in zip(
                tables[index], _evaluate_sums(score, self._sum_terms(score)), intervals
            ):
                table[metric] = {"value": float(value), "low": low, "high": high}
        if paired and (tested := [(index, metric) for index, metric in scores if index and metric in systems[0]]):
            pairs = [(scores[0, metric], scores[index, metric]) for index, metric in tested]
            for (index, metric), p_values in zip(tested, self.compute_p_values(pairs).tolist()):
                for table, p_value in zip(tables[index], p_values):
                    table[metric]["p_value"] = p_value
        return [{"mean": mean, "subjects": dict(zip(self.subjects, by_subject))} for *by_subject, mean in tables]

    def compute_intervals(self, scores: Sequence[AdditiveScore]) -> list[list[list[float] | list[None]]]:
        """Return 95% limits, (scores, subjects + 1, 2), which are None for one unit. All get the same resamples."""
        item_counts = np.ones((len(self._unit_indices), 1))
        batches = []
        for *sums, counts in self._resample_sums([*(score.terms for score in scores), item_counts], _draw_counts):
            # A resample without a stimulus of some subject carries no information about that subject.
            batches.append([_evaluate_sums(score, np.where(counts > 0, s, np.nan)) for score, s in zip(scores, sums)])
        unit_counts = [*map(len, self._subject_units), self.unit_count]
        samples = np.concatenate(batches, axis=1).transpose(0, 2, 1)
        return [list(map(_compute_limits, score_samples, unit_counts)) for score_samples in samples]

    def compute_p_values(self, pairs: Sequence[tuple[AdditiveScore, AdditiveScore]]) -> np.ndarray:
        """Return each pair's two-sided p-values, (pairs, subjects + 1), for the null of exchangeable scores.

        p = (1 + the count of random swaps of units whose |difference| is at least the observed) / (1 + resamples)
        """
        totals = [(self._sum_terms(first), self._sum_terms(second)) for first, second in pairs]
        counts = np.zeros((len(pairs), len(self.subjects) + 1))
        for changes in self._resample_sums([second.terms - first.terms for first, second in pairs], _draw_swaps):
            for count, (score, _), (first, second), change in zip(counts, pairs, totals, changes):
                observed = _evaluate_sums(score, first) - _evaluate_sums(score, second)
                swapped = _evaluate_sums(score, first + change) - _evaluate_sums(score, second - change)
                count += (np.abs(swapped) >= np.abs(observed) - 1e-9).sum(axis=0)
        return (counts + 1) / (self._resamples + 1)

    def _sum_terms(self, score: AdditiveScore) -> np.ndarray:
        """Return each subject's sums, (subjects, terms)."""
        return np.stack([score.terms[rows].sum(axis=0) for rows in self.rows])

    def _resample_sums(
        self, tables: Sequence[np.ndarray], draw_weights: Callable[[np.random.Generator, int, int], np.ndarray]
    ) -> Iterator[list[np.ndarray]]:
        """Sum (items, terms) tables under random unit weights. Yield batches of (resamples, subjects, terms) each."""
        table = np.hstack(tables)
        unit_sums = [np.zeros((len(units), table.shape[1])) for units in self._subject_units]
        for sums, units, rows in zip(unit_sums, self._subject_units, self.rows):
            np.add.at(sums, np.searchsorted(units, self._unit_indices[rows]), table[rows])
        boundaries = np.cumsum([part.shape[1] for part in tables])[:-1]
        generator = np.random.default_rng(self._seed)
        batch_size = max(32, _WEIGHTS_PER_BATCH // self.unit_count)
        for start in range(0, self._resamples, batch_size):
            weights = draw_weights(generator, min(batch_size, self._resamples - start), self.unit_count).astype(float)
            totals = [
                (weights if len(units) == self.unit_count else weights[:, units]) @ sums
                for units, sums in zip(self._subject_units, unit_sums)
            ]
            yield np.split(np.stack(totals, axis=1), boundaries, axis=2)


def _draw_counts(generator: np.random.Generator, resamples: int, unit_count: int) -> np.ndarray:
    """Return how often each unit is drawn with replacement, (resamples, units)."""
    indices = generator.integers(unit_count, size=(resamples, unit_count)) + unit_count * np.arange(resamples)[:, None]
    return np.bincount(indices.ravel(), minlength=indices.size).reshape(indices.shape)


def _draw_swaps(generator: np.random.Generator, resamples: int, unit_count: int) -> np.ndarray:
    return generator.integers(2, size=(resamples, unit_count), dtype=bool)


def _compute_limits(samples: np.ndarray, unit_count: int) -> list[float] | list[None]:
    if unit_count < 2:
        return [None, None]
    tail = compute_tail_probability(unit_count)
    return np.nanquantile(samples, [tail, 1 - tail]).tolist()


def _evaluate_sums(score: AdditiveScore, sums: np.ndarray) -> np.ndarray:
    """Map (..., subjects, terms) sums to (..., subjects + 1) values."""
    values = np.where(np.isnan(sums[..., 0]), np.nan, score.formula(sums))
    return np.concatenate([values, values.mean(axis=-1, keepdims=True)], axis=-1)
