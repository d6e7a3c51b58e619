"""The category that each caption names, and the confusion matrix as a table and a figure."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib import rc_context
from matplotlib.figure import Figure

from dataset_scripts.categories import CategoryMatcher, format_category_words
from yomind.core.reporting.csv_text import escape_csv_text
from yomind.evaluation.metrics_file import ConfusionMatrix

CONFUSION_FILES = CSV_FILE, SVG_FILE, PNG_FILE = [f"confusion_matrix.{suffix}" for suffix in ("csv", "svg", "png")]
OTHER_LABEL = "(none or several)"
MAX_ANNOTATED_CATEGORIES, MAX_LABELED_CATEGORIES, MAX_LABEL_LENGTH = 20, 60, 30


def index_categories(
    labels: Sequence[str], captions: Sequence[str], all_categories: Sequence[str]
) -> tuple[list[str], np.ndarray, np.ndarray]:
    """Return the categories, and the index among them of each of `labels` and of what each of `captions` names.

    A caption that names no category, or several, has the index `len(categories)`.
    """
    names_by_words = {format_category_words(name): name for name in sorted(set(all_categories))}
    indices = {words: index for index, words in enumerate(names_by_words)}
    matcher, predicted = CategoryMatcher(all_categories), {}
    for caption in set(captions):
        text = format_category_words(caption)
        named = (index for words, index in indices.items() if words in text and matcher.names_only(caption, words))
        predicted[caption] = next(named, len(indices))
    return (
        list(names_by_words.values()),
        np.array([indices[format_category_words(label)] for label in labels]),
        np.array([predicted[caption] for caption in captions]),
    )


def count_confusions(categories: list[str], labels: np.ndarray, predicted: np.ndarray) -> ConfusionMatrix:
    counts = np.zeros((len(categories), len(categories) + 1), int)
    np.add.at(counts, (labels, predicted), 1)
    return {"categories": categories, "counts": counts.tolist()}


def write_confusion_matrix(directory: Path, matrix: ConfusionMatrix, title: str) -> None:
    """Write `CONFUSION_FILES`. The figure's colors are percentages of a row, and its numbers are counts."""
    categories, counts = matrix["categories"], np.array(matrix["counts"])
    names = list(map(escape_csv_text, categories))
    pd.DataFrame(counts, names, [*names, OTHER_LABEL]).to_csv(directory / CSV_FILE, index_label="true category")

    percentages = 100 * counts / counts.sum(1, keepdims=True).clip(min=1)
    size = float(np.clip(3 + 0.35 * len(categories), 5, 12))
    with rc_context({"text.parse_math": False, "svg.hashsalt": "yomind"}):
        figure = Figure((size + 1, size), layout="constrained")
        axes = figure.subplots()
        image = axes.imshow(percentages, cmap="Blues", vmin=0, vmax=100)
        figure.colorbar(image, label="Percent of the true category", shrink=0.7)
        axes.set(title=title, xlabel="Category that the caption names", ylabel="True category")
        if len(categories) <= MAX_LABELED_CATEGORIES:
            labels = [name[:MAX_LABEL_LENGTH] for name in [*categories, OTHER_LABEL]]
            axes.set_xticks(range(len(labels)), labels, rotation=45, ha="right", rotation_mode="anchor")
            axes.set_yticks(range(len(categories)), labels[:-1])
        if len(categories) <= MAX_ANNOTATED_CATEGORIES:
            for row, column in np.argwhere(counts).tolist():
                color = "white" if percentages[row, column] > 55 else "black"
                axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=color)
        for name in (SVG_FILE, PNG_FILE):
            figure.savefig(directory / name, dpi=200, bbox_inches="tight", metadata={"Date": None})
