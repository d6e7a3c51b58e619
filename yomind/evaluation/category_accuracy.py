"""The metric `accuracy`, for datasets whose stimuli have categories."""

from collections.abc import Mapping, Sequence

from dataset_scripts.categories import CATEGORY, CategoryMatcher
from dataset_scripts.store import PreparedDataset
from yomind.evaluation.errors import NotApplicableError


class CategoryScorer:
    """Raises `NotApplicableError` unless most test stimuli have a reference that scores as correct."""

    def __init__(self, data: PreparedDataset, references: Mapping[str, Sequence[str]]) -> None:
        self._categories = dict(zip(data.stimuli, map(str, data.get_attribute(CATEGORY, data.stimuli))))
        self._matcher = CategoryMatcher(self._categories.values())
        unnamed = [
            name for name, texts in references.items() if not any(self.score_captions([name] * len(texts), texts))
        ]
        if len(unnamed) > len(references) / 2:
            raise NotApplicableError(
                f"Most references do not name their own category alone, such as {self._categories[unnamed[0]]!r}. "
                "Name each category with the words that its captions use."
            )

    def score_captions(self, stimuli: Sequence[str], captions: Sequence[str]) -> list[float]:
        """Return 100 for each caption that names its stimulus's category and no other, and otherwise 0."""
        return [100.0 * self._matcher.names_only(text, self._categories[name]) for name, text in zip(stimuli, captions)]
