"""Error messages that name the file and the cause."""

import contextlib
import pickle
import tarfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from isal.isal_zlib import error as InflateError

READ_ERRORS: tuple[type[Exception], ...] = (  # type: ignore[assignment]  # isal types its error as an instance
    OSError,
    ValueError,
    EOFError,
    InflateError,
    zlib.error,
    pickle.UnpicklingError,
    tarfile.TarError,
)


def format_truncated_list(items: Iterable[object], limit: int = 5) -> str:
    """Return the first `limit` items, and the count of the remaining ones."""
    texts = [str(item) for item in items]
    suffix = f" and {len(texts) - limit:,} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + suffix


def require_files(paths: Iterable[Path], advice: str = "") -> None:
    """Raise `FileNotFoundError` that lists all missing `paths`, so that one further download suffices."""
    missing = [f"  {path}" for path in dict.fromkeys(paths) if not path.exists()]
    if missing:
        raise FileNotFoundError("\n".join([f"{len(missing)} needed file(s) are missing:", *missing, advice]).strip())


class MissingPackageError(OSError):
    """A file needs an optional package that is not installed."""


class SizeLimitError(ValueError):
    """An input is over a documented size limit."""


def require_size(path: Path | str, size: int, limit: int, unit: str = "bytes", advice: str = "") -> None:
    if size > limit:
        raise SizeLimitError(f"{path} has {size:,} {unit}, and the limit is {limit:,}. {advice}".strip())


def read_bytes(path: Path | str, limit: int) -> bytes:
    """Return the content of a file or pipe. Raise `SizeLimitError` if it exceeds `limit` bytes."""
    require_size(path, Path(path).stat().st_size, limit)
    content = bytearray()
    with Path(path).open("rb") as file:
        while chunk := file.read(1 << 20):
            content += chunk
            require_size(path, len(content), limit, "bytes or more")
    return bytes(content)


@contextlib.contextmanager
def wrap_read_errors(path: Path | str, *errors: type[Exception]) -> Iterator[None]:
    """Convert `READ_ERRORS` and `errors`, which rarely name the file, into a `ValueError` that names `path`."""
    try:
        yield
    except (FileNotFoundError, PermissionError, IsADirectoryError, MissingPackageError, SizeLimitError):
        raise
    except READ_ERRORS + errors as error:
        raise ValueError(
            f"{path} is truncated, damaged or of another format ({error}). Copy or export it again."
        ) from error
