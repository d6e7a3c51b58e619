"""Measures of the maps, each with its control: the mass and spread of each region, and agreement between maps."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy.special import entr

from yomind.core.statistics import Estimate, Resampler
from yomind.transport_maps.records import Plan, StimulusMap, group_maps

FLAT_TOLERANCE = 1e-5  # a map is flat if its range is below this fraction of its maximum
MIN_UNIT_COUNT = 10  # with fewer resampling units, a bootstrap interval is too narrow and is omitted

type EstimateRow = dict[str, int | Estimate]
type EstimateTable = dict[str, EstimateRow | dict[str, EstimateRow]]  # "mean", and "subjects" by name


class Observation(NamedTuple):
    subject: str
    stimulus: str
    values: np.ndarray  # the measure, then each of its baselines


@dataclass
class BaselineComparer:
    """Estimates a measure and its paired differences from baselines, resampling independent units."""

    seed: int
    units: Mapping[str, int]  # each stimulus's resampling unit

    def compare_observations(
        self, observations: Sequence[Observation], baselines: Sequence[str]
    ) -> EstimateTable | None:
        """Return means with 95% intervals for `own`, each baseline, and their difference `over_<baseline>`.

        Observations with a NaN value, as from a flat map, are dropped. The result is None if none remains.
        """
        finite = [observation for observation in observations if np.isfinite(observation.values).all()]
        if not finite:
            return None
        subjects, stimuli, values = zip(*finite)
        columns = dict(zip(["own", *baselines], np.array(values).T))
        columns |= {f"over_{name}": columns["own"] - columns[name] for name in baselines}
        resampler = Resampler(subjects, stimuli, seed=self.seed, units=self.units)
        [estimates] = resampler.compute_estimates([columns])
        subject_rows = {
            subject: self._build_row(estimates["subjects"][subject], {stimuli[row] for row in rows})
            for subject, rows in zip(resampler.subjects, resampler.rows)
        }
        return {"mean": self._build_row(estimates["mean"], set(stimuli)), "subjects": subject_rows}

    def _build_row(self, estimates: dict[str, Estimate], stimuli: set[str]) -> EstimateRow:
        unit_count = len({self.units[stimulus] for stimulus in stimuli})
        if unit_count < MIN_UNIT_COUNT:
            estimates = {name: Estimate(value=item["value"], low=None, high=None) for name, item in estimates.items()}
        return {"stimuli": len(stimuli), "units": unit_count, **estimates}


def compute_correlation(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return Pearson's r along the last axis, or NaN where either side is flat or empty."""
    if not first.size:
        return np.full(np.broadcast_shapes(first.shape, second.shape)[:-1], np.nan)
    return (_standardize_mass(first.astype(float)) * _standardize_mass(second.astype(float))).mean(-1)


def _standardize_mass(mass: np.ndarray) -> np.ndarray:
    is_flat = np.ptp(mass, axis=-1, keepdims=True) <= FLAT_TOLERANCE * mass.max(-1, keepdims=True)
    return (mass - mass.mean(-1, keepdims=True)) / np.where(is_flat, np.nan, mass.std(-1, keepdims=True))


def compute_spread(mass: np.ndarray) -> np.ndarray:
    """Return exp(-Σ p log p) along the last axis, where p = mass / Σ mass. It is NaN if the sum is 0."""
    total = mass.sum(-1, dtype=float)
    return np.where(total > 0, np.exp(entr(mass / np.where(total > 0, total, 1)[..., None]).sum(-1)), np.nan)


def measure_agreement(
    maps: Sequence[StimulusMap], get_mass: Callable[[Plan], np.ndarray], comparer: BaselineComparer
) -> dict[str, EstimateTable]:
    """Return the correlation between two maps of one stimulus, for each kind of pair that can be measured.

    Maps of one stimulus share its elements, so they correlate whatever the brain activity is. In the control, the
    second map of each pair comes from another stimulus's brain activity.
    """
    observations = defaultdict(list)
    for kind, item, plans in _iterate_pairs(maps):
        masses = np.stack([get_mass(plan).ravel() for plan in plans])
        observations[kind].append(Observation(item.subject, item.stimulus, compute_correlation(masses[0], masses[1:])))
    tables = {kind: comparer.compare_observations(observations[kind], ["control"]) for kind in sorted(observations)}
    return {kind: table for kind, table in tables.items() if table}


def _iterate_pairs(maps: Sequence[StimulusMap]) -> Iterator[tuple[str, StimulusMap, tuple[Plan, Plan, Plan]]]:
    """Yield the kind of each pair, its first map, and three plans: the first, the second and the second's control."""
    for group in group_maps(maps, "stimulus").values():
        for first, second in product(group, repeat=2):
            if first is not second:
                yield "subjects_all_repeats", first, (first.own, second.own, second.control)
            if first.halves and second.halves:
                kind = "repeats" if first is second else "subjects"
                yield kind, first, (first.halves.first, second.halves.second, second.halves.control)


def measure_plan(plan: Plan) -> dict[str, np.ndarray]:
    """Return each measure for the whole plan and then for each region, (1 + regions,)."""
    mass = np.vstack([plan.get_element_mass(), plan.mass])
    row_counts = np.array([sum(plan.row_counts.values()), *plan.row_counts.values()])
    image_mass, token_mass = np.split(mass, [plan.grid**2], axis=1)
    return {
        "kept_mass": mass.sum(1) / row_counts,
        "image_mass": image_mass.sum(1) / row_counts,
        "word_mass": token_mass.sum(1) / row_counts,
        "image_spread": compute_spread(image_mass),
        "word_spread": compute_spread(token_mass),
    }


def measure_regions(maps: Sequence[StimulusMap]) -> list[dict[str, str | dict[str, float | None] | None]]:
    """Return one subject's means over stimuli, for the whole plan (`region` is None) and then for each region."""
    means, control_means = (
        average_measures([item.own for item in maps]),
        average_measures([item.control for item in maps]),
    )
    return [
        {"region": region, "own": mean, "control": control_mean}
        for region, mean, control_mean in zip([None, *maps[0].own.regions], means, control_means)
    ]


def average_measures(plans: Sequence[Plan]) -> list[dict[str, float | None]]:
    """Return the means of `measure_plan`, in 1 + regions entries. NaN is ignored, and a mean of no values is None."""
    measures = [measure_plan(plan) for plan in plans]
    means = np.ma.masked_invalid([list(measure.values()) for measure in measures]).mean(0)
    return [dict(zip(measures[0], row)) for row in means.T.tolist()]
