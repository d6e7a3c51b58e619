"""Brain maps: false positives and power on simulated fMRI, and agreement with the plain contrast on real fMRI.

In the simulations the statistics are the product's, and a NumPy ridge decoder, fitted to the same trials, replaces the
model, which would take hours to train on every data set.
"""

from pathlib import Path
from typing import NamedTuple

import nibabel
import numpy as np
import pandas as pd
from scipy.signal import lfilter

import yomind
from benchmarks.timing import SHARED
from yomind.brain_maps.patterns import SIGNIFICANCE_LEVEL, Patterns, compute_patterns
from yomind.brain_maps.run import compute_brain_maps
from yomind.core.pretrained_names import OPENAI_CLIP

HAXBY = SHARED / "data" / "haxby"
CATEGORY_COUNT, VOXEL_COUNT, PLANTED_COUNT = 8, 100, 10
PERMUTATION_COUNT, RIDGE_PENALTY = 500, 1000


class Design(NamedTuple):
    run_count: int
    blocks_per_run: int
    block_length: int  # in trials
    autocorrelation: float = 0.0  # of the noise, at lag 1
    block_noise: float = 0.0  # the standard deviation of noise that a block's trials share
    order: str = "random"  # or "fixed" in every run, or "smooth" for scores that change slowly, as in a film


DESIGNS = {
    "events, white noise": Design(6, 64, 1),
    "events, slow noise": Design(6, 64, 1, 0.9),
    "block means": Design(12, 8, 1, 0.5),
    "blocks, slow noise": Design(12, 8, 9, 0.9, 1.0),
    "blocks in a fixed order, slow noise": Design(12, 8, 9, 0.9, 1.0, "fixed"),
    "blocks in one run, slow noise": Design(1, 96, 9, 0.98, 1.0),
    "a film, slow noise": Design(1, 800, 1, 0.9, order="smooth"),
}


def simulate_patterns(design: Design, seed: int, signal: float = 0.0) -> Patterns:
    """Map one text. It adds `signal` to the first PLANTED_COUNT voxels, whose noise has a variance of 1 per trial."""
    generator = np.random.default_rng(seed)
    orders = np.tile(np.arange(design.blocks_per_run) % CATEGORY_COUNT, (design.run_count, 1))
    categories = orders if design.order == "fixed" else generator.permuted(orders, axis=1)
    scores = np.repeat(categories.ravel() == 0, design.block_length).astype(float)
    if design.order == "smooth":
        scores = lfilter([0.15], [1, -0.9], generator.standard_normal(len(scores)))
    innovations = generator.standard_normal((len(scores), VOXEL_COUNT + 1))
    noise = lfilter([(1 - design.autocorrelation**2) ** 0.5], [1, -design.autocorrelation], innovations, axis=0)
    fmri = 0.75**0.5 * noise[:, 1:] + 0.5 * noise[:, :1]
    for scale, count in ((design.block_noise, categories.size), (1.0, design.run_count)):
        fmri += scale * np.repeat(generator.standard_normal((count, VOXEL_COUNT)), len(fmri) // count, axis=0)
    fmri[:, :PLANTED_COUNT] += signal * scores[:, None]
    weights = np.linalg.solve(fmri.T @ fmri + RIDGE_PENALTY * np.eye(VOXEL_COUNT), fmri.T @ (scores - scores.mean()))
    runs = np.split(np.arange(len(fmri)), design.run_count)
    return compute_patterns(fmri, (fmri @ weights)[:, None], scores[:, None], runs, PERMUTATION_COUNT, seed)


def measure_false_positive_rate(design: Design, simulation_count: int) -> float:
    """Return the fraction of simulations without a signal in which any voxel is significant."""
    minima = [simulate_patterns(design, seed).p_values.min() for seed in range(simulation_count)]
    return float(np.mean(np.less(minima, SIGNIFICANCE_LEVEL)))


def measure_haxby(working_directory: Path) -> dict[str, float]:
    """Correlate each map with the mean of its category's volumes minus that of the other categories, within runs."""
    data = yomind.prepare("table", HAXBY, working_directory / "data", real=True)
    model = yomind.train(data, working_directory / "model", "tiny", clip=OPENAI_CLIP)
    result = compute_brain_maps(model, data, ["face", "house"], working_directory / "maps")
    mask = np.asarray(nibabel.load(HAXBY / "sub01" / "mask.nii.gz").dataobj) > 0
    trials = pd.read_csv(HAXBY / "sub01" / "trials.csv").dropna()
    volumes = pd.DataFrame(nibabel.load(HAXBY / "sub01" / "betas.nii.gz").get_fdata()[mask].T).loc[trials.index]
    volumes -= volumes.groupby(trials.session).transform("mean")
    results = {}
    for (_, text), brain_map in result.maps.items():
        pattern = nibabel.load(working_directory / "maps" / "sub01" / f"{brain_map.name}.nii.gz").get_fdata()[mask]
        is_shown = trials.stimulus.str.startswith(text)
        contrast = volumes[is_shown].mean() - volumes[~is_shown].mean()
        for label, values in (("contrast", contrast), ("contrast of z-scores", contrast / volumes.std())):
            results[f"real, {text}: correlation with the {label}"] = float(np.corrcoef(pattern, values)[0, 1])
        results[f"real, {text}: significant voxels"] = float(brain_map.is_significant.sum())
    return results


def measure(working_directory: Path, is_large: bool) -> dict[str, float]:
    """Run 1,000 simulations per design and the real data if `is_large`, else 200 simulations."""
    results = {}
    for name, design in DESIGNS.items():
        rate = measure_false_positive_rate(design, 1000 if is_large else 200)
        results[f"{name}: % with a false positive"] = 100 * rate
        p_values = np.vstack([simulate_patterns(design, seed, signal=2).p_values for seed in range(20)])
        results[f"{name}: % of planted voxels found"] = 100 * np.mean(p_values[:, :PLANTED_COUNT] < SIGNIFICANCE_LEVEL)
    return results | (measure_haxby(working_directory) if is_large and HAXBY.is_dir() else {})
