"""Downloads from NSD's public bucket."""

from collections.abc import Sequence
from pathlib import Path

from dataset_scripts.messages import require_files
from dataset_scripts.sources.nsd_release import ACCESS_FORM, LAYOUT_HINT
from dataset_scripts.sources.s3_bucket import PublicBucket

BUCKET, REGION = "natural-scenes-dataset", "us-east-2"


def download_files(root: Path, paths: Sequence[Path], accept_terms: bool, optional_paths: Sequence[Path] = ()) -> None:
    """Download those of `paths` that do not exist. A file's key in the bucket is its path relative to `root`.

    The bucket may lack `optional_paths`.
    """
    if not accept_terms:
        raise PermissionError(f"NSD requires you to accept its terms first, at {ACCESS_FORM}. Then set accept_terms.")
    bucket = PublicBucket(BUCKET, REGION)
    keys = {path: path.relative_to(root).as_posix() for path in [*optional_paths, *paths] if not path.exists()}
    objects = bucket.list_objects(list(keys.values()))
    unavailable = [path for path, key in keys.items() if key not in objects and path not in optional_paths]
    require_files(unavailable, f"The bucket has none of them. {LAYOUT_HINT}")
    bucket.download_objects([objects[key] for key in keys.values() if key in objects], root)
