"""Timing of calls and of whole commands."""

import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared"
TIME, MEMORY = "time (s)", "peak memory (GB)"


def measure_seconds(function: Callable[[], object], repeat_count: int = 3) -> float:
    """Return the median wall time of `repeat_count` calls, after one warm-up call."""
    return statistics.median(timeit.repeat(function, "gc.enable()", repeat=repeat_count + 1, number=1)[1:])


def run_python(*arguments: object) -> dict[str, float]:
    """Return wall time and peak resident memory of a new Python process. On Linux, file-backed pages are excluded."""
    start, peak_bytes = time.perf_counter(), 0
    with tempfile.TemporaryFile("w+") as output:
        process = psutil.Popen([sys.executable, *map(str, arguments)], stdout=output, stderr=subprocess.STDOUT)
        while process.poll() is None:
            with suppress(psutil.Error):
                memory = process.memory_info()
                peak_bytes = max(peak_bytes, memory.rss - getattr(memory, "shared", 0))
            time.sleep(0.01)
        if process.returncode:
            output.seek(0)
            raise RuntimeError(output.read()[-3000:])
    return {TIME: time.perf_counter() - start, MEMORY: peak_bytes / 1e9}


def flatten_measurements(runs: dict[str, dict[str, float]]) -> dict[str, float]:
    return {f"{name}, {unit}": value for name, run in runs.items() for unit, value in run.items()}
