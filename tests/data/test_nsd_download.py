"""`prepare nsd --download`, against a loopback S3 server."""

import shutil

import pytest
from botocore.exceptions import ReadTimeoutError
from botocore.response import StreamingBody

from dataset_scripts.prepare import prepare
from tests.data import trees
from tests.data.s3_server import serve_bucket

BUCKET = "natural-scenes-dataset"
COLOR_TABLE = "nsddata/freesurfer/subj01/label/streams.mgz.ctab"
OPTIONS = {"subjects": [1], "sessions": 2}


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """A generated release, whose files are in the bucket too, except COCO's."""
    root = trees.write_nsd_tree(tmp_path_factory.mktemp("release"), order="both")
    trees.create_parent_directory(root / COLOR_TABLE).write_text("1 custom 0 0 0 0\n")
    paths = [path for path in root.rglob("*.*") if path.suffix != ".json"]
    with serve_bucket(BUCKET, {path.relative_to(root).as_posix(): path.read_bytes() for path in paths}):
        yield root


def test_download_requires_accept_terms_and_all_files_available(release, tmp_path):
    with pytest.raises(PermissionError, match="set accept_terms"):
        prepare("nsd", tmp_path / "nsd", tmp_path / "data", download=True, **OPTIONS)
    with pytest.raises(FileNotFoundError, match=r"(?s)2 needed.*captions_train2017.*annotations_trainval2017.zip"):
        prepare("nsd", tmp_path / "nsd", tmp_path / "data", download=True, accept_terms=True, **OPTIONS)
    assert not list(tmp_path.iterdir())


def test_interrupted_download_resumes_without_repeating_bytes(release, tmp_path, monkeypatch, caplog):
    received, truncation_sizes = [], [0, 1000]

    def iter_chunks(body, size):
        content = body.read()
        size = truncation_sizes.pop() if len(content) > 100_000 and truncation_sizes else None
        received.append(content[:size])
        yield content[:size]
        if size is not None:
            raise ReadTimeoutError(endpoint_url="loopback")

    monkeypatch.setattr(StreamingBody, "iter_chunks", iter_chunks)
    caplog.set_level("INFO")
    root = tmp_path / "nsd"
    shutil.copytree(release / "nsddata_stimuli/stimuli/nsd/annotations", root / "annotations")
    with pytest.raises(OSError, match="The same command continues it"):
        prepare("nsd", root, tmp_path / "data", download=True, accept_terms=True, **OPTIONS)
    assert not list(root.rglob("nsd_stimuli.hdf5"))
    prepare("nsd", root, tmp_path / "data", download=True, accept_terms=True, **OPTIONS)

    fetched = {path: content for path, content in trees.read_files(root).items() if path.suffix != ".json"}
    assert fetched.items() <= trees.read_files(release).items()
    assert len(fetched) == 7  # the design, the table of images, the images, the atlas, its names and two sessions
    assert (root / COLOR_TABLE).exists()
    assert sum(map(len, received)) == sum(map(len, fetched.values()))
    assert "Downloading 7 file(s)" in caplog.text
    assert trees.read_files(tmp_path / "data") == trees.read_files(
        prepare("nsd", release, tmp_path / "local", **OPTIONS)
    )
