"""The settings and subjects of `adapt`, which follow from the base model."""

import logging
from collections.abc import Sequence

from dataset_scripts.captions import read_captions
from dataset_scripts.store import PreparedDataset
from modeling_yomind import YoMindConfig
from yomind.trained_models.loading import TrainedModel
from yomind.trained_models.provenance import find_seen_stimuli, require_unseen
from yomind.trained_models.recipe import TEXT_KEYS
from yomind.trained_models.voxel_checks import require_same_voxels
from yomind.training.initialization import get_input_fitter
from yomind.training.recipe import Settings, SettingValues, resolve_settings

logger = logging.getLogger(__name__)
FIXED_KEYS = ("language_model", "clip", "prompt", "modalities", "remove_drift")  # cannot be overridden
INHERITED_KEYS = ("mixing", "trials_per_caption", "split_first")
DEFAULT_ARGUMENTS = {"per_device_train_batch_size": 16, "learning_rate": 2e-3, "weight_decay": 0.1, "warmup_steps": 5}
MIN_STEPS = 60


def inherit_settings(base: TrainedModel, data: PreparedDataset, overrides: SettingValues) -> Settings:
    """Return the base model's settings with `overrides` applied."""
    record = base.training_record
    if record is None:
        raise FileNotFoundError(f"{base.name} has no recipe.json. Pass the output_dir of `train` as model.")
    for key in overrides:
        if key in (*FIXED_KEYS, *YoMindConfig.list_field_names()) and key != "subjects":
            raise ValueError(f"{key} was set when the model was trained, and `adapt` cannot change it. Omit it.")
    recipe = {key: getattr(record.recipe, key) for key in FIXED_KEYS + INHERITED_KEYS} | {"min_steps": MIN_STEPS}
    recipe |= _inherit_data_settings(base, data, overrides)
    training = DEFAULT_ARGUMENTS | {"num_train_epochs": get_input_fitter(base.model.config).adaptation_epochs}
    sections: dict[str, SettingValues] = {"model": dict(record.model), "recipe": recipe, "training": training}
    return resolve_settings(record.preset, overrides, sections)


def _inherit_data_settings(base: TrainedModel, data: PreparedDataset, overrides: SettingValues) -> SettingValues:
    """Return the task, regions and text files that the shared layers were trained on, unless `overrides` sets them."""
    inherited: SettingValues = {}
    if overrides.get("regions") is None and (regions := base.get_recipe().regions):
        inherited["regions"] = regions
    if overrides.get("task") is None and (task := base.get_recipe().task) in data.list_tasks("train"):
        inherited["task"] = task
    first_subjects = base.model.config.subject_names[:1]
    for key in TEXT_KEYS:
        if overrides.get(key) is not None or not (path := base.get_text_file(first_subjects, key, parameter=key)):
            continue
        if not (stimuli := list(data.match_captions(read_captions(path)))):
            logger.info("The model's %s, %s, have no stimulus of %s, and are not used.", key, path, data.name)
        elif find_seen_stimuli(base.model.get_buffer("seen"), data, stimuli):
            inherited[key] = str(path)
        else:  # unrelated datasets reuse names such as 1.jpg
            raise ValueError(
                f"The model was trained with {key} = {path}, which has names of {data.name}'s stimuli, but it was "
                f"trained on none of those stimuli. Pass that file as {key} if it describes them, or '' if it does not."
            )
    for key, value in inherited.items():
        logger.info("Using the model's %s, %s. Pass %s to use others.", key, value, key)
    return inherited


def select_new_subjects(base: TrainedModel, data: PreparedDataset, requested: Sequence[str]) -> list[str]:
    """Return the `requested` subjects that `base` lacks, after checking their test stimuli and the others' voxels."""
    new_subjects = []
    for name in requested:
        if name in base.model.config.subject_names:
            require_same_voxels(base.model, data, name)
        else:
            require_unseen(base.model, data, name)
            new_subjects.append(name)
    if not new_subjects:
        raise ValueError(f"The model already knows {', '.join(requested)}. Pass data with a new subject.")
    return new_subjects
