"""Building a model for a corpus, and the closed-form fits that precede the first gradient step."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from filelock import FileLock
from safetensors.torch import load_file, save_file
from torch import Tensor

from modeling_yomind import YoMindConfig, YoMindModel, YoMindProcessor
from modeling_yomind.bank import CaptionBank
from modeling_yomind.input_layers import LearnedInput, RidgeInput
from yomind.core.ridge import MAX_SAMPLES
from yomind.semantics.sets import SemanticSets
from yomind.training.corpus import Corpus, TokenizedCaptions
from yomind.training.examples import FeatureSampler, TrialSampler
from yomind.training.recipe import SettingValues
from yomind.training.ridge_input import fit_ridge_input
from yomind.training.subjects import fit_voxels
from yomind.training.target_pca import fit_element_mean, fit_semantic_space, summarize_stimuli

logger = logging.getLogger(__name__)
FITTED_PREFIXES = ("inputs.", "alignment.element_mean", "alignment.space.", "bank.keys")


class ModelSetup(NamedTuple):
    model: YoMindModel
    processor: YoMindProcessor
    captions: TokenizedCaptions  # of `Corpus.stimuli`
    bank_indices: Tensor | None  # (training stimuli,) each one's index in the caption bank; None without a bank
    sets: SemanticSets | None = None  # the targets of the alignment loss; None omits that loss


def compute_bank_sizes(captions: TokenizedCaptions) -> dict[str, int]:
    """Return the config's `bank_*` values for `captions`."""
    lengths = [len(caption) for group in captions for caption in group]
    return {"bank_stimuli": len(captions), "bank_captions": len(lengths), "bank_tokens": sum(lengths)}


def fill_bank(bank: CaptionBank, captions: TokenizedCaptions) -> None:
    """Write `captions` to the last entries of `bank`."""
    for buffer, values in (
        (bank.counts, [len(group) for group in captions]),
        (bank.lengths, [len(caption) for group in captions for caption in group]),
        (bank.tokens, [token for group in captions for caption in group for token in caption]),
    ):
        buffer[len(buffer) - len(values) :] = torch.tensor(values, dtype=buffer.dtype)


def create_model(
    values: SettingValues, corpus: Corpus, bank_captions: TokenizedCaptions, seen: Tensor, adapter_rank: int = 0
) -> YoMindModel:
    """Return a random model with the config `values`, enlarged by the corpus's subjects and by `bank_captions`."""
    values = values | {key: values.get(key, 0) + size for key, size in compute_bank_sizes(bank_captions).items()}
    values["seen_hashes"] = len(seen)
    records = [subject.build_record(values, adapter_rank) for subject in corpus.subjects]
    model = YoMindModel(YoMindConfig(**values | {"subjects": values.get("subjects", []) + records}))
    model.get_buffer("seen").copy_(seen)
    if model.bank is not None:
        fill_bank(model.bank, bank_captions)
    return model


class InputFitter:
    """How a learned input layer is trained: from voxels, by gradient descent. Other kinds of layer subclass it."""

    adaptation_epochs = 20

    def check_corpus(self, corpus: Corpus) -> None:
        """Raise `ValueError` if this kind of layer cannot be fitted to `corpus`."""

    def fit_shared(self, model: YoMindModel, corpus: Corpus) -> None:
        """Fit the buffers that all subjects share, including those that are added later."""
        if model.config.centre_elements:
            fit_element_mean(model.alignment, corpus.sets, corpus.training_count)

    def fit_subjects(self, setup: ModelSetup, corpus: Corpus) -> list[Tensor]:
        """Fit the corpus's subjects, and return the `features` for `build_samplers`."""
        for subject in corpus.subjects:
            fit_voxels(subject, setup.model.get_subject_input(subject.name), setup.processor)
        return []

    def build_samplers(self, corpus: Corpus, processor: YoMindProcessor, features: list[Tensor]) -> list[TrialSampler]:
        return [TrialSampler(corpus, trials) for trials in corpus.correct_training_trials(processor)]


class RidgeInputFitter(InputFitter):
    """A ridge input layer is fitted in closed form, and the rest of the model trains on its held-out predictions."""

    adaptation_epochs = 1

    def check_corpus(self, corpus: Corpus) -> None:
        for subject in corpus.subjects:
            if (stimulus_count := len(set(subject.train.stimulus))) > MAX_SAMPLES:
                raise ValueError(
                    f"Subject {subject.name!r} has {stimulus_count:,} training stimuli, and a ridge input layer takes "
                    f"at most {MAX_SAMPLES:,}. Set max_trials, or use preset 'paper'."
                )

    def fit_shared(self, model: YoMindModel, corpus: Corpus) -> None:
        super().fit_shared(model, corpus)
        assert model.alignment.space is not None
        fit_semantic_space(model.alignment, model.alignment.space, corpus.sets, corpus.training_count)

    def fit_subjects(self, setup: ModelSetup, corpus: Corpus) -> list[Tensor]:
        """Also fit the keys of new bank entries. Return (trials, voxel patches, feature width) for each subject."""
        super().fit_subjects(setup, corpus)
        model, bank_indices = setup.model, setup.bank_indices
        assert model.alignment.space is not None
        summaries = summarize_stimuli(model.alignment, model.alignment.space, corpus.sets, corpus.training_count)
        if model.bank is not None and bank_indices is not None:
            is_new = ~model.bank.keys[bank_indices].any(1)
            model.bank.keys[bank_indices[is_new]] = F.normalize(summaries.features[is_new], dim=1)
        features = []
        for trials in corpus.correct_training_trials(setup.processor):
            logger.info("Fitting the ridge input layer of %s.", trials.subject)
            indices = torch.tensor(corpus.get_indices(trials.index_stimuli()[0]))
            layer = model.get_subject_input(trials.subject)
            assert isinstance(layer, RidgeInput)
            features.append(fit_ridge_input(layer, trials, indices, summaries))
        return features

    def build_samplers(self, corpus: Corpus, processor: YoMindProcessor, features: list[Tensor]) -> list[TrialSampler]:
        return [FeatureSampler(corpus, *pair) for pair in zip(corpus.correct_training_trials(processor), features)]


INPUT_FITTERS = {LearnedInput: InputFitter(), RidgeInput: RidgeInputFitter()}


def get_input_fitter(config: YoMindConfig) -> InputFitter:
    return INPUT_FITTERS[config.input_layer_class]


def fit_once(working_directory: Path, setup: ModelSetup, fit: Callable[[ModelSetup], list[Tensor]]) -> list[Tensor]:
    """Call `fit` unless another process or an earlier attempt has, and load what it fitted and returned."""
    directory = working_directory / "start"
    with FileLock(directory.with_suffix(".lock")):
        if not directory.exists():
            with torch.no_grad():
                features = fit(setup)
            fitted = {
                name: value for name, value in setup.model.state_dict().items() if name.startswith(FITTED_PREFIXES)
            }
            staging_directory = directory.with_suffix(".partial")
            setup.processor.save_pretrained(staging_directory)
            save_file(fitted, staging_directory / "fit.safetensors")
            for index, values in enumerate(features):
                np.save(staging_directory / f"features{index:04}.npy", values.numpy())
            staging_directory.rename(directory)
    setup.model.load_state_dict(load_file(directory / "fit.safetensors"), strict=False)
    saved = YoMindProcessor.from_pretrained(directory)
    setup.processor.sessions, setup.processor.means = saved.sessions, saved.means
    return [torch.from_numpy(np.load(path)) for path in sorted(directory.glob("features*.npy"))]
