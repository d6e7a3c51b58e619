"""The job of `adapt`: new subjects in a trained model, whose existing subjects' captions do not change."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn

from dataset_scripts.outputs import hash_content
from modeling_yomind import YoMindConfig
from modeling_yomind.bank import CaptionBank
from modeling_yomind.input_layers import RidgeInput
from yomind.trained_models.loading import TrainedModel
from yomind.training.corpus import TokenizedCaptions
from yomind.training.initialization import ModelSetup, create_model, get_input_fitter
from yomind.training.job import Job
from yomind.training.language import tokenize_captions
from yomind.training.transfer import apply_correction, compute_covariance_correction


@dataclass
class AdaptationJob(Job):
    base: TrainedModel
    rank: int

    def __post_init__(self) -> None:
        weight_hashes = [hash_content(path) for path in sorted(self.base.directory.glob("model*.safetensors"))]
        self.base_identity, self.base_record = f"{' '.join(weight_hashes)} rank {self.rank}", self.base.training_record

    def build_model(self, seed: int) -> ModelSetup:
        """Return a copy of the base model, enlarged by the corpus's subjects and captions."""
        base, corpus = self.base.model.cpu(), self.corpus
        max_length = base.config.max_positions - len(base.prompt) - 1
        captions = tokenize_captions(self.base.processor.tokenizer, corpus.targets, max_length)
        training_captions = captions[: corpus.training_count]
        values = {key: getattr(base.config, key) for key in YoMindConfig.list_field_names()}
        caption_length = max(len(caption) for group in training_captions for caption in group)
        values["max_caption_tokens"] = max(values["max_caption_tokens"], caption_length)
        new_captions, indices = ([], None) if base.bank is None else _assign_bank_indices(base.bank, training_captions)
        seen = torch.cat([base.get_buffer("seen"), corpus.hash_seen_data()])
        model = create_model(values, corpus, new_captions, seen, self.rank)
        state = model.state_dict()
        for name, weight in base.state_dict().items():
            (state[name][: len(weight)] if weight.ndim else state[name]).copy_(weight)
        return ModelSetup(model, self.base.processor, captions, indices)

    def fit_closed_form(self, setup: ModelSetup) -> list[Tensor]:
        """Fit the new subjects as `train` does, then correct them by the bank and by the existing subjects."""
        model = setup.model
        features = get_input_fitter(model.config).fit_subjects(setup, self.corpus)
        if model.bank is None or setup.bank_indices is None:
            return features
        log_scale = torch.stack([layer.get_parameter("log_sharpness") for layer in self.base.model.inputs]).mean()
        for index, subject in enumerate(self.corpus.subjects):
            layer = model.get_subject_input(subject.name)
            assert isinstance(layer, RidgeInput)  # the config allows a bank with no other layer
            keys = model.bank.keys[setup.bank_indices[sorted(set(self.corpus.get_indices(subject.train.stimulus)))]]
            features[index] = apply_correction(
                layer, features[index], compute_covariance_correction(keys, model.bank.keys)
            )
            layer.log_sharpness.copy_(log_scale)
        return features

    @contextmanager
    def select_trainable(self, setup: ModelSetup) -> Iterator[None]:
        """Make only the new subjects' input layers and adapters trainable.

        The bridge routes each trial to its subject's adapter. Within the context, that adapter is a peft LoRA over a
        frozen zero matrix. Afterwards it is two plain layers with the LoRA's weights, so the model loads without peft.
        """
        model, bridge, first_index = setup.model, setup.model.bridge, len(self.base.model.inputs)
        adapters = {str(index): bridge.adapters[str(index)] for index in range(first_index, len(model.inputs))}
        for key in adapters:
            bridge.adapters[key] = nn.Linear(bridge.key_value.in_features, bridge.key_value.out_features, bias=False)
            nn.init.zeros_(bridge.get_parameter(f"adapters.{key}.weight"))
        targets = [f"bridge.adapters.{key}" for key in adapters]
        peft_model = get_peft_model(model, LoraConfig(r=self.rank, lora_alpha=self.rank, target_modules=targets))
        for subject in self.corpus.subjects:
            model.get_subject_input(subject.name).enable_training()
        yield
        for key, adapter in adapters.items():
            lora = bridge.adapters[key].state_dict()
            adapter.load_state_dict(
                {"0.weight": lora["lora_A.default.weight"], "1.weight": lora["lora_B.default.weight"]}
            )
        peft_model.unload()
        bridge.adapters.update({key: adapter.to(model.device).eval() for key, adapter in adapters.items()})


def _assign_bank_indices(bank: CaptionBank, captions: TokenizedCaptions) -> tuple[TokenizedCaptions, Tensor]:
    """Return the stimuli's captions that `bank` lacks, and each stimulus's bank index once those are appended."""
    tokens, lengths = iter(bank.tokens.tolist()), iter(bank.lengths.tolist())
    stored = [[list(islice(tokens, length)) for length in islice(lengths, count)] for count in bank.counts.tolist()]
    stored_indices = {str(group): index for index, group in enumerate(stored)}
    new_captions: TokenizedCaptions = []
    indices = []
    for group in captions:
        indices.append(stored_indices.get(str(group), len(stored) + len(new_captions)))
        if str(group) not in stored_indices:
            new_captions.append(group)
    return new_captions, torch.tensor(indices)
