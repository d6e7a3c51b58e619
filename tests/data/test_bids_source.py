"""`prepare bids` on generated fMRIPrep trees, with nilearn's `FirstLevelModel` as the oracle."""

import json
import shutil

import nibabel
import numpy as np
import pandas as pd
import pytest
from nibabel.cifti2 import BrainModelAxis, SeriesAxis
from nibabel.gifti import GiftiDataArray, GiftiImage
from nilearn.glm.first_level import FirstLevelModel, compute_regressor

from dataset_scripts import lazy_array
from dataset_scripts.prepare import prepare
from dataset_scripts.sources import bids
from dataset_scripts.store import PreparedDataset

pytestmark = pytest.mark.filterwarnings("ignore:.*Generation of a mask")

GRID, VOLUME_COUNT, TRIAL_COUNT, REPETITION_TIME = (4, 3, 2), 80, 12, 2.0
MOTION = [f"{kind}_{axis}" for kind in ("trans", "rot") for axis in "xyz"]
RAW, DERIVED = "sub-01/func/sub-01_task-view_run-01", "derivatives/fmriprep/sub-01/func/sub-01_task-view_run-1"
EVENTS, CONFOUNDS = f"{RAW}_events.tsv", f"{DERIVED}_desc-confounds_timeseries.tsv"
BOLD, MASK = f"{DERIVED}_space-T1w_desc-preproc_bold.nii.gz", f"{DERIVED}_space-T1w_desc-brain_mask.nii.gz"
SIDECAR = f"{DERIVED}_space-T1w_desc-preproc_bold.json"


def write_table(path, table):
    table.to_csv(path, sep="\t", index=False, na_rep="n/a")


def edit_table(path, edit):
    write_table(path, edit(pd.read_csv(path, sep="\t")))


def write_volume(path, values):
    nibabel.Nifti1Image(np.float32(values), np.eye(4)).to_filename(path)
    return path


def write_run(root, run=1, task="view", subject="01", session=None):
    """Write a run whose number is padded in the raw dataset only. Return its true (trials, voxels) betas."""
    rng = np.random.default_rng(run)
    parts = [f"sub-{subject}", *([f"ses-{session}"] if session else [])]
    prefix = "/".join([*parts, "func", "_".join([*parts, f"task-{task}"])])
    raw, derived = root / f"{prefix}_run-{run:02d}", root / f"derivatives/fmriprep/{prefix}_run-{run}"
    for stem in (raw, derived):
        stem.parent.mkdir(parents=True, exist_ok=True)
    (root / f"task-{task}_bold.json").write_text(json.dumps({"RepetitionTime": REPETITION_TIME}))

    onsets = 8 + 11 * np.arange(TRIAL_COUNT) + rng.uniform(0, 3, TRIAL_COUNT).round(2)
    events = pd.DataFrame({"onset": onsets, "duration": 3.0, "trial_type": ["face", "house"] * (TRIAL_COUNT // 2)})
    write_table(f"{raw}_events.tsv", events.assign(stim_file=[f"{run}-{i}.jpg" for i in range(TRIAL_COUNT)]))
    confounds = pd.DataFrame(rng.normal(0, 0.1, (VOLUME_COUNT, 6)), columns=MOTION)
    write_table(f"{derived}_desc-confounds_timeseries.tsv", confounds.assign(dvars=confounds.rot_x.diff()))

    times = REPETITION_TIME * np.arange(VOLUME_COUNT)
    regressors = np.hstack([compute_regressor(([onset], [3], [1]), "glover", times)[0] for onset in onsets])
    betas = rng.normal(1, 1, (TRIAL_COUNT, np.prod(GRID)))
    percent = regressors @ betas + confounds.to_numpy() @ rng.normal(0, 5, (6, betas.shape[1]))
    series = (100 + percent + rng.normal(0, 0.2, percent.shape)) * rng.uniform(5, 100, betas.shape[1])
    write_volume(f"{derived}_space-T1w_desc-preproc_bold.nii.gz", series.T.reshape(*GRID, -1))
    write_volume(f"{derived}_space-T1w_desc-brain_mask.nii.gz", np.ones(GRID))
    return betas


@pytest.fixture
def root(tmp_path):
    write_run(tmp_path / "bids")
    return tmp_path / "bids"


def read_subject(root, **options):
    return bids.read(root, **options).subjects[0]


def read_betas(root, **options):
    return read_subject(root, **options).recordings[0].fmri[:]


def fit_nilearn(root, slice_time_ref=0.0, trial_count=TRIAL_COUNT):
    events, confounds = (pd.read_csv(root / name, sep="\t") for name in (EVENTS, CONFOUNDS))
    maps = []
    for index in range(trial_count):
        model = FirstLevelModel(REPETITION_TIME, slice_time_ref, high_pass=1 / 128, mask_img=False, noise_model="ols")
        labels = np.where(events.index == index, "target", "other")
        model.fit(root / BOLD, events[["onset", "duration"]].assign(trial_type=labels), confounds[MOTION])
        maps.append(model.compute_contrast("target", output_type="effect_size").get_fdata().ravel())
    return np.array(maps)


def compute_correlation(first, second):
    return np.corrcoef(first.ravel(), second.ravel())[0, 1]


def test_betas_match_nilearn_and_the_simulated_responses(tmp_path):
    true_betas = write_run(tmp_path)
    betas = read_betas(tmp_path)
    expected = fit_nilearn(tmp_path)
    assert compute_correlation(betas, expected) > 0.99
    np.testing.assert_allclose(betas, expected, atol=2e-3)
    assert (
        compute_correlation(betas, true_betas)
        > 0.85
        > compute_correlation(read_betas(tmp_path, confounds=["none"]), true_betas)
    )


@pytest.mark.parametrize(
    ("sidecar", "options", "expected_reference"),
    [
        ({"SliceTimingCorrected": True, "StartTime": 0.6}, {}, 0.3),
        ({"SliceTimingCorrected": True}, {}, 0.5),
        ({"SliceTiming": [0, 1]}, {}, 0.5),
        ({"SliceTiming": [0, 1], "SliceTimingCorrected": False}, {}, 0.0),
        ({"StartTime": 0.6}, {"slice_time_reference": 0}, 0.0),
    ],
)
def test_slice_time_reference(root, sidecar, options, expected_reference):
    (root / SIDECAR).write_text(json.dumps(sidecar))
    expected = fit_nilearn(root, expected_reference, trial_count=1)
    np.testing.assert_allclose(read_betas(root, **options)[:1], expected, atol=2e-3)


def test_labels_splits_and_selection_do_not_change_betas(root):
    expected = read_betas(root)
    labels = list("abcabcaaabbc")
    edit_table(
        root / EVENTS, lambda t: t.assign(trial_type=labels, stim_file=labels, split=["train", "test"] * 6)[::-1]
    )
    np.testing.assert_array_equal(read_betas(root, category_column="trial_type"), expected)
    assert read_subject(root).trials.split.tolist() == ["train", "test"] * 6
    np.testing.assert_allclose(read_betas(root, where={"trial_type": ["c"]}), expected[[2, 5, 11]], atol=1e-5)


def test_block_size_does_not_change_betas(root, monkeypatch):
    expected = read_betas(root)
    monkeypatch.setattr(lazy_array, "BLOCK_VALUES", 7 * expected.shape[1])
    np.testing.assert_allclose(read_subject(root).recordings[0].fmri[[9, 2]], expected[[9, 2]], atol=1e-4)


def test_baseline_rows_and_trials_after_the_run_are_omitted(root, caplog):
    expected = read_betas(root)
    rows = {"onset": [0, 1, np.nan, 170], "duration": 3, "stim_file": [None, "cross.png", None, "late.jpg"]}
    edit_table(
        root / EVENTS, lambda t: pd.concat([t, pd.DataFrame(rows).assign(trial_type=["a", "Fixation", "a", "a"])])
    )
    np.testing.assert_allclose(read_betas(root), expected, atol=1e-5)
    assert "omitted 1 trial(s)" in caplog.text


def test_fixation_task_with_several_stimuli_is_not_baseline(root):
    edit_table(root / EVENTS, lambda table: table.assign(trial_type="fixation"))
    assert len(read_subject(root).trials) == TRIAL_COUNT


@pytest.mark.parametrize("group", ["wm_csf", "global_signal", "compcor", "scrub"])
def test_confound_group_removes_its_artifact(root, group):
    artifact = np.float32(np.arange(VOLUME_COUNT) == 40)
    columns = {
        "wm_csf": {"csf": artifact, "white_matter": 0},
        "global_signal": {"global_signal": artifact},
        "compcor": {"a_comp_cor_00": artifact},
        "scrub": {"framewise_displacement": artifact, "std_dvars": 0},
    }
    edit_table(root / CONFOUNDS, lambda table: table.assign(**columns[group]))
    (root / CONFOUNDS).with_suffix(".json").write_text(json.dumps({"a_comp_cor_00": {"Mask": "combined"}}))
    expected = read_betas(root, confounds=["motion", group], high_pass=0)
    write_volume(root / BOLD, nibabel.load(root / BOLD).get_fdata() * (1 + artifact / 2))
    np.testing.assert_allclose(
        read_betas(root, confounds=["motion", group], high_pass=0), expected, rtol=0.01, atol=1e-3
    )
    assert np.abs(read_betas(root, high_pass=0) - expected).max() > 1


def test_missing_confound_values_and_non_steady_state_volumes(root):
    def edit(table):
        table.loc[[0, 40], "trans_x"] = np.nan
        return table.assign(non_steady_state_outlier00=(table.index == 0).astype(int))

    expected = read_betas(root)
    edit_table(root / CONFOUNDS, edit)
    write_volume(root / BOLD, nibabel.load(root / BOLD).get_fdata() * np.r_[3, np.ones(VOLUME_COUNT - 1)])
    assert compute_correlation(read_betas(root), expected) > 0.98


def test_mask_is_intersected_with_every_brain_mask(root):
    expected = read_betas(root)
    write_run(root, 2)
    indices = np.arange(24).reshape(GRID)
    write_volume(root / MASK, indices != 0)
    write_volume(root / MASK.replace("run-1", "run-2"), indices != 2)
    assert len(read_subject(root).voxels.regions) == 22

    write_volume(root / "sub-01_dseg.nii.gz", np.select([indices < 3, indices < 5], [2, 1]))
    (root / "sub-01_dseg.tsv").write_text("index\tname\n1\tV1\n2\tFFA\n")
    subject = read_subject(root, mask=root / "{subject}_dseg.nii.gz")
    assert subject.voxels.regions == ["FFA", "V1", "V1"]
    np.testing.assert_allclose(subject.recordings[0].fmri[:], expected[:, [1, 3, 4]], atol=1e-5)


def test_tasks_subjects_and_acquisition_order(tmp_path):
    runs = [("pre", "view", 10), ("pre", "recall", 1), ("pre", "view", 2), ("post", "view", 1)]
    for index, (session, task, run) in enumerate(runs):
        write_run(tmp_path, run, task, session=session)
        with (tmp_path / f"sub-01/ses-{session}/sub-01_ses-{session}_scans.tsv").open("a") as file:
            name = f"func/sub-01_ses-{session}_task-{task}_run-{run:02d}_bold.nii.gz"
            file.write(f"filename\tacq_time\n{name}\t2020-01-01T10:0{index}:00\n")
    for run in (10, 2):
        write_run(tmp_path, run, subject="02")

    with pytest.raises(ValueError, match="recall, view.*task_label"):
        bids.read(tmp_path)
    first, second = bids.read(tmp_path, task_label=["view", "recall"]).subjects
    assert first.trials[["session", "task", "run"]].drop_duplicates().values.tolist() == [
        [session, task, f"task-{task}_run-{run}"] for session, task, run in runs
    ]
    assert second.trials.run.unique().tolist() == ["task-view_run-2", "task-view_run-10"]
    [only] = bids.read(tmp_path, task_label="recall", subjects=[1]).subjects
    assert only.trials.stimulus.tolist() == [f"1-{index}.jpg" for index in range(TRIAL_COUNT)]


def test_surfaces_give_the_betas_of_the_same_time_series(root):
    series = nibabel.load(root / BOLD).get_fdata(dtype=np.float32).reshape(24, -1).T
    axis = BrainModelAxis.from_surface(range(14), 20, "CortexLeft") + BrainModelAxis.from_surface(
        range(10), 20, "CortexRight"
    )
    image = nibabel.Cifti2Image(series, (SeriesAxis(0, 2, VOLUME_COUNT), axis))
    image.to_filename(root / f"{DERIVED}_space-fsLR_den-91k_bold.dtseries.nii")
    for side, half in zip("LR", np.hsplit(series, [14])):
        image = GiftiImage(darrays=[GiftiDataArray(row, "time series") for row in half])
        image.to_filename(root / f"{DERIVED}_hemi-{side}_space-fsaverage5_bold.func.gii")
        mask = np.float32(np.arange(half.shape[1]) == 1)
        GiftiImage(darrays=[GiftiDataArray(mask)]).to_filename(root / f"hemi-{side}_mask.func.gii")

    expected = read_betas(root)
    for space in ("fsLR", "fsaverage5"):
        subject = read_subject(root, space_label=space)
        assert subject.voxels.regions == ["cortex_left"] * 14 + ["cortex_right"] * 10
        np.testing.assert_allclose(subject.recordings[0].fmri[:], expected, atol=1e-4)
    masked = read_betas(root, space_label="fsaverage5", mask=root / "hemi-{hemisphere}_mask.func.gii")
    np.testing.assert_allclose(masked, expected[:, [1, 15]], atol=1e-4)


def test_category_design_with_inherited_events(root):
    write_run(root, 2)
    edit_table(root / EVENTS, lambda table: table.drop(columns="stim_file"))
    (root / EVENTS).rename(root / "task-view_events.tsv")
    shutil.rmtree(root / "sub-01")
    with pytest.raises(ValueError, match="category_column to one of onset, duration, trial_type"):
        bids.read(root)
    trials = read_subject(root, category_column="trial_type").trials
    assert trials.category.tolist() == ["face", "house"] * TRIAL_COUNT
    assert trials.stimulus.nunique() == 2 * TRIAL_COUNT


def test_prepared_dataset_pairs_betas_with_stimuli(root, tmp_path):
    (root / "captions.json").write_text(json.dumps({f"1-{index}.jpg": [f"Scene {index}."] for index in range(10)}))
    expected = read_betas(root)
    dataset = PreparedDataset(
        prepare("bids", root, tmp_path / "data", captions=root / "captions.json", captioned_only=True)
    )
    splits = [dataset.trials("sub-01", split) for split in ("train", "validation", "test")]
    assert all(len(trials.fmri) for trials in splits)
    for trials in splits:
        indices = [int(name.removesuffix(".jpg")[2:]) for name in trials.stimulus]
        assert max(indices) < 10
        np.testing.assert_array_equal(trials.fmri[:], expected[indices])


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        (EVENTS, lambda table: table.assign(onset=table.onset * 1000), "Onsets must be in seconds"),
        (EVENTS, lambda table: table.assign(onset=table.onset.clip(upper=100)), "equal onsets"),
        (EVENTS, lambda table: table.assign(duration=-1), "line 2: the duration is '-1'"),
        (EVENTS, lambda table: table.assign(split="holdout"), "the split is 'holdout'"),
        (EVENTS, lambda table: table[:0], "No event of sub-01"),
        (CONFOUNDS, lambda table: table[1:], "80 volumes, but its confounds have 79 rows"),
        (CONFOUNDS, lambda table: table.drop(columns="rot_z"), "(?s)Cannot load the confounds.*rot_z"),
    ],
)
def test_invalid_table_is_rejected(root, name, edit, message):
    edit_table(root / name, edit)
    with pytest.raises(ValueError, match=message):
        bids.read(root)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        (EVENTS, "events.tsv"),
        (MASK, "no brain mask"),
        (BOLD, "derivatives_directory"),
        (CONFOUNDS, "Cannot load the confounds"),
        ("task-view_bold.json", "RepetitionTime None"),
    ],
)
def test_missing_file_is_reported(root, name, message):
    (root / name).unlink()
    with pytest.raises((FileNotFoundError, ValueError), match=message):
        bids.read(root, task_label=["view"])


@pytest.mark.parametrize(
    "options",
    [{"space_label": "fsLR"}, {"high_pass": 128}, {"subjects": [2]}, {"confounds": ["all"]}, {"task_label": "x"}],
)
def test_invalid_option_is_named(root, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        bids.read(root, **options)
