"""DIR and GOD, on generated bdpy files, the lab's own stimulus lists, and a file that bdpy wrote."""

import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from dataset_scripts.prepare import prepare
from dataset_scripts.records import SPLITS
from dataset_scripts.store import PreparedDataset
from tests.data import trees

REFERENCE_DATA = Path(__file__).parents[2].parent / "shared" / "data"
needs_shared = pytest.mark.skipif(not REFERENCE_DATA.exists(), reason="needs the reference data in ../shared")


def map_voxel_values_to_stimuli(data, subject, splits):
    trials = [data.trials(subject, split) for split in splits]
    return {row[1]: stimulus for part in trials for row, stimulus in zip(part.fmri[:], part.stimulus)}


def assert_trials_match(data, subject, names):
    for part, splits in (("Training", ["train", "validation"]), ("Test", ["test"])):
        rows, _, fmri = trees.build_dir_trials(part, names)
        assert map_voxel_values_to_stimuli(data, subject, splits) == dict(zip(fmri[:, 1], np.array(names[part])[rows]))


@pytest.mark.parametrize("release", ["first", "v2", "fmriprep"])
def test_each_release_gives_the_same_trials_and_regions(release, tmp_path):
    data = PreparedDataset(
        prepare("dir", trees.write_dir_tree(tmp_path / "in", release), tmp_path / "data", subjects=[3])
    )
    assert_trials_match(data, "sub-03", trees.DIR_NAMES)
    np.testing.assert_array_equal(data.trials("sub-03", "test").fmri, trees.build_dir_trials("Test")[2])
    assert data.origin == "real"
    voxels = data.voxels("sub-03")
    assert voxels.region_order == ["V1", "V2", "V3", "V4", "LOC", "FFA", "PPA", "other"]
    # FFA lies within LOC, and PPA shares two voxels with it.
    assert Counter(voxels.regions) == {"V1": 10, "V2": 10, "V3": 8, "V4": 7, "LOC": 11, "FFA": 6, "PPA": 6, "other": 2}
    assert data.get_attribute("category", ["n01518878_5958"]) == ["n01518878"]


def test_god_drops_imagery(tmp_path):
    _, ids, fmri = (np.concatenate(parts) for parts in zip(*map(trees.build_dir_trials, ("Training", "Test", "Test"))))
    ids[-16:] = np.nan
    columns = {"DataType": np.repeat([1, 2, 3], [64, 16, 16])[:, None], "stimulus_id": ids[:, None]}
    trees.save_bdpy(tmp_path / "in/Subject1.h5", fmri, columns)
    data = PreparedDataset(prepare("dir", tmp_path / "in", tmp_path / "data"))
    assert_trials_match(data, "Subject1", trees.DIR_NAMES)
    assert len(data.trials("Subject1", "test")) == 16


def test_images_and_captions_are_found_by_stem(tmp_path):
    data = PreparedDataset(trees.PREPARED["dir"](tmp_path))
    name = trees.DIR_NAMES["Training"][3]
    assert data.captions([name]) == [trees.build_captions(3)[:1]]
    assert dict(data.images([name])) == {name: next(tmp_path.rglob(f"{name}.JPEG")).read_bytes()}


def test_errors_name_missing_files_and_mixed_releases(tmp_path):
    root = trees.write_dir_tree(tmp_path / "in")
    (root / "stimulus_ImageNetTest.tsv").unlink()
    with pytest.raises(FileNotFoundError, match="stimulus_ImageNetTest.tsv"):
        prepare("dir", root, tmp_path / "data")
    next(root.glob("*Test*.h5")).unlink()
    with pytest.raises(FileNotFoundError, match="perceptionNaturalImageTest_VC_v2.h5"):
        prepare("dir", root, tmp_path / "data")
    with pytest.raises(ValueError, match="several releases"):
        prepare("dir", trees.write_dir_tree(root, "first"), tmp_path / "data")


@needs_shared
@pytest.mark.parametrize("release", ["first", "v2"])
def test_all_real_stimulus_ids_and_indices_give_their_names(release, tmp_path):
    table_paths = {part: REFERENCE_DATA / f"dir/stimulus_ImageNet{part}.tsv" for part in ("Training", "Test")}
    names = {part: [line.split()[0] for line in path.read_text().splitlines()] for part, path in table_paths.items()}
    root = trees.write_dir_tree(tmp_path / "in", release, names)
    for path in table_paths.values():
        shutil.copyfile(path, root / path.name)
    data = PreparedDataset(prepare("dir", root, tmp_path / "data"))
    assert len(data.stimuli) == 1250
    assert_trials_match(data, "sub-03", names)


@needs_shared
def test_file_written_by_bdpy_is_read(tmp_path):
    path = REFERENCE_DATA / "bdpy/sample_vmap.h5"
    h5py = pytest.importorskip("h5py")
    with h5py.File(path) as file:
        expected = {np.float32(row[1]): f"label-0{row[10]:.0f}" for row in file["dataset"][()]}
    data = PreparedDataset(prepare("dir", path, tmp_path / "data"))
    assert map_voxel_values_to_stimuli(data, "sample_vmap", SPLITS) == expected
    assert len(data.voxels("sample_vmap").regions) == 10
