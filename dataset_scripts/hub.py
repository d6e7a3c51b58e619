"""Downloads from and uploads to the Hugging Face Hub. Uploads are private by default."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub
from huggingface_hub.utils import validate_repo_id

from dataset_scripts.outputs import hash_content

logger = logging.getLogger(__name__)


def is_hub_id(name: str) -> bool:
    """Return whether `name` is a valid owner/repository id whose owner is not a local directory."""
    try:
        validate_repo_id(name)
    except ValueError:
        return False
    return not Path(name).parent.is_dir()  # for a name without an owner, the parent is the current directory


def fingerprint_model(name: str, config_file: str = "config.json") -> str:
    """Identify a model that has been loaded: a directory by its content, a Hub id by its cached commit."""
    if Path(name).exists():
        return hash_content(name)
    return str(huggingface_hub.try_to_load_from_cache(name, config_file) or name)  # the path contains the commit


def download_dataset_files(repo_id: str, files: list[str], revision: str | None = None) -> Path:
    """Download `files`, and return the directory of the snapshot."""
    with _wrap_hub_errors(f"{repo_id} is not a local directory, and could not be downloaded from the Hub"):
        return Path(
            huggingface_hub.snapshot_download(repo_id, repo_type="dataset", revision=revision, allow_patterns=files)
        )


def open_repository(repo_id: str, repo_type: str, private: bool | None = True) -> str:
    """Create the repository unless it exists, and return its full id. Call it before long work, to fail early."""
    api, private = huggingface_hub.HfApi(), private is not False  # the Hub would take None for public
    with _wrap_hub_errors(f"The Hub repository {repo_id} could not be opened"):
        repo_id = api.create_repo(repo_id, repo_type=repo_type, private=private, exist_ok=True).repo_id
        is_private = api.repo_info(repo_id, repo_type=repo_type).private
    if private and not is_private:
        raise PermissionError(
            f"{repo_id} already exists and is public, and this upload contains brain data. Make the repository "
            "private, choose another id, or request a public upload."
        )
    return repo_id


def upload_directory(
    directory: Path | str,
    repo_id: str,
    repo_type: str,
    private: bool | None = True,
    allow_patterns: list[str] | None = None,
    delete_patterns: list[str] | None = None,
) -> None:
    """Upload the files that match `allow_patterns`, and delete other remote files that match `delete_patterns`."""
    repo_id = open_repository(repo_id, repo_type, private)
    with _wrap_hub_errors(f"{directory} is complete, but could not be uploaded to {repo_id}"):
        huggingface_hub.HfApi().upload_folder(
            folder_path=directory,
            repo_id=repo_id,
            repo_type=repo_type,
            allow_patterns=allow_patterns,
            delete_patterns=delete_patterns,
        )
    logger.info("Uploaded %s to the Hub as %s.", directory, repo_id)


@contextmanager
def _wrap_hub_errors(message: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # network errors and the client's errors have no common base class
        raise OSError(f"{message}. Check the name, the network and `hf auth login`. ({error})") from error
