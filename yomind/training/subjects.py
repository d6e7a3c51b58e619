"""Each subject's training and validation trials, and the statistics of its voxels. The test split is never read."""

import logging
from dataclasses import dataclass

import numpy as np
import torch

from dataset_scripts.store import PreparedDataset, Trials, Voxels
from modeling_yomind import YoMindConfig, YoMindProcessor
from modeling_yomind.configuration_yomind import SubjectRecord
from modeling_yomind.input_layers import SubjectInput
from yomind.core.drift_fit import fit_statistics
from yomind.trained_models.recipe import Recipe
from yomind.training.patches import Patches, build_voxel_patches
from yomind.training.recipe import SettingValues

logger = logging.getLogger(__name__)


@dataclass
class Subject:
    name: str
    voxels: Voxels
    patches: Patches
    train: Trials
    validation: Trials

    def build_record(self, values: SettingValues, adapter_rank: int) -> SubjectRecord:
        """Return its entry in a config of `values`. It retains their sizes when later subjects enlarge the model."""
        voxels = self.voxels
        return SubjectRecord(
            name=self.name,
            voxels=len(voxels.regions),
            patch_sizes=self.patches.sizes,
            patch_names=self.patches.names,
            fingerprint=voxels.fingerprint,
            grid=list(voxels.grid) if voxels.coordinates is not None and voxels.grid else None,
            affine=None if voxels.affine is None else voxels.affine.tolist(),
            units=voxels.units,
            known_stimuli=values["bank_stimuli"],
            seen_hashes=values["seen_hashes"],
            max_caption_tokens=values["max_caption_tokens"],
            adapter_rank=adapter_rank,
        )


def read_subject(data: PreparedDataset, name: str, recipe: Recipe, config: YoMindConfig) -> Subject:
    train, validation, voxels = data.trials(name, "train"), data.trials(name, "validation"), data.voxels(name)
    if recipe.max_trials is not None:
        train = train.take_first(recipe.max_trials)
    if (stimulus_count := len(set(train.stimulus))) < 3:
        raise ValueError(
            f"Subject {name!r} has {stimulus_count} training stimuli; at least 3 are needed. Check its splits."
        )
    patches = build_voxel_patches(voxels, config.num_patches, config.patching, recipe.regions, recipe.split_first)
    return Subject(name, voxels, patches, train, validation)


def fit_voxels(subject: Subject, layer: SubjectInput, processor: YoMindProcessor) -> None:
    """Fit the subject's voxel statistics, and store them and the voxel order in `processor` and `layer`."""
    statistics = fit_statistics(subject.train)
    scale, is_constant = statistics.scale, statistics.scale == 0
    if is_constant[subject.patches.order].all():
        raise ValueError(f"Every voxel of subject {subject.name!r} is constant in training. Check its betas and mask.")
    if is_constant.any():
        logger.info("%s: ignoring %d voxels that are constant in training.", subject.name, is_constant.sum())
    if not processor.remove_drift:  # the layer's input then includes the drift
        scale = np.hypot(scale, np.std(list(statistics.offsets.values()), axis=0))
        statistics.offsets = {}
    processor.add_subject(subject.name, statistics)
    layer.mean.copy_(torch.from_numpy(statistics.mean))
    layer.scale.copy_(torch.from_numpy(scale))
    layer.order.copy_(torch.from_numpy(subject.patches.order))
    if len(layer.coordinates):
        layer.coordinates.copy_(torch.tensor(subject.voxels.coordinates))
