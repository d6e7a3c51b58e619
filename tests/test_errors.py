"""Failures of the machine end a command with one line that names the true cause."""

import errno
import os
import sqlite3

import pytest
import torch
from huggingface_hub.errors import OfflineModeIsEnabled
from safetensors import SafetensorError

import yomind
from yomind.cli import main


def chain_errors(error, cause):
    error.__cause__ = cause
    return error


def run_failing_command(monkeypatch, error):
    def raise_error(**arguments):
        raise error

    monkeypatch.setitem(vars(yomind), "score", raise_error)
    main(["score", "predictions.json", "references.json"])


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), "The disk is full"),
        (SafetensorError("Error while serializing: I/O error: No space left on device (os error 28)"), "disk is full"),
        (RuntimeError("basic_ios::clear: iostream error"), "The disk is full"),
        (sqlite3.OperationalError("database or disk is full"), "The disk is full"),
        (RuntimeError("unable to write to file </torch_1_2>: No space left on device (28)"), "Shared memory is full"),
        (MemoryError(), "Out of memory"),
        (torch.OutOfMemoryError("CUDA out of memory.\nTried to allocate 2 GiB"), "Out of memory"),
        (chain_errors(RuntimeError("Failed to load hf-hub:a/b"), OfflineModeIsEnabled("")), "offline.*hf-hub:a/b"),
    ],
)
def test_machine_failure_gives_one_line(error, expected, monkeypatch):
    with pytest.raises(SystemExit, match=expected) as exit_info:
        run_failing_command(monkeypatch, error)
    assert "\n" not in exit_info.value.code


def test_failed_allocation_is_reported_as_out_of_memory(monkeypatch):
    monkeypatch.setitem(vars(yomind), "score", lambda **arguments: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(SystemExit, match="Out of memory"):
        main(["score", "predictions.json", "references.json"])


def test_interrupt_gives_one_line_and_status_130(monkeypatch, capsys):
    with pytest.raises(SystemExit) as exit_info:
        run_failing_command(monkeypatch, KeyboardInterrupt())
    assert exit_info.value.code == 130 and capsys.readouterr().err.count("\n") == 1


@pytest.mark.parametrize(
    ("error", "variable"), [(ValueError("bad"), "1"), (KeyboardInterrupt(), "1"), (RuntimeError("cannot write"), "")]
)
def test_traceback_is_shown_on_request_and_for_unexpected_errors(error, variable, monkeypatch):
    monkeypatch.setenv("YOMIND_TRACEBACK", variable)
    with pytest.raises(type(error)):
        run_failing_command(monkeypatch, error)
