"""The procedure that `train` and `adapt` share: open the output, build and fit the model, optimize it, and save it."""

import json
import logging
import os
import platform
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from importlib.metadata import distributions, version
from pathlib import Path

from accelerate.utils import gather_object
from torch import Tensor
from transformers import TrainingArguments, set_seed

from dataset_scripts.hub import open_repository, upload_directory
from dataset_scripts.outputs import Output, open_output
from yomind import __version__
from yomind.trained_models.card import write_card
from yomind.trained_models.loading import TrainedModel
from yomind.trained_models.record import DatasetRecord, TrainingRecord
from yomind.training import model_output
from yomind.training.checkpoints import CHECKPOINTS_LAYOUT
from yomind.training.corpus import Corpus
from yomind.training.examples import Collator, TrainingExamples
from yomind.training.initialization import ModelSetup, fit_once, get_input_fitter
from yomind.training.recipe import Settings
from yomind.training.trainer import TrainingResult, YoMindTrainer, build_arguments, get_total_batch_size
from yomind.training.validation import ValidationSet

logger = logging.getLogger(__name__)
LIBRARIES = ("torch", "transformers", "accelerate", "datasets", "open_clip_torch", "peft", "numpy")
HUB_SETTINGS = ("push_to_hub", "hub_token")  # `Job` applies them itself, and writes them to no file


@dataclass
class Job(ABC):
    """One training. `run` executes it, and subclasses define the model."""

    settings: Settings
    corpus: Corpus
    output_directory: Path
    overwrite: bool
    base_identity: str = field(default="", kw_only=True)  # identifies initial weights that the settings do not
    base_record: TrainingRecord | None = field(default=None, kw_only=True)

    @abstractmethod
    def build_model(self, seed: int) -> ModelSetup:
        """Return the model before its closed-form fit."""

    @abstractmethod
    def fit_closed_form(self, setup: ModelSetup) -> list[Tensor]:
        """Fit what needs no gradient step, and return the result of `InputFitter.fit_subjects`."""

    def select_trainable(self, setup: ModelSetup) -> AbstractContextManager[None]:
        """Return a context within which exactly the parameters to optimize require gradients."""
        return nullcontext()

    def run(self) -> Path:
        """Train, resuming from a checkpoint if there is one, and return the model directory."""
        get_input_fitter(self.corpus.config).check_corpus(self.corpus)
        overrides = {key: value for key, value in self.settings.training.items() if key not in HUB_SETTINGS}
        working_directory = self.output_directory / CHECKPOINTS_LAYOUT.name
        args = build_arguments(working_directory, overrides, self.corpus.trial_count, self.settings.recipe.min_steps)
        is_private = args.hub_private_repo is not False
        retains_checkpoints = args.save_total_limit is not None
        with ExitStack() as stack:
            output, repository = self._open_output(stack, args, is_private, retains_checkpoints)
            set_seed(args.seed)
            setup = self.build_model(args.seed)
            features = fit_once(working_directory, setup, self.fit_closed_form)
            validation = ValidationSet(self.corpus, setup.processor)
            result = self._optimize(args, setup, features, validation)
            args.distributed_state.wait_for_everyone()  # other processes may still be reading a checkpoint
            if output is not None:
                record = self._build_record(args, result)
                trained = TrainedModel(output.directory.name, output.directory, setup.model, setup.processor, record)
                with output.publish() as staging_directory:
                    if retains_checkpoints:
                        model_output.export_checkpoints(trained, record, working_directory, staging_directory)
                    record.validation = validation.compute_scores(trained)
                    model_output.save_model(trained, record, staging_directory)
                    log_text = "".join(json.dumps(row) + "\n" for row in result.log)
                    (staging_directory / "training_log.jsonl").write_text(log_text, "utf-8")
                    write_card(staging_directory, record)
                    file_names = [path.name for path in staging_directory.iterdir() if path.is_file()]
                logger.info("Wrote %s, from step %s of %d.", output.directory, result.best_step, args.max_steps)
                if repository:
                    upload_directory(output.directory, repository, "model", is_private, allow_patterns=file_names)
        args.distributed_state.wait_for_everyone()
        return self.output_directory

    def _open_output(
        self, stack: ExitStack, args: TrainingArguments, is_private: bool, retains_checkpoints: bool
    ) -> tuple[Output | None, str | None]:
        """On process 0, lock the output directory and create the Hub repository. Every process raises its error."""
        if token := self.settings.training.get("hub_token"):
            os.environ["HF_TOKEN"] = token
        output, repository, errors = None, None, []
        if args.process_index == 0:
            kind = model_output.MODEL_OUTPUT_WITH_CHECKPOINTS if retains_checkpoints else model_output.MODEL_OUTPUT
            try:
                inputs = model_output.identify_training(self.settings, self.corpus)
                inputs |= {"base": self.base_identity, "processes": args.world_size}
                output = stack.enter_context(open_output(self.output_directory, kind, self.overwrite, inputs))
                if push := self.settings.training.get("push_to_hub"):
                    name = push if isinstance(push, str) else args.hub_model_id or self.output_directory.resolve().name
                    repository = open_repository(name, "model", is_private)
            except (OSError, ValueError) as error:
                errors.append(error)
        if all_errors := gather_object(errors):
            raise (errors or all_errors)[0]
        return output, repository

    def _optimize(
        self, args: TrainingArguments, setup: ModelSetup, features: list[Tensor], validation: ValidationSet
    ) -> TrainingResult:
        samplers = get_input_fitter(self.corpus.config).build_samplers(self.corpus, setup.processor, features)
        seed = args.seed if args.data_seed is None else args.data_seed
        example_count = args.max_steps * get_total_batch_size(args)
        examples = TrainingExamples(samplers, setup.captions, self.settings.recipe, seed, example_count)
        validation_examples = validation.build_examples(setup.captions)
        collator = Collator(setup.model.config.end_token, setup.sets, setup.bank_indices)
        with self.select_trainable(setup):
            trainer = YoMindTrainer(setup.model, args, examples, validation_examples, collator)
            return trainer.optimize_model(self.settings.training.get("load_best_model_at_end", True))

    def _build_record(self, args: TrainingArguments, result: TrainingResult) -> TrainingRecord:
        data, settings = self.corpus.data, self.settings
        training = {key: value for key, value in settings.training.items() if key not in HUB_SETTINGS}
        return TrainingRecord(
            preset=settings.preset,
            model=json.loads(json.dumps(settings.model, default=str)),
            recipe=settings.recipe,
            training=json.loads(json.dumps(training, default=str)),
            seed=args.seed,
            steps=args.max_steps,
            chosen_step=result.best_step,
            batch=get_total_batch_size(args),
            processes=args.world_size,
            device=args.device.type,
            bf16=args.bf16,
            data=DatasetRecord(
                name=Path(data.name).name if Path(data.name).exists() else data.name,
                **{key: getattr(data, key) for key in ("source", "credit", "terms", "simulated", "origin")},
                is_category_design=data.is_category_design,
                trials={subject.name: len(subject.train) for subject in self.corpus.subjects},
                stimuli=self.corpus.training_count,
            ),
            versions={"python": platform.python_version(), "yomind": __version__}
            | {name: version(name) for name in LIBRARIES if any(distributions(name=name))},
            text_hashes=self.corpus.text_hashes,
            adapted_from=self.base_record,
        )
