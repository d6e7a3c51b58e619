"""Conversion of a source's files into a dataset directory, with an optional upload to the Hub."""

import importlib
from pathlib import Path

from dataset_scripts import hub
from dataset_scripts.manifest import SHARDS
from dataset_scripts.outputs import check_output
from dataset_scripts.writer import DATASET_OUTPUT, write_dataset

SOURCES = ("table", "bids", "laion", "nsd", "mindeye2", "mindeye1", "takagi", "algonauts", "dir")


def prepare(
    source: str,
    path: Path | str,
    out: Path | str,
    *,
    overwrite: bool = False,
    push_to_hub: str | bool | None = None,
    public: bool = False,
    **options: object,
) -> Path:
    """Convert fMRI trials, with their images and captions, into a dataset.

    Args:
        source: The format of the input files: table, nsd, mindeye2, mindeye1, takagi, algonauts or dir.
        path: The directory of the input files.
        out: The dataset directory to write. An interrupted command resumes when it is repeated.
        overwrite: Replace an existing dataset in the output directory.
        push_to_hub: Upload the dataset to this Hub repository id. If no id is given (True), the repository is named
            after the output directory.
        public: Allow the upload to be public. By default it is private.
        **options: The parameters of the source's reader, `dataset_scripts.sources.<source>.read`.
    """
    if source not in SOURCES:
        raise ValueError(f"There is no source {source!r}; choose from {', '.join(SOURCES)}.")
    if not isinstance(public, bool):
        raise TypeError(f"public must be True or False, not {public!r}.")
    path, out = Path(path), Path(out)
    check_output(out, DATASET_OUTPUT, overwrite)
    if not path.exists() and not options.get("download"):
        raise FileNotFoundError(f"{path} does not exist.")
    source_data = importlib.import_module(f"dataset_scripts.sources.{source}").read(path, **options)
    if push_to_hub:
        if public and not source_data.shareable:
            raise PermissionError(f"The terms of {source} data forbid passing it on, so it cannot be made public.")
        name = push_to_hub if isinstance(push_to_hub, str) else out.resolve().name
        repo_id = hub.open_repository(name, "dataset", private=not public)
    write_dataset(source_data, out, overwrite)
    if push_to_hub:
        patterns = list(DATASET_OUTPUT.patterns)  # other files in `out` are not uploaded
        hub.upload_directory(
            out, repo_id, "dataset", not public, allow_patterns=patterns, delete_patterns=[f"{SHARDS}/*"]
        )
    return out
