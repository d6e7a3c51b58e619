"""`prepare laion` on a generated tree, and its download from a loopback S3 server."""

import io
import json
import shutil

import nibabel
import numpy as np
import pandas as pd
import pytest
from botocore.exceptions import ReadTimeoutError
from botocore.response import StreamingBody
from PIL import Image

from dataset_scripts.prepare import prepare
from dataset_scripts.sources import laion
from dataset_scripts.store import PreparedDataset
from tests.data.s3_server import serve_bucket

GRID = (4, 3, 2)
IMAGES = [f"image{index:02d}.jpg" for index in range(21)]  # the last is in neither part of the split
TEST_IMAGES = {"sub-01": IMAGES[:3], "sub-03": IMAGES[2:5], "shared": IMAGES[7:9]}
MASKS = {
    "laion/laion-EVC": [0, 1], "laion/laion-ventral": [2], "laion/laion-lateral": [3], "laion/laion-dorsal": [4],
    "face/FFA-1": [2, 9],
}  # fmt: skip


def create_parent(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def write_volume(path, values):
    nibabel.Nifti1Image(np.float32(values), np.eye(4)).to_filename(create_parent(path))


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """A beta is 100 times its image's index plus its voxel's index. Voxel 4 is NaN."""
    root, rng = tmp_path_factory.mktemp("laion"), np.random.default_rng(0)
    voxel_indices = np.arange(24).reshape(GRID)
    for subject in ("sub-01", "sub-03"):
        for name, voxels in MASKS.items():
            category, label = name.split("/")
            path = f"derivatives/rois/{subject}/{category}/{subject}_space-T1w_res-1pt8_label-{label}_mask.nii.gz"
            write_volume(root / path, np.isin(voxel_indices, voxels))
        for session, trial_count in ((1, 21), (2, 17), (31, 5)):
            stem = (
                f"derivatives/glmsingle-tedana/{subject}/ses-{session:02d}/func/{subject}_ses-{session:02d}_task-images"
            )
            images = rng.permutation(21)[:trial_count]
            betas = np.where(voxel_indices == 4, np.nan, voxel_indices)[..., None] + 100 * images
            write_volume(root / f"{stem}_space-T1w_stat-effect_desc-SingletrialBetas_statmap.nii.gz", betas)
            table = pd.DataFrame({"beta_index": range(trial_count), "label": np.take(IMAGES, images)})
            table = table.assign(session=session, run=table.index // 8 + 1)[::-1]
            table.to_csv(root / f"{stem}_desc-SingletrialBetas_trials.tsv", sep="\t", index=False)
    rows = [(image, source, f"{source} caption, {image}") for image in IMAGES for source in ("human", "ai")]
    captions = pd.DataFrame(rows, columns=["image_name", "source", "caption"])
    captions.to_csv(create_parent(root / "stimuli/task-images_desc-captions.csv"), index=False)
    for pool, test in TEST_IMAGES.items():
        variant = {"train_ids": [image for image in IMAGES[:20] if image not in test], "test_ids": test}
        create_parent(root / f"splits/{pool}/tau.json").write_text(json.dumps({"variants": [variant]}))
    return root


@pytest.fixture
def bucket(release):
    with serve_bucket("laion-fmri", read_files(release)):
        yield


def read_files(root):
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in root.rglob("*") if path.is_file()}


def test_dataset_has_official_test_images_and_no_leak_between_subjects(release, tmp_path):
    dataset = PreparedDataset(prepare("laion", release, tmp_path / "data"))
    assert dataset.subjects == ["sub-01", "sub-03"]
    for subject in dataset.subjects:
        train, validation, test = (dataset.trials(subject, split) for split in ("train", "validation", "test"))
        assert set(test.stimulus) == set(TEST_IMAGES[subject])
        assert {*train.stimulus, *validation.stimulus} == set(IMAGES[5:20])
        for trials in (train, validation, test):
            expected = [[100 * IMAGES.index(image) + voxel for voxel in range(4)] + [0] for image in trials.stimulus]
            assert trials.fmri[:].tolist() == expected


def test_options_select_regions_sessions_and_pool(release):
    source = laion.read(release, subjects=[3], sessions=1, regions=["ffa-1", "laionventral", "laionEVC"], pool="shared")
    [subject] = source.subjects
    assert subject.voxels.regions == ["laionEVC", "laionEVC", "FFA1", "FFA1"]
    assert len(subject.trials) == 20
    assert set(subject.trials.query("split == 'test'").stimulus) == set(TEST_IMAGES["shared"])
    assert source.captions == {image: [f"human caption, {image}"] for image in IMAGES}
    assert source.images is None and source.shareable


def test_images_make_the_source_unshareable(release, tmp_path):
    h5py = pytest.importorskip("h5py")
    root = shutil.copytree(release, tmp_path / "laion")
    pd.DataFrame({"image_name": IMAGES[::-1]}).to_csv(root / "stimuli/task-images_metadata.csv", index=False)
    with h5py.File(root / "stimuli/task-images_stimuli.h5", "w") as file:
        images = file.create_dataset("images", (21,), h5py.vlen_dtype(np.uint8))
        for row in range(21):
            Image.new("RGB", (8, row + 1)).save(buffer := io.BytesIO(), "JPEG")
            images[row] = np.frombuffer(buffer.getvalue(), np.uint8)
    source = laion.read(root, include_images=True)
    assert Image.open(io.BytesIO(source.images.load(IMAGES[1]))).size == (8, 20)
    assert not source.shareable


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"subjects": [2]}, "subjects has sub-02"),
        ({"regions": ["PPA"]}, "regions has PPA.*FFA1"),
        ({"split": "ood"}, "expected one of tau"),
        ({"splits_directory": "absent"}, "no official splits"),
        ({"include_images": True}, "agreement"),
    ],
)
def test_invalid_option_is_rejected(release, options, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        laion.read(release, **options)


def test_incomplete_session_is_rejected(release, tmp_path):
    root = shutil.copytree(release, tmp_path / "laion")
    path = next(root.rglob("sub-01_ses-02*.tsv"))
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:-1]))
    with pytest.raises(ValueError, match="16 rows; expected each beta_index from 0 to 16"):
        laion.read(root)
    next(root.rglob("sub-01_ses-02*.nii.gz")).unlink()
    with pytest.raises(FileNotFoundError, match="sub-01_ses-02.*statmap"):
        laion.read(root)


def test_download_retries_resumes_and_fetches_each_required_byte_once(release, bucket, tmp_path, monkeypatch):
    received, limits = [], [100, 50, 0]

    def iterate_chunks(body, size):
        limit = limits.pop(0) if limits else None
        received.append(body.read()[:limit])
        yield received[-1]
        if limit is not None:
            raise ReadTimeoutError(endpoint_url="loopback")

    monkeypatch.setattr(StreamingBody, "iter_chunks", iterate_chunks)
    root, options = tmp_path / "laion", {"subjects": [3], "splits_directory": release / "splits"}
    with pytest.raises(OSError, match="The same command continues it"):
        prepare("laion", root, tmp_path / "data", download=True, **options)
    assert list(map(len, read_files(root).values())) == [150]
    prepare("laion", root, tmp_path / "data", download=True, **options)

    files = read_files(root)
    assert files.items() <= read_files(release).items()
    assert len(files) == 9  # the captions, four masks, and two files for each of two sessions
    assert sum(map(len, received)) == sum(map(len, files.values()))
    assert read_files(tmp_path / "data") == read_files(prepare("laion", release, tmp_path / "local", **options))
