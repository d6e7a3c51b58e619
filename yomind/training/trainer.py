"""The Hugging Face Trainer, with extra logs, a schedule in steps, and checkpoints of the trainable weights only."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import EvalPrediction, Trainer, TrainingArguments

from modeling_yomind.precision import build_bfloat16_weights, has_fast_bfloat16
from yomind.core.devices import get_default_device
from yomind.core.errors import DISK_FULL, classify_failure
from yomind.training.checkpoints import WEIGHTS_FILE, CheckpointRotationCallback, find_last_checkpoint
from yomind.training.examples import Batch, Collator, Example, TrainingExamples
from yomind.training.memory import disable_malloc_trim
from yomind.training.recipe import SettingValues

LOGGED_OUTPUTS = ("caption_loss", "alignment_loss", "consensus_loss", "plan_entropy", "kept_mass")
MIN_EVALUATIONS, MAX_EVALUATION_INTERVAL = 4, 2000

# Checkpoints omit the frozen weights deliberately.
logging.getLogger("transformers.trainer").addFilter(lambda record: "missing keys" not in record.getMessage())


class SingleDeviceArguments(TrainingArguments):
    @property
    def n_gpu(self) -> int:
        """One GPU per process: `nn.DataParallel` cannot split rows of different lengths. Use `accelerate launch`."""
        return min(super().n_gpu, 1)


class TrainingResult(NamedTuple):
    best_step: int
    log: list[dict[str, float]]


def build_arguments(
    working_directory: Path, overrides: SettingValues, trial_count: int, min_steps: int
) -> SingleDeviceArguments:
    """Return `TrainingArguments` with the device's fastest precision by default, and the schedule in steps."""
    device = torch.device("cpu") if overrides.get("use_cpu") else get_default_device()
    defaults = {
        "use_cpu": device.type == "cpu",
        "bf16": has_fast_bfloat16(device) and not overrides.get("fp16"),
        "dataloader_pin_memory": device.type == "cuda",
        "per_device_eval_batch_size": 32,
        "eval_strategy": "steps",
        "save_strategy": "steps",
        "logging_steps": 25,
        "logging_nan_inf_filter": False,
        "ddp_find_unused_parameters": True,  # a batch may lack a subject
        "disable_tqdm": False,
        "report_to": "none",
    }
    fixed = {
        "output_dir": str(working_directory),
        "train_sampling_strategy": "sequential",  # the examples shuffle themselves
        "remove_unused_columns": False,
        "dataloader_drop_last": False,
        "label_smoothing_factor": 0.0,
        "metric_for_best_model": "loss",
        "greater_is_better": False,
    }
    for key, value in fixed.items():
        if overrides.get(key, value) != value:
            raise ValueError(f"{key} is {overrides[key]!r}, but Yo'Mind trains only with {value!r}. Omit it.")
    resume = overrides.get("resume_from_checkpoint")
    if isinstance(resume, str) and resume.lower() not in ("true", "false") and not Path(resume).is_dir():
        raise FileNotFoundError(f"resume_from_checkpoint {resume} is not a directory. To resume, repeat the call.")
    # `optimize_model` loads the best weights, and only the finished model is uploaded.
    args = SingleDeviceArguments(
        **defaults | overrides | fixed | {"load_best_model_at_end": False, "push_to_hub": False}
    )
    batch_size = get_total_batch_size(args)
    if args.max_steps <= 0:
        args.max_steps = max(math.ceil(args.num_train_epochs * trial_count / batch_size), min_steps)
    for event in ("eval", "save", "logging"):
        if getattr(args, f"{event}_strategy") == "epoch":
            setattr(args, f"{event}_strategy", type(args.eval_strategy)("steps"))
            setattr(args, f"{event}_steps", math.ceil(trial_count / batch_size))
        elif event != "logging" and f"{event}_steps" not in overrides:
            setattr(args, f"{event}_steps", min(math.ceil(args.max_steps / MIN_EVALUATIONS), MAX_EVALUATION_INTERVAL))
    return args


def get_total_batch_size(args: TrainingArguments) -> int:
    """Return the number of examples per optimizer step, over all processes."""
    return args.train_batch_size * args.gradient_accumulation_steps * args.world_size


@contextmanager
def cast_frozen_weights(model: nn.Module, enabled: bool) -> Iterator[None]:
    """Cast the frozen decoder to bfloat16 once, so that autocast need not at every step. Restore it on exit."""
    weights = build_bfloat16_weights(model.get_submodule("decoder")) if enabled else {}
    frozen = [parameter for parameter in weights if not parameter.requires_grad]
    originals = [parameter.data.cpu() for parameter in frozen]
    for parameter in frozen:
        parameter.data = weights[parameter]
    try:
        yield
    finally:
        for parameter, original in zip(frozen, originals):
            parameter.data = original.to(parameter.device)


class YoMindTrainer(Trainer):
    def __init__(
        self,
        model: nn.Module,
        args: SingleDeviceArguments,
        examples: TrainingExamples,
        validation_examples: list[Example],
        collator: Collator,
    ) -> None:
        # The Trainer would delete old checkpoints before the new one is marked as complete.
        checkpoint_limit, args.save_total_limit = 1 if args.save_total_limit is None else args.save_total_limit, None
        callbacks = [CheckpointRotationCallback(max(checkpoint_limit, 0))]
        super().__init__(
            model,
            args,
            collator,
            examples,
            validation_examples,
            callbacks=callbacks,
            compute_metrics=_compute_mean_loss,
        )
        self.epoch_count = len(examples) / len(examples.trials)
        self._unlogged_values: dict[str, list[Tensor]] = defaultdict(list)

    def optimize_model(self, load_best: bool) -> TrainingResult:
        """Train from the last complete checkpoint, if any. `load_best` restores the best step's weights."""
        working_directory = Path(self.args.output_dir)
        resume = self.args.resume_from_checkpoint
        checkpoint = resume if resume and Path(resume).is_dir() else find_last_checkpoint(working_directory)
        with cast_frozen_weights(self.model, self.args.bf16), disable_malloc_trim():
            try:
                self.train(resume_from_checkpoint=str(checkpoint) if checkpoint else None)
            except (OSError, SafetensorError, RuntimeError) as error:
                if classify_failure(error) != DISK_FULL:
                    raise
                raise OSError(
                    f"A checkpoint could not be written to {working_directory} ({error}). The last complete "
                    "one is intact: free some space and repeat the command to resume."
                ) from error
        self.accelerator.wait_for_everyone()
        best_weights = working_directory / f"checkpoint-{self.state.best_global_step}" / WEIGHTS_FILE
        load_best = load_best and best_weights.is_file()
        if load_best:
            self.model.load_state_dict(load_file(best_weights), strict=False)
        self.model.eval()
        step = self.state.best_global_step if load_best else self.state.global_step
        return TrainingResult(step, self.state.log_history)

    def get_decay_parameter_names(self, model: nn.Module) -> list[str]:
        return [name for name, parameter in model.named_parameters() if parameter.ndim > 1]

    def floating_point_ops(self, inputs: Batch) -> int:
        return 0  # the Trainer's estimate is for rectangular token ids

    def compute_loss(
        self, model: nn.Module, inputs: Batch, return_outputs: bool = False, num_items_in_batch: Tensor | None = None
    ) -> Tensor:
        output = model(**inputs)
        self._require_finite(output["loss"], "The loss is")
        for name in LOGGED_OUTPUTS:
            if name in output:
                self._unlogged_values[name].append(output[name].detach())
        return output["loss"]

    def prediction_step(
        self, model: nn.Module, inputs: Batch, prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> tuple[None, Tensor, Tensor]:
        """Return a loss per caption, so that the Trainer can drop the rows that pad a distributed batch."""
        with torch.no_grad():
            losses = model(**inputs)["caption_losses"]
        return None, losses, losses

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            logs |= {
                name: float(self.accelerator.reduce(torch.stack(values).mean(), "mean"))
                for name, values in self._unlogged_values.items()
            }
            self._unlogged_values.clear()
        # To the Trainer, the whole training is one pass over the examples.
        progress, self.state.epoch = self.state.epoch, self.epoch_count * self.state.global_step / self.state.max_steps
        super().log(logs, start_time)
        self.state.epoch = progress

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        weights = {
            name: weight.detach().cpu() for name, weight in self.model.named_parameters() if weight.requires_grad
        }
        self._require_finite(torch.stack([weight.sum() for weight in weights.values()]).sum(), "The weights are")
        if self.args.should_save:
            directory = Path(output_dir or self.args.output_dir)
            directory.mkdir(parents=True, exist_ok=True)
            save_file(weights, directory / WEIGHTS_FILE)

    def _require_finite(self, value: Tensor, description: str) -> None:
        if not value.isfinite():
            raise FloatingPointError(
                f"{description} NaN or infinite at step {self.state.global_step + 1}. Checkpoints in "
                f"{self.args.output_dir} are unchanged. Restart with a lower learning_rate, and check the betas for "
                "extreme values."
            )


def _compute_mean_loss(prediction: EvalPrediction) -> dict[str, float]:
    """Return the validation loss, which is the caption loss only."""
    return {"loss": float(prediction.predictions.mean()), "captions": len(prediction.predictions)}
