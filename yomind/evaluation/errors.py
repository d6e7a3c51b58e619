"""Errors of single controls and metrics, which must not discard the rest of an evaluation."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

logger = logging.getLogger(__name__)


class NotApplicableError(ValueError):
    """A precondition of a control or metric does not hold. Only this error lists a part as skipped."""


class IncompleteEvaluationError(ValueError):
    """A control or metric failed. The message says which results have been written."""


class ErrorLog:
    """By part: `skipped` has the unmet precondition, and `failed` any other error."""

    def __init__(self) -> None:
        self.skipped: dict[str, str] = {}
        self.failed: dict[str, Exception] = {}

    @contextmanager
    def capture_errors(self, *parts: str) -> Iterator[None]:
        """Record an exception of the block under each of `parts`, and continue after the block."""
        try:
            yield
        except NotApplicableError as error:
            self.skipped |= dict.fromkeys(parts, str(error))
            logger.warning("Skipped %s: %s", ", ".join(parts), error)
        except Exception as error:
            self.failed |= dict.fromkeys(parts, error)

    def raise_failures(self, saved_state: str) -> None:
        """Raise `IncompleteEvaluationError` if a part failed. `saved_state` is a sentence on what was written."""
        if part := next(iter(self.failed), None):
            raise IncompleteEvaluationError(
                f"Failed to compute {', '.join(self.failed)}. {saved_state} "
                f"The first error was {self.format_failures()[part]}"
            ) from self.failed[part]

    def format_failures(self) -> dict[str, str]:
        return {part: f"{type(error).__name__}: {error}" for part, error in self.failed.items()}
