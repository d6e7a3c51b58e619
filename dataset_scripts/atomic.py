"""Atomic writing of one file. A command's results use `outputs.py`."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def is_temporary_file(path: Path) -> bool:
    """Return whether `path` is a temporary file of `write_atomically`, which a killed process can leave."""
    return bool(re.match(r"\.draft\d+\.", path.name))


@contextmanager
def write_atomically(path: Path, is_locked: bool = False) -> Iterator[Path]:
    """Yield a path to write to, with the same suffix, and move it to `path` if the block succeeds.

    If `is_locked`, no other process writes `path`. The temporary name is then fixed, so that the next write replaces
    what a killed process left.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".draft{0 if is_locked else os.getpid()}.{path.name}")
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
