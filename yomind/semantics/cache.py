"""CLIP tokens on disk, keyed by the content that they were computed from, and read one entry at a time."""

import hashlib
import os
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import batched
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from huggingface_hub import cached_assets_path
from tqdm.auto import tqdm
from xxhash import xxh3_64_hexdigest

from dataset_scripts.store import PreparedDataset
from yomind.semantics.clip import OPENAI_CLIP, RANDOM, Clip

IMAGE_BATCH, TEXT_BATCH = 32, 128
CACHE_VERSION = 3  # increment it when the schema or the decoding of images changes


def hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _identify_weights(clip: str) -> str:
    """Return a string that differs between CLIPs with different weights."""
    if clip.startswith("local-dir:"):
        paths = sorted(Path(clip.removeprefix("local-dir:")).resolve().iterdir())
        return str([(path, path.stat().st_size, path.stat().st_mtime_ns) for path in paths])
    return f"{clip} {torch.__version__}" if clip == RANDOM else clip


class ClipCache:
    """One SQLite file per CLIP in the Hub's assets directory. Each batch is committed, so encoding can resume."""

    def __init__(self, clip: str = OPENAI_CLIP) -> None:
        self.clip = clip
        file_name = f"{hash_text(_identify_weights(clip))[:16]}-v{CACHE_VERSION}.sqlite"
        self.path = cached_assets_path("yomind", "clip") / file_name
        self._connections: dict[int, sqlite3.Connection] = {}  # by process id

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return ClipCache, (self.clip,)

    def add_images(self, data: PreparedDataset, stimuli: Sequence[str]) -> list[str]:
        """Encode the images that are not cached, and return each stimulus's key."""
        keys = {stimulus: f"image {digest}" for stimulus, digest in zip(stimuli, data.get_image_hashes(stimuli))}
        with FileLock(f"{self.path}.lock"):
            missing = self._select_missing({key: stimulus for stimulus, key in keys.items()})
            images = ((keys[stimulus], image) for stimulus, image in data.images(missing.values()))
            self._store_batches(batched(images, IMAGE_BATCH), len(missing), Clip(self.clip).images, "CLIP images")
        return [keys[stimulus] for stimulus in stimuli]

    def add_texts(self, texts: Sequence[str]) -> list[str]:
        """Encode the texts that are not cached, and return each text's key."""
        keys = [f"text {hash_text(text)}" for text in texts]
        with FileLock(f"{self.path}.lock"):
            # Sorting by length minimizes the padding in each batch.
            missing = sorted(self._select_missing(dict(zip(keys, texts))).items(), key=lambda row: len(row[1].split()))
            self._store_batches(batched(missing, TEXT_BATCH), len(missing), Clip(self.clip).texts, "CLIP texts")
        return keys

    def read_tokens(self, key: str) -> torch.Tensor:
        """Return (1 + tokens, clip_width) float32: the embedding, then the image patches or text tokens."""
        with self._connect() as database:
            entry = database.execute("SELECT rows, tokens, checksum FROM entries WHERE key = ?", (key,)).fetchone()
            row_count, blob, checksum = entry or (0, None, None)
            if not isinstance(blob, bytes) or checksum != xxh3_64_hexdigest(blob, row_count):
                raise sqlite3.DatabaseError("an entry is missing or fails its checksum")
        return torch.tensor(np.frombuffer(blob, "<f2").reshape(row_count, -1)).float()

    def read_embeddings(self, keys: Iterable[str]) -> torch.Tensor:
        """Return (keys, clip_width) unit vectors."""
        return torch.stack([torch.nn.functional.normalize(self.read_tokens(key)[0], dim=0) for key in keys])

    @contextmanager
    def _connect(self) -> Iterator[sqlite3.Connection]:
        """Yield this process's connection, which must not cross a fork, and convert SQLite's errors to `OSError`."""
        try:
            if os.getpid() not in self._connections:
                self._connections[os.getpid()] = sqlite3.connect(self.path, timeout=600, check_same_thread=False)
            yield self._connections[os.getpid()]
        except sqlite3.OperationalError as error:
            raise OSError(
                f"The CLIP cache {self.path} could not be written or read ({error}). Free some space, delete the "
                "file, or set HF_ASSETS_CACHE to another directory."
            ) from error
        except sqlite3.Error as error:
            raise OSError(f"The CLIP cache {self.path} is damaged ({error}). Delete it to have it rebuilt.") from error

    def _select_missing(self, sources: dict[str, str]) -> dict[str, str]:
        """Return the items of `sources` whose keys have no entry."""
        with self._connect() as database:
            database.execute(
                "CREATE TABLE IF NOT EXISTS entries (key TEXT PRIMARY KEY, rows INT, tokens BLOB, checksum TEXT)"
            )
            query = "SELECT 1 FROM entries WHERE key = ?"
            return {key: source for key, source in sources.items() if not database.execute(query, (key,)).fetchone()}

    def _store_batches[Content](
        self,
        batches: Iterable[Sequence[tuple[str, Content]]],
        entry_count: int,
        encode: Callable[[Sequence[Content]], list[torch.Tensor]],
        label: str,
    ) -> None:
        """Encode each batch of (key, content) pairs, and insert it in one transaction."""
        with (
            self._connect() as database,
            database,  # rolls back an interrupted batch
            tqdm(total=entry_count, desc=label, disable=not entry_count) as progress,
        ):
            for batch in batches:
                keys, contents = zip(*batch)
                for key, tokens in zip(keys, encode(contents)):
                    blob = tokens.half().numpy().astype("<f2").tobytes()
                    # SQLite does not detect corruption inside a blob, hence the checksum.
                    entry = key, len(tokens), blob, xxh3_64_hexdigest(blob, len(tokens))
                    database.execute("INSERT OR REPLACE INTO entries VALUES (?, ?, ?, ?)", entry)
                database.commit()
                progress.update(len(batch))
