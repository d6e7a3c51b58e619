"""A model's training trials and captions in a dataset, and the controls that are fitted on them."""

import logging
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

import torch

from dataset_scripts.store import PreparedDataset, Trials
from modeling_yomind.voxel_statistics import group_rows
from yomind.core.ridge import MAX_SAMPLES
from yomind.core.time_leak import Timeline
from yomind.evaluation.controls import CaptionPool
from yomind.evaluation.errors import NotApplicableError
from yomind.evaluation.predictions import Predictions
from yomind.evaluation.ridge_control import RidgeControl, select_fitting_splits
from yomind.semantics.stimulus_space import compute_nearest_distances, embed_stimuli
from yomind.semantics.texts import get_stimulus_texts
from yomind.trained_models.loading import TrainedModel

logger = logging.getLogger(__name__)

Texts = dict[str, list[str]]  # by stimulus
DISTANCE_DECIMALS = 4  # smaller differences are float32 rounding errors


def require_clip_name(clip: str | None) -> str:
    if clip is None:
        raise NotApplicableError("The model directory has no recipe.json to name its CLIP. Copy it from the original.")
    return clip


class TrainingSet:
    """The trials and captions of the subjects that both the model and the dataset have.

    Args:
        references: a file whose captions are used if those that the model was trained on are unavailable
    """

    def __init__(self, trained: TrainedModel, data: PreparedDataset, references: str | Path | None) -> None:
        self._trained, self._data, self._references = trained, data, references
        self.clip = trained.get_clip_name() if trained.training_record else None
        self._splits: dict[str, list[Trials]] = {}
        for subject in data.subjects:
            if subject in trained.model.config.subject_names and len(data.trials(subject, "train")):
                self._splits[subject] = select_fitting_splits(data, subject, trained.get_recipe(subject).max_trials)

    @cached_property
    def texts_by_subject(self) -> dict[str, Texts]:
        """The captions of every stimulus that each subject's controls may learn from."""
        if not self._splits:
            raise NotApplicableError(f"{self._data.name} has no training trials. Use the model's training dataset.")
        return {subject: self._load_texts(subject) for subject in self._splits}

    @cached_property
    def texts(self) -> Texts:
        """The union of `texts_by_subject`, sorted by stimulus."""
        return dict(sorted(item for texts in self.texts_by_subject.values() for item in texts.items()))

    def find_best_constant(self) -> str:
        texts = self.texts  # raises if there are no training trials
        stimuli = sorted({stimulus for train, *_ in self._splits.values() for stimulus in train.stimulus})
        return CaptionPool([texts[stimulus] for stimulus in stimuli]).find_best_constant()

    def build_timelines(self, tests: Mapping[str, Trials], references: Texts) -> dict[str, Timeline]:
        """Return the timeline of each subject of `tests` that has training trials."""
        timelines = {}
        for subject in filter(self._splits.__contains__, tests):
            training, test = self._splits[subject], tests[subject]
            stimuli = sorted({stimulus for split in (*training, test) for stimulus in split.stimulus})
            # Captions from one source are preferred, since a difference in style would hide their similarity.
            texts = dict(zip(stimuli, self._data.captions(stimuli)))
            if not all(texts.values()):
                texts = self._get_subject_texts(subject) | references
            timelines[subject] = Timeline(training, test, texts)
        return timelines

    def caption_by_time(self, predictions: Predictions, timelines: Mapping[str, Timeline]) -> list[str]:
        """Return, for each row of `predictions`, the first caption of the training trial that is nearest in time."""
        captions = []
        for subject in dict.fromkeys(predictions.subjects):
            texts = self._get_subject_texts(subject)
            if not timelines[subject].has_times:
                raise NotApplicableError(f"{self._data.name} stores no trial times. Prepare it again.")
            captions += [texts[stimulus][0] for stimulus in timelines[subject].find_nearest_stimuli(predictions.single)]
        return captions

    def caption_by_ridge(self, conditions: Mapping[str, Predictions]) -> dict[str, dict[str, list[str]]]:
        """Return each condition's ridge controls, row for row with its predictions."""
        logger.info("Fitting the ridge controls.")
        clip = require_clip_name(self.clip)
        systems: dict[str, dict[str, list[str]]] = {name: {} for name in conditions}
        for subject in dict.fromkeys(conditions["averaged"].subjects):
            texts, test = self._get_subject_texts(subject), self._data.trials(subject, "test")
            if not 3 <= len(texts) <= MAX_SAMPLES:
                raise NotApplicableError(
                    f"Ridge takes 3 to {MAX_SAMPLES:,} training stimuli per subject, and {subject} has {len(texts):,}."
                )
            # The model stores the columns that it reads.
            voxels = self._trained.model.get_subject_input(subject).order.sort().values.cpu().numpy()
            control = RidgeControl(self._data, self._splits[subject], texts, clip, voxels)
            single = control.predict_points(test)
            averaged = torch.stack([single[rows].mean(0) for rows in group_rows(test.stimulus).values()])
            for name, predictions in conditions.items():
                for system, captions in control.select_captions(single if predictions.single else averaged).items():
                    systems[name].setdefault(system, []).extend(captions)
        return systems

    def compute_distances(self, references: Texts) -> dict[str, float]:
        """Return each test stimulus's distance from the nearest one that any subject learned from."""
        clip = require_clip_name(self.clip)
        training = embed_stimuli(self._data, list(self.texts), self.texts, clip).points
        test = embed_stimuli(self._data, list(references), references, clip).points
        distances = compute_nearest_distances(test, training).double().round(decimals=DISTANCE_DECIMALS)
        return dict(zip(references, distances.tolist()))

    def _get_subject_texts(self, subject: str) -> Texts:
        if subject not in self.texts_by_subject:
            raise NotApplicableError(f"{subject} has no training trials in {self._data.name}. Omit it from subjects.")
        return self.texts_by_subject[subject]

    def _load_texts(self, subject: str) -> Texts:
        stimuli = sorted({stimulus for split in self._splits[subject] for stimulus in split.stimulus})
        file: str | Path | None
        try:
            file = self._trained.get_text_file([subject], "targets", parameter="references")
        except (FileNotFoundError, ValueError) as error:
            logger.warning("The controls learn from the references' source instead of the targets. %s", error)
            file = self._references
        if file is None and not all(self._data.captions(stimuli)):
            file = self._references
        try:
            return dict(zip(stimuli, get_stimulus_texts(self._data, stimuli, file, "references")))
        except ValueError as error:  # The file has been parsed before, so the error is that it lacks stimuli.
            raise NotApplicableError(str(error)) from error
