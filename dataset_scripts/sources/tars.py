"""WebDataset tar files, indexed once so that single members can be read without unpacking."""

import io
import tarfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dataset_scripts.messages import wrap_read_errors


@dataclass(frozen=True)
class TarMember:
    path: Path
    offset: int
    size: int

    def read_bytes(self) -> bytes:
        return np.fromfile(self.path, np.uint8, self.size, offset=self.offset).tobytes()

    def read_array(self) -> np.ndarray:
        with wrap_read_errors(self.path):
            return np.load(io.BytesIO(self.read_bytes()))


def read_samples(path: Path, required_keys: list[str]) -> list[dict[str, TarMember]]:
    """Index each sample's members by key. A member is named SAMPLE.KEY."""
    samples: dict[str, dict[str, TarMember]] = {}
    with wrap_read_errors(path), tarfile.open(path, "r:") as archive:
        for member in archive:
            sample, _, key = Path(member.name).name.partition(".")
            if member.isfile() and sample:
                samples.setdefault(sample, {})[key] = TarMember(path, member.offset_data, member.size)
        # tarfile raises no error for a file that is truncated between members.
        if path.stat().st_size < archive.offset + tarfile.BLOCKSIZE:
            raise EOFError("its end marker is missing")
        if missing := [f"{sample}.{key}" for sample in samples for key in required_keys if key not in samples[sample]]:
            raise ValueError(f"{missing[0]} is missing")
        if not samples:
            raise ValueError("it holds no samples")
    return list(samples.values())
