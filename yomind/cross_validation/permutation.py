"""A permutation test of cross-validated accuracy, which permutes the labels within each run.

The predictions stay fixed, since each permutation would otherwise need a training per fold. That omits a dependence:
two trials in different folds each train the model that tests the other, so their chance similarity counts twice. For a
linear score this doubles the null variance, so the permuted accuracies are scaled by sqrt(2) about their mean.
"""

import numpy as np
import pandas as pd

from dataset_scripts.trial_order import has_repeat_blocks
from yomind.evaluation.errors import NotApplicableError
from yomind.evaluation.metrics_file import PermutationTest

NULL_SCALE = 2**0.5
BATCH_VALUES = 2**20


def run_permutation_test(rows: pd.DataFrame, resamples: int, seed: int) -> PermutationTest:
    """Test the mean of the subjects' accuracies, one-sided.

    Args:
        rows: a row per prediction, in acquisition order within each run. It has `subject`, `fold`, `session`, `run`,
            and the category indices `label` and `predicted`.
    """
    rows = rows.assign(weight=100 / rows.groupby("subject").label.transform("size") / rows.subject.nunique())
    runs = [run for _, run in rows.groupby(["subject", "fold", "session", "run"], sort=False)]
    if all(run.label.nunique() == 1 for run in runs):
        raise NotApplicableError("Each run has test trials of one category, so no label can be permuted within it.")
    # The trials of a block share their noise, so they exchange their label together.
    has_blocks = has_repeat_blocks(pd.concat(runs).label.tolist())
    generator, null, chance = np.random.default_rng(seed), np.zeros(resamples), 0.0
    for run in runs:
        labels, predicted, weights = (run[column].to_numpy() for column in ("label", "predicted", "weight"))
        is_block_start = (np.diff(labels, prepend=-1) != 0) | (not has_blocks)
        block_labels, block_indices = labels[is_block_start], is_block_start.cumsum() - 1
        chance += np.bincount(block_labels, minlength=predicted.max() + 1)[predicted] @ weights / len(block_labels)
        for batch in np.array_split(null, 1 + resamples * len(run) // BATCH_VALUES):
            permuted = generator.permuted(np.tile(block_labels, (len(batch), 1)), axis=1)
            batch += (permuted[:, block_indices] == predicted) @ weights
    accuracy = float(rows.weight[rows.label == rows.predicted].sum())
    # The maximum is taken so that scaling never lowers the p-value.
    exceeding_count = np.count_nonzero(np.maximum(null, chance + NULL_SCALE * (null - chance)) >= accuracy - 1e-9)
    return {"accuracy": accuracy, "chance": float(chance), "p_value": (int(exceeding_count) + 1) / (resamples + 1)}
