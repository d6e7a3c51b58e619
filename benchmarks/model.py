"""Training and decoding at the `paper` preset's size, against the same model built from stock parts."""

import json
import runpy
from functools import partial
from pathlib import Path

import torch

from benchmarks.inputs import VOXEL_COUNT, write_table_source
from benchmarks.timing import ROOT, SHARED, measure_seconds, run_python
from modeling_yomind.precision import has_fast_bfloat16
from yomind.core.devices import get_default_device
from yomind.trained_models.loading import load_trained_model

BASELINE = SHARED / "bench" / "stock.py"


def measure(working_directory: Path, is_large: bool) -> dict[str, float]:
    # With four captions, a semantic set has about the baseline's 89 elements.
    source = write_table_source(
        working_directory / "source", subject_count=1, train_trial_count=240, test_trial_count=6, caption_count=4
    )
    run_python("-m", "yomind", "prepare", "table", *source, "--out", working_directory / "data")
    results, trial_count = {}, 256 if is_large else 64
    for preset in ("paper", "default"):
        flags = ["--per_device_train_batch_size", 32] if preset == "paper" else []
        flags += ["--max_steps", 60 if is_large else 20, "--eval_strategy", "no", "--save_strategy", "no"]
        run_python(
            ROOT / "train.py",
            "--data",
            working_directory / "data",
            "--output_dir",
            working_directory / preset,
            "--preset",
            preset,
            *flags,
        )
        last_record = json.loads((working_directory / preset / "training_log.jsonl").read_text().splitlines()[-1])
        # The Trainer's own rate, which counts data loading and the slow first steps.
        results[f"{preset}: training (captions/s)"] = last_record["train_samples_per_second"]

        # The barely trained models would not end their captions, so both are fixed at 12 tokens.
        strategy: dict = {"num_beams": 3} if preset == "paper" else {}
        generate = partial(
            load_trained_model(working_directory / preset).model.generate,
            min_new_tokens=12,
            max_new_tokens=12,
            **strategy,
        )
        fmri = torch.rand(trial_count, VOXEL_COUNT)
        results[f"{preset}: generation (captions/s)"] = trial_count / measure_seconds(partial(generate, fmri))
        results[f"{preset}: one trial (s)"] = measure_seconds(partial(generate, fmri[:1]))
    return results | _compare_with_baseline(results)


def _compare_with_baseline(results: dict[str, float]) -> dict[str, float]:
    """Return the baseline's rates in its faster dtype on this machine, and the ratios of `results` to them."""
    if not BASELINE.is_file():
        print(f"No ratios: the baseline {BASELINE} is absent.")
        return {}
    baseline, device = runpy.run_path(str(BASELINE)), get_default_device()
    dtype = torch.bfloat16 if has_fast_bfloat16(device) else torch.float32
    with device:
        training_rate = baseline["training_rate"](baseline["Stock"](), dtype == torch.bfloat16, 3)
        generation_rate = baseline["generation_rate"](baseline["Stock"]().to(dtype), dtype, 3)
        gflops = baseline["matmul_gflops"](dtype, 2048 if device.type == "cpu" else 8192)
    return {
        f"stock {dtype}: training (captions/s)": training_rate,
        f"stock {dtype}: generation (captions/s)": generation_rate,
        f"{dtype} matrix products (GFLOP/s)": gflops,
        "paper: training against stock (x)": results["paper: training (captions/s)"] / training_rate,
        "paper: generation against stock (x)": results["paper: generation (captions/s)"] / generation_rate,
    }
