"""Opening a trained model with the installed classes, so that no remote code runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from dataset_scripts.outputs import hash_content
from dataset_scripts.store import PreparedDataset
from modeling_yomind import YoMindModel, YoMindProcessor
from yomind.core.devices import get_default_device
from yomind.core.trials import CorrectedTrials, load_corrected_trials
from yomind.trained_models.model_files import find_model_directory
from yomind.trained_models.provenance import require_unseen
from yomind.trained_models.recipe import Recipe
from yomind.trained_models.record import RECIPE_FILE, TrainingRecord, read_training_record
from yomind.trained_models.voxel_checks import require_same_voxels


@dataclass
class TrainedModel:
    name: str
    directory: Path
    model: YoMindModel
    processor: YoMindProcessor
    training_record: TrainingRecord | None  # None without a recipe.json, which `save_pretrained` does not write

    def get_recipe(self, subject: str | None = None) -> Recipe:
        """Return the recipe that `subject` was trained with, by default that of `train`.

        Without a recipe.json it has the default values, so read `clip` with `get_clip_name`.
        """
        record = self._find_record(subject)
        return record.recipe if record else Recipe()

    def get_clip_name(self, clip: str | None = None) -> str:
        """Return `clip` if it is given, and otherwise the CLIP that the model was aligned to.

        Raises:
            ValueError: the model has no recipe.json. Many CLIPs have the same width, so none is assumed.
        """
        if not (clip or self.training_record):
            raise ValueError(
                f"{self.name} has no {RECIPE_FILE}, so the CLIP that it was aligned to is unknown. Copy that file from "
                "the output_dir of `train`, or pass clip, and also modalities and descriptions if training had them."
            )
        return clip or self.get_recipe().clip

    def _find_record(self, subject: str | None) -> TrainingRecord | None:
        if self.training_record is None:
            return None
        history = self.training_record.history
        return next((record for record in history if subject in record.data.trials), history[0])

    def get_text_file(self, subjects: Sequence[str], *keys: str, parameter: str) -> Path | None:
        """Return the text file that `subjects` were trained with, or None for the dataset's captions.

        Args:
            keys: "descriptions" or "targets"; of several, the first that a subject's recipe sets
            parameter: the caller's parameter that replaces the file, for error messages

        Raises:
            FileNotFoundError: the file is missing
            ValueError: its content has changed since training, or the subjects were trained with different files
        """
        paths: dict[str | None, Path | None] = {}  # by content
        for subject in subjects:
            record = self._find_record(subject)
            key = next((key for key in keys if record and getattr(record.recipe, key)), None)
            if record is None or key is None:
                paths[None] = None
                continue
            path = Path(getattr(record.recipe, key))
            prefix = f"Subject {subject!r} of {self.name} was trained with {key} = {path}"
            if not path.is_file():
                raise FileNotFoundError(f"{prefix}, which does not exist. Pass that file's new path as {parameter}.")
            digest = hash_content(path)
            if digest != record.text_hashes.get(key, digest):
                raise ValueError(
                    f"{prefix}, whose content has changed since. Restore it, or pass the file to use as {parameter}."
                )
            paths[digest] = path
        if len(paths) > 1:
            raise ValueError(
                f"Subjects {', '.join(subjects)} of {self.name} were trained with different texts. Pass subjects "
                f"that share theirs, or one file for all as {parameter}."
            )
        return next(iter(paths.values()), None)

    def select_tasks(self, data: PreparedDataset, test_task: str | None = None) -> PreparedDataset:
        """Return `data.select_tasks` for the task that the model was trained on, if `data` has it."""
        task = self.get_recipe().task
        return data.select_tasks(task if task in data.list_tasks("train") else None, test_task)

    def load_test_trials(self, data: PreparedDataset, subjects: Sequence[str] | None = None) -> list[CorrectedTrials]:
        """Return the test split of `subjects`, by default those in both. Other voxels and seen stimuli raise.

        Tasks are never pooled: of several, the trials are those of `data.test_task`, or else of the default one.
        """
        data = self.select_tasks(data, data.test_task)
        shared = [subject for subject in data.subjects if subject in self.model.config.subject_names]
        names = list(dict.fromkeys(subjects or shared or data.subjects))
        for subject in names:
            require_same_voxels(self.model, data, subject)
            require_unseen(self.model, data, subject)
        tests = [load_corrected_trials(data, subject, "test", self.processor) for subject in names]
        if not (tests := [test for test in tests if len(test.trials)]):
            raise ValueError(f"{data.name} has no test trials for {', '.join(names)}. Mark some with split = test.")
        return tests


def load_trained_model(name: str | Path) -> TrainedModel:
    """Load a model directory or Hub id onto the default device."""
    directory = find_model_directory(name)
    try:
        model = YoMindModel.from_pretrained(directory, use_safetensors=True)
    except RuntimeError as error:
        raise ValueError(f"The safetensors weights of {name} do not fit its config.json: {error}") from error
    try:
        processor = YoMindProcessor.from_pretrained(directory, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises the base class
        raise ValueError(
            f"The processor of {name} could not be loaded from processor_config.json, session_means.npz, "
            f"tokenizer.json and tokenizer_config.json ({error}). Copy or download the whole model again."
        ) from error
    record = read_training_record(directory) if (directory / RECIPE_FILE).is_file() else None
    return TrainedModel(str(name), directory, model.to(get_default_device()), processor, record)
