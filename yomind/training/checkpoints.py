"""The checkpoints of an unfinished training: marking them as complete, listing them, and deleting old ones."""

import re
import shutil
from pathlib import Path

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from dataset_scripts.outputs import WorkingLayout

WEIGHTS_FILE = "model.safetensors"
COMPLETION_MARKER = "complete"
CHECKPOINT_REGEX = r"checkpoint-\d+"
# Other entries, such as TensorBoard's `runs/`, are never deleted.
CHECKPOINTS_LAYOUT = WorkingLayout(
    "checkpoints",
    entry_regex=rf"{CHECKPOINT_REGEX}|start(\.lock|\.partial)?",
    progress_glob=f"checkpoint-*/{COMPLETION_MARKER}",
    signature=r'"base": ".*", "processes": \d+',
)


def get_checkpoint_step(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))


def list_checkpoints(working_directory: Path, complete_only: bool = True) -> list[Path]:
    """Return the checkpoint directories in order of step."""
    paths = [path for path in working_directory.glob("*") if re.fullmatch(CHECKPOINT_REGEX, path.name)]
    return sorted(
        (path for path in paths if not complete_only or (path / COMPLETION_MARKER).exists()), key=get_checkpoint_step
    )


def find_last_checkpoint(working_directory: Path) -> Path | None:
    return next(reversed(list_checkpoints(working_directory)), None)


class CheckpointRotationCallback(TrainerCallback):
    """Mark each checkpoint as complete, since the Trainer does not write atomically. Only then delete older ones."""

    def __init__(self, checkpoint_limit: int) -> None:
        self.checkpoint_limit = checkpoint_limit  # 0 for no limit

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        if state.global_step == state.max_steps and args.eval_strategy != "no":
            control.should_evaluate = True

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        # Any evaluated step may be the best one.
        control.should_save = args.save_strategy != "no"

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object) -> None:
        if not state.is_world_process_zero:
            return
        directory = Path(args.output_dir)
        (directory / f"checkpoint-{state.global_step}" / COMPLETION_MARKER).touch()
        retained = {
            *list_checkpoints(directory)[-self.checkpoint_limit :],
            directory / f"checkpoint-{state.best_global_step}",
        }
        for checkpoint in set(list_checkpoints(directory, complete_only=False)) - retained:
            (checkpoint / COMPLETION_MARKER).unlink(missing_ok=True)
            shutil.rmtree(checkpoint)
