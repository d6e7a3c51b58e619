"""NSD and its copies, on generated trees whose values reveal any mismatch of voxel, trial or image."""

import io
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from dataset_scripts.captions import read_captions
from dataset_scripts.prepare import prepare
from dataset_scripts.records import SPLITS
from dataset_scripts.sources import nsd, nsd_release
from dataset_scripts.store import PreparedDataset
from tests.data import trees
from tests.data.trees import read_files
from yomind.cli import main

BETAS = "nsddata_betas/ppdata/subj01/func1pt8mm/betas_fithrf_GLMdenoise_RR"
STREAM_ORDER = ["early", "midventral", "ventral", "midlateral", "lateral", "midparietal", "parietal"]


def build_expected_rows(source, subject):
    """The fMRI rows, and the nsdId of each, that a source should give."""
    fmri, ids = trees.build_masked_betas(subject).astype(np.float32), trees.get_trial_stimuli(subject)
    if source == "takagi":
        masks = [trees.STREAMS.index(name) + 1 == trees.build_labels(subject).T for name in STREAM_ORDER]
        fmri = np.hstack([trees.build_volumes(subject).T[:, mask] for mask in masks]).astype(np.float32)
    if source == "algonauts":
        return np.stack([fmri[ids == index].mean(0) for index in np.unique(ids)]), np.unique(ids)
    return fmri / 300 if source in ("nsd", "takagi") else fmri, ids


@pytest.mark.parametrize("source", ["nsd", "mindeye2", "mindeye1", "takagi", "algonauts"])
def test_rows_match_their_images_and_captions(source, tmp_path):
    data = PreparedDataset(trees.PREPARED[source](tmp_path))
    assert (data.subjects, data.origin) == (["subj01", "subj02"], "real")
    for index, subject in enumerate(data.subjects, start=1):
        fmri, ids = build_expected_rows(source, index)
        splits = {split: data.trials(subject, split) for split in SPLITS}
        assert sum(map(len, splits.values())) == len(ids)
        assert set(splits["test"].stimulus) == set(map(str, trees.SHARED_IDS))
        assert len(set(splits["validation"].stimulus)) == (4 if source == "mindeye1" else 2)
        for trials in splits.values():
            for stimulus in set(trials.stimulus):
                rows = trials.fmri[np.array(trials.stimulus) == stimulus]
                np.testing.assert_allclose(rows, fmri[ids == int(stimulus)], rtol=1e-6)
    nsd_ids = [int(stimulus) for stimulus in data.stimuli]
    assert data.captions(data.stimuli) == [trees.build_captions(index) for index in nsd_ids]
    assert data.get_attribute("nsd_id", data.stimuli) == nsd_ids
    assert data.get_attribute("coco_id", data.stimuli) == trees.COCO_IDS[nsd_ids].tolist()
    for stimulus, content in data.images(data.stimuli):
        np.testing.assert_array_equal(Image.open(io.BytesIO(content)), trees.build_image(int(stimulus)))


def test_output_is_independent_of_betas_format_and_order_file(tmp_path):
    results = [
        read_files(
            prepare("nsd", trees.write_nsd_tree(tmp_path / f"in{n}", [1], *options), tmp_path / f"out{n}", subjects=[1])
        )
        for n, options in enumerate([("nifti", "design"), ("hdf5", "design"), ("nifti", "responses"), ("hdf5", "both")])
    ]
    assert len(results[0]) > 10
    assert all(result == results[0] for result in results)


def test_runs_come_from_the_responses_or_the_session_length(tmp_path):
    root = trees.write_nsd_tree(tmp_path, [1], "nifti", "responses")
    path = root / "nsddata/ppdata/subj01/behav/responses.tsv"
    runs = np.arange(trees.TRIAL_COUNT) // 8 % 4 + 1
    pd.read_csv(path, sep="\t").assign(RUN=runs).to_csv(path, sep="\t", index=False)
    source = nsd.read(root, subjects=[1], no_images=True, simulated=True)
    assert source.subjects[0].trials.run.tolist() == runs.astype(str).tolist()
    assert (source.simulated, source.real) == (True, False)
    assert nsd_release.get_run_numbers(1500)[[0, 62, 63, 124, 125, 749, 750]].tolist() == [1, 1, 2, 2, 3, 12, 1]


def test_nsd_stores_voxels_and_sessions_and_logs_differences(tmp_path, caplog):
    caplog.set_level("INFO")
    root = trees.write_nsd_tree(tmp_path / "nsd", [4])
    data = PreparedDataset(prepare("nsd", root, tmp_path / "data", subjects=["subj04"], sessions=2, no_images=True))
    voxels, labels = data.voxels("subj04"), trees.build_labels(4)
    np.testing.assert_array_equal(voxels.coordinates, np.argwhere(labels > 0))
    np.testing.assert_allclose(voxels.affine, trees.AFFINE)
    assert voxels.regions == [trees.STREAMS[label - 1] for label in labels[labels > 0]]
    assert (voxels.grid, voxels.region_order, data.has_images) == (trees.GRID, STREAM_ORDER, False)
    shared = np.flatnonzero(np.isin(trees.get_trial_stimuli(4), trees.SHARED_IDS)[:64])
    assert data.trials("subj04", "test").session == [str(trial // 32 + 1) for trial in shared]
    assert f"lateral {(labels == 6).sum()}" in caplog.text
    assert "32 here, but 750 in the release" in caplog.text


def test_atlas_region_names_come_from_the_color_table(tmp_path):
    root = trees.write_nsd_tree(tmp_path / "nsd", [1])
    labels = trees.build_labels(9).clip(max=2).astype(np.int16)
    trees.save_nifti(root / "nsddata/ppdata/subj01/func1pt8mm/roi/Kastner2015.nii.gz", labels)
    trees.create_parent_directory(root / "nsddata/freesurfer/subj01/label/Kastner2015.mgz.ctab").write_text(
        "0 Unknown\n1 V1v\n2 V1d\t\n"
    )
    data = PreparedDataset(prepare("nsd", root, tmp_path / "data", subjects=[1], atlas="Kastner2015"))
    assert data.voxels("subj01").regions == [["V1v", "V1d"][label - 1] for label in labels[labels > 0]]


def test_coco_captions_are_matched_by_coco_id_never_by_nsd_id(tmp_path):
    data = PreparedDataset(trees.PREPARED["nsd"](tmp_path))
    matched = data.match_captions(read_captions(next(tmp_path.rglob("captions_train2017.json"))))
    assert matched == {name: trees.build_captions(int(name)) for name in data.stimuli if int(name) % 7}


@pytest.mark.parametrize("source", ["mindeye2", "mindeye1", "takagi", "algonauts"])
def test_nsd_option_sets_the_annotation_directory(source, tmp_path):
    root = getattr(trees, f"write_{source}_tree")(tmp_path / "copy", [5])
    for name in ("nsddata", "nsddata_stimuli"):
        (root / name).rename(trees.create_parent_directory(tmp_path / "nsd" / name))
    options = ["--nsd", tmp_path / "nsd", "--subjects", 5, "--no_images", "--out", tmp_path / "data"]
    main(["prepare", source, *map(str, [root, *options])])
    data = PreparedDataset(tmp_path / "data")
    assert (data.subjects, data.has_images) == (["subj05"], False)
    assert set(data.stimuli) == set(map(str, trees.get_trial_stimuli(5)))


def test_copies_of_one_subject_have_different_fingerprints(tmp_path):
    sources = ["nsd", "takagi", "mindeye1", "mindeye2"]
    voxels = [PreparedDataset(trees.PREPARED[source](tmp_path / source)).voxels("subj01") for source in sources]
    assert len({len(entry.regions) for entry in voxels}) == 1
    assert len({entry.fingerprint for entry in voxels}) == len(sources)


def test_all_missing_files_are_listed_at_once(tmp_path):
    root = trees.write_nsd_tree(tmp_path / "nsd", [1])
    deleted_paths = [
        next(root.rglob(name)) for name in ("*session02*", "streams.nii.gz", "captions_val*", "nsd_stimuli.hdf5")
    ]
    for path in deleted_paths:
        path.unlink()
    with pytest.raises(FileNotFoundError, match="4 needed") as error:
        prepare("nsd", root, tmp_path / "data", subjects=[1])
    assert all(str(path) in str(error.value) for path in deleted_paths)


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("nsd", "betas_session02.nii.gz"),
        ("nsd", "nsd_expdesign.mat"),
        ("nsd", "nsd_stimuli.hdf5"),
        ("nsd", "captions_val2017.json"),
        ("nsd", "streams.nii.gz"),
        ("mindeye2", "1.tar"),
        ("mindeye1", "train_subj01_1.tar"),
        ("takagi", "subj01_early_betas_te.npy"),
    ],
)
def test_error_names_the_truncated_file(source, name, tmp_path):
    root = getattr(trees, f"write_{source}_tree")(tmp_path / "in", [1])
    path = next(root.rglob(name))
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(ValueError, match=f"{name} is truncated"):
        prepare(source, root, tmp_path / "data", subjects=[1])
    assert not (tmp_path / "data/yomind.json").exists()
    assert not list(tmp_path.glob("data/[!.]*"))  # finished blocks stay in a hidden directory, for resuming


@pytest.mark.parametrize("source", ["nsd", "takagi", "mindeye2"])
def test_time_index_is_acquisition_order(source, tmp_path):
    root = getattr(trees, f"write_{source}_tree")(tmp_path / "in", [1])
    data = PreparedDataset(prepare(source, root, tmp_path / "data", subjects=[1], no_images=True))
    splits = [data.trials("subj01", split) for split in SPLITS]
    actual = {int(index): int(name) for trials in splits for index, name in zip(trials.time_index, trials.stimulus)}
    assert actual == dict(enumerate(trees.get_trial_stimuli(1)))


def test_conflicting_responses_and_design_are_rejected(tmp_path):
    root = trees.write_nsd_tree(tmp_path / "nsd", [1], order="both")
    path = next(root.rglob("responses.tsv"))
    table = pd.read_csv(path, sep="\t")
    table.assign(**{"73KID": table["73KID"] - 1}).to_csv(path, sep="\t", index=False)
    with pytest.raises(ValueError, match="disagree on the images of betas_session01"):
        prepare("nsd", root, tmp_path / "data", subjects=[1])
    table.drop(index=40).to_csv(path, sep="\t", index=False)
    with pytest.raises(ValueError, match=r"session02.nii.gz has 32 trials, but .*responses.tsv has 31"):
        prepare("nsd", root, tmp_path / "data", subjects=[1])


def test_pickled_image_table_requires_allow_pickle(tmp_path):
    root = trees.write_nsd_tree(tmp_path / "nsd", [1])
    expected = read_files(prepare("nsd", root, tmp_path / "first", subjects=[1]))
    table = next(root.rglob("nsd_stim_info_merged.csv"))
    pd.read_csv(table).to_pickle(table.with_suffix(".pkl"))
    table.unlink()
    with pytest.raises(FileNotFoundError, match="nsd_stim_info_merged.csv"):
        prepare("nsd", root, tmp_path / "data", subjects=[1])
    assert read_files(prepare("nsd", root, tmp_path / "data", subjects=[1], allow_pickle=True)) == expected


def test_training_duplicate_of_a_shared_image_is_omitted(tmp_path):
    root = trees.write_algonauts_tree(tmp_path / "in", [1])
    shared, unique = trees.SUBJECT_IMAGES[0, [0, -1]]
    shutil.copy(next(root.rglob(f"*nsd-{shared:05d}.png")), next(root.rglob(f"*nsd-{unique:05d}.png")))
    data = PreparedDataset(prepare("algonauts", root, tmp_path / "data", subjects=[1]))
    stimuli = {stimulus for split in SPLITS for stimulus in data.trials("subj01", split).stimulus}
    assert stimuli == set(map(str, trees.SUBJECT_IMAGES[0, :-1]))


def test_mindeye2_limits_sessions_in_both_splits_and_reads_regions(tmp_path):
    root = trees.write_mindeye2_tree(tmp_path / "in", [1])
    labels, voxel_count = trees.build_labels(1), trees.build_masked_betas(1).shape[1]
    for index, name in enumerate(["V1", "V2", "V3", "V4", "higher_vis"]):
        trees.save_hdf5(root / "brain_region_masks.hdf5", f"subj01/{name}", np.arange(voxel_count) % 5 == index)
    data = PreparedDataset(prepare("mindeye2", root, tmp_path / "data", subjects=[1], sessions=2))
    assert [set(data.trials("subj01", split).session) for split in ("train", "test")] == [{"1", "2"}] * 2
    assert data.voxels("subj01").regions[:6] == ["V1", "V2", "V3", "V4", "higher_vis", "V1"]

    for atlas, volume in (("streams", labels), ("nsdgeneral", labels.clip(max=1))):
        trees.save_nifti(root / f"nsddata/ppdata/subj01/func1pt8mm/roi/{atlas}.nii.gz", volume.astype(np.int16))
    data = PreparedDataset(prepare("mindeye2", root, tmp_path / "streams", subjects=[1]))
    assert data.voxels("subj01").regions == [trees.STREAMS[label - 1] for label in labels[labels > 0]]
