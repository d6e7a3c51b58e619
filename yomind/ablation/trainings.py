"""One row of an ablation at one seed: a directory with its predictions, recipe and training log."""

import hashlib
import json
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from dataset_scripts.outputs import Output, hash_json
from dataset_scripts.store import PreparedDataset
from modeling_yomind import YoMindConfig
from yomind.evaluation.caption_files import write_predictions
from yomind.evaluation.predictions import predict_test_split
from yomind.trained_models.loading import load_trained_model
from yomind.trained_models.record import RECIPE_FILE, read_training_record
from yomind.training.corpus import Corpus
from yomind.training.model_output import MODEL_PATTERNS, identify_training
from yomind.training.recipe import SettingValues, resolve_settings
from yomind.training.run import train

SETTINGS_FILE, PREDICTIONS_FILE, LOG_FILE = "settings.json", "predictions.jsonl", "training_log.jsonl"
TRAININGS_GLOB = "runs/*/seed*"
TRAINING_PATTERNS = (
    SETTINGS_FILE,
    PREDICTIONS_FILE,
    RECIPE_FILE,
    LOG_FILE,
    *(f"model/{name}" for name in MODEL_PATTERNS),
)
MIN_SCHEDULE_FRACTION, MAX_FINAL_IMPROVEMENT = 0.5, 0.02


class Row(NamedTuple):
    name: str
    arguments: SettingValues  # of `train`
    identity: SettingValues  # everything that its result depends on
    corpus: Corpus

    def get_directory(self, out: Path, seed: int) -> Path:
        return out / "runs" / sanitize_row_name(self.name) / f"seed{seed}"


def sanitize_row_name(name: str) -> str:
    """Return a safe directory name that is unique to `name`, which may come from a user's regions or files."""
    sanitized = re.sub(r"[^a-z0-9_+-]", "_", name.lower())[:60]
    return name if sanitized == name else f"{sanitized}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def validate_row(name: str, arguments: SettingValues, data: PreparedDataset) -> Row:
    """Resolve a row's settings and data, so that an error is raised before any row is trained."""
    overrides = {key: value for key, value in arguments.items() if key != "preset"}
    settings = resolve_settings(arguments["preset"], overrides)
    corpus = Corpus(data, settings.recipe.subjects or data.subjects, settings.recipe, YoMindConfig(**settings.model))
    return Row(name, arguments, identify_training(settings, corpus), corpus)


def require_same_settings(output: Output, shared: SettingValues, rows: Mapping[str, Row]) -> None:
    """Raise `FileExistsError` if a finished training in `output` had other settings or other data."""
    for path in sorted(output.files.intersection(output.directory.glob(f"{TRAININGS_GLOB}/{SETTINGS_FILE}"))):
        saved = json.loads(path.read_bytes())
        pairs = [(saved["shared"], shared)]
        if saved["row"] in rows:
            pairs.append((saved["identity"], rows[saved["row"]].identity))
        if changed := sorted({key for old, new in pairs for key in {*old, *new} if old.get(key) != new.get(key)}):
            raise FileExistsError(
                f"{output.directory} holds trainings that differ in {', '.join(changed)}. Repeat their command to "
                "resume, choose another out, or set overwrite to discard them."
            )


def complete_training(output: Output, row: Row, seed: int, shared: SettingValues, keep_model: bool) -> None:
    """Train, caption and publish `row` at `seed`, unless `output` has its predictions and, if needed, its model."""
    if (
        row.get_directory(output.directory, seed) / ("model/config.json" if keep_model else PREDICTIONS_FILE)
        in output.files
    ):
        return
    step_inputs, data = [row.identity, seed], row.corpus.data
    model_directory = output.working_directory / hash_json(step_inputs)[:16]
    output.run_step(
        step_inputs,
        lambda: train(data.name, model_directory, **row.arguments, seed=seed, overwrite=True).name,
        lambda _: [model_directory / "config.json"],
    )
    trained = load_trained_model(model_directory)
    predictions = predict_test_split(trained, trained.load_test_trials(data), single=False)
    del trained  # Windows cannot move weights that are still mapped
    with output.publish() as staging_directory:
        destination = row.get_directory(staging_directory, seed)
        destination.mkdir(parents=True)
        settings = {"row": row.name, "shared": shared, "identity": row.identity}
        (destination / SETTINGS_FILE).write_text(json.dumps(settings, indent=2), "utf-8")
        write_predictions(destination / PREDICTIONS_FILE, predictions.records())
        for name in (RECIPE_FILE, LOG_FILE):
            shutil.copyfile(model_directory / name, destination / name)
        if keep_model:
            model_directory.rename(destination / "model")
        else:  # TensorBoard's logs and requested checkpoints
            for path in model_directory.glob("checkpoint*"):
                path.rename(destination / path.name)
    shutil.rmtree(model_directory, ignore_errors=True)


def assess_convergence(directory: Path) -> tuple[float, bool]:
    """Return the fraction of its preset's examples that a training had, and whether it converged.

    It converged if fraction >= MIN_SCHEDULE_FRACTION and, for its validation losses,
    losses[-1] >= (1 - MAX_FINAL_IMPROVEMENT) * min(losses[:-1]).
    """
    record = read_training_record(directory)
    preset = resolve_settings(record.preset, {})
    planned_example_count = max(
        preset.training["num_train_epochs"] * sum(record.data.trials.values()),
        preset.recipe.min_steps * preset.training["per_device_train_batch_size"],
    )
    fraction = record.steps * record.batch / planned_example_count
    log = map(json.loads, (directory / LOG_FILE).read_bytes().splitlines())
    losses = [entry["eval_loss"] for entry in log if "eval_loss" in entry]
    is_improving = len(losses) < 2 or losses[-1] < (1 - MAX_FINAL_IMPROVEMENT) * min(losses[:-1])
    return fraction, fraction >= MIN_SCHEDULE_FRACTION and not is_improving
