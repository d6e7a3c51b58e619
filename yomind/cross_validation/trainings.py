"""One fold: train a model, caption the held-out trials beside the controls, and delete the model."""

import shutil
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from dataset_scripts.outputs import Output, hash_json
from modeling_yomind import YoMindConfig
from yomind.cross_validation.folds import FoldDataset
from yomind.evaluation.errors import ErrorLog
from yomind.evaluation.held_out import HeldOutResults, compute_held_out_results
from yomind.evaluation.predictions import Predictions, predict_test_split
from yomind.evaluation.references import ReferenceSelection
from yomind.trained_models.captioning import Caption
from yomind.trained_models.loading import load_trained_model
from yomind.training.corpus import Corpus
from yomind.training.model_output import identify_training
from yomind.training.new_model import NewModelJob
from yomind.training.recipe import Settings, SettingValues, resolve_settings

type StoredFold = dict[str, Any]  # JSON: the fields of `HeldOutResults`, and the `skipped` parts


@dataclass
class FoldRunner:
    """The options that all folds share."""

    preset: str
    overrides: SettingValues
    references: ReferenceSelection
    condition_names: list[str]
    controls: bool
    seed: int

    def identify_folds(self, folds: list[FoldDataset]) -> SettingValues:
        """Return everything that the folds' weights depend on. Invalid settings or data raise here, before training."""
        identities = [identify_training(*self._build_corpus(fold)) for fold in folds]
        return identities[0] | {
            "data": [identity["data"] for identity in identities],
            "folds": [hash_json([fold.table.index.tolist(), fold.table.split.tolist()]) for fold in folds],
        }

    def complete_fold(self, output: Output, index: int, fold: FoldDataset, errors: ErrorLog) -> HeldOutResults:
        """Return the fold's results, from `output` if it has them. `errors` receives the skipped controls."""
        model_directory = output.working_directory / f"fold{index + 1}"

        def compute_results() -> StoredFold:
            output.run_step(
                ["training", index],
                lambda: NewModelJob(*self._build_corpus(fold), model_directory, overwrite=True).run().name,
                lambda _: [model_directory / "config.json"],
            )
            return self._test_model(model_directory, fold)

        step_inputs = [index, self.references.texts, self.references.source, self.condition_names, self.controls]
        stored = dict(output.run_step(step_inputs, compute_results))
        shutil.rmtree(model_directory, ignore_errors=True)
        errors.skipped |= stored.pop("skipped")
        conditions = {
            name: Predictions(**fields | {"captions": [Caption(*caption) for caption in fields["captions"]]})
            for name, fields in stored.pop("conditions").items()
        }
        return HeldOutResults(conditions=conditions, **stored)

    def _build_corpus(self, fold: FoldDataset) -> tuple[Settings, Corpus]:
        settings = resolve_settings(self.preset, self.overrides | {"seed": self.seed})
        return settings, Corpus(fold, fold.subjects, settings.recipe, YoMindConfig(**settings.model))

    def _test_model(self, model_directory: Path, fold: FoldDataset) -> StoredFold:
        trained, errors = load_trained_model(model_directory), ErrorLog()
        tests = trained.load_test_trials(fold)
        conditions = {name: predict_test_split(trained, tests, name == "single") for name in self.condition_names}
        for predictions in conditions.values():
            predictions.embeddings = []
        texts = {stimulus: self.references.texts[stimulus] for stimulus in conditions["averaged"].stimuli}
        references = self.references._replace(texts=texts)
        results = compute_held_out_results(trained, fold, conditions, references, errors, self.controls, self.seed)
        errors.raise_failures("The finished folds and this fold's model are kept, so repeating the call resumes.")
        return asdict(results) | {"skipped": errors.skipped}
