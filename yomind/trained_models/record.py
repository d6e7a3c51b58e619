"""The schema of recipe.json: a model's settings, provenance and scores. Field names are the stored keys."""

import json
from pathlib import Path

from pydantic import BaseModel, Field, JsonValue

from dataset_scripts.atomic import write_atomically
from dataset_scripts.messages import wrap_read_errors
from yomind.trained_models.recipe import Recipe

RECIPE_FILE = "recipe.json"


class DatasetRecord(BaseModel, extra="allow"):
    name: str
    source: str
    credit: str
    terms: str
    simulated: bool
    # Release 0.1.0 stored only `simulated`.
    origin: str = Field(default_factory=lambda fields: "simulated" if fields.get("simulated") else "unstated")
    is_category_design: bool = False
    trials: dict[str, int]  # the training trial count of each subject
    stimuli: int  # the training stimulus count


class ScoreTable(BaseModel, extra="allow"):
    dataset: str | None = None  # None for the dataset of the training
    origin: str | None = None  # None for the `origin` in the `DatasetRecord` of that name
    captions: int  # the number of scored captions
    scores: dict[str, dict[str, float]]  # by system, then by metric


class TrainingRecord(BaseModel, extra="allow"):
    """One call of `train` or `adapt`. That of `adapt` holds its base model's record in `adapted_from`."""

    preset: str
    model: dict[str, JsonValue]  # values of `YoMindConfig`
    recipe: Recipe
    training: dict[str, JsonValue]  # values of `TrainingArguments`
    seed: int
    steps: int
    chosen_step: int  # the step of the saved weights
    batch: int  # captions per step, over all processes
    processes: int
    device: str
    bf16: bool
    data: DatasetRecord
    versions: dict[str, str]
    text_hashes: dict[str, str] = {}  # the content hashes of `descriptions` and `targets`; not in release 0.1.0
    adapted_from: "TrainingRecord | None" = Field(default=None, exclude_if=lambda record: record is None)
    validation: ScoreTable | None = None
    test: ScoreTable | None = None

    @property
    def history(self) -> list["TrainingRecord"]:
        """The record of `train`, then that of each `adapt`, ending with this one."""
        return [*self.adapted_from.history, self] if self.adapted_from else [self]


def read_training_record(directory: Path) -> TrainingRecord:
    with wrap_read_errors(directory / RECIPE_FILE):
        return TrainingRecord.model_validate_json((directory / RECIPE_FILE).read_bytes())


def write_training_record(directory: Path, record: TrainingRecord) -> None:
    with write_atomically(directory / RECIPE_FILE) as temporary_path:
        temporary_path.write_text(json.dumps(record.model_dump(exclude_unset=True), indent=2), "utf-8")
