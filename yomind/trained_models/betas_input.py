"""Reading betas, from a file or from memory, as the input of a trained model."""

import numpy as np
import torch

from dataset_scripts.betas import BetasSource, read_betas
from dataset_scripts.lazy_array import LazyArray
from dataset_scripts.store import Trials
from dataset_scripts.tables import TableSource
from dataset_scripts.tasks import qualify_runs
from dataset_scripts.trial_tables import read_trials
from dataset_scripts.volumes import MaskSource
from modeling_yomind.drift import estimate_offsets
from modeling_yomind.input_check import require_matching_input
from modeling_yomind.rows import require_finite, split_by_subject
from modeling_yomind.voxel_statistics import group_rows, summarize_runs
from yomind.core.drift_fit import get_run_keys
from yomind.core.trials import CorrectedTrials
from yomind.trained_models.loading import TrainedModel


def load_betas_trials(
    trained: TrainedModel,
    betas: BetasSource,
    subject: str | None,
    trial_table: TableSource | None,
    mask: MaskSource | None,
    allow_pickle: bool,
    check_input: bool,
) -> CorrectedTrials:
    """Open `betas`, check it against the subject's training data, and estimate its drift. See `caption`."""
    entry = trained.model.config.get_subject(subject)
    name = entry["name"]
    coordinates = trained.model.get_subject_input(name).coordinates.numpy(force=True)
    grid = entry["grid"]
    source = read_betas(
        betas, mask, allow_pickle, coordinates=coordinates if grid else None, grid=grid, affine=entry["affine"]
    )
    if grid and source.coordinates is not None and not np.array_equal(source.coordinates, coordinates):
        raise ValueError(f"mask selects other voxels than {name!r} was trained on. Omit it: the model has them.")
    statistics, trial_count = trained.processor.means[name], len(source.fmri)

    def read_checked_rows(rows: np.ndarray) -> np.ndarray:
        [(_, _, values)] = split_by_subject(source.fmri[rows], name, {name: entry["voxels"]})
        return require_finite(values, torch.from_numpy(statistics.scale > 0), name, rows.tolist()).numpy()

    trials = Trials([""] * trial_count, [""] * trial_count, LazyArray(source.fmri.shape, read_checked_rows))
    if trial_table is not None:
        columns = read_trials(trial_table, trial_count, ["session"])
        trials.session, trials.run = columns["session"].tolist(), qualify_runs(columns).tolist()
    run_keys = get_run_keys(trials)
    if check_input:
        require_matching_input(statistics, trials.fmri, run_keys, name)
    offsets = estimate_offsets(statistics, summarize_runs(trials.fmri, group_rows(run_keys)))
    return CorrectedTrials(name, trials, trained.processor, offsets)
