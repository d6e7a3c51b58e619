"""The confusion matrix and the permutation test."""

import csv

import numpy as np
import pandas as pd
import pytest

from yomind.cross_validation.confusion import count_confusions, index_categories, write_confusion_matrix
from yomind.cross_validation.permutation import run_permutation_test
from yomind.evaluation.errors import NotApplicableError


def build_rows(labels, predicted, runs):
    table = {"subject": "s", "fold": 1, "session": "1", "run": runs, "label": labels, "predicted": predicted}
    return pd.DataFrame(table)


def test_confusion_matrix_counts_named_categories_and_keeps_names_as_text(tmp_path):
    categories = ["dog", "hot_dog", "=$a^$"]
    captions = ["two dogs", "a hot dog", "a hot dog", "a dog and a hot dog", "nothing"]
    matrix = count_confusions(*index_categories(["dog", "dog", "hot_dog", "hot_dog", "=$a^$"], captions, categories))
    write_confusion_matrix(tmp_path, matrix, "title")
    assert list(csv.reader((tmp_path / "confusion_matrix.csv").read_text().splitlines())) == [
        ["true category", "'=$a^$", "dog", "hot_dog", "(none or several)"],
        ["'=$a^$", "0", "0", "0", "1"],
        ["dog", "0", "1", "1", "0"],
        ["hot_dog", "0", "0", "1", "1"],
    ]
    assert "=$a^$" in (tmp_path / "confusion_matrix.svg").read_text()
    assert (tmp_path / "confusion_matrix.png").read_bytes().startswith(b"\x89PNG")


def test_p_value_is_that_of_the_scaled_binomial_null():
    """In 10 runs of two labels, the count of correct runs is binomial. 5 + sqrt(2) (k - 5) >= 9 for k >= 8."""
    result = run_permutation_test(build_rows([0, 1] * 10, [0, 1] * 9 + [1, 0], np.arange(20) // 2), 20_000, 0)
    assert result == pytest.approx({"accuracy": 90, "chance": 50, "p_value": (45 + 10 + 1) / 1024}, abs=0.005)


def test_recognizing_the_run_is_not_significant():
    runs = np.arange(80) // 5
    labels = (runs + (np.arange(80) % 5 == 2)) % 2
    result = run_permutation_test(build_rows(labels, runs % 2, runs), 200, 0)
    assert result == pytest.approx({"accuracy": 80, "chance": 80, "p_value": 1})
    with pytest.raises(NotApplicableError, match="one category"):
        run_permutation_test(build_rows(runs % 2, runs % 2, runs), 200, 0)


def test_trials_of_a_block_are_permuted_together():
    labels = np.repeat([0, 1], 20)
    assert run_permutation_test(build_rows(labels, labels, 1), 2000, 0)["p_value"] == pytest.approx(0.5, abs=0.04)
