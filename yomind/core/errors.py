"""Failures of the machine, which libraries report with many exception types: disk, memory and network."""

import re
from collections.abc import Iterator

# Matched against "ExceptionType: message", so that no library needs importing.
DISK_FULL = (  # the second line is torch.save's, the third np.save's
    r"No space left on device|not enough space on the disk|Disk quota exceeded|File too large|disk is full"
    r"|PytorchStreamWriter failed writing|inline_container.* unexpected pos|^RuntimeError: basic_ios::clear"
    r"|^OSError: \d+ requested and \d+ written"
)
SHARED_MEMORY_FULL = r"unable to (write to|allocate shared memory|mmap).*</torch_|insufficient shared memory"
OUT_OF_MEMORY = (
    r"^\w*MemoryError:|Cannot allocate memory"
    r"|^(Runtime|Accelerator)Error: .*(out of memory|can't allocate memory|not enough memory|bad_alloc)"
)
OFFLINE = r"^(OfflineModeIsEnabled|LocalEntryNotFoundError|(Endpoint)?Connect(ion)?Error|ConnectTimeout\w*|gaierror):"
EXPLANATIONS = {
    SHARED_MEMORY_FULL: "Shared memory is full. Set dataloader_num_workers to 0, or enlarge /dev/shm.",
    DISK_FULL: "The disk is full, or a quota was reached. Free some space and repeat the command.",
    OUT_OF_MEMORY: "Out of memory. Use a smaller batch size or less data, or a machine with more memory.",
    OFFLINE: "A download failed because this machine is offline. Connect, unset HF_HUB_OFFLINE, or pass a local path.",
}


def classify_failure(error: BaseException) -> str | None:
    """Return the first key of EXPLANATIONS that matches `error` or one of its causes."""
    texts = [f"{type(cause).__name__}: {cause}" for cause in _iterate_causes(error)]
    return next((pattern for pattern in EXPLANATIONS if any(re.search(pattern, text) for text in texts)), None)


def format_error(error: Exception) -> str | None:
    """Return the message for the command line, or None for an unexpected error, which needs its traceback."""
    if failure := classify_failure(error):
        first_line = str(error).strip().partition("\n")[0]
        return f"{EXPLANATIONS[failure]} ({first_line or type(error).__name__})"
    return str(error) if isinstance(error, ValueError | OSError | FloatingPointError) else None


def _iterate_causes(error: BaseException | None) -> Iterator[BaseException]:
    visited = set()
    while error is not None and id(error) not in visited:
        visited.add(id(error))
        yield error
        error = error.__cause__ if error.__suppress_context__ else error.__context__
