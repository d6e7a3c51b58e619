"""The subjects, stimuli and texts of one training."""

import hashlib
import json
import logging
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

from torch import Tensor

from dataset_scripts.manifest import MANIFEST
from dataset_scripts.outputs import hash_content
from dataset_scripts.store import PreparedDataset
from modeling_yomind import YoMindConfig, YoMindProcessor
from yomind.core.trials import CorrectedTrials
from yomind.semantics.sets import SemanticSets
from yomind.semantics.texts import get_stimulus_texts
from yomind.trained_models.provenance import hash_stimuli
from yomind.trained_models.recipe import TEXT_KEYS, Recipe
from yomind.training.subjects import read_subject

logger = logging.getLogger(__name__)

type TokenizedCaptions = list[list[list[int]]]  # token ids, by stimulus and then by caption


class Corpus:
    """`stimuli` lists the `training_count` training stimuli, then the validation stimuli.

    Of several tasks, `data` has only the one to train on, which is stored as `recipe.task`.
    """

    def __init__(self, data: PreparedDataset, names: Sequence[str], recipe: Recipe, config: YoMindConfig) -> None:
        data = data.select_tasks(recipe.task)
        if recipe.task is None and data.training_task is not None:
            recipe.task = data.training_task
            logger.info("Training on the task %r, which has the most trials. Set task to choose another.", recipe.task)
        self.data, self.recipe, self.config = data, recipe, config
        self.subjects = [read_subject(data, name, recipe, config) for name in dict.fromkeys(names)]
        training = sorted({stimulus for subject in self.subjects for stimulus in subject.train.stimulus})
        validation = sorted({stimulus for subject in self.subjects for stimulus in subject.validation.stimulus})
        if not validation:
            raise ValueError(
                f"{data.name} has no validation trials for these subjects. They are needed to select a checkpoint."
            )
        self.stimuli, self.training_count = training + validation, len(training)
        self.trial_count = sum(len(subject.train) for subject in self.subjects)
        self._indices = {stimulus: index for index, stimulus in enumerate(self.stimuli)}
        self.targets = get_stimulus_texts(data, self.stimuli, recipe.targets, "targets")
        self.texts = self.targets[: len(training)]
        if recipe.descriptions:
            self.texts = get_stimulus_texts(data, training, recipe.descriptions, "descriptions")
        self.text_hashes = {key: hash_content(getattr(recipe, key)) for key in TEXT_KEYS if getattr(recipe, key)}

    def get_indices(self, stimuli: Iterable[str]) -> list[int]:
        """Return the index of each of `stimuli` in `self.stimuli`."""
        return [self._indices[stimulus] for stimulus in stimuli]

    def hash_seen_data(self) -> Tensor:
        """Return the values for the model's `seen` buffer."""
        return hash_stimuli(self.data, self.stimuli, [subject.name for subject in self.subjects])

    def correct_training_trials(self, processor: YoMindProcessor) -> list[CorrectedTrials]:
        """Return each subject's training trials, with the drift correction of `processor`."""
        return [CorrectedTrials(subject.name, subject.train, processor) for subject in self.subjects]

    @cached_property
    def sets(self) -> SemanticSets:
        """The semantic sets of the training stimuli."""
        training = self.stimuli[: self.training_count]
        return SemanticSets(self.data, training, self.texts, self.recipe.clip, self.recipe.modalities)

    @property
    def digest(self) -> str:
        """A hash of the data, so that a training is never resumed on another dataset at the same path."""
        samples = [subject.train.fmri[:: max(1, len(subject.train) // 8)].tobytes() for subject in self.subjects]
        content = [Path(self.data.root / MANIFEST).read_bytes(), json.dumps([self.targets, self.texts]).encode()]
        return hashlib.sha256(b"".join(content + samples)).hexdigest()
