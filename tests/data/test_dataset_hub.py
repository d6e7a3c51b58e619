"""Uploading to and loading from a mock Hub on the loopback interface."""

import json

import numpy as np
import pytest

from dataset_scripts.hub import is_hub_id
from dataset_scripts.store import PreparedDataset
from tests.data import trees
from tests.hub_server import HubServer, Repo

PREPARE = "import sys; from yomind.cli import main; main(['prepare', *sys.argv[1:]])"
READ = """
from dataset_scripts.store import PreparedDataset
print(PreparedDataset("lab/scans").trials("sub2", "train").fmri[:].tolist())
"""
LOAD = """
import json
from datasets import load_dataset
streamed = load_dataset("lab/scans", "sub1", split="test", streaming=True)
image = load_dataset("lab/scans", "stimuli", split="train")[0]["image"]
print(json.dumps([load_dataset("lab/scans").num_rows, [row["fmri"] for row in streamed], image.size]))
"""


@pytest.fixture
def hub(tmp_path):
    with HubServer(tmp_path) as server:
        yield server


def test_uploaded_dataset_is_private_and_loads_by_id(hub, tmp_path):
    out = tmp_path / "data"
    trees.create_parent_directory(out / "notes.txt").write_text("not for upload")
    trees.create_parent_directory(out / "shards/participants.csv").write_text("not for upload")
    options = ["--images", tmp_path / "images", "--out", out, "--overwrite", "--push_to_hub", "lab/scans"]
    hub.run(PREPARE, "table", trees.write_table_tree(tmp_path), *options)
    repo, local = hub.repos["datasets", "lab/scans"], PreparedDataset(out)
    assert repo.private
    assert {"notes.txt", "shards/participants.csv"}.isdisjoint(repo.files)

    np.testing.assert_array_equal(json.loads(hub.run(READ)), local.trials("sub2", "train").fmri)
    assert [path.split("-")[0] for path in hub.downloads] == ["yomind.json", "shards/subject001/train"]
    counts, streamed, size = json.loads(hub.run(LOAD))
    assert counts == {split: sum(len(local.trials(name, split)) for name in local.subjects) for split in counts}
    assert (len(counts), size) == (3, [16, 16])
    np.testing.assert_array_equal(streamed, local.trials("sub1", "test").fmri)
    with pytest.raises(RuntimeError, match="lab/scans is not a local directory, and could not be downloaded"):
        hub.run(READ, token=None)


def test_upload_to_public_repository_requires_public(hub, tmp_path):
    old = {"shards/old.parquet": hub.store_blob(b"old"), "LICENSE": hub.store_blob(b"terms")}
    repo = hub.repos["datasets", "lab/scans"] = Repo(private=False, commits={"1" * 40: old})
    arguments = ["table", trees.write_table_tree(tmp_path), "--out", tmp_path / "data", "--push_to_hub", "lab/scans"]
    with pytest.raises(RuntimeError, match="already exists and is public"):
        hub.run(PREPARE, *arguments)
    assert repo.files == old
    assert not (tmp_path / "data").exists()
    hub.run(PREPARE, *arguments, "--public")
    assert {"yomind.json", "LICENSE"} <= set(repo.files)
    assert "shards/old.parquet" not in repo.files


def test_hub_id_has_a_valid_name_and_no_local_parent(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "local").mkdir()
    names = ["lab/scans-1.0", "scans", "local/scans", "lab/a/b", "lab/a b", "lab/a..b", "/lab/scans", "lab/", ""]
    assert list(filter(is_hub_id, names)) == ["lab/scans-1.0"]


def test_public_upload_of_nsd_is_rejected(hub, tmp_path):
    options = ["--subjects", 1, "--out", tmp_path / "data", "--push_to_hub", "lab/nsd", "--public"]
    with pytest.raises(RuntimeError, match="forbid passing it on"):
        hub.run(PREPARE, "nsd", trees.write_nsd_tree(tmp_path / "in", [1]), *options)
    assert not hub.repos
