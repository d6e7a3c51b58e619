"""Anonymous downloads from a public S3 bucket, which resume within a file."""

import logging
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from tqdm.auto import tqdm

from dataset_scripts.messages import MissingPackageError

CHUNK_BYTES = 2**20

logger = logging.getLogger(__name__)


class S3Object(NamedTuple):
    key: str
    size: int
    etag: str


class PublicBucket:
    """An object's local path is its key, relative to a root directory."""

    def __init__(self, name: str, region: str) -> None:
        try:
            import boto3
            from botocore import UNSIGNED
            from botocore.config import Config
        except ImportError as error:
            raise MissingPackageError(
                'download requires boto3: run `pip install ".[download]"` in a clone of Yo\'Mind.'
            ) from error
        self.name = name
        self.client = boto3.client("s3", region_name=region, config=Config(signature_version=UNSIGNED))

    def list_objects(self, prefixes: Sequence[str]) -> dict[str, S3Object]:
        """Return the objects whose keys start with one of `prefixes`, by key."""
        paginator = self.client.get_paginator("list_objects_v2")
        with self._wrap_errors():
            pages = (page for prefix in prefixes for page in paginator.paginate(Bucket=self.name, Prefix=prefix))
            entries = [entry for page in pages for entry in page.get("Contents", [])]
        return {entry["Key"]: S3Object(entry["Key"], entry["Size"], entry["ETag"]) for entry in entries}

    def download_objects(self, objects: Sequence[S3Object], root: Path) -> None:
        """Download, in order, those of `objects` that `root` does not have."""
        missing = [entry for entry in objects if not (root / entry.key).exists()]
        byte_count = sum(entry.size - _get_size(_get_partial_path(root, entry)) for entry in missing)
        logger.info("Downloading %d file(s), %s, into %s.", len(missing), tqdm.format_sizeof(byte_count, "B"), root)
        root.mkdir(parents=True, exist_ok=True)
        if (free := shutil.disk_usage(root).free) < byte_count:
            raise OSError(f"The download needs {byte_count / 1e9:.1f} GB, but {root} has {free / 1e9:.1f} GB free.")
        with self._wrap_errors(), tqdm(total=byte_count, unit="B", unit_scale=True, disable=None) as progress:
            for entry in missing:
                partial_path = _get_partial_path(root, entry)
                partial_path.parent.mkdir(parents=True, exist_ok=True)
                self._append_remainder(entry, partial_path, progress)
                if (size := _get_size(partial_path)) != entry.size:
                    raise OSError(f"{partial_path} has {size:,} bytes; expected {entry.size:,}. Delete it and retry.")
                partial_path.replace(root / entry.key)

    def _append_remainder(self, entry: S3Object, partial_path: Path, progress: tqdm) -> None:
        """boto3's `download_file` restarts from byte 0, and botocore does not retry a body that is being streamed."""
        from botocore.exceptions import BotoCoreError

        with partial_path.open("ab") as file:
            while (start := file.tell()) < entry.size:
                response = self.client.get_object(
                    Bucket=self.name, Key=entry.key, Range=f"bytes={start}-", IfMatch=entry.etag
                )
                try:
                    for chunk in response["Body"].iter_chunks(CHUNK_BYTES):
                        progress.update(file.write(chunk))
                    return
                except BotoCoreError:
                    if file.tell() == start:  # retry only while each request makes progress
                        raise

    @contextmanager
    def _wrap_errors(self) -> Iterator[None]:
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            yield
        except (BotoCoreError, ClientError) as error:
            raise OSError(
                f"The download from s3://{self.name} stopped ({error}). The same command continues it."
            ) from error


def _get_partial_path(root: Path, entry: S3Object) -> Path:
    """The name contains the ETag, so that bytes of two versions of an object are never concatenated."""
    path = root / entry.key
    return path.with_name(f".{path.name}.{''.join(filter(str.isalnum, entry.etag))}.part")


def _get_size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
