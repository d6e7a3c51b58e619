"""Gaze from tables and from a generated tree in NSD's layout, and its conversion to CLIP's square."""

import io
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import scipy.io
from PIL import Image

from yomind.transport_maps.gaze import GazeCoordinates, compute_gaze_histogram, convert_gaze
from yomind.transport_maps.gaze_table import read_gaze_table
from yomind.transport_maps.nsd_gaze import read_nsd_gaze


def create_wide_images(stimuli):
    buffer = io.BytesIO()
    Image.new("RGB", (400, 200)).save(buffer, "PNG")
    return [(stimulus, buffer.getvalue()) for stimulus in stimuli]


DATA = SimpleNamespace(name="data", subjects=["s1"], stimuli=["cat.png", "dog.png"], images=create_wide_images)


def read_rows(tmp_path, text):
    (tmp_path / "gaze.csv").write_text(text, "utf-8")
    return read_gaze_table(tmp_path / "gaze.csv", DATA).to_numpy().tolist()


def convert_points(points, coordinates, beyond=0.0):
    positions = pd.DataFrame(points, columns=["x", "y"]).assign(subject="s1", stimulus="cat.png", duration=1)
    return convert_gaze(positions, coordinates, DATA, {("s1", "cat.png")}, beyond)["s1", "cat.png"]


@pytest.mark.parametrize(
    "text",
    [
        "subject,stimulus,x,y\ns1,cat.png,12.5,-3\n",
        "Gaze export\n\nY;X;Stimulus;Subject\n−3;12,5;CAT;S1\n;;;\n",
        "participant\timage\tgaze x\tgaze y\ns1\tcat.png\t12.5\t-3\ns1\tcat.png\t.\t.\ns1\tn/a\t1\t1\n",
    ],
)
def test_table_variants_give_the_same_rows(tmp_path, text):
    assert read_rows(tmp_path, text) == [["s1", "cat.png", 12.5, -3, 1]]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ('s1,cat.png,"1,024",3,1', "line 2: '1,024' may have decimals or thousands"),
        ("s1,cat.png,1,3,530\ns1,cat.png,1,3,1.459", "line 3: '1.459' may have decimals or thousands"),
        ("s1,cat.png,50%,3,1", "x must be a plain number, but is '50%' on line 2"),
        ("s1,cat.png,1,3,-1", "below 0 on line 2"),
        ("s2,cat.png,1,3,1", "no subject 's2'"),
        ("s1,cow.png,1,3,1", "no stimulus 'cow.png'"),
    ],
)
def test_ambiguous_or_invalid_tables_are_refused(tmp_path, row, message):
    with pytest.raises(ValueError, match=message):
        read_rows(tmp_path, f"subject,stimulus,x,y,duration\n{row}\n")


@pytest.mark.parametrize(
    ("coordinates", "points"),
    [
        (GazeCoordinates("pixels"), [(280, 20), (20, 100)]),
        (GazeCoordinates("pixels", "up"), [(280, 180), (20, 100)]),
        (GazeCoordinates("fraction"), [(0.7, 0.1), (0.05, 0.5)]),
        (GazeCoordinates("degrees", "up", 10), [(2, 2), (-4.5, 0)]),
        (GazeCoordinates("degrees", "down", 10), [(2, -2), (-4.5, 0)]),
    ],
)
def test_all_coordinate_systems_give_the_same_position(coordinates, points):
    converted = convert_points(points, coordinates)  # the second point is in the margin that CLIP crops away
    np.testing.assert_allclose(converted, [[0.9, 0.1, 1]])
    assert compute_gaze_histogram(converted, 7)[0, 6] == 1


def test_min_distance_excludes_central_fixations():
    np.testing.assert_allclose(
        convert_points([(210, 100), (230, 100)], GazeCoordinates("pixels"), 0.1), [[0.65, 0.5, 1]]
    )


@pytest.mark.parametrize(
    ("units", "points", "message"),
    [("fraction", [(280, 20)], "off their image"), ("pixels", [(0.7, 0.1)], "not pixels")],
)
def test_wrong_units_are_refused(units, points, message):
    with pytest.raises(ValueError, match=message):
        convert_points(points, GazeCoordinates(units))


CENTRAL_GAZE = np.random.default_rng(0).normal(0.5, 0.15, (500, 2))


@pytest.mark.parametrize(
    ("coordinates", "points", "message"),
    [
        (GazeCoordinates("pixels"), (CENTRAL_GAZE + 0.25) * [400, 200], "cross its edge"),
        (GazeCoordinates("fraction"), CENTRAL_GAZE - [0, 0.25], "cross its edge"),
        (GazeCoordinates("pixels"), CENTRAL_GAZE * 7, "not pixels"),
        (GazeCoordinates("pixels", "up"), CENTRAL_GAZE * 7, "not pixels"),
        (GazeCoordinates("degrees", "up", 10), CENTRAL_GAZE.clip(0, 1), "no gaze position is negative"),
    ],
)
def test_another_origin_or_scale_is_refused(coordinates, points, message):
    with pytest.raises(ValueError, match=message):
        convert_points(points, coordinates)


def test_plausible_gaze_is_accepted():
    for points in (CENTRAL_GAZE, (CENTRAL_GAZE - 0.5) * 1.6 + 0.5, CENTRAL_GAZE / 3 + [0.4, 0]):
        assert len(convert_points(points, GazeCoordinates("fraction"))) > 200


@pytest.mark.parametrize("header", ["Duration [ms]", "CURRENT_FIX_DURATION", "FixationDuration", "dur (s)"])
def test_duration_header_variants_are_recognized(header, tmp_path):
    rows = read_rows(tmp_path, f"subject,stimulus,x,y,NEXT_SAC_DURATION,{header}\ns1,cat.png,1,2,30,240\n")
    assert rows == [["s1", "cat.png", 1, 2, 240]]


def test_an_ambiguous_duration_column_is_refused(tmp_path):
    with pytest.raises(ValueError, match="unclear whether look_duration holds"):
        read_rows(tmp_path, "subject,stimulus,x,y,look duration\ns1,cat.png,1,2,240\n")


def save_v5(path, runs):
    cells = np.empty((1, len(runs)), object)
    for index, run in enumerate(runs):
        cells[0, index] = run or np.empty((0, 0))
    scipy.io.savemat(path, {"data": cells})


def save_v73(path, runs):
    h5py = pytest.importorskip("h5py")
    with h5py.File(path, "w", userblock_size=512) as file:
        cells = file.create_dataset("data", (len(runs), 1), h5py.ref_dtype)
        for index, run in enumerate(runs):
            name = f"#refs#/{index}"
            if run:
                file[f"{name}/filename"] = np.array([[ord(letter)] for letter in run["filename"]], np.uint16)
                file[f"{name}/valid_ratio"], file[f"{name}/samples_clean"] = (
                    [[run["valid_ratio"]]],
                    run["samples_clean"].T,
                )
            else:
                file[name] = np.zeros(2, np.uint64)
            cells[index, 0] = file[name].ref


def write_nsd_tree(root, save):
    """x is the time in seconds, which identifies each sample."""
    directory = root / "nsddata_timeseries/ppdata/subj01"
    (directory / "func1pt8mm/design").mkdir(parents=True)
    design = np.zeros(226, int)
    design[[9, 210]] = 46003, 1
    np.savetxt(directory / "func1pt8mm/design/design_session27_run02.tsv", design, "%d")
    samples = np.column_stack([np.zeros(30_000), np.arange(1, 30_001) / 100, np.full(30_000, -1), np.ones(30_000)])
    samples[1300:1310, 1:] = np.nan
    valid_percents = {
        "eyedata_nsdimagery_run01": 90.0,
        "eyedata_session27_run02": 90.0,
        "eyedata_session27_run03": 30.0,
    }
    runs = [
        {"filename": name, "valid_ratio": valid, "samples_clean": samples} for name, valid in valid_percents.items()
    ]
    save(directory / "eyedata_preprocessed.mat", [None, *runs, None])
    return directory


@pytest.mark.parametrize("save", [save_v5, save_v73])
def test_nsd_samples_are_segmented_into_trials(tmp_path, save):
    write_nsd_tree(tmp_path, save)
    table = read_nsd_gaze(tmp_path, ["subj01", "subj03"])
    actual = table.groupby("stimulus").x.agg(["min", "max", "count"]).T.to_dict("list")
    assert actual == {"46002": [12.01, 15.0, 290], "0": [280.04, 283.03, 300]}
    assert set(zip(table.subject, table.y)) == {("subj01", -1)}


def test_missing_and_damaged_nsd_files_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="eyedata_preprocessed.mat"):
        read_nsd_gaze(tmp_path, ["subj01"])
    directory = write_nsd_tree(tmp_path, save_v5)
    design = directory / "func1pt8mm/design/design_session27_run02.tsv"
    design.unlink()
    with pytest.raises(FileNotFoundError, match="design_session27_run02.tsv"):
        read_nsd_gaze(tmp_path, ["subj01"])
    eye_data_path = directory / "eyedata_preprocessed.mat"
    eye_data_path.write_bytes(eye_data_path.read_bytes()[:5000])
    with pytest.raises(ValueError, match="eyedata_preprocessed.mat is truncated"):
        read_nsd_gaze(tmp_path, ["subj01"])
