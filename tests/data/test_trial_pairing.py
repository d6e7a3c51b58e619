"""Each beta is paired with the correct stimulus, and no subject or trial is omitted silently."""

import json

import numpy as np
import pytest

from dataset_scripts.sources import table
from dataset_scripts.trial_tables import EventFiles, read_events
from tests.data.trees import create_parent_directory

INTERLEAVED = ["ses-1_task-train_run-1", "ses-1_task-test_run-1", "ses-1_task-train_run-2"]
SESSIONS = ["ses-pre_task-a", "ses-post_task-a", "ses-late_task-a"]


def write_events(directory, runs, clock=None):
    """One trial per run, whose stimulus is the run's index in time."""
    paths, rows = [], []
    for index, run in enumerate(runs):
        session = run.partition("_")[0]
        stem = f"{session}/func/sub-1_{run}"
        paths.append(create_parent_directory(directory / f"{stem}_events.tsv"))
        paths[-1].write_text(f"onset\tstim_file\n0\t{index}\nn/a\tn/a\n")
        rows.append(f"{stem}_bold.nii.gz\t{session}\t2020-01-{9 + index:02d}T10:00:00\n")
        if clock in ("AcquisitionTime", "SeriesNumber"):
            value = f"{9 + index}:05:00.25" if clock == "AcquisitionTime" else 9 + index
            (directory / f"{stem}_echo-1_bold.json").write_text(json.dumps({clock: value}))
    if clock in ("scans", "sessions"):
        (directory / f"sub-1_{clock}.tsv").write_text("filename\tsession_id\tacq_time\n" + "".join(rows))
    return paths


@pytest.mark.parametrize(
    ("runs", "clock"),
    [
        *((INTERLEAVED, clock) for clock in ("AcquisitionTime", "SeriesNumber", "scans")),
        *((SESSIONS, clock) for clock in ("scans", "sessions")),
    ],
)
def test_run_order_is_required_if_name_and_time_order_differ(runs, clock, tmp_path):
    paths = write_events(tmp_path, runs, clock)
    with pytest.raises(ValueError, match="was acquired before .* Set run_order"):
        read_events(EventFiles(paths), 3)
    trials = read_events(EventFiles(paths, "time"), 3)
    assert trials.stimulus.tolist() == ["0", "1", "2"]
    assert [f"ses-{row.session}_{row.run}" for row in trials.itertuples()] == runs
    assert read_events(EventFiles(paths, "name"), 3).stimulus.tolist() == [str(runs.index(run)) for run in sorted(runs)]


@pytest.mark.parametrize("runs", [INTERLEAVED, SESSIONS, ["ses-1_task-2back", "ses-1_task-1back"]])
def test_unknown_acquisition_order_is_rejected(runs, tmp_path):
    with pytest.raises(ValueError, match="acquisition order of .* is unknown"):
        read_events(EventFiles(write_events(tmp_path, runs)), len(runs))


def test_equal_names_in_different_directories_are_different_runs(tmp_path):
    paths = [create_parent_directory(tmp_path / name / "events.tsv") for name in ("day10", "day9", "retest")]
    for path in paths:
        path.write_text(f"onset\tstimulus\trun\n0\t{path.parent.name}\t1\n")
    trials = read_events(EventFiles(paths[:2]), 2)
    assert (trials.stimulus.tolist(), trials.run.nunique()) == (["day9", "day10"], 2)
    with pytest.raises(ValueError, match="is unknown"):
        read_events(EventFiles(paths), 3)


def test_run_order_is_optional_if_name_and_time_order_agree(tmp_path):
    paths = write_events(tmp_path, sorted(INTERLEAVED), "AcquisitionTime")
    assert read_events(EventFiles(paths[::-1]), 3).stimulus.tolist() == ["0", "1", "2"]


@pytest.fixture
def scans(tmp_path):
    np.save(create_parent_directory(tmp_path / "scans/alice/betas.npy"), np.eye(4))
    (tmp_path / "scans/alice/trials.csv").write_text("stimulus\ndog\nNA\nnull\nn/a\n")
    (tmp_path / "captions.json").write_text(json.dumps({"dog": "A dog", "null.png": "A zero"}))
    return tmp_path / "scans"


@pytest.mark.parametrize("name", ["bob/TYPEA_ONOFF.hdf5", "bob/func/task-a_events.tsv", "sub-02/glm.npy"])
def test_error_names_the_subject_without_betas(name, scans, tmp_path):
    create_parent_directory(scans / "images/dog.png").touch()
    create_parent_directory(scans / name).touch()
    with pytest.raises(FileNotFoundError, match=f"{name.partition('/')[0]} has no betas"):
        table.read(scans, captions=tmp_path / "captions.json")
    assert len(table.read(scans, captions=tmp_path / "captions.json", subjects=["alice"]).subjects) == 1


def test_na_is_a_stimulus_if_it_has_a_caption_or_an_image(scans, tmp_path):
    def list_stimuli(**options):
        return table.read(scans, **options).subjects[0].trials.stimulus.tolist()

    for name in ("dog", "NA"):
        create_parent_directory(tmp_path / f"images/{name}.png").touch()
    assert list_stimuli(captions=tmp_path / "captions.json") == ["dog", "null"]
    assert list_stimuli(images=tmp_path / "images") == ["dog", "NA"]
    with pytest.raises(ValueError, match="line 3, 4: the stimulus 'NA' may be a rest or a name"):
        list_stimuli()


def test_captioned_only_omits_uncaptioned_trials(scans):
    (scans / "alice/trials.csv").write_text("stimulus,caption\na,\"['A dog', 'A pug']\"\nb,\nc,A cat\na,\n")
    source = table.read(scans, captioned_only=True)
    assert source.subjects[0].recordings[0].trials.stimulus.tolist() == ["a", "", "c", "a"]
    assert source.captions == {"a": ["A dog", "A pug"], "c": ["A cat"]}


def test_test_where_must_select_a_trial(scans):
    (scans / "alice/trials.csv").write_text("stimulus,kind\na,exp\nb,probe\nc,exp\nd,exp\n")
    [subject] = table.read(scans, test_where={"kind": ["probe"]}).subjects
    assert subject.trials.split.tolist() == ["train", "test", "train", "train"]
    with pytest.raises(ValueError, match="test_where .* selects no trial"):
        table.read(scans, test_where={"kind": ["porbe"]})


def test_table_is_real_only_if_stated(scans, tmp_path):
    options = {"captions": tmp_path / "captions.json"}
    assert [table.read(scans, **options, **origin).real for origin in ({}, {"real": True})] == [False, True]
    with pytest.raises(ValueError, match="real and simulated are both set"):
        table.read(scans, real=True, simulated=True)
