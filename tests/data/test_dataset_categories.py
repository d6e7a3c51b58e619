"""The `category` and `task` columns: what is stored, and which trials are held out."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from dataset_scripts.categories import CategoryMatcher, format_category_caption
from dataset_scripts.lazy_array import LazyArray
from dataset_scripts.records import SPLITS, ImageLoader, Recording, SourceDataset, SourceSubject, Voxels
from dataset_scripts.resplit import resplit
from dataset_scripts.store import PreparedDataset
from dataset_scripts.writer import write_dataset
from tests.data import trees

CATEGORIES = ["face", "house", "cat", "shoe"]


def build_design(run_count=10, seed=0, **columns):
    """Each run shows the same 8 images twice, in a random order. Images `face0` and `face1` are faces."""
    generator, names = np.random.default_rng(seed), [f"{name}{index}" for name in CATEGORIES for index in range(2)]
    stimuli = np.concatenate([generator.permutation(names * 2) for _ in range(run_count)])
    trials = pd.DataFrame({"stimulus": stimuli, "session": "1", "run": np.repeat(range(run_count), 16), "split": ""})
    return trials.assign(category=trials.stimulus.str[:-1], **columns).astype(str)


def write_trials(directory, tables, **options):
    """Voxel 0 holds the trial's row in its table."""
    subjects = []
    for name, trials in tables.items():
        fmri = np.random.default_rng(0).normal(size=(len(trials), 3))
        fmri[:, 0] = range(len(trials))
        recording = Recording(LazyArray.from_array(fmri), trials.reset_index(drop=True), [Path(__file__)])
        subjects.append(SourceSubject(name, Voxels(["all"] * 3), [recording]))
    return PreparedDataset(write_dataset(SourceDataset("table", "", "", subjects, **options), directory / "data"))


def get_source_rows(data, trials, split, subject="s"):
    return trials.iloc[data.trials(subject, split).fmri[:][:, 0].astype(int)]


@pytest.mark.parametrize("run_counts", [(4,), (10,), (12, 9)])
def test_recurring_images_get_held_out_runs_and_template_captions(tmp_path, run_counts):
    tables = {f"s{index}": build_design(count, seed=index) for index, count in enumerate(run_counts)}
    images = {name: trees.build_image(index) for index, name in enumerate(sorted(set(tables["s0"].stimulus)))}
    data = write_trials(tmp_path, tables, images=ImageLoader(images.__getitem__, lambda _: Path(__file__)))
    for subject, trials in tables.items():
        rows = {split: get_source_rows(data, trials, split, subject) for split in SPLITS}
        assert sum(map(len, rows.values())) == len(trials)
        assert sum(part.run.nunique() for part in rows.values()) == trials.run.nunique()
        for split, part in rows.items():
            stimuli = data.trials(subject, split).stimulus
            assert data.get_source_names(stimuli) == part.stimulus.tolist() and part.stimulus.nunique() == 8
            assert data.captions(stimuli) == [[f"a picture of a {category}"] for category in part.category]
            assert len(set(data.get_image_hashes(stimuli))) == 8
    assert set(data.get_source_names(list(data.match_captions({"cat1.png": ["a kitten"]})))) == {"cat1"}


@pytest.mark.parametrize("run_count", [1, 2, 3])
def test_few_runs_leave_every_category_in_training(tmp_path, run_count):
    trials = build_design(6)
    trials = trials.assign(stimulus=trials.category, run=(trials.index * run_count // len(trials)).astype(str))
    data = write_trials(tmp_path, {"s": trials})
    assert set(get_source_rows(data, trials, "train").category) == set(CATEGORIES)
    assert all(len(data.trials("s", split)) >= 2 for split in SPLITS)


def test_stated_split_by_run_is_accepted_only_without_captions_of_single_stimuli(tmp_path):
    tables = {
        subject: build_design(split=lambda table: np.where(table.run == run, "test", "train"))  # noqa: B023
        for subject, run in (("s", 3), ("t", 4))
    }
    data = write_trials(tmp_path, tables)
    assert [set(data.trials(subject, "test").run) for subject in tables] == [{"3"}, {"4"}]
    captions = {name: [f"the image {name}"] for name in tables["s"].stimulus}
    with pytest.raises(ValueError, match="more than one split"):
        write_trials(tmp_path / "captioned", tables, captions=captions)


def test_stimuli_that_rarely_recur_keep_their_names_and_one_split(tmp_path):
    trials = build_design()
    trials["stimulus"] = trials.category + (trials.groupby("category").cumcount() % 20).astype(str)
    data = write_trials(tmp_path, {"s": trials})
    assert sum(len(set(data.trials("s", split).stimulus)) for split in SPLITS) == len(data.stimuli)
    assert set(data.stimuli) <= set(trials.stimulus)


def test_each_task_has_its_own_runs_and_splits(tmp_path):
    trials = pd.concat([build_design(5, task="imagery"), build_design(10, task="perception")])
    data = write_trials(tmp_path, {"s": trials})
    assert len({run for split in SPLITS for run in data.trials("s", split).run}) == 15
    for dataset in (data, PreparedDataset(resplit(data, {}, tmp_path / "copy"))):
        for view, expected in (
            (dataset.select_tasks(), ["perception"] * 3),
            (dataset.select_tasks("imagery"), ["imagery"] * 3),
            (dataset.select_tasks(None, "imagery"), ["perception", "perception", "imagery"]),
        ):
            assert [set(get_source_rows(view, trials, split).task) for split in SPLITS] == [{task} for task in expected]
    with pytest.raises(ValueError, match="task is 'rest'.*imagery"):
        data.select_tasks("rest")


@pytest.mark.parametrize(
    ("column", "value", "message"), [("category", "dog", "several categ"), ("task", "", "no task")]
)
def test_inconsistent_columns_are_refused(tmp_path, column, value, message):
    trials = build_design(task="perception")
    trials.loc[0, column] = value
    with pytest.raises(ValueError, match=message):
        write_trials(tmp_path, {"s": trials})


def test_caption_must_name_its_category_and_no_other():
    categories = ["dog", "HotDog", "cat", "scissors", "a", "picture", "7", "+", "ice_cream"]
    matcher = CategoryMatcher(categories)
    for category in categories:
        assert [name for name in categories if matcher.names_only(format_category_caption(category), name)] == [
            category
        ]
    captions = ["Two Dogs.", "the dog's toy", "dog and cat", "hot dog", "dogma", ""]
    assert [matcher.names_only(caption, "dog") for caption in captions] == [True, True, False, False, False, False]
