"""Several processes, accumulation, kills and failures all lead to the weights of one uninterrupted process."""

import errno
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import yomind
from dataset_scripts.outputs import Output
from yomind.training import trainer
from yomind.training.checkpoints import find_last_checkpoint
from yomind.training.model_output import MODEL_OUTPUT
from yomind.training.new_model import NewModelJob

TRAIN_SCRIPT = Path(__file__).parents[2] / "train.py"
# Plain SGD keeps the scale of the gradients, which Adam and clipping would hide.
SGD = {"max_steps": 3, "optim": "sgd", "max_grad_norm": 0, "learning_rate": 0.1, "bf16": False, "use_cpu": True}
RESUMABLE = {"max_steps": 12, "encoder_dropout": 0.2, "disable_tqdm": True}


def load_weights(run):
    return load_file(run / "model.safetensors")


def read_validation_log(run):
    rows = map(json.loads, (run / "training_log.jsonl").read_text().splitlines())
    return [(row["eval_captions"], pytest.approx(row["eval_loss"], abs=1e-4)) for row in rows if "eval_captions" in row]


@pytest.fixture(scope="module")
def one_process(data, tmp_path_factory):
    return yomind.train(data, tmp_path_factory.mktemp("one"), "tiny", per_device_train_batch_size=8, **SGD)


@pytest.fixture(scope="module")
def uninterrupted(data, tmp_path_factory):
    return yomind.train(data, tmp_path_factory.mktemp("uninterrupted"), "tiny", **RESUMABLE)


def test_accumulation_gives_the_gradients_of_one_batch(data, one_process, tmp_path):
    run = yomind.train(data, tmp_path, "tiny", per_device_train_batch_size=2, gradient_accumulation_steps=4, **SGD)
    torch.testing.assert_close(load_weights(run), load_weights(one_process), atol=1e-5, rtol=1e-4)


def test_two_processes_give_the_gradients_of_one(data, one_process, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = f"-m accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_port {port}".split()
    flags = [f"--{key}={value}" for key, value in SGD.items()] + ["--per_device_train_batch_size=4", "--preset=tiny"]
    command = [*launch, TRAIN_SCRIPT, "--data", data, "--output_dir", tmp_path, *flags]
    environment = os.environ | {"ACCELERATE_USE_CPU": "1", "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run([sys.executable, *command], env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr[-3000:]
    assert json.loads((tmp_path / "recipe.json").read_text())["processes"] == 2
    assert result.stderr.count("Fitting the ridge input layer of sim01") == 1
    torch.testing.assert_close(load_weights(tmp_path), load_weights(one_process), atol=1e-4, rtol=1e-3)
    assert read_validation_log(tmp_path) == read_validation_log(one_process)


def fail_on_save(monkeypatch, call_count, error):
    """Leave half of the weights on disk at call `call_count` of `save_file`, then raise."""
    calls, save_file = [], trainer.save_file

    def save_truncated(tensors, path):
        calls.append(path)
        save_file(tensors, path)
        if len(calls) == call_count:
            path.write_bytes(path.read_bytes()[:100])
            raise error

    monkeypatch.setattr(trainer, "save_file", save_truncated)


@pytest.mark.parametrize("call_count", [1, 2, 4])
def test_training_interrupted_while_saving_resumes_to_same_weights(
    call_count, data, uninterrupted, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        fail_on_save(patch, call_count, KeyboardInterrupt())
        yomind.train(data, tmp_path, "tiny", **RESUMABLE)
    assert not (tmp_path / "config.json").exists()
    assert len(list(tmp_path.glob("checkpoints/checkpoint-*"))) <= 3  # the best, the last and the broken one
    ignored_settings = {"dataloader_num_workers": 0, "run_name": "again", "log_level": "error"}
    resumed = yomind.train(data, tmp_path, "tiny", **RESUMABLE, **ignored_settings)
    torch.testing.assert_close(load_weights(resumed), load_weights(uninterrupted), atol=0, rtol=0)


def test_killed_process_resumes_to_same_weights(data, uninterrupted, tmp_path):
    flags = [f"--{key}={value}" for key, value in RESUMABLE.items()] + ["--preset=tiny"]
    command = [sys.executable, TRAIN_SCRIPT, "--data", data, "--output_dir", tmp_path, *flags]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not (tmp_path / "checkpoints/checkpoint-6").exists():
            time.sleep(0.001)
        process.kill()
    assert find_last_checkpoint(tmp_path / "checkpoints") and not (tmp_path / "config.json").exists()
    resumed = yomind.train(data, tmp_path, "tiny", **RESUMABLE)
    torch.testing.assert_close(load_weights(resumed), load_weights(uninterrupted), atol=0, rtol=0)


def test_full_disk_preserves_last_checkpoint_and_other_settings_cannot_resume_it(data, tmp_path, monkeypatch):
    fail_on_save(monkeypatch, 2, OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)))
    with pytest.raises(OSError, match="could not be written .* repeat the command to resume"):
        yomind.train(data, tmp_path, "tiny", **RESUMABLE)
    with pytest.raises(FileExistsError, match="differs in seed"):
        yomind.train(data, tmp_path, "tiny", seed=1, **RESUMABLE)
    last = find_last_checkpoint(tmp_path / "checkpoints")
    assert last.name == "checkpoint-3" and "alignment.dustbin" in load_file(last / "model.safetensors")


def test_nan_loss_stops_training(data, tmp_path):
    with pytest.raises(FloatingPointError, match="NaN or infinite at step .* lower learning_rate"):
        yomind.train(data, tmp_path, "tiny", learning_rate=1e20, **RESUMABLE)
    assert not (tmp_path / "config.json").exists()


def test_second_training_on_a_directory_is_refused(data, tmp_path, monkeypatch):
    def start_second_training(*arguments, **options):
        monkeypatch.undo()
        yomind.train(data, tmp_path, "tiny", seed=1, overwrite=True, **RESUMABLE)

    monkeypatch.setattr(NewModelJob, "build_model", start_second_training)
    with pytest.raises(FileExistsError, match="Another process"):
        yomind.train(data, tmp_path, "tiny", **RESUMABLE)
    assert not list(tmp_path.iterdir())


def test_shared_memory_error_is_not_reported_as_a_full_disk(data, tmp_path, monkeypatch):
    fail_on_save(monkeypatch, 1, RuntimeError("unable to write to file </torch_1_2>: No space left on device (28)"))
    with pytest.raises(RuntimeError, match="unable to write"):
        yomind.train(data, tmp_path, "tiny", **RESUMABLE)


def test_adapt_in_place_recovers_from_a_kill_while_publishing(run, data, tmp_path, monkeypatch):
    model = shutil.copytree(run, tmp_path / "model")
    output = Output(model, MODEL_OUTPUT, inputs=None)
    monkeypatch.setattr(output, "_finish_publishing", lambda: None)  # killed after the commit, before the moves
    with output.publish() as staging_directory:
        shutil.copytree(run, staging_directory, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".*"))
    (model / "config.json").unlink()
    with pytest.raises(ValueError, match="already knows sim01, sim02"):
        yomind.adapt(model, data, model, overwrite=True)
