"""The model's captions for the test split, with repeats averaged or for single trials."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from tqdm.auto import tqdm

from modeling_yomind.voxel_statistics import BLOCK_TRIALS
from yomind.core.trials import CorrectedTrials
from yomind.evaluation.caption_files import PredictionRecord
from yomind.trained_models.captioning import Caption, decode_captions
from yomind.trained_models.loading import TrainedModel


@dataclass
class Predictions:
    """Every list has an entry per row. Rows are grouped by subject, each in the order of its test split."""

    single: bool
    subjects: list[str] = field(default_factory=list)
    stimuli: list[str] = field(default_factory=list)
    captions: list[Caption] = field(default_factory=list)
    embeddings: list[Tensor] = field(default_factory=list)  # (CLIP size,) each; empty if the model has no alignment
    folds: list[int] = field(default_factory=list)  # empty unless the rows of several folds are concatenated

    @property
    def texts(self) -> list[str]:
        return [caption.text for caption in self.captions]

    def records(self) -> Iterator[PredictionRecord]:
        """Yield the lines of a predictions file. A single trial's `trial` is its index in its subject's test split."""
        starts: dict[str, int] = {}
        for row, (subject, stimulus, (text, confidence)) in enumerate(zip(self.subjects, self.stimuli, self.captions)):
            trial = {"trial": row - starts.setdefault(subject, row)} if self.single else {}
            yield {"subject": subject, "stimulus": stimulus, **trial, "caption": text, "confidence": confidence}


@torch.no_grad()
def predict_test_split(trained: TrainedModel, tests: Sequence[CorrectedTrials], single: bool) -> Predictions:
    predictions = Predictions(single)
    for test in tests:
        stimuli, means = (test.trials.stimulus, None) if single else test.average_repeats()
        batches = (fmri for _, fmri in test.iterate_blocks()) if means is None else means.split(BLOCK_TRIALS)
        predictions.subjects += [test.subject] * len(stimuli)
        predictions.stimuli += stimuli
        label = f"Captioning {test.subject}, {'single trials' if single else 'repeats averaged'}"
        with tqdm(total=len(stimuli), desc=label, unit="caption") as progress:
            for fmri in batches:
                predictions.captions += decode_captions(trained, test.subject, fmri, progress)
                if (embeddings := trained.model.semantic_embedding(fmri, test.subject)) is not None:
                    predictions.embeddings.extend(embeddings.float().cpu())
    return predictions
