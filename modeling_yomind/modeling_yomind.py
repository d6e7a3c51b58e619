"""Yo'Mind: an fMRI transformer, aligned to CLIP by optimal transport, that a frozen GPT-2 attends to."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel, initialization
from transformers.dynamic_module_utils import custom_object_save
from transformers.utils import ModelOutput

from .alignment import get_alignment_class
from .bank import CaptionBank
from .bridge import Bridge
from .configuration_yomind import YoMindConfig
from .consensus import Consensus
from .decoder import CrossAttention, Decoder
from .encoder import Encoder
from .generation import BATCH_TRIALS, STEPWISE_OPTIONS, CaptionOutput, Options, concatenate_outputs, resolve_options
from .generation_adapter import GenerationAdapter
from .input_check import require_matching_input
from .input_layers import SubjectInput
from .mixture import INITIAL_COEFFICIENTS
from .pipeline_yomind import TASK, FmriToTextPipeline
from .precision import MIN_BFLOAT16_TRIALS, get_bfloat16_copy, should_generate_in_bfloat16
from .private_hub import HubOption, PrivateHubMixin
from .rows import Names, Rows, find_subject_indices, require_finite, split_by_subject, to_rows
from .search import Beams, run_beam_search
from .transport import compute_kept_mass, compute_row_entropy
from .voxel_statistics import VoxelStatistics
from .weight_checks import find_invalid_weights, require_single_device


@dataclass
class YoMindOutput(ModelOutput):
    loss: Tensor | None = None
    caption_loss: Tensor | None = None
    caption_losses: Tensor | None = None  # (captions,)
    alignment_loss: Tensor | None = None
    consensus_loss: Tensor | None = None
    plan_entropy: Tensor | None = None
    kept_mass: Tensor | None = None
    plan: Tensor | None = None
    last_hidden_state: Tensor | None = None


class YoMindModel(PrivateHubMixin, PreTrainedModel):
    config: YoMindConfig
    main_input_name = "fmri"
    _supports_sdpa = True
    _auto_class = "AutoModel"

    def __init__(self, config: YoMindConfig) -> None:
        super().__init__(config)
        self.inputs = nn.ModuleList(config.input_layer_class(config, subject) for subject in config.subjects)
        projection, space = config.input_layer_class.build_shared_modules(config)
        self.encoder = Encoder(config, projection)
        self.alignment = get_alignment_class(config.alignment, config.input_layer)(config, space)
        self.bank = CaptionBank(config) if config.consensus else None
        self.bridge = Bridge(config)
        self.decoder = Decoder(config)
        # Hashes of the stimuli used in training, so that evaluation can refuse them.
        self.seen = nn.Buffer(torch.zeros(config.seen_hashes, dtype=torch.long))
        self.generation_config = GenerationConfig()
        self.post_init()
        self._freeze_fixed_weights()

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        # Start as plain GPT-2 and plain ridge, and learn only the corrections.
        if isinstance(module, CrossAttention):
            nn.init.zeros_(module.out.weight)
        elif isinstance(module, Bridge):
            # GPT-2's states are large, and values of the default size take thousands of steps to change them.
            nn.init.normal_(module.key_value.weight, std=2 * self.config.encoder_width**-0.5)
        elif isinstance(module, CaptionBank):
            nn.init.zeros_(module.query.weight)
            if module.copy_coefficients is not None:
                initialization.copy_(module.copy_coefficients, torch.tensor(INITIAL_COEFFICIENTS).flatten())

    def _freeze_fixed_weights(self) -> None:
        """Exclude GPT-2's pretrained weights and the closed-form weights from training."""
        for name, parameter in self.named_parameters():
            parameter.requires_grad = not name.startswith("decoder.") or ".cross_attention." in name
        for name in self.config.subject_names:
            self.get_subject_input(name).enable_training()

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | Path, *args: Any, **kwargs: Any) -> Any:
        """As in transformers, but missing, invalid or offloaded weights are an error, and GPT-2 stays frozen."""
        return_info = kwargs.pop("output_loading_info", False)
        model, info = super().from_pretrained(pretrained_model_name_or_path, *args, output_loading_info=True, **kwargs)
        for problem in ("missing", "unexpected"):
            if names := sorted(info[f"{problem}_keys"]):
                raise ValueError(
                    f"{pretrained_model_name_or_path} has {len(names)} {problem} weights, such as {names[0]}. Its "
                    "weights do not match its config.json; copy or download the whole directory again."
                )
        require_single_device(model)
        if names := list(find_invalid_weights(model.state_dict())):
            raise ValueError(
                f"The safetensors weights of {pretrained_model_name_or_path} are damaged: {', '.join(names[:3])} "
                "cannot have the stored values. Copy or download model.safetensors, or its shards, again."
            )
        model._freeze_fixed_weights()
        return (model, info) if return_info else model

    def save_pretrained(
        self, save_directory: str | Path, *, push_to_hub: bool = False, **kwargs: HubOption
    ) -> list[str]:
        """As in transformers, and always with the code that `trust_remote_code` needs, including the pipeline."""
        Path(save_directory).mkdir(parents=True, exist_ok=True)
        self.config.register_for_auto_class()
        custom_object_save(self, save_directory)
        pipeline = f"pipeline_yomind.{FmriToTextPipeline.__name__}"
        self.config.custom_pipelines = {TASK: {"impl": pipeline, "pt": ["AutoModel"]}}
        return super().save_pretrained(save_directory, push_to_hub=push_to_hub, **kwargs)

    @property
    def prompt(self) -> list[int]:
        """The decoder's first tokens. GPT-2's end token is also its start token."""
        return [self.config.end_token, *self.config.prompt_tokens]

    def get_vocabulary(self, stimulus_count: int) -> Tensor | None:
        """Return the token ids of the bank's first `stimulus_count` stimuli, or None if every token is allowed."""
        return None if self.bank is None else self.bank.get_index(stimulus_count).vocabulary

    def get_subject_input(self, name: str | None = None) -> SubjectInput:
        return self.get_submodule(f"inputs.{self.config.get_subject_index(name)}")

    def _validate_rows(self, fmri: Rows | None, subject: Names) -> Iterator[tuple[str, list[int], Tensor]]:
        """Yield each subject's name, row indices and (trials, voxels) values, which stay on their device."""
        voxel_counts = {record["name"]: record["voxels"] for record in self.config.subjects}
        for name, rows, values in split_by_subject(to_rows(fmri), subject, voxel_counts):
            yield name, rows, require_finite(values, self.get_subject_input(name).scale > 0, name, rows)

    def compute_features(self, fmri: Rows | None, subject: Names = None) -> Tensor:
        """Apply the input layers to rows of any mix of subjects. Return (trials, patches, feature width)."""
        groups = list(self._validate_rows(fmri, subject))
        features = torch.cat([self.get_subject_input(name)(values.to(self.device)) for name, _, values in groups])
        return features[torch.tensor([row for _, rows, _ in groups for row in rows]).argsort()]

    @torch.no_grad()
    def semantic_embedding(self, fmri: Rows, subject: Names = None) -> Tensor | None:
        """Return each trial's embedding in CLIP's space, (trials, CLIP width), or None if it was never aligned."""
        require_single_device(self)
        features = self.compute_features(fmri, subject)
        return self.config.input_layer_class.compute_embedding(features, self.encoder, self.alignment)

    def forward(
        self,
        fmri: Rows | None = None,
        subject: Names = None,
        labels: Tensor | None = None,
        elements: Tensor | None = None,
        element_mask: Tensor | None = None,
        clip_embedding: Tensor | None = None,
        features: Tensor | None = None,
        bank_index: Tensor | None = None,
        subject_indices: Tensor | Sequence[int] | None = None,
    ) -> YoMindOutput:
        """Compute each loss whose targets are passed. Every loss is a mean over trials.

        Captions and elements may cover only the first n trials, as they cost far more than the rest.

        Args:
            fmri: (trials, voxels), or a list of rows
            subject: a name, or a name per trial
            labels: (n, length) caption tokens and the end token, with no prompt, padded with -100
            elements: (n, elements, CLIP width), image patches first
            element_mask: (n, elements), False at padding
            clip_embedding: (n, CLIP width), needed by global and top-k alignment
            features: (trials, patches, feature width) instead of `fmri`, such as ridge's held-out predictions
            bank_index: (trials,) each trial's stimulus in the caption bank
            subject_indices: (trials,) indices into `config.subjects`, instead of `subject` when `features` is passed
        """
        require_single_device(self)
        features = self.compute_features(fmri, subject) if features is None else features
        if subject_indices is None:
            subject_indices = find_subject_indices(subject, len(features), self.config.subject_names)
        indices = torch.as_tensor(subject_indices).tolist()
        bank_size = max(self.config.subjects[index]["known_stimuli"] for index in indices)
        states = self.encoder(features)
        outputs: dict[str, Tensor] = {}
        losses, mixture = [], None
        if self.bank is not None:
            log_scales = torch.stack([self.get_parameter(f"inputs.{index}.log_sharpness") for index in indices])
            bank_logits = self.bank(features, states, bank_size, log_scales)
            if bank_index is not None:
                # A test stimulus is never in the bank, so a training trial may not use its entry either.
                bank_logits = bank_logits.scatter(1, bank_index[:, None], -torch.inf)
                outputs["consensus_loss"] = self.bank.compute_loss(bank_logits, bank_index)
                losses.append(self.config.consensus_weight * outputs["consensus_loss"])
            mixture = None if labels is None else self.bank.build_mixture(bank_logits[: len(labels)])
        if labels is not None:
            memory = self.bridge(states[: len(labels)], indices[: len(labels)])
            vocabulary = self.get_vocabulary(bank_size)
            caption_losses = self.decoder.compute_caption_losses(self.prompt, labels, memory, vocabulary, mixture)
            outputs.update(caption_losses=caption_losses, caption_loss=caption_losses.mean())
            losses.append(outputs["caption_loss"])
        if elements is not None:
            mask = torch.ones_like(elements[..., 0], dtype=torch.bool) if element_mask is None else element_mask
            loss, plan = self.alignment(features[: len(mask)], states[: len(mask)], elements, mask, clip_embedding)
            outputs.update(
                alignment_loss=loss,
                plan=plan,
                plan_entropy=compute_row_entropy(plan.detach()).mean(),
                kept_mass=compute_kept_mass(plan.detach()).mean(),
            )
            losses.append(self.config.alignment_weight * loss)
        return YoMindOutput(loss=torch.stack(losses).sum() if losses else None, last_hidden_state=states, **outputs)

    @torch.no_grad()
    def generate(self, fmri: Rows | None = None, subject: Names = None, **options: Any) -> Tensor | CaptionOutput:
        """Caption each trial. Return (trials, length) token ids: a start token, then the caption.

        With no options this is the model's best decoding, and deterministic. The other trials of a call affect a
        caption only through rounding, which can decide a near tie. Any option of transformers' `generate` that
        selects a strategy, such as `num_beams` or `do_sample`, gives transformers' behavior.

        Args:
            fmri: (trials, voxels) in the source's units, NumPy or torch; a list of rows if subjects differ
            subject: a name, or a name per trial; a one-subject model needs none
            options: those of transformers. `return_dict_in_generate=True` returns `sequences` and `confidence`, and
                `check_input=False` decodes values that do not match training in units, voxel order or subject.
        """
        require_single_device(self)
        check_input, max_length = options.pop("check_input", True), self.config.max_positions - len(self.prompt)
        options = resolve_options(options, self.generation_config, self.config.end_token, max_length)
        return_dict = options.pop("return_dict_in_generate", False)
        groups = list(self._validate_rows(fmri, subject))
        is_stepwise = bool(options.keys() & STEPWISE_OPTIONS)  # scores per step cannot be joined across batches
        if is_stepwise and len(groups) > 1:
            raise ValueError("output_scores and output_logits need one subject per call; call once for each.")
        for name, rows, values in groups if check_input else ():
            layer = self.get_subject_input(name)
            statistics = VoxelStatistics(layer.mean.numpy(force=True), layer.scale.numpy(force=True))
            require_matching_input(statistics, values.numpy(force=True), [("", "")] * len(rows), name)

        outputs, training_modules = [], [module for module in self.modules() if module.training]
        self.eval()
        try:
            for name, _, values in groups:
                default_length = min(self.config.get_subject(name)["max_caption_tokens"] + 1, max_length)
                subject_options = {"max_new_tokens": default_length} | options
                for batch in values.split(len(values) if is_stepwise else BATCH_TRIALS):
                    outputs.append(self._generate_batch(name, batch.to(self.device), subject_options, return_dict))
        finally:
            for module in training_modules:
                module.training = True
        output = concatenate_outputs(outputs, [row for _, rows, _ in groups for row in rows], self.config.end_token)
        return output if return_dict else output["sequences"]

    def _generate_batch(self, name: str, fmri: Tensor, options: Options, with_confidence: bool) -> dict[str, Tensor]:
        """Run the consensus search, our beam search or transformers' search, whichever `options` select."""
        strategy = {key: value for key, value in options.items() if key not in ("max_new_tokens", "min_new_tokens")}
        num_beams = strategy.get("num_beams", 1 if strategy else self.config.search_width)
        is_native = strategy.items() <= {"num_beams": num_beams, "do_sample": False, "length_penalty": 0}.items()
        use_bfloat16 = should_generate_in_bfloat16(self)
        if use_bfloat16 and is_native and len(fmri) < MIN_BFLOAT16_TRIALS:
            padded = fmri.repeat(MIN_BFLOAT16_TRIALS, 1)[:MIN_BFLOAT16_TRIALS]
            output = self._generate_batch(name, padded, options, with_confidence)
            return {key: value[: len(fmri)] for key, value in output.items()}

        encoder = get_bfloat16_copy(self.encoder) if use_bfloat16 else self.encoder
        decoder = get_bfloat16_copy(self.decoder) if use_bfloat16 else self.decoder
        layer, bank_size = self.get_subject_input(name), self.config.get_subject(name)["known_stimuli"]
        # Every product up to the logits is in bfloat16: float32 ones vary with the batch, and rounding amplifies that.
        autocast = torch.autocast("cpu", torch.bfloat16, enabled=use_bfloat16)
        with autocast:
            features = layer(fmri).to(self.dtype)
            states = encoder(features).to(self.dtype)
            memory = self.bridge(states, [self.config.get_subject_index(name)] * len(states))
        vocabulary, mixture, consensus = self.get_vocabulary(bank_size), None, None
        if self.bank is not None:
            bank_logits = self.bank(features, states, bank_size, layer.log_sharpness)
            mixture = self.bank.build_mixture(bank_logits)
            consensus = Consensus(self.bank.get_index(bank_size), bank_logits)

        with autocast:
            if is_native:
                beams = Beams(decoder, memory, self.prompt, vocabulary, mixture, options["max_new_tokens"])
                min_length = options.get("min_new_tokens", 0)
                if consensus is None or strategy:
                    output = {"sequences": run_beam_search(beams, num_beams, min_length)}
                else:
                    output = {"sequences": consensus.search(beams, num_beams, min_length, self.config.fluency_weight)}
            else:
                mean_token = self.decoder.tokens.weight.mean(0) if use_bfloat16 else None
                output = GenerationAdapter(decoder, self.prompt, vocabulary, mixture, mean_token).search(
                    memory, options
                )
            if with_confidence and consensus is None:
                output["confidence"] = decoder.compute_mean_probability(self.prompt, output["sequences"], memory)
        if with_confidence and consensus is not None:
            agreement = consensus.expected_cider.compute_agreement()
            confidence = agreement.sqrt() * layer.compute_noise_discount(fmri)  # type: ignore[operator]
            output["confidence"] = confidence.repeat_interleave(len(output["sequences"]) // len(fmri))
        return output
