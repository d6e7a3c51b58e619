"""A command's output: locked, resumable, published atomically, and never written over a file of another origin.

    EVALUATION = OutputKind("evaluation", ("metrics.json", "report.html", "brainhub/*.json"), '"conditions"')

    with open_output(output_directory, EVALUATION, overwrite, inputs={"model": hash_content(model)}) as output:
        scores = output.run_step(["scores", seed], compute_scores)  # a repeated command loads the result
        with output.publish() as staging_directory:  # may be entered several times
            (staging_directory / "metrics.json").write_text(json.dumps(scores))

A hidden record in the directory lists the published files. `overwrite` replaces or removes only those.
"""

import functools
import hashlib
import json
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from glob import escape
from pathlib import Path
from typing import Any

import filelock
import xxhash

from dataset_scripts.atomic import is_temporary_file, write_atomically
from dataset_scripts.messages import format_truncated_list, wrap_read_errors

HIDDEN_PREFIX, INPUTS_FILE = ".yomind", "run.json"
SIGNATURE_BYTES = MIN_CACHED_BYTES = 2**24
_OVERWRITE_ADVICE = "Choose another output path, or set overwrite."

Hasher = Callable[[], xxhash.xxh3_64 | xxhash.xxh3_128]


@dataclass(frozen=True)
class WorkingLayout:
    """A working directory that is not hidden, and so may also contain user files that must be preserved."""

    name: str
    entry_regex: str = ".*"  # the names in it that the command writes and deletes
    progress_glob: str = "*"  # the work that is not discarded without `overwrite`
    signature: str = ""  # a regular expression that its INPUTS_FILE matches if this command wrote it


@dataclass(frozen=True)
class OutputKind:
    name: str
    # Globs for every file that may be published. The first names the marker, which is removed first and added last.
    patterns: tuple[str, ...]
    # An output without a record is recognized by this regular expression matching the content of its marker.
    signature: str
    working_layout: WorkingLayout | None = None
    is_single_file: bool = False

    def find_matching_paths(self, directory: Path) -> set[Path]:
        return {path for pattern in self.patterns for path in directory.glob(pattern)}

    def find_unrecorded_files(self, directory: Path) -> set[Path]:
        is_recognized = any(has_signature(marker, self.signature) for marker in directory.glob(self.patterns[0]))
        return self.find_matching_paths(directory) if is_recognized else set()


class Output:
    """Returned by `open_output`.

    Attributes:
        working_directory: for intermediate files. It survives an error or a kill, and is deleted on success.
        previous_files: the files of this kind that the directory contained when it was opened
        files: those that the next `publish` preserves
    """

    def __init__(self, directory: Path, kind: OutputKind, inputs: Mapping[str, object] | None) -> None:
        self.directory, self.kind = directory, kind
        self._inputs = json.loads(json.dumps(inputs or {}, default=str))
        self._layout = kind.working_layout or WorkingLayout(f"{HIDDEN_PREFIX}-{kind.name}.partial")
        self._record_path = directory / f"{HIDDEN_PREFIX}-{kind.name}.json"
        self._staging_directory = directory / f"{HIDDEN_PREFIX}-{kind.name}.staging"
        self.working_directory = directory / self._layout.name
        self._inputs_path = self.working_directory / INPUTS_FILE
        self._display_path = directory / kind.name if kind.is_single_file else directory
        self.files: set[Path] = set()
        self._has_published, self.reused_step_count = False, 0
        self._finish_publishing()
        self._record = _read_json(self._record_path)
        recorded = self._resolve(self._record["files"]) if self._record else kind.find_unrecorded_files(directory)
        self.previous_files = {path for path in recorded if path.is_file()}

    def load_step(self, step_inputs: object) -> Any:
        """Return the result that `save_step` stored under `step_inputs`, or None."""
        step = _read_json(self._get_step_path(step_inputs))
        if not step or not all((self.working_directory / name).exists() for name in step["files"]):
            return None
        self.reused_step_count += 1
        return step["result"]

    def save_step(self, step_inputs: object, result: object, files: Iterable[Path] = ()) -> None:
        """Store a JSON `result`, which stays valid while `files`, in `working_directory`, exist."""
        names = [path.relative_to(self.working_directory).as_posix() for path in files]
        _write_json(self._get_step_path(step_inputs), {"result": result, "files": names})

    def run_step[T](
        self, step_inputs: object, compute: Callable[[], T], list_files: Callable[[T], Iterable[Path]] = lambda _: ()
    ) -> T:
        """Return `compute()`, or its stored result. `step_inputs` is JSON that identifies files by `hash_content`."""
        if (result := self.load_step(step_inputs)) is None:
            result = compute()
            self.save_step(step_inputs, result, list_files(result))
        return result

    @contextmanager
    def publish(self) -> Iterator[Path]:
        """Yield an empty directory. If the block succeeds, replace the previous output with its files."""
        staging = self._staging_directory
        staging.mkdir()
        try:
            yield staging
            targets = {self.directory / path.relative_to(staging) for path in staging.rglob("*") if path.is_file()}
            self._require_no_collision(targets)
            obsolete = self._relativize({self._find_link(path) for path in self.previous_files - self.files} - targets)
            self.files |= targets
            record = {"files": self._relativize(self.files), "unfinished_inputs": self._inputs, "obsolete": obsolete}
            _write_json(self._record_path, record)
            self._has_published = True
            self._finish_publishing()
        finally:
            self._finish_publishing()  # also completes the moves after a KeyboardInterrupt

    def _finish_publishing(self) -> None:
        """Apply the staged files if the record has committed them, else discard them. Idempotent."""
        record, staging = _read_json(self._record_path), self._staging_directory
        if "obsolete" in record:
            markers = set(staging.glob(self.kind.patterns[0]))
            removed = self._resolve(record.pop("obsolete")) | {self.directory / path.name for path in markers}
            for path in sorted(removed, key=lambda path: not path.match(self.kind.patterns[0])):
                if path.is_symlink() or path.is_file():
                    path.unlink()
                _remove_empty_directories(path.parents[: len(path.relative_to(self.directory).parts) - 1])
            for source in sorted(filter(Path.is_file, staging.rglob("*")), key=markers.__contains__):
                target = self.directory / source.relative_to(staging)
                target.parent.mkdir(parents=True, exist_ok=True)
                target.unlink(missing_ok=True)  # a copy between file systems would write through a link
                shutil.move(source, target)
            _write_json(self._record_path, record)
        shutil.rmtree(staging, ignore_errors=True)

    def _check_replaceable(self, overwrite: bool, extend: bool) -> None:
        """Raise `FileExistsError` if the command would replace anything that it may not."""
        subdirectories = {self.directory / Path(pattern).parts[0] for pattern in self.kind.patterns if "/" in pattern}
        self._require_no_collision(
            self.kind.find_matching_paths(self.directory) | set(filter(Path.is_file, subdirectories))
        )
        is_resuming = has_signature(self._inputs_path, self._layout.signature)
        if self.kind.working_layout and not is_resuming:
            self._require_no_collision([self._inputs_path, *self._list_working_entries()])
        if overwrite:
            return
        if is_resuming and set(self.working_directory.glob(self._layout.progress_glob)) - {self._inputs_path}:
            self._require_same_inputs(_read_json(self._inputs_path))
        if self.previous_files and "unfinished_inputs" in self._record:
            self._require_same_inputs(self._record["unfinished_inputs"])
        elif self.previous_files and not extend:
            raise FileExistsError(f"{self._display_path} already exists. {_OVERWRITE_ADVICE}")
        elif not (self.previous_files or is_resuming or self.kind.is_single_file) and any(
            not (path.name.startswith(HIDDEN_PREFIX) or is_temporary_file(path) or _is_empty(path))
            for path in self.directory.iterdir()
        ):
            raise FileExistsError(f"{self.directory} already exists and is not empty. {_OVERWRITE_ADVICE}")

    def _require_no_collision(self, targets: Iterable[Path]) -> None:
        collisions = set()
        for target in set(targets) - self.previous_files - self.files:
            collisions |= {parent for parent in target.parents if parent.is_file()}
            if target.exists() or target.is_symlink():
                collisions.add(target)
        if collisions:
            raise FileExistsError(
                f"{format_truncated_list(sorted(collisions))}: not from an earlier {self.kind.name} output, and so "
                "never replaced, even with overwrite. Move what already exists there, or choose another output path."
            )

    def _require_same_inputs(self, previous: Mapping[str, object]) -> None:
        if changed := sorted(key for key in {*previous, *self._inputs} if previous.get(key) != self._inputs.get(key)):
            raise FileExistsError(
                f"{self._display_path} has unfinished work that differs in {', '.join(changed)}. Repeat its command to "
                f"resume it. Otherwise: {_OVERWRITE_ADVICE}"
            )

    def _run(self, overwrite: bool, extend: bool) -> Iterator["Output"]:
        """Check the directory, yield this output for the command's work, and then clean up."""
        self._check_replaceable(overwrite, extend)
        if extend and not overwrite:
            self.files |= self.previous_files
        if not self._inputs_path.is_file() or _read_json(self._inputs_path) != self._inputs:
            self._remove_working_directory()
            _write_json(self._inputs_path, self._inputs)
        try:
            yield self
            if self._has_published:
                self._remove_working_directory()
                if self.kind.is_single_file:
                    self._record_path.unlink()
                else:
                    _write_json(self._record_path, {"files": self._relativize(self.files)})
        finally:
            if not self._list_working_entries():
                self._remove_working_directory()

    def _list_working_entries(self) -> list[Path]:
        return [
            path
            for path in self.working_directory.glob("*")
            if path.name != INPUTS_FILE
            and (is_temporary_file(path) or re.fullmatch(self._layout.entry_regex, path.name))
            and not _is_empty(path)
        ]

    def _remove_working_directory(self) -> None:
        # Each entry is renamed first, so that a half-deleted one is never resumed.
        for path in self._list_working_entries():
            self._staging_directory.mkdir(exist_ok=True)
            shutil.move(path, self._staging_directory / path.name)
        self._inputs_path.unlink(missing_ok=True)
        shutil.rmtree(self._staging_directory, ignore_errors=True)
        for path in self.working_directory.glob("*"):
            _remove_empty_directories([path])
        _remove_empty_directories([self.working_directory])

    def _find_link(self, path: Path) -> Path:
        """Return the link that leads to `path`, whose target another output may share, or else `path`."""
        subdirectory = self.directory / path.relative_to(self.directory).parts[0]
        return subdirectory if subdirectory.is_symlink() else path

    def _get_step_path(self, step_inputs: object) -> Path:
        return self.working_directory / "steps" / f"{hash_json(step_inputs)}.json"

    def _resolve(self, names: Iterable[str]) -> set[Path]:
        return {self.directory / path for path in map(Path, names) if not path.anchor and ".." not in path.parts}

    def _relativize(self, paths: Iterable[Path]) -> list[str]:
        return sorted(path.relative_to(self.directory).as_posix() for path in paths)


@contextmanager
def open_output(
    directory: Path | str,
    kind: OutputKind,
    overwrite: bool,
    inputs: Mapping[str, object] | None = None,
    extend: bool = False,
) -> Iterator[Output]:
    """Lock `directory` and check it. Enter this before the work, so that `FileExistsError` is raised at once.

    Args:
        overwrite: allow replacing a finished output of this kind, and discarding unfinished work with other `inputs`
        inputs: what the result depends on, with files identified by `hash_content`. Omit it if the
            `step_inputs` of each step cover that, and `publish` is entered once.
        extend: add to a finished output, unless `overwrite` is set
    """
    with _lock_directory(Path(directory), kind):
        yield from Output(Path(directory), kind, inputs)._run(overwrite, extend)


def open_output_file(
    path: Path, signature: str, overwrite: bool, inputs: Mapping[str, object] | None = None
) -> AbstractContextManager[Output]:
    """`open_output` for one file, published as `path.name`. An existing file must match the regex `signature`."""
    if path.is_dir():
        raise IsADirectoryError(f"The output must be a file, but {path} is a directory.")
    kind = OutputKind(path.name, (escape(path.name),), signature, is_single_file=True)
    return open_output(path.parent, kind, overwrite, inputs)


def check_output(directory: Path | str, kind: OutputKind, overwrite: bool) -> None:
    """Raise what `open_output` would without `inputs`, and complete a `publish` that was killed."""
    with _lock_directory(Path(directory), kind):
        Output(Path(directory), kind, None)._check_replaceable(overwrite, extend=False)


def hash_content(path: Path | str, algorithm: Hasher = xxhash.xxh3_128) -> str:
    """Hash a file's bytes, or the relative names and bytes of a directory's non-hidden files."""
    path = Path(path)
    if path.is_dir():
        return hash_json([(entry.name, hash_content(entry, algorithm)) for entry in sorted(path.glob("[!.]*"))])
    status = path.stat()
    if status.st_size < MIN_CACHED_BYTES:  # a small file can be rewritten within one tick of its timestamps
        return _hash_file.__wrapped__(path, algorithm, ())
    return _hash_file(
        path.resolve(), algorithm, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    )


def hash_json(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def has_signature(path: Path, signature: str) -> bool:
    """Return whether `path` is a file whose beginning matches the regular expression `signature`."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return bool(re.search(signature.encode(), file.read(SIGNATURE_BYTES)))


@functools.cache
def _hash_file(path: Path, algorithm: Hasher, cache_key: tuple[int, ...]) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()  # type: ignore[arg-type]


@contextmanager
def _lock_directory(directory: Path, kind: OutputKind) -> Iterator[None]:
    if directory.is_file():
        raise FileExistsError(f"The output must be a directory, but {directory} is a file. Choose another path.")
    created = [path for path in (directory, *directory.parents) if not path.exists()]
    directory.mkdir(parents=True, exist_ok=True)
    path = directory / (f"{HIDDEN_PREFIX}-{kind.name}.lock" if kind.is_single_file else f"{HIDDEN_PREFIX}.lock")
    lock = filelock.FileLock(path, timeout=0)
    try:
        lock.acquire()
    except filelock.Timeout as error:
        raise FileExistsError(
            f"Another process is writing to {directory}. Wait for it, or choose another output path."
        ) from error
    try:
        yield
    finally:
        with suppress(OSError):  # Windows cannot delete an open file
            path.unlink()
        lock.release()
        _remove_empty_directories(created)


def _is_empty(path: Path) -> bool:
    return path.is_dir() and not any(path.iterdir())


def _remove_empty_directories(directories: Iterable[Path]) -> None:
    with suppress(OSError):
        for directory in directories:
            directory.rmdir()


def _read_json(path: Path) -> dict[str, Any]:
    with wrap_read_errors(path):
        return json.loads(path.read_bytes()) if path.is_file() else {}


def _write_json(path: Path, value: object) -> None:
    with write_atomically(path, is_locked=True) as temporary_path:
        temporary_path.write_text(json.dumps(value), "ascii")
