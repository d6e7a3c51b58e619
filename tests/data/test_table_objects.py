"""Trials and captions from objects, workbooks and linked directories, and the optional trial columns."""

import json
import zipfile

import numpy as np
import pandas as pd
import pytest

from dataset_scripts.captions import read_captions
from dataset_scripts.images import list_images
from dataset_scripts.sources.selection import collect_stimuli
from dataset_scripts.subject_reader import read_subject
from dataset_scripts.trial_tables import EventFiles, TrialOptions, read_events, read_trials

COLUMNS = {"stimulus": ["a, b", None, "7"], "Run": [1, np.nan, 2]}
CAPTIONS = {"a.jpg": ['A "big" dog, asleep', "A pug"], "b.jpg": ["A cat"]}
CAPTION_FRAME = pd.DataFrame({"image": list(CAPTIONS), "caption": CAPTIONS.values()})
CAPTION_ROWS = CAPTION_FRAME.explode("caption", ignore_index=True)


def write_workbook(path, *sheets):
    """Write a minimal OpenDocument workbook, whose `sheets` are lists of rows."""

    def format_cell(value):
        if isinstance(value, int):
            return f'<table:table-cell office:value-type="float" office:value="{value}"/>'
        return f'<table:table-cell office:value-type="string"><text:p>{value}</text:p></table:table-cell>'

    tables = ""
    for index, rows in enumerate(sheets):
        content = "".join(f"<table:table-row>{''.join(map(format_cell, row))}</table:table-row>" for row in rows)
        tables += f'<table:table table:name="s{index}">{content}</table:table>'
    with zipfile.ZipFile(path, "w") as file:
        file.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        file.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        file.writestr("content.xml", f"<office:spreadsheet>{tables}</office:spreadsheet>")
    return path


@pytest.mark.parametrize(
    "source",
    [
        COLUMNS,
        pd.DataFrame(COLUMNS, index=[9, 3, 3]),
        pd.DataFrame(COLUMNS).set_index("stimulus"),
        pd.DataFrame(COLUMNS).to_dict("records"),
        {"stimulus": np.array([b"a, b", b"", b"7"]), "run": np.array([1, np.nan, 2])},
    ],
)
def test_trial_objects_give_equal_rows(source):
    assert read_trials(source, 3)[["stimulus", "run"]].to_numpy().tolist() == [["a, b", "1"], ["", ""], ["7", "2"]]


@pytest.mark.parametrize("source", [[4, None, 5], np.array([4, np.nan, 5]), pd.Series(["4", None, "5"])])
def test_sequence_names_the_stimuli(source):
    assert read_trials(source, 3).stimulus.tolist() == ["4", "", "5"]


@pytest.mark.parametrize(("header", "options"), [("Category", {}), ("kind", {"category_column": "kind"})])
def test_categories_without_stimuli_give_a_stimulus_per_trial(header, options):
    source = {header: ["face", "n/a", "face"], "mode": ["imagery"] * 3}
    trials = read_trials(source, 3, options=TrialOptions(task_column="mode", **options), subject="s1")
    assert trials.stimulus.tolist() == ["s1_trial-0001", "", "s1_trial-0003"]
    assert (trials.category.tolist(), trials.task.tolist()) == (["face", "", "face"], ["imagery"] * 3)


def test_named_series_is_a_column():
    assert read_trials(pd.Series(["face", "cat"], name="Category"), 2).category.tolist() == ["face", "cat"]


def test_labels_that_differ_in_letter_case_are_equal_across_subjects():
    categories = {"a": ["face", "A", "FACE"], "b": ["Face", "a", "cat"]}
    subjects = [read_subject(name, np.eye(3), {"category": labels}) for name, labels in categories.items()]
    collect_stimuli(subjects, None, None, False)
    assert [subject.trials.category.tolist() for subject in subjects] == [["face", "A", "face"], ["face", "a", "cat"]]


def test_images_are_not_ignored_in_favor_of_categories():
    source = {"picture": ["a.jpg", "a.jpg"], "category": ["face", "face"]}
    with pytest.raises(ValueError, match="'picture' names images. Set stimulus_column"):
        read_trials(source, 2)
    trials = read_trials(source, 2, options=TrialOptions("picture"))
    assert trials[["stimulus", "category"]].to_numpy().tolist() == [["a.jpg", "face"]] * 2


@pytest.mark.parametrize("where", [None, {"kind": ["trial"]}, {"stim_file": ["a", "b"]}])
def test_rows_without_a_beta_are_dropped(where):
    source = {"stim_file": ["", "a", "b", ""], "kind": ["start", "trial", "trial", "end"]}
    assert read_trials(source, 2, options=TrialOptions(where=where)).stimulus.tolist() == ["a", "b"]


def test_events_are_selected_and_split_by_column_or_entity(tmp_path):
    contents = {
        "task-localizer": "onset\tkind\n0\tface\n",
        "task-main_run-1": "onset\tkind\tstim_file\n0\texp\ta\n4\ttest\tb\n",
        "task-main_run-2": "onset\tkind\tstim_file\n0\texp\tc\n",
    }
    files = EventFiles([tmp_path / f"{stem}_events.tsv" for stem in contents])
    for path, content in zip(files.paths, contents.values()):
        path.write_text(content)
    trials = read_events(files, 3, TrialOptions(test_where={"kind": ["test"]}))
    assert trials[["stimulus", "split"]].to_numpy().tolist() == [["a", "train"], ["b", "test"], ["c", "train"]]
    assert read_events(files, 1, TrialOptions(where={"run": ["02"]})).stimulus.tolist() == ["c"]
    with pytest.raises(ValueError, match="betas have 4 trials.*localizer_events.tsv needs a header"):
        read_events(files, 4)


def test_workbook_sheet_is_found_by_its_header(tmp_path):
    rows = [["My study"], ["Stimulus", "Run", "Caption"], [7, 1, "A dog, asleep"]]
    path = write_workbook(tmp_path / "trials.ods", [["Notes"]], rows)
    assert read_trials(path, 1)[["stimulus", "run"]].to_numpy().tolist() == [["7", "1"]]
    assert read_captions(path) == {"7": ["A dog, asleep"]}
    with pytest.raises(ValueError, match="in the sheets s0, s1"):
        read_trials(write_workbook(path, rows, rows), 1)
    path.write_bytes(path.read_bytes()[:99])
    with pytest.raises(ValueError, match="trials.ods is truncated"):
        read_trials(path, 1)


@pytest.mark.parametrize(
    "source",
    [
        CAPTION_FRAME,
        CAPTION_ROWS,
        CAPTION_ROWS.set_index("image").rename_axis(None),
        CAPTION_ROWS.set_index("image").caption,
        CAPTION_ROWS.to_dict("list"),
        CAPTION_ROWS.to_dict(),
        {name: np.array(texts) for name, texts in CAPTIONS.items()},
        {name: {"set": "train", "objects": ["x"], "text_descriptions": texts} for name, texts in CAPTIONS.items()},
        [{"videoID": name, "enCap": texts, "chCap": ["x"]} for name, texts in CAPTIONS.items()],
        [{"id": name, "regions": [{"phrase": text, "x": 1} for text in texts]} for name, texts in CAPTIONS.items()],
    ],
)
def test_caption_objects_give_equal_captions(source):
    assert read_captions(source) == CAPTIONS


def test_caption_files_without_a_header_or_text(tmp_path):
    (tmp_path / "lines").write_text("".join(f"{name}\t{text}\n" for name, text in CAPTION_ROWS.to_numpy()))
    (tmp_path / "columns.json").write_text(json.dumps(CAPTION_ROWS.to_dict()))
    CAPTION_FRAME.to_parquet(tmp_path / "captions.parquet")
    for name, texts in CAPTIONS.items():
        (tmp_path / f"{name}.txt").write_text("\n".join(texts))
    for name in ("lines", "columns.json", "captions.parquet", "."):
        assert read_captions(tmp_path / name) == CAPTIONS


def test_linked_directories_are_listed_without_cycles(tmp_path):
    for name in ("images", "archive"):
        (tmp_path / name).mkdir()
    (tmp_path / "archive/1.png").touch()
    for link, target in [("images/cats", "archive"), ("archive/back", "images"), ("images/parent", ".")]:
        (tmp_path / link).symlink_to(tmp_path / target)
    assert list_images(tmp_path / "images") == ["cats/1.png"]
