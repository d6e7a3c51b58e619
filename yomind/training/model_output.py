"""The files that a training publishes, and the inputs that identify it for resuming."""

import dataclasses
import json
import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from safetensors.torch import load_file

import modeling_yomind
from dataset_scripts.outputs import OutputKind, hash_content
from yomind.trained_models.loading import TrainedModel
from yomind.trained_models.model_files import MODEL_FILES
from yomind.trained_models.record import RECIPE_FILE, TrainingRecord, write_training_record
from yomind.training.checkpoints import (
    CHECKPOINTS_LAYOUT,
    COMPLETION_MARKER,
    WEIGHTS_FILE,
    get_checkpoint_step,
    list_checkpoints,
)
from yomind.training.corpus import Corpus
from yomind.training.recipe import Settings, SettingValues

# Exact names, so that a user's `model_backup.safetensors` does not match.
MODEL_PATTERNS = (
    "config.json",
    *(name for name in MODEL_FILES if "*" not in name),
    *("model.safetensors", "model.safetensors.index.json", "model-?????-of-?????.safetensors"),
    *("tokenizer.json", "tokenizer_config.json"),
    *(path.name for path in Path(modeling_yomind.__file__).parent.glob("[!_]*.py")),
)
# Settings that change no weight. `descriptions` and `targets` are paths, whose content is in the corpus's digest.
IGNORED_SETTINGS = re.compile(
    r"(dataloader|ddp|hub|log|logging|trackio)_\w+|descriptions|targets|disable_tqdm|report_to|run_name|project"
    r"|push_to_hub|resume_from_checkpoint|save_steps|save_total_limit|per_device_eval_batch_size"
    r"|eval_accumulation_steps|torch_empty_cache_steps|skip_memory_metrics|local_rank"
)


class ModelOutputKind(OutputKind):
    def find_unrecorded_files(self, directory: Path) -> set[Path]:
        # `save_pretrained` writes the same config.json, but no recipe.
        paths = super().find_unrecorded_files(directory) if (directory / RECIPE_FILE).is_file() else set()
        return {path for path in paths if path.parent == directory}


MODEL_OUTPUT = ModelOutputKind("model", MODEL_PATTERNS, '"model_type": "yomind"', CHECKPOINTS_LAYOUT)
MODEL_OUTPUT_WITH_CHECKPOINTS = dataclasses.replace(MODEL_OUTPUT, patterns=(*MODEL_PATTERNS, "checkpoint-[0-9]*/*"))


def select_relevant_settings(values: Mapping[str, object]) -> SettingValues:
    """Return the `values` that affect the weights, as JSON."""
    relevant = {key: value for key, value in values.items() if not IGNORED_SETTINGS.fullmatch(key)}
    return json.loads(json.dumps(relevant, default=str))


def identify_training(settings: Settings, corpus: Corpus) -> SettingValues:
    """Return everything that the weights depend on, with the data and local models identified by content."""
    values = select_relevant_settings(settings.model | dataclasses.asdict(settings.recipe) | settings.training)
    for key in ("language_model", "clip"):
        if (name := values[key].removeprefix("local-dir:")) and Path(name).is_dir():
            values[key] = hash_content(name)
    return values | {"data": corpus.digest}


def save_model(trained: TrainedModel, record: TrainingRecord, directory: Path) -> None:
    trained.model.save_pretrained(directory)
    trained.processor.save_pretrained(directory)
    write_training_record(directory, record)


def export_checkpoints(trained: TrainedModel, record: TrainingRecord, source: Path, destination: Path) -> None:
    """Copy each checkpoint in `source` to `destination`, completed to a model that can be evaluated."""
    parameters = dict(trained.model.named_parameters())
    for checkpoint in list_checkpoints(source):
        target = shutil.copytree(
            checkpoint, destination / checkpoint.name, ignore=shutil.ignore_patterns(COMPLETION_MARKER)
        )
        weights = load_file(checkpoint / WEIGHTS_FILE)
        if weights.keys() <= parameters.keys():  # false for a peft adapter, which has since been unloaded
            final_weights = {name: parameters[name].detach().clone() for name in weights}
            trained.model.load_state_dict(weights, strict=False)
            save_model(trained, record.model_copy(update={"chosen_step": get_checkpoint_step(checkpoint)}), target)
            trained.model.load_state_dict(final_weights, strict=False)
