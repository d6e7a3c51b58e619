"""h5py is optional: only reading an HDF5 file requires it."""

import subprocess
import sys

import numpy as np
import pytest
import scipy.io

from dataset_scripts.betas import read_betas
from dataset_scripts.hdf5 import SIGNATURE
from dataset_scripts.prepare import SOURCES


def test_no_reader_imports_h5py():
    modules = ["yomind.transport_maps.nsd_gaze", *(f"dataset_scripts.sources.{name}" for name in SOURCES)]
    code = f"import sys; sys.modules['h5py'] = None; import {', '.join(modules)}"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(("name", "header_size"), [("betas.hdf5", 0), ("betas.mat", 512)])
def test_missing_h5py_error_names_the_package(name, header_size, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    (tmp_path / name).write_bytes(bytes(header_size) + SIGNATURE)
    with pytest.raises(OSError, match=f"{name} is an HDF5.*pip install h5py.*Python 3.14"):
        read_betas(tmp_path / name)
    scipy.io.savemat(tmp_path / "v7.mat", {"modelmd": np.eye(3, 2)})
    np.testing.assert_array_equal(read_betas(tmp_path / "v7.mat").fmri, np.eye(2, 3))
