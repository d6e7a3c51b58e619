"""Training examples. Each depends only on the seed and its index, not on the data loader's state.

So a resumed training sees the same examples as an uninterrupted one, and several processes the same as one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from modeling_yomind.decoder import IGNORE_INDEX
from modeling_yomind.voxel_statistics import group_rows
from yomind.core.trials import CorrectedTrials
from yomind.semantics.sets import SemanticSets
from yomind.trained_models.recipe import Recipe
from yomind.training.corpus import Corpus, TokenizedCaptions

MAX_MIXED_TRIALS = 8
type Batch = dict[str, Tensor | list[Tensor] | list[str]]


class TrialSample(NamedTuple):
    subject: str
    values: Tensor  # one row of `TrialSampler.read_values`
    stimulus_index: int  # in `Corpus.stimuli`


class Example(NamedTuple):
    samples: list[TrialSample]  # the caption belongs to the first
    caption: list[int]
    collate_values: Callable[[list[Tensor]], Batch]


class TrialSampler:
    """Samples mixtures of one subject's training trials, as voxels."""

    def __init__(self, corpus: Corpus, trials: CorrectedTrials) -> None:
        self.trials, self.mixing = trials, corpus.recipe.mixing
        self.stimulus_indices = corpus.get_indices(trials.trials.stimulus)
        groups = trials.trials.stimulus
        if self.mixing == "category" and "category" in corpus.data.attribute_names:
            groups = [str(category) for category in corpus.data.get_attribute("category", groups)]
        self._mixable_rows = {row: rows for rows in group_rows(groups).values() for row in rows}

    def read_values(self, rows: list[int]) -> Tensor:
        """Return (rows, voxels)."""
        return self.trials.read(rows)

    @staticmethod
    def collate_values(values: list[Tensor]) -> Batch:
        return {"fmri": values}  # a list, since subjects differ in voxel count

    def sample_trial(self, trial: int, rng: np.random.Generator) -> TrialSample:
        """Mix `trial` with a random number of other trials of its stimulus or category."""
        others = [] if self.mixing == "none" else [row for row in self._mixable_rows[trial] if row != trial]
        count = rng.integers(min(len(others) + 1, MAX_MIXED_TRIALS))
        rows = [trial, *rng.permutation(others)[:count].tolist()]
        weights = np.full(len(rows), 1 / len(rows))
        if self.mixing == "category":  # the trials show different images, so `trial` gets the largest weight
            weights = -np.sort(-rng.dirichlet(np.ones(len(rows))))
        values = torch.tensordot(torch.tensor(weights).float(), self.read_values(rows), 1)
        return TrialSample(self.trials.subject, values, self.stimulus_indices[trial])


class FeatureSampler(TrialSampler):
    """Samples mixtures of precomputed `features`, (trials, voxel patches, feature width), instead of voxels."""

    def __init__(self, corpus: Corpus, trials: CorrectedTrials, features: Tensor) -> None:
        super().__init__(corpus, trials)
        self.features = features

    def read_values(self, rows: list[int]) -> Tensor:
        return self.features[rows].float()

    @staticmethod
    def collate_values(values: list[Tensor]) -> Batch:
        return {"features": torch.stack(values)}


class TrainingExamples(torch.utils.data.Dataset):
    """`length` examples, to be read in order. Each epoch is a new permutation of all subjects' trials."""

    def __init__(
        self, samplers: Sequence[TrialSampler], captions: TokenizedCaptions, recipe: Recipe, seed: int, length: int
    ) -> None:
        self.captions, self.recipe, self.seed, self.length = captions, recipe, seed, length
        self.trials = [(sampler, row) for sampler in samplers for row in range(len(sampler.stimulus_indices))]
        self._epoch, self._order = -1, np.empty(0, int)

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Example:
        epoch, position = divmod(index, len(self.trials))
        if epoch != self._epoch:
            self._epoch, self._order = epoch, np.random.default_rng([self.seed, 0, epoch]).permutation(len(self.trials))
        rng = np.random.default_rng([self.seed, 1, index])
        extra_indices = rng.integers(len(self.trials), size=self.recipe.trials_per_caption - 1)
        trials = [self.trials[trial_index] for trial_index in (self._order[position], *extra_indices)]
        samples = [sampler.sample_trial(row, rng) for sampler, row in trials]
        captions = self.captions[samples[0].stimulus_index]
        return Example(samples, captions[rng.integers(len(captions))], trials[0][0].collate_values)


@dataclass
class Collator:
    """Converts examples to the model's arguments, with the captioned trials first. See `ModelSetup` for the fields."""

    eos_token_id: int
    sets: SemanticSets | None
    bank_indices: Tensor | None

    def __call__(self, examples: Sequence[Example]) -> Batch:
        samples = [example.samples[0] for example in examples]
        samples += [sample for example in examples for sample in example.samples[1:]]
        labels = [torch.tensor([*example.caption, self.eos_token_id]) for example in examples]
        batch = examples[0].collate_values([sample.values for sample in samples])
        batch["labels"] = pad_sequence(labels, batch_first=True, padding_value=IGNORE_INDEX)
        batch["subject"] = [sample.subject for sample in samples]
        # Validation stimuli have neither a semantic set nor a bank entry.
        indices = [sample.stimulus_index for sample in samples]
        if self.sets is not None and max(indices) < len(self.sets):
            batch.update(self.sets.batch(indices[: len(examples)]))
        if self.bank_indices is not None and max(indices) < len(self.bank_indices):
            batch["bank_index"] = self.bank_indices[indices]
        return batch
