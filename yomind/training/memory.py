"""A training step on a CPU frees its gradients and activations, and the next one needs the same memory again."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

# glibc's `mallopt` parameters. It raises the second by itself, up to MAX_MMAP_THRESHOLD, and the first to twice that.
TRIM_THRESHOLD, MMAP_THRESHOLD = -1, -3
MAX_MMAP_THRESHOLD, TRIM_DISABLED = 32 * 2**20, -1


@contextmanager
def disable_malloc_trim() -> Iterator[None]:
    """Stop glibc from returning freed memory to the system. Reallocating it takes about a quarter of a step."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(MMAP_THRESHOLD, MAX_MMAP_THRESHOLD)
    libc.mallopt(TRIM_THRESHOLD, TRIM_DISABLED)
    try:
        yield
    finally:
        libc.mallopt(TRIM_THRESHOLD, 2 * MAX_MMAP_THRESHOLD)
        libc.malloc_trim(0)
