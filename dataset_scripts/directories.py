"""Recursive listing of users' directories, which often contain symbolic links to others."""

from collections.abc import Iterator
from pathlib import Path


def list_files(directory: Path) -> list[Path]:
    """List the files under `directory` that are not hidden, including those in linked directories."""
    return sorted(_iterate_files(directory, (directory.resolve(),)))


def _iterate_files(directory: Path, ancestors: tuple[Path, ...]) -> Iterator[Path]:
    for path in directory.glob("[!.]*"):
        if not path.is_dir():
            yield path
        elif not any(ancestor.is_relative_to(path.resolve()) for ancestor in ancestors):  # such a link is a cycle
            yield from _iterate_files(path, (*ancestors, path.resolve()))
