"""`compute_brain_maps` on the simulated scenes, and the files of each kind of geometry."""

import shutil

import nibabel
import numpy as np
import pandas as pd
import pytest

import yomind
from dataset_scripts.records import Voxels
from yomind.brain_maps.records import BrainMap, BrainMaps, build_map_name
from yomind.brain_maps.report import describe_result, write_results
from yomind.brain_maps.run import compute_brain_maps

SENTENCE, UNSAFE_TEXT = "A red ball on the grass.", "=<b>$\\x$/../star"
PATTERN, P_VALUES = np.float32([0.5, -0.75, 0.25]), np.float32([0.01, 0.02, 0.5])


def test_maps_tables_and_report(run, data, tmp_path):
    result = compute_brain_maps(run, data, [SENTENCE, UNSAFE_TEXT], tmp_path, subjects=["sim02"])
    brain_map = result.maps["sim02", SENTENCE]
    np.testing.assert_array_equal(np.load(tmp_path / "sim02/01-a-red-ball-on-the-grass.npy"), brain_map.pattern)
    np.testing.assert_array_equal(np.load(tmp_path / "sim02/01-a-red-ball-on-the-grass_p.npy"), brain_map.p_values)
    assert {path.suffix for path in tmp_path.glob("sim02/02-b-x-star.*")} == {".npy", ".svg", ".png"}
    # No caption mentions the shape's position.
    significant_regions = set(np.array(brain_map.voxels.regions)[brain_map.is_significant])
    assert significant_regions and "position" not in significant_regions
    assert result.summary.trial_count[0] == 240 and result.summary.test_correlation[0] > 0.3

    regions = pd.read_csv(tmp_path / "regions.csv")
    assert regions.text.tolist() == [SENTENCE] * 4 + [f"'{UNSAFE_TEXT}"] * 4
    html = (tmp_path / "report.html").read_text("utf-8")
    assert "In this simulated fMRI, activity follows" in html and "&lt;b&gt;" in html and "=<b>" not in html
    with pytest.raises(FileExistsError, match="overwrite"):
        compute_brain_maps(run, data, ["red"], tmp_path)
    compute_brain_maps(run, data, "red", tmp_path, subjects=["sim01"], overwrite=True)
    assert {path.name[:6] for path in tmp_path.glob("sim*/*")} == {"01-red"}


def test_tasks_are_not_pooled(run, scenes, tmp_path):
    source = shutil.copytree(scenes / "subjects" / "sim01", tmp_path / "subjects" / "sim01")
    trials = pd.read_csv(source / "trials.csv")
    is_imagery = (trials.split == "test") & (trials.session == 2)
    trials.assign(task=np.where(is_imagery, "imagery", "perception")).to_csv(source / "trials.csv", index=False)
    data = yomind.prepare("table", source.parent, tmp_path / "data", captions=scenes / "captions.json")
    for task, expected in ((None, ~is_imagery), ("perception", ~is_imagery), ("imagery", is_imagery)):
        assert compute_brain_maps(run, data, ["red"], task=task).summary.trial_count.tolist() == [expected.sum()]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"texts": []}, "texts has 0 items"),
        ({"texts": ["face", " "]}, r"texts\[1\]"),
        ({"texts": ["face", "face"]}, "twice"),
        ({"texts": ["face", "house"], "permutation_count": 39}, "expected 40 to"),
        ({"texts": ["face"], "seed": -1}, "seed is -1"),
    ],
)
def test_invalid_options_are_refused_before_loading(options, message):
    with pytest.raises(ValueError, match=message):
        compute_brain_maps("absent", "absent", **options)


def test_volume_is_on_the_subjects_grid_and_an_untestable_map_is_flagged(tmp_path):
    coordinates, affine = np.array([[0, 1, 2], [3, 0, 1], [2, 2, 0]]), np.diag([-2.0, 2, 3, 1])
    voxels = Voxels(["V1", "@V2", "V1"], coordinates=coordinates, grid=(4, 3, 5), affine=affine)
    brain_map = BrainMap("sub01", "House", build_map_name(0, "House"), voxels, PATTERN, P_VALUES)
    row = {"subject": "sub01", "text": "House", "trial_count": 8, "significant_voxel_count": 0}
    row |= {"min_attainable_p_value": 0.5, "test_correlation": np.nan, "stimulus_map_correlation": 0.5}
    result = BrainMaps({("sub01", "House"): brain_map}, pd.DataFrame([row]), brain_map.summarize_regions(), "")
    write_results(tmp_path, result, "real", {"permutation_count": 100})
    for name, values, fill_value in (("01-house", PATTERN, 0), ("01-house_p", P_VALUES, 1)):
        image, expected = nibabel.load(tmp_path / "sub01" / f"{name}.nii.gz"), np.full((4, 3, 5), fill_value, float)
        expected[0, 1, 2], expected[3, 0, 1], expected[2, 2, 0] = values
        np.testing.assert_array_equal(image.get_fdata(), expected)
        np.testing.assert_array_equal(image.affine, affine)
    assert (tmp_path / "regions.csv").read_text().splitlines()[1:] == [
        "sub01,House,V1,2,1,0,0.375,0.5,0.01",
        "sub01,House,'@V2,1,0,1,-0.75,-0.75,0.02",
    ]
    assert "This map cannot be tested" in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.parametrize(("surface_format", "suffix"), [("gifti", "_hemi-L.func.gii"), ("cifti", ".dscalar.nii")])
def test_surface_maps_keep_their_format(surface_format, suffix, tmp_path):
    structures = [{"name": "cortex_left", "vertex_count": 5, "ranges": [[1, 4]]}]
    surface = {"format": surface_format, "structures": structures, "grid": None, "affine": None}
    BrainMap("sub01", "face", "01-face", Voxels(["V1"] * 3, surface=surface), PATTERN, P_VALUES).write_files(tmp_path)
    for name, expected in (("01-face", PATTERN), ("01-face_p", P_VALUES)):
        image = nibabel.load(tmp_path / f"{name}{suffix}")
        values = image.agg_data()[1:4] if surface_format == "gifti" else image.get_fdata()[0]
        np.testing.assert_array_equal(values, expected)


@pytest.mark.parametrize(
    ("counts", "min_p_value", "expected"),
    [([3, 0], 0.001, "“face” in 1 of 2 subjects"), ([0, 0], 0.001, "no voxel follows"), ([0, 0], 0.1, "not evidence")],
)
def test_verdict(counts, min_p_value, expected):
    columns = {"subject": ["a", "b"], "text": "face", "significant_voxel_count": counts}
    assert expected in describe_result(pd.DataFrame(columns | {"min_attainable_p_value": min_p_value}), "real")
