"""The linear baseline: ridge from voxels to CLIP's space, then a training caption. It shares no fit with the model."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import batched

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dataset_scripts.store import PreparedDataset, Trials
from modeling_yomind.drift import subtract_drift
from modeling_yomind.voxel_statistics import BLOCK_TRIALS
from yomind.core.drift_fit import compute_run_fractions, fit_statistics, get_run_keys
from yomind.core.ridge import Ridge
from yomind.core.trials import complete_offsets, concatenate_trials
from yomind.evaluation.controls import CaptionPool
from yomind.semantics.stimulus_space import BLOCK_ROWS, embed_stimuli

TEMPERATURE = 0.04


def select_fitting_splits(data: PreparedDataset, subject: str, max_trials: int | None) -> list[Trials]:
    """Return the splits that a control is fitted on. With `max_trials`, those are only the model's trials."""
    train = data.trials(subject, "train")
    return [train, data.trials(subject, "validation")] if max_trials is None else [train.take_first(max_trials)]


class RidgeControl:
    """One subject's fit, from z-scored stimulus means without drift to the stimuli's centered CLIP points.

    Args:
        splits: the trials to fit
        voxels: the columns to use; all by default
    """

    def __init__(
        self,
        data: PreparedDataset,
        splits: Sequence[Trials],
        texts: Mapping[str, Sequence[str]],
        clip: str,
        voxels: np.ndarray | None = None,
    ) -> None:
        self._voxels = slice(None) if voxels is None else voxels
        train = concatenate_trials(splits, self._voxels)
        stimuli = list(dict.fromkeys(train.stimulus))
        points, captions = embed_stimuli(data, stimuli, texts, clip)
        points = points - points.mean(0)
        self._points = F.normalize(points, dim=1)
        self._captions = F.normalize(torch.cat(captions) - torch.cat(captions).mean(0), dim=1)
        self._pool = CaptionPool([texts[stimulus] for stimulus in stimuli])

        self._statistics = fit_statistics(train)
        self._weights = self._fit_weights(train, stimuli, points)

    def predict_points(self, test: Trials) -> Tensor:
        """Return (trials, point size). The drift of a run that the fit did not have is estimated without labels."""
        blocks = [values @ self._weights for _, values in self._read_blocks(concatenate_trials([test], self._voxels))]
        return torch.cat([self._weights[:0], *blocks])

    def select_captions(self, predicted: Tensor) -> dict[str, list[str]]:
        """Return each of the two controls' captions for (rows, point size) predictions."""
        nearest, consensus = [], []
        for block in predicted.split(BLOCK_ROWS):
            nearest_indices = (block[:, -self._captions.shape[1] :] @ self._captions.T).argmax(1)
            nearest += [self._pool.captions[index] for index in nearest_indices.tolist()]
            weights = (F.normalize(block, dim=1) @ self._points.T / TEMPERATURE).softmax(1)
            consensus += self._pool.select_consensus(weights.numpy())
        return {"ridge_nearest": nearest, "ridge_consensus": consensus}

    def _read_blocks(self, trials: Trials) -> Iterator[tuple[list[int], Tensor]]:
        """Yield row indices in order, and their z-scored (rows, voxels) values without drift."""
        statistics, keys = self._statistics, get_run_keys(trials)
        offsets = complete_offsets(statistics, trials)
        for rows in map(list, batched(range(len(trials)), BLOCK_TRIALS)):
            values = subtract_drift(statistics, trials.fmri[np.array(rows)], [offsets[keys[row]] for row in rows])
            yield rows, torch.from_numpy((values - statistics.mean) * statistics.inverse_scale)

    def _fit_weights(self, train: Trials, stimuli: Sequence[str], targets: Tensor) -> Tensor:
        """Return (voxels, point size) weights."""
        stimulus_indices = {stimulus: index for index, stimulus in enumerate(stimuli)}
        indices = torch.tensor([stimulus_indices[stimulus] for stimulus in train.stimulus])
        sums = torch.zeros(len(stimuli), train.fmri.shape[1])
        for rows, values in self._read_blocks(train):
            sums.index_add_(0, indices[rows], values)
        covariates = torch.from_numpy(compute_run_fractions(train))
        return Ridge(sums.div_(indices.bincount()[:, None]), covariates).fit(targets).weights
