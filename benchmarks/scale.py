"""Time and memory of prepare, train and eval with `default`, as the data grows to NSD's size.

The large size has 4 subjects with 27,000 training trials and 27,638 voxels each, and needs 16 GB of disk; the small
size has a tenth of the trials. The cost of a step or a caption is independent of the size, so training stops after
20 steps and 64 test stimuli are decoded. CLIP is the small random one: real semantic sets would take hours on a CPU.
"""

from pathlib import Path

from benchmarks.inputs import write_table_source
from benchmarks.timing import flatten_measurements, run_python


def measure(working_directory: Path, is_large: bool) -> dict[str, float]:
    # 9,159 stimuli a subject, which leaves NSD's 8,859 after validation.
    source = write_table_source(
        working_directory / "source",
        subject_count=4,
        train_trial_count=27_477 if is_large else 2_748,
        test_trial_count=48,
    )
    data, model = ["--data", working_directory / "data"], working_directory / "model"
    commands = {
        "prepare": ["table", *source, "--out", working_directory / "data"],
        "train": [*data, "--output_dir", model, "--clip", "random", "--max_steps", 20, "--eval_steps", 20],
        "eval": [
            *data,
            "--model",
            model,
            "--out",
            working_directory / "eval",
            "--metrics",
            "fast",
            "--no_single_trials",
        ],
    }
    return flatten_measurements({name: run_python("-m", "yomind", name, *flags) for name, flags in commands.items()})
