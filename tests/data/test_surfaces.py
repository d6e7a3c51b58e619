"""Reading GIFTI and CIFTI files, and writing maps back through the geometry record."""

import json

import nibabel
import numpy as np
import pytest
from nibabel.cifti2 import BrainModelAxis, LabelAxis, SeriesAxis
from nibabel.gifti import GiftiDataArray, GiftiImage

from dataset_scripts.surfaces import read_surface, read_surface_regions, write_surface_map

AXIS = (
    BrainModelAxis.from_surface([0, 1, 2, 5, 7], 9, "CortexLeft")
    + BrainModelAxis.from_surface([1, 2, 3], 9, "CortexRight")
    + BrainModelAxis("ThalamusLeft", [[1, 0, 2], [2, 0, 2], [0, 3, 1]], None, np.diag([2, 2, 2, 1]), (3, 4, 5))
)
VALUES = np.arange(44, dtype=np.float32).reshape(4, 11)


def write_cifti(path, values, axis=AXIS):
    nibabel.Cifti2Image(values, (SeriesAxis(0, 2, len(values)), axis)).to_filename(path)
    return path


def write_gifti(path, values, intent="time series"):
    GiftiImage(darrays=[GiftiDataArray(np.float32(row), intent) for row in values]).to_filename(path)
    return path


@pytest.mark.parametrize("columns", [np.arange(11), np.array([1, 3, 4]), np.array([0, 6, 10])])
def test_cifti_map_round_trip(tmp_path, columns):
    data = read_surface([write_cifti(tmp_path / "bold.dtseries.nii", VALUES)])
    np.testing.assert_array_equal(data.values, VALUES)
    assert data.regions == ["cortex_left"] * 5 + ["cortex_right"] * 3 + ["thalamus_left"] * 3

    geometry = json.loads(json.dumps(data.describe_geometry(columns)))
    [path] = write_surface_map(VALUES[2, columns], geometry, tmp_path / "01-house")
    image = nibabel.load(path)
    assert path.name == "01-house.dscalar.nii"
    assert image.header.get_axis(1) == AXIS[columns]
    np.testing.assert_array_equal(image.get_fdata(), VALUES[2:3, columns])


@pytest.mark.parametrize(
    ("names", "intent"), [(("a_hemi-L_b", "a_hemi-R_b"), "time series"), (("lh.a", "rh.a"), "none")]
)
def test_gifti_map_round_trip(tmp_path, names, intent):
    halves = np.hsplit(VALUES, [6])
    data = read_surface([write_gifti(tmp_path / f"{n}.func.gii", half, intent) for n, half in zip(names, halves)])
    np.testing.assert_array_equal(data.values, VALUES)
    assert data.regions == ["cortex_left"] * 6 + ["cortex_right"] * 5

    columns = np.array([0, 1, 4, 7])
    geometry = json.loads(json.dumps(data.describe_geometry(columns)))
    paths = write_surface_map(VALUES[1, columns], geometry, tmp_path / "map")
    assert [path.name for path in paths] == ["map_hemi-L.func.gii", "map_hemi-R.func.gii"]
    assert nibabel.load(paths[1]).meta["AnatomicalStructurePrimary"] == "CortexRight"
    np.testing.assert_array_equal(
        read_surface(paths).values[0], np.where(np.isin(range(11), columns), VALUES[1], np.nan)
    )


def test_atlas_is_joined_by_structure_and_vertex(tmp_path):
    data = read_surface([write_cifti(tmp_path / "bold.dtseries.nii", VALUES)])
    labels = LabelAxis(["atlas"], {key: (name, (0, 0, 0, 1)) for key, name in enumerate(["???", "V1", "FFA"])})
    axis = BrainModelAxis.from_surface(range(9), 9, "CortexRight")
    path = tmp_path / "atlas.dlabel.nii"
    nibabel.Cifti2Image(np.float32([[1, 2, 0, 1, 1, 1, 1, 1, 1]]), (labels, axis)).to_filename(path)
    assert read_surface_regions([path], data) == [""] * 5 + ["FFA", "", "V1"] + [""] * 3
    with pytest.raises(ValueError, match="mesh of 4 vertices"):
        read_surface_regions([write_gifti(tmp_path / "lh.mask.func.gii", np.ones((1, 4)))], data)


@pytest.mark.parametrize("name", ["bold.dtseries.nii", "lh.bold.func.gii"])
@pytest.mark.parametrize("length", [0, 100, -20])
def test_truncated_file_is_named(tmp_path, name, length):
    path = (write_gifti if name.endswith("gii") else write_cifti)(tmp_path / name, VALUES)
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(ValueError, match=f"{name} is truncated"):
        read_surface([path])
