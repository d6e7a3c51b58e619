"""Locating and running the software that METEOR and SPICE need."""

import importlib.util
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

CaptionPair = tuple[str, tuple[str, ...]]  # a caption and its references, each as tokens joined by spaces

INSTALL_EXTRA = 'run `pip install ".[metrics]"` in a clone of Yo\'Mind'
TIMEOUT_MESSAGE = "it exceeded the time limit of {:g} s, which time_limit sets"


class MetricUnavailableError(Exception):
    """A metric's software is not installed, so the metric is skipped. The message says what to install."""


class MetricFailedError(OSError):
    """An installed scorer crashed, timed out or returned incomplete output."""


def find_coco_scorer_directory() -> Path:
    """Return the directory of pycocoevalcap's jars. Its Python is never called, because it downloads files."""
    spec = importlib.util.find_spec("pycocoevalcap")
    if spec is None or not spec.submodule_search_locations:
        raise MetricUnavailableError(f"needs the official scorer from pycocoevalcap: {INSTALL_EXTRA}")
    return Path(next(iter(spec.submodule_search_locations)))


def run_java(arguments: Sequence[str | Path], timeout: float, stdin: str = "") -> str:
    """Run Java for at most `timeout` seconds, and return its standard output."""
    if (java := shutil.which("java")) is None:
        raise MetricUnavailableError(
            "needs `java` on the PATH: install a Java runtime, such as Debian's default-jre-headless"
        )
    # With the locale's defaults, Java would corrupt accents and write decimal commas.
    command = [java, "-Dfile.encoding=UTF-8", "-Duser.language=en", "-Duser.country=US", *arguments]
    try:
        process = subprocess.run(
            command, input=stdin, capture_output=True, encoding="utf-8", errors="replace", timeout=timeout
        )
    except subprocess.TimeoutExpired:
        raise MetricFailedError(TIMEOUT_MESSAGE.format(timeout)) from None
    if process.returncode:
        causes = [line for line in (process.stderr or process.stdout).splitlines() if line[:1].strip()]
        raise MetricFailedError(f"Java exited with status {process.returncode}: {' '.join(causes[-2:])[:300]}")
    return process.stdout
