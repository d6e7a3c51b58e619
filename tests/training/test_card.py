import html
import json

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from tests.test_released_formats import FIXTURES
from yomind.trained_models.card import save_test_scores, write_card
from yomind.trained_models.record import ScoreTable, TrainingRecord


def make_record(adapted_from=None, **data):
    record = json.loads((FIXTURES / "ridge/recipe.json").read_bytes())
    record["data"] |= {"simulated": False} | data
    return record | ({"adapted_from": adapted_from} if adapted_from else {})


def render_card(directory, record):
    write_card(directory, TrainingRecord(**record))
    return ModelCard.load(directory / "README.md")


def test_card_keeps_terms_and_subjects_of_every_dataset(tmp_path):
    record = None
    for name in ("first", "second", "third"):
        record = make_record(record, name=name, terms=f"{name} terms", credit=f"{name} lab", trials={f"{name}01": 9})
    card = render_card(tmp_path, record)
    assert card.data.datasets == ["first", "second", "third"]
    for name in card.data.datasets:
        assert all(text in card.text for text in (f"Terms: {name} terms", f"Credit: {name} lab", f"{name}01: 9"))


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        ({"origin": "real"}, "real fMRI"),
        ({"origin": "unstated"}, "unstated origin"),
        ({"origin": "simulated", "simulated": True}, "simulated fMRI"),
        ({"simulated": True}, "simulated fMRI"),
        ({}, "unstated origin"),
    ],
)
def test_card_says_real_only_for_real_origin(data, expected, tmp_path):
    content = render_card(tmp_path, make_record(make_record(**data), **data)).content
    assert expected in content
    assert ("real fMRI" in content) == (expected == "real fMRI")


def test_test_scores_have_their_own_datasets_origin(tmp_path):
    record = make_record(origin="real")
    card = render_card(tmp_path, record | {"test": record["validation"] | {"dataset": "other"}})
    names = {result.dataset_split: result.dataset_name for result in card.data.eval_results}
    assert names == {"test": "other (fMRI of unstated origin)", "validation": "dataset (real fMRI)"}


def test_saving_test_scores_preserves_a_released_record(tmp_path):
    stored = json.loads((FIXTURES / "adapted/recipe.json").read_bytes()) | {"note": "added by the user"}
    (tmp_path / "recipe.json").write_text(json.dumps(stored))
    table = {"dataset": "other", "origin": "real", "captions": 7, "scores": {"model": {"cider": 12.5}}}
    save_test_scores(tmp_path, ScoreTable(**table))
    assert json.loads((tmp_path / "recipe.json").read_bytes()) == stored | {"test": table}
    assert "| Test, 7 captions, real fMRI |" in (tmp_path / "README.md").read_text("utf-8")


def test_names_render_as_text(tmp_path):
    name = "a|b\n# c\n---\n<script> [d](e) *f* _g_ `h` \\ & i_j"
    card = render_card(tmp_path, make_record(name=name, terms=name, credit=name, source=name, trials={name: 9}))
    assert card.data.datasets == [name]
    assert MarkdownIt("commonmark").enable("table").render(card.text).count(html.escape(" ".join(name.split()))) == 5
