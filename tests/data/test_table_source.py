"""A lab's own data: every kind of betas file, regions, splits, and error messages."""

import json
import pickle
import shutil
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
import pytest
import scipy.io
from PIL import Image

from dataset_scripts import lazy_array
from dataset_scripts.betas import read_betas
from dataset_scripts.prepare import prepare
from dataset_scripts.records import SPLITS
from dataset_scripts.store import PreparedDataset
from tests.data import trees
from yomind.cli import main

VOLUMES, LABELS, MASKED = (
    trees.build_volumes().astype(np.float32),
    trees.build_labels(),
    trees.build_masked_betas().astype(np.float32),
)
IS_SHARED = np.isin(trees.get_trial_stimuli(1), trees.SHARED_IDS)
HAXBY = Path(__file__).parents[2].parent / "shared/data/haxby"


def save_scaled_nifti(path):
    image = nibabel.Nifti1Image(
        (trees.build_volumes() - 10).astype(">i2"), trees.AFFINE, nibabel.Nifti1Header(endianness=">")
    )
    image.set_data_dtype(">i2")
    image.header.set_slope_inter(1, 10)
    nibabel.save(image, path)


WRITERS = {
    "betas.npy": lambda path: np.save(path, np.asfortranarray(MASKED).astype(">f8")),
    "Betas.npy": lambda path: np.save(path, VOLUMES),
    "betas.nii.gz": lambda path: trees.save_nifti(path, VOLUMES),
    "betas.nii": save_scaled_nifti,
    "BETAS.nii": lambda path: trees.save_nifti(path, VOLUMES[:, :, :, None]),  # AFNI's bucket
    "TYPED_FITHRF_GLMDENOISE_RR.npy": lambda path: np.save(path, {"betasmd": VOLUMES, "R2": LABELS}),
    "TYPED_FITHRF_GLMDENOISE_RR.hdf5": lambda path: trees.save_hdf5(path, "betasmd", VOLUMES),
    "TYPED_FITHRF_GLMDENOISE_RR.mat": lambda path: save_matlab_73(
        path, VOLUMES.T, chunks=(7, 3, 2, 5), compression="gzip"
    ),
    "betas.mat": lambda path: scipy.io.savemat(path, {"modelmd": VOLUMES}),
    "betas.hdf5": lambda path: trees.save_hdf5(path, "betasmd", MASKED.T[:, None, None]),
    "BETAS.MAT": lambda path: save_matlab_73(path, MASKED[:, None, None]),
}


def save_matlab_73(path, array, **options):
    h5py = pytest.importorskip("h5py")
    with h5py.File(path, "w", userblock_size=512) as file:
        file.create_dataset("modelmd", data=array, **options)


@pytest.fixture
def scans(tmp_path, monkeypatch):
    monkeypatch.setattr(lazy_array, "BLOCK_VALUES", 25 * MASKED.shape[1])  # blocks that span sessions
    return trees.write_table_tree(tmp_path)


def prepare_table(scans, **options):
    return PreparedDataset(prepare("table", scans, scans.parent / "data", overwrite=True, **options))


def edit_trials(path, change):
    change(pd.read_csv(path, dtype=str)).to_csv(path, index=False)


def list_split_stimuli(data):
    return [{name for subject in data.subjects for name in data.trials(subject, split).stimulus} for split in SPLITS]


@pytest.mark.parametrize("name", WRITERS)
def test_every_betas_format_gives_the_same_rows(name, scans):
    directory = scans / "sub1"
    (directory / "betas.npy").unlink()
    WRITERS[name](directory / name)
    trees.save_nifti(directory / "mask.nii.gz", LABELS.astype(np.int16))
    data = prepare_table(scans, subjects=["sub1"], allow_pickle=True)
    np.testing.assert_array_equal(data.trials("sub1", "test").fmri, MASKED[IS_SHARED])

    voxels = data.voxels("sub1")
    betas = read_betas(directory / name, allow_pickle=True, coordinates=voxels.coordinates.tolist(), grid=voxels.grid)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(betas.fmri))[[50, 3, 50]], MASKED[[50, 3, 50]])
    np.testing.assert_array_equal(read_betas(directory / name, directory / "mask.nii.gz", True).fmri, MASKED)


def test_pickled_betas_require_allow_pickle(scans, tmp_path):
    class Payload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "opened",)

    np.save(scans / "sub1/betas.npy", {"betasmd": Payload()})
    with pytest.raises(ValueError, match="set allow_pickle"):
        prepare_table(scans)
    assert not (tmp_path / "opened").exists()


def test_label_mask_gives_regions(scans):
    directory = scans / "sub1"
    (directory / "regions.txt").unlink()
    assert set(prepare_table(directory).voxels("sub1").regions) == {"all"}
    trees.save_nifti(directory / "mask.nii.gz", LABELS.astype(np.float32))
    assert prepare_table(directory).voxels("sub1").regions == [f"label{label}" for label in LABELS[LABELS > 0]]
    pd.DataFrame({"index": range(1, 8), "name": trees.STREAMS}).to_csv(directory / "labels.tsv", sep="\t", index=False)
    voxels = prepare_table(directory).voxels("sub1")
    assert voxels.regions == [trees.STREAMS[label - 1] for label in LABELS[LABELS > 0]]
    assert voxels.region_order == trees.STREAMS


@pytest.mark.parametrize(
    ("mask", "affine", "message"),
    [
        (LABELS.T, trees.AFFINE, r"mask.nii.gz is on another grid than .*betas.nii.gz: its shape"),
        (LABELS, np.diag([-1.8, 1.8, 1.8, 1]), r"mask.nii.gz is on another grid than .*betas.nii.gz: its affine"),
        (LABELS / 10, trees.AFFINE, "mask.nii.gz holds fractions"),
        (LABELS.clip(max=0), trees.AFFINE, "mask.nii.gz selects no voxel"),
    ],
)
def test_invalid_mask_is_rejected(mask, affine, message, scans):
    (scans / "sub1/betas.npy").unlink()
    trees.save_nifti(scans / "sub1/betas.nii.gz", VOLUMES)
    trees.save_nifti(scans / "sub1/mask.nii.gz", mask.astype(np.float32), affine)
    with pytest.raises(ValueError, match=message):
        prepare_table(scans)


def truncate_file(path, size):
    path.write_bytes(path.read_bytes()[:size])


IMAGE = f"images/{trees.get_trial_stimuli(1)[0]}.png"


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda root: truncate_file(root / "scans/sub1/betas.npy", -8), "betas.npy is truncated"),
        (lambda root: truncate_file(root / "scans/sub1/betas.npy", 0), "betas.npy is truncated"),
        (lambda root: truncate_file(root / IMAGE, 60), f"{IMAGE} .* is truncated"),
        (lambda root: (root / IMAGE).unlink(), f"images has no image for 1 of the stimuli: {Path(IMAGE).name}"),
        (lambda root: truncate_file(root / "captions.json", 500), "captions.json is truncated"),
        (lambda root: (root / "captions.json").write_text('{"x.png": "A cat."}'), "captions.json names x.png"),
        (lambda root: (root / "scans/sub1/regions.txt").write_text("a\nb\n"), "regions.txt has 2 names"),
        (
            lambda root: np.save(root / "scans/sub1/betas.npy", MASKED[1:]),
            "trials.csv has 96 rows, but the betas have 95",
        ),
        (lambda root: (root / "scans/sub2/betas.npy").unlink(), "sub2 has no betas"),
        (lambda root: (root / "scans/sub2").rename(root / "scans/stimuli"), "cannot be named 'stimuli'"),
    ],
)
def test_invalid_input_is_reported_and_writes_no_dataset(corrupt, message, scans, tmp_path):
    corrupt(tmp_path)
    options = ["--images", tmp_path / "images", "--captions", tmp_path / "captions.json", "--out", tmp_path / "data"]
    with pytest.raises(SystemExit, match=message):
        main(["prepare", "table", *map(str, [scans, *options])])
    assert not (tmp_path / "data").exists()


def test_missing_image_is_not_replaced_by_another_stimulus_of_its_stem(scans, tmp_path):
    name = Path(IMAGE).with_suffix(".jpg").name
    edit_trials(scans / "sub1/trials.csv", lambda table: table.assign(stimulus=[name, *table.stimulus[1:]]))
    with pytest.raises(FileNotFoundError, match=f"no image for 1 of the stimuli: {name}"):
        prepare_table(scans, images=tmp_path / "images")


@pytest.mark.parametrize(
    ("shape", "unit"), [((2000, 2000, 2000, 2), "voxels per volume"), ((1, 1, 1, 10**7), "trials")]
)
def test_oversized_header_is_rejected_before_reading(shape, unit, tmp_path):
    header = nibabel.Nifti2Header()
    header.set_data_shape(shape)
    (tmp_path / "betas.nii").write_bytes(header.binaryblock + bytes(4))
    with pytest.raises(ValueError, match=f"betas.nii has .* {unit}, and the limit is"):
        read_betas(tmp_path / "betas.nii", coordinates=[[0, 0, 0]], grid=shape[:3])


def test_corrupt_gzip_checksum_is_detected(tmp_path):
    path = tmp_path / "betas.nii.gz"
    trees.save_nifti(path, VOLUMES)
    content = bytearray(path.read_bytes())
    content[-6] ^= 1  # in the checksum
    path.write_bytes(content)
    with pytest.raises(ValueError, match="betas.nii.gz is truncated, damaged"):
        read_betas(path, coordinates=[[0, 0, 0]], grid=trees.GRID)


def test_voxels_without_signal_are_kept_and_counted(scans):
    betas = MASKED.copy()
    betas[:, 0], betas[:, 1], betas[:, 2], betas[32:64, 3] = np.nan, np.inf, 7, np.nan
    betas[:, 4] = np.arange(len(betas)) // 25  # constant in each block, but not overall
    np.save(scans / "sub1/betas.npy", betas)
    data = prepare_table(scans)
    np.testing.assert_array_equal(data.trials("sub1", "test").fmri, np.nan_to_num(betas, posinf=0)[IS_SHARED])
    counts = json.loads((data.root / "yomind.json").read_text())["subjects"]["sub1"]["voxels"]
    assert (counts["constant"], counts["always_missing"], counts["missing_in_some_sessions"]) == (1, 2, 1)
    betas[:, :2] = 0
    np.testing.assert_array_equal(read_betas(scans / "sub1/betas.npy").fmri, betas)


@pytest.mark.parametrize(
    ("where", "location"), [(np.s_[40, 5], "trial 41, voxel 6"), (np.s_[:25, 5], "voxel 6"), (np.s_[:32], "trial 1,")]
)
def test_partial_nan_is_rejected(where, location, scans):
    betas = MASKED.copy()
    betas[where] = np.nan
    np.save(scans / "sub1/betas.npy", betas)
    with pytest.raises(ValueError, match=f"betas.npy has NaN or infinite values \\({location}"):
        prepare_table(scans)


def test_stimulus_in_two_splits_across_subjects_is_rejected(scans):
    name = f"{trees.SHARED_IDS[0]}.png"
    edit_trials(scans / "sub2/trials.csv", lambda t: t.assign(split=t.split.mask(t.stimulus == name, "train")))
    with pytest.raises(ValueError, match=f"{name} \\(test for sub1 and train for sub2\\)"):
        prepare_table(scans)


def test_duplicate_images_are_never_in_different_splits(scans, tmp_path):
    images, test, train = tmp_path / "images", trees.SUBJECT_IMAGES[0, 0], trees.SUBJECT_IMAGES[1, -1]
    Image.fromarray(trees.build_image(test)).save(images / f"{train}.png", "BMP")
    with pytest.raises(ValueError, match=f"{test}.png \\(test\\)"):
        prepare_table(scans, images=images)

    pairs = trees.SUBJECT_IMAGES[:2, trees.SHARED_IMAGE_COUNT :].T
    for first, second in pairs:
        shutil.copy(images / f"{first}.png", images / f"{second}.png")
    for path in scans.glob("*/trials.csv"):
        edit_trials(path, lambda table: table.drop(columns="split"))
    data = prepare_table(scans, images=images)
    train, validation, test = (set(data.get_image_hashes(sorted(names))) for names in list_split_stimuli(data))
    assert [len(train), len(validation), len(test), len(train | validation | test)] == [34, 2, 4, 40]


def test_sampled_splits_depend_only_on_training_stimulus_names(tmp_path):
    def draw_validation(stimuli, test, seed):
        rng = np.random.default_rng(seed)
        table = pd.DataFrame(
            {"stimulus": [*range(stimuli), *test], "split": ["train"] * stimuli + ["test"] * len(test)}
        )
        for subject in ("a", "b"):
            table.sample(frac=1, random_state=rng).to_csv(
                trees.create_parent_directory(tmp_path / f"in/{subject}/trials.csv")
            )
            np.save(tmp_path / f"in/{subject}/betas.npy", rng.normal(size=(len(table), 2)))
        data = prepare_table(tmp_path / "in")
        assert set(data.trials("a", "train").session) == {"1"}
        assert set(data.trials("a", "validation").stimulus) == set(data.trials("b", "validation").stimulus)
        return list_split_stimuli(data)[1]

    assert [len(draw_validation(count, [], 0)) for count in (10, 200, 7000)] == [2, 10, 300]
    assert draw_validation(200, ["x", "y"], 1) == draw_validation(200, ["z"], 2)


def test_bids_events_are_joined_in_run_and_onset_order(scans):
    directory = scans / "sub1"
    (directory / "trials.csv").unlink()
    for run, indices in zip(["01_run-2", "01_run-10", "02_run-1"], np.split(np.arange(trees.TRIAL_COUNT), 3)):
        events = [(4 * n, f"s{n}", 1) for n in indices] + [(-8, "n/a", -1), (6, "repeat", 2)]
        table = pd.DataFrame(events[::-1], columns=["onset", "stimulus_name", "event_type"])
        table.to_csv(
            trees.create_parent_directory(directory / f"func/sub-1_ses-{run}_events.tsv"), sep="\t", index=False
        )
    arguments = ["prepare", "table", str(directory), "--out", str(scans / "data"), "--stimulus_column", "stimulus_name"]
    with pytest.raises(SystemExit, match="102 events, 99 of them with a stimulus, but the betas have 96"):
        main(arguments)
    main([*arguments, "--where", "event_type=1"])
    trials = PreparedDataset(scans / "data").trials("sub1", "train")
    indices = [int(stimulus[1:]) for stimulus in trials.stimulus]
    np.testing.assert_array_equal(trials.fmri, MASKED[indices])
    assert trials.session == ["01" if index < 64 else "02" for index in indices]


@pytest.mark.parametrize("where", [["kind=a,b"], ["kind=a, b"], ["kind=a", "kind=b"]])
def test_where_accepts_multiple_values(where, scans):
    directory, out = scans / "sub1", scans / "data"
    (directory / "trials.csv").unlink()
    events = [(n, f"s{n}", "abc"[n % 3]) for n in range(trees.TRIAL_COUNT * 3 // 2)]
    pd.DataFrame(events, columns=["onset", "stimulus", "kind"]).to_csv(directory / "events.tsv", sep="\t", index=False)
    main(["prepare", "table", str(directory), "--out", str(out), *(f"--where={condition}" for condition in where)])
    assert set(PreparedDataset(out).stimuli) == {stimulus for _, stimulus, kind in events if kind != "c"}


def test_symlinked_subject_uses_the_link_name(scans, tmp_path):
    (tmp_path / "alice").symlink_to(scans / "sub1")
    assert prepare_table(tmp_path / "alice", subjects=["alice"]).subjects == ["alice"]


@pytest.mark.skipif(not HAXBY.exists(), reason="needs the reference data in ../shared")
def test_real_fmri_matches_nibabel(tmp_path):
    table = pd.read_csv(HAXBY / "sub01/trials.csv")
    volume, mask = (nibabel.load(HAXBY / f"sub01/{name}.nii.gz").get_fdata() for name in ("betas", "mask"))
    is_test = table.stimulus.notna() & (table.split == "test")
    data = PreparedDataset(prepare("table", HAXBY, tmp_path / "data"))
    trials = data.trials("sub01", "test")
    np.testing.assert_array_equal(trials.fmri, volume[mask > 0].T[is_test])
    assert data.captions(trials.stimulus) == [[caption] for caption in table.caption[is_test]]
