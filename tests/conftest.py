"""A small simulated dataset and a tiny model trained on it, shared by all tests. Neither needs a download."""

import os
import tempfile

# Before any Hugging Face library is imported, so that tests never touch the user's CLIP cache.
_assets = tempfile.TemporaryDirectory(prefix="yomind-tests-")
os.environ["HF_ASSETS_CACHE"] = _assets.name
os.environ.setdefault("OMP_NUM_THREADS", "1")  # parallel workers would otherwise compete for the cores

import pytest  # noqa: E402

import yomind  # noqa: E402


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """The `table` layout: `images/`, `captions.json` and `subjects/` sim01 and sim02. Read-only."""
    from yomind.demo.simulation import write_simulation

    return write_simulation(tmp_path_factory.mktemp("scenes"), stimuli=120, subjects=2, voxels=160)


@pytest.fixture(scope="session")
def data(scenes, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("data") / "data"
    options = {"images": scenes / "images", "captions": scenes / "captions.json", "simulated": True}
    return yomind.prepare("table", scenes / "subjects", output_directory, **options)


@pytest.fixture(scope="session")
def run(data, tmp_path_factory):
    """A `tiny` model directory for `data`. Read-only."""
    return yomind.train(data, tmp_path_factory.mktemp("run") / "run", "tiny", disable_tqdm=True)
