"""LAION-fMRI's official splits, which its authors distribute with their Python package and not with the data."""

import json
import logging
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from dataset_scripts.messages import format_truncated_list, wrap_read_errors
from dataset_scripts.text_files import read_text

REPOSITORY = "https://github.com/ViCCo-Group/LAION-fMRI"

Pool = Literal["subject", "shared"]

logger = logging.getLogger(__name__)


def find_splits_directory(root: Path) -> Path:
    """Return `root/splits`, or the data directory of the package `laion_fmri`, which is not imported."""
    package = find_spec("laion_fmri")
    if not (root / "splits").is_dir() and package and package.origin:
        return Path(package.origin).parent / "splits/data"
    return root / "splits"


def read_splits(directory: Path, subjects: Sequence[str], split: str, pool: Pool) -> dict[str, dict[str, str]]:
    """Return "train" or "test" by subject and image. No subject trains on an image that another is tested on."""
    if pool not in ("subject", "shared"):
        raise ValueError(f"pool is {pool!r}; expected 'subject' or 'shared'.")
    images = {name: _read_split_file(directory / (name if pool == "subject" else pool), split) for name in subjects}
    test_images = {image for _, test in images.values() for image in test}
    if conflicts := test_images & {image for train, _ in images.values() for image in train}:
        logger.info(
            "Omitted %d shared image(s) from training, which are another subject's test images.", len(conflicts)
        )
    return {
        name: dict.fromkeys(train - test_images, "train") | dict.fromkeys(test, "test")
        for name, (train, test) in images.items()
    }


def _read_split_file(directory: Path, split: str) -> tuple[set[str], set[str]]:
    names = sorted(path.stem for path in directory.glob("*.json"))
    if not names:
        raise FileNotFoundError(
            f"{directory} has no official splits. Run `pip install git+{REPOSITORY}`, or set splits_directory to "
            "laion_fmri/splits/data in a clone of that repository."
        )
    if split not in names:
        raise ValueError(f"split is {split!r}; expected one of {format_truncated_list(names, 20)}.")
    path = directory / f"{split}.json"
    text = read_text(path)
    with wrap_read_errors(path, LookupError, TypeError):
        variant = json.loads(text)["variants"][0]
        return set(variant["train_ids"]), set(variant["test_ids"])
