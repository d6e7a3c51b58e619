"""The dataset directory: reading it, rewriting it, and interrupting its writer."""

import hashlib
import json
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

from dataset_scripts import lazy_array, shards, writer
from dataset_scripts.lazy_array import LazyArray
from dataset_scripts.prepare import prepare
from dataset_scripts.records import SPLITS, Recording, SourceDataset, SourceSubject, Voxels, build_trial_frame
from dataset_scripts.resplit import resplit
from dataset_scripts.store import PreparedDataset, Trials
from tests.data import trees
from tests.data.trees import read_files


@pytest.fixture
def data(tmp_path):
    return PreparedDataset(trees.PREPARED["table"](tmp_path))


@pytest.fixture
def load_dataset(tmp_path):
    return lambda path, *name, **options: datasets.load_dataset(str(path), *name, cache_dir=tmp_path / "hf", **options)


def test_load_dataset_matches_prepared_dataset(data, load_dataset):
    all_subjects = load_dataset(data.root)
    for split in SPLITS:
        expected = [data.trials(subject, split) for subject in data.subjects]
        assert all_subjects[split]["fmri"] == [row for trials in expected for row in trials.fmri[:].tolist()]
        assert all_subjects[split]["stimulus"] == [name for trials in expected for name in trials.stimulus]
    streamed = list(load_dataset(data.root, "sub2", split="test", streaming=True))
    assert [(row["subject"], row["session"]) for row in streamed] == [
        ("sub2", session) for session in expected[1].session
    ]
    for row in load_dataset(data.root, "stimuli", split="train"):
        index = int(row["stimulus"].removesuffix(".png"))
        np.testing.assert_array_equal(row["image"], trees.build_image(index))
        assert row["captions"] == trees.build_captions(index)
    assert data.simulated
    assert "The brain data is simulated" in (data.root / "README.md").read_text()


@pytest.mark.parametrize(("trials", "voxels"), [(45_000, 1), (300, 27_638), (6, shards.MAX_GROUP_VALUES - 1)])
def test_rows_read_by_offset_equal_written_rows(trials, voxels, tmp_path):
    rng = np.random.default_rng(0)
    fmri = rng.random((trials, voxels), np.float32)
    table = pd.DataFrame({"stimulus": ["a"] * trials, "session": "1", "run": "", "time_index": range(trials)})
    paths = [
        tmp_path / shards.write_trials(tmp_path, str(index), "s", table.iloc[part], fmri[part]).path
        for index, part in enumerate([slice(1), slice(1, None)])
    ]
    stored = pickle.loads(pickle.dumps(shards.open_fmri_column(paths, voxels)))
    for index in (slice(None), slice(0), slice(None, None, -2), -1, rng.integers(trials, size=9), fmri[:, 0] > 0.5):
        np.testing.assert_array_equal(stored[index], fmri[index], strict=True)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"max_rows_per_page": 16}, RuntimeError),
        ({"compression": "snappy"}, ValueError),
        ({"use_dictionary": True}, ValueError),
        ({"use_byte_stream_split": ["fmri.list.element"]}, ValueError),
    ],
)
def test_writer_rejects_parquet_layout_without_row_offsets(options, error, tmp_path, monkeypatch):
    write_table = pq.write_table
    monkeypatch.setattr(pq, "write_table", lambda *arguments, **defaults: write_table(*arguments, **defaults | options))
    fmri = np.random.default_rng(0).random((64, 100), np.float32)
    fmri[:8] = 0  # a shifted read of the first row would still be correct
    table = pd.DataFrame({"stimulus": "a", "session": "1", "run": "", "time_index": range(64)})
    with pytest.raises(error, match="Parquet layout|uncompressed, plain floats"):
        shards.write_trials(tmp_path, "trials", "s", table, fmri)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"count": 2', '"count": 1', "fmri must be 1 uncompressed"),
        ('"count": 2', '"count": "two"', "no valid subjects.s.voxels.count"),
        ('"credit"', '"renamed"', "no valid credit"),
        ('"shards/stimuli', '"shards/../../stimuli', "no valid stimuli.0.path"),
        ('"shards/stimuli', '"/shards/stimuli', "no valid stimuli.0.path"),
    ],
)
def test_reader_rejects_invalid_manifest(old, new, message, tmp_path):
    path = write_rows(tmp_path).root / "yomind.json"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(ValueError, match=message):
        PreparedDataset(path.parent).trials("s", "train")


@pytest.mark.parametrize("count", [0, 2, 3, 9])
def test_take_first_returns_leading_trials(count):
    fmri = np.arange(6, dtype=np.float32).reshape(3, 2)
    trials = Trials(list("abc"), list("112"), LazyArray.from_array(fmri))
    first = trials.take_first(count)
    assert (first.stimulus, first.session) == (list("abc"[:count]), list("112"[:count]))
    np.testing.assert_array_equal(first.fmri[:], fmri[:count], strict=True)
    with pytest.raises(ValueError, match="not -1"):
        trials.take_first(-1)


def test_images_are_yielded_once_and_match_their_hashes(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "STIMULI_PER_STEP", 50)
    monkeypatch.setattr(writer, "IMAGE_BYTES_PER_SHARD", 1)
    data = PreparedDataset(trees.PREPARED["table"](tmp_path))
    requested = data.stimuli[::-3] * 2
    files = {name: (tmp_path / "images" / name).read_bytes() for name in requested}
    assert sorted(data.images(requested)) == sorted(files.items())
    assert data.get_image_hashes(requested) == [hashlib.sha256(files[name]).hexdigest() for name in requested]


def test_overwritten_dataset_never_returns_stale_rows(data, load_dataset, tmp_path):
    old, cached = data.trials("sub1", "test"), load_dataset(data.root, "sub1", split="test")["fmri"][0]
    voxel_fingerprint = data.voxels("sub1").fingerprint
    assert voxel_fingerprint != data.voxels("sub2").fingerprint
    np.save(tmp_path / "scans/sub1/betas.npy", -trees.build_masked_betas(1).astype(np.float32))
    with pytest.raises(FileExistsError, match="overwrite"):
        prepare("table", tmp_path / "scans", data.root)
    (data.root / "notes.txt").write_text("user")
    new = PreparedDataset(prepare("table", tmp_path / "scans", data.root, overwrite=True))
    assert load_dataset(data.root, "sub1", split="test")["fmri"][0] == [-value for value in cached]
    assert new.trials("sub1", "test").fmri[0].tolist() == [-value for value in cached]
    assert new.voxels("sub1").fingerprint == voxel_fingerprint
    assert (data.root / "notes.txt").read_text() == "user"
    with pytest.raises(FileNotFoundError, match="replaced or deleted while in use"):
        old.fmri[0]


def test_overwrite_replaces_shards_symlink_and_preserves_its_target(data, tmp_path):
    link_target = (data.root / "shards").rename(tmp_path / "other disk")
    (data.root / "shards").symlink_to(link_target)
    old = read_files(link_target)
    prepare("table", tmp_path / "scans", data.root, overwrite=True)
    assert read_files(data.root) == read_files(prepare("table", tmp_path / "scans", tmp_path / "clean"))
    assert read_files(link_target) == old


def test_reader_rejects_damaged_and_newer_datasets(data, load_dataset):
    next(data.root.glob("shards/subject000/test-*")).unlink()
    path = next(data.root.glob("shards/subject000/validation-*"))
    path.write_bytes(path.read_bytes()[:-1])
    assert len(PreparedDataset(data.root).trials("sub1", "train")) > 0
    with pytest.raises(FileNotFoundError, match="is incomplete"):
        data.trials("sub1", "test")
    with pytest.raises(FileNotFoundError):
        load_dataset(data.root)
    with pytest.raises(ValueError, match=f"{path.name} is truncated"):
        data.trials("sub1", "validation")
    (data.root / "yomind.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(ValueError, match="format version 99"):
        PreparedDataset(data.root)
    (data.root / "yomind.json").unlink()
    with pytest.raises(FileNotFoundError, match="not a complete dataset"):
        PreparedDataset(data.root)


KILLED_PREPARE_SCRIPT = """
import os, signal, sys
import pyarrow.parquet
from dataset_scripts.prepare import prepare

def write_table(table, path, write=pyarrow.parquet.write_table, **options):
    write(table, path, **options)
    if path.parent.name == "subject001" and path.name.startswith("test-00001"):
        os.truncate(path, 100)
        os.kill(os.getpid(), signal.SIGKILL)

pyarrow.parquet.write_table = write_table
prepare("nsd", sys.argv[1], sys.argv[2], subjects=[1, 2])
"""


def test_killed_prepare_publishes_nothing_and_resumes(tmp_path, monkeypatch):
    root, out = trees.write_nsd_tree(tmp_path / "nsd"), tmp_path / "data"
    assert subprocess.run([sys.executable, "-c", KILLED_PREPARE_SCRIPT, root, out]).returncode == -signal.SIGKILL
    assert not list(out.glob("[!.]*"))
    # Four sessions were finished, but one of them has changed since.
    trees.save_nifti(next(root.glob("*/*/subj01/**/betas_session01.nii.gz")), trees.build_volumes(2)[..., :32])
    expected = read_files(prepare("nsd", root, tmp_path / "clean", subjects=[1, 2]))
    reads, inspect_voxels = [], writer.inspect_voxels
    monkeypatch.setattr(writer, "inspect_voxels", lambda *args: reads.append(Path(args[-1])) or inspect_voxels(*args))
    assert read_files(prepare("nsd", root, out, subjects=[1, 2])) == expected
    assert [(path.parts[-4], path.name[13:15]) for path in reads] == [
        ("subj01", "01"),
        ("subj02", "02"),
        ("subj02", "03"),
    ]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["clean", "data", "nsd"]


def test_resplit_changes_only_the_split_of_each_stimulus(tmp_path):
    def read_sorted_rows(data):
        parts = [data.trials("subj02", split) for split in SPLITS]
        return sorted(row for part in parts for row in zip(part.stimulus, part.session, part.fmri[:].tolist()))

    data = PreparedDataset(trees.PREPARED["nsd"](tmp_path))
    splits = {name: "train" if int(name) % 5 else "test" for name in data.stimuli}
    copy = PreparedDataset(resplit(data, splits, tmp_path / "copy"))
    assert read_sorted_rows(copy) == read_sorted_rows(data)
    held_out = [{int(name) % 5 == 0 for name in copy.trials("subj02", split).stimulus} for split in SPLITS]
    assert held_out == [{False}, {False}, {True}]
    assert dict(copy.images(data.stimuli)) == dict(data.images(data.stimuli))
    assert copy.get_attribute("coco_id", data.stimuli) == data.get_attribute("coco_id", data.stimuli)
    assert copy.captions(data.stimuli) == data.captions(data.stimuli)
    assert copy.voxels("subj02").fingerprint == data.voxels("subj02").fingerprint


def write_rows(directory, subject_name="s", units="as given", **options):
    """Write 60 rows in two recordings, each with its index as its value. Every fifth is a rest."""
    stimuli = [f"n{index}" if index % 5 else "" for index in range(60)]
    table = build_trial_frame(stimuli, np.arange(60) // 30, "", np.arange(60) // 10 % 3)
    fmri = np.arange(60.0).repeat(2).reshape(60, 2)
    (directory / "input").write_text("")
    recordings = [
        Recording(LazyArray.from_array(fmri[part]), table[part], [directory / "input"]) for part in np.s_[:25, 25:]
    ]
    source = SourceDataset(
        "table", "", "", [SourceSubject(subject_name, Voxels(["all"] * 2, units=units), recordings)], **options
    )
    return PreparedDataset(writer.write_dataset(source, directory / "data"))


def test_runs_and_acquisition_order_are_stored_and_survive_resplit(tmp_path, monkeypatch):
    monkeypatch.setattr(lazy_array, "BLOCK_VALUES", 14)
    data = write_rows(tmp_path, real=True)
    splits = {name: SPLITS[index % 3] for index, name in enumerate(data.stimuli)}
    for dataset in (data, PreparedDataset(resplit(data, splits, tmp_path / "copy"))):
        assert dataset.origin == "real"
        for trials in (dataset.trials("s", split) for split in SPLITS):
            assert trials.time_index == trials.fmri[:][:, 0].tolist() == sorted(trials.time_index)
            assert trials.run == [str(index // 10 % 3) for index in trials.time_index]
            assert trials.stimulus == [f"n{index}" for index in trials.time_index]


@pytest.mark.parametrize(("origin", "options"), [("real", {"real": True}), ("unstated", {})])
def test_card_reports_real_fmri_only_if_stated(origin, options, tmp_path):
    data = write_rows(tmp_path, **options)
    assert data.origin == origin
    assert ("real fMRI" in (data.root / "README.md").read_text()) == (origin == "real")


@pytest.mark.parametrize(("source", "expected"), [("table", "unstated"), ("nsd", "real"), ("dir", "real")])
def test_origin_of_a_manifest_without_one_follows_its_source(source, expected, tmp_path):
    path = write_rows(tmp_path).root / "yomind.json"
    manifest = json.loads(path.read_text()) | {"source": source}
    del manifest["origin"]
    path.write_text(json.dumps(manifest))
    assert PreparedDataset(path.parent).origin == expected


def test_card_table_shows_names_and_units_literally(tmp_path):
    card = (write_rows(tmp_path, "sub_01\n[x](y)", "a | b\n<i>").root / "README.md").read_text()
    assert r"| sub_01 \[x\](y) | 2 | a \| b &lt;i&gt; | " in card


@pytest.mark.parametrize("pattern", ["subject000/test-*", "subject000/voxels-*", "stimuli/*"])
def test_reader_rejects_corrupt_shard_of_unchanged_size(pattern, tmp_path):
    def read_all():
        data = PreparedDataset(tmp_path / "data")
        return data.trials("s", "test"), data.voxels("s"), data.stimuli

    path = next(write_rows(tmp_path).root.glob(f"shards/{pattern}"))
    read_all()
    content = bytearray(path.read_bytes())
    content[len(content) // 4] ^= 1
    path.write_bytes(content)
    with pytest.raises(ValueError, match=f"{path.name} is damaged"):
        read_all()


@pytest.mark.parametrize(("limit", "unit"), [("MAX_TRIALS", "60 trials"), ("MAX_STIMULI", "48 stimuli")])
def test_size_limit_error_states_count_and_limit(limit, unit, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, limit, 40)
    with pytest.raises(ValueError, match=f"has {unit}, and the limit is 40"):
        write_rows(tmp_path)


def test_resplit_of_a_released_dataset_keeps_session_order_and_invents_no_time_index(tmp_path):
    data = PreparedDataset(Path(__file__).parents[1] / "fixtures/format1/dataset")
    splits = {name: SPLITS[index % 3] for index, name in enumerate(data.stimuli)}
    copy = PreparedDataset(resplit(data, splits, tmp_path / "copy"))
    old, new = data.trials("sim01", "train"), copy.trials("sim01", "train")
    assert old.time_index is new.time_index is None
    assert new.session == sorted(new.session)
    assert [name for name in new.stimulus if name in old.stimulus] == [n for n in old.stimulus if splits[n] == "train"]
    assert copy.get_image_fingerprints(data.stimuli) == data.get_image_fingerprints(data.stimuli)


def test_surface_geometry_is_stored_and_fingerprinted(tmp_path):
    def build_voxels(start):
        structure = {"name": "cortex_left", "vertex_count": 10, "ranges": [[start, start + 2]]}
        return Voxels(["a", "a"], surface={"format": "gifti", "structures": [structure], "grid": None, "affine": None})

    fmri = np.random.default_rng(0).random((8, 2), np.float32)
    recording = Recording(
        LazyArray(fmri.shape, fmri.__getitem__), build_trial_frame(list("abcdefgh"), 1, ""), [Path(__file__)]
    )
    source = SourceDataset("table", "", "", [SourceSubject("s", build_voxels(0), [recording])])
    stored = PreparedDataset(writer.write_dataset(source, tmp_path / "data")).voxels("s")
    assert stored.surface == build_voxels(0).surface
    assert stored.fingerprint == build_voxels(0).fingerprint != build_voxels(1).fingerprint
