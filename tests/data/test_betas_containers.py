"""Betas and masks in nibabel's containers, and as objects in memory."""

import gzip
import pickle

import nibabel
import numpy as np
import pandas as pd
import pytest
from nibabel.cifti2 import BrainModelAxis, ScalarAxis
from nibabel.gifti import GiftiDataArray, GiftiImage

from dataset_scripts.betas import read_betas
from dataset_scripts.prepare import prepare
from dataset_scripts.sources import table
from dataset_scripts.store import PreparedDataset
from dataset_scripts.subject_reader import read_subject

AFFINE = np.array([[2.0, 0, 0, -5], [0, 2, 0, -4], [0, 0, 2, -3], [0, 0, 0, 1]])
VOLUMES = np.random.default_rng(0).integers(1, 999, (6, 5, 4, 12)).astype(np.float32)
LABELS = np.zeros((6, 5, 4), np.uint8)
LABELS[:3, 1:4, :2] = (np.arange(18) % 12 + 1).reshape(3, 3, 2)
EXPECTED = VOLUMES[LABELS > 0].T
STIMULI = [f"image{index}.png" for index in range(12)]
PERMUTATION = [[2, -1], [0, 1], [1, -1]]


@pytest.fixture
def subject_directory(tmp_path):
    (directory := tmp_path / "sub1").mkdir()
    (directory / "trials.csv").write_text("\n".join(["stimulus", *STIMULI]))
    return directory


def save_volume(path, values=VOLUMES):
    nibabel.save(nibabel.Nifti1Image(values, AFFINE), path)  # converts to the format of the suffix


def save_spm_betas(directory, suffix=".nii"):
    """Two runs, each with a motion regressor and a parametric modulator after its trials, and then the constants."""
    volumes = np.where(LABELS[..., None] > 0, VOLUMES, np.nan)
    columns = []
    for run in (1, 2):
        columns += [(f"Sn({run}) t{index}*bf(1)", volumes[..., index]) for index in range(6 * run - 6, 6 * run)]
        columns += [(f"Sn({run}) {name}", volumes[..., 0] * 0) for name in ("t0xtime^1*bf(1)", "R1")]
    columns += [(f"Sn({run}) constant", volumes[..., 0] * 0) for run in (1, 2)]
    for number, (name, volume) in enumerate(columns, start=1):
        image = nibabel.Nifti1Image(volume, AFFINE)
        image.header["descrip"] = f"spm_spm:beta ({number:04d}) - {name}"
        nibabel.save(image, directory / f"beta_{number:04d}{suffix}")


def save_afni_bucket(directory):
    """An F statistic and then the trials, each with its own scale. AFNI's axes point left and posterior."""
    scales = 2.0 ** -(np.arange(13) % 3)
    stored = (np.concatenate([VOLUMES[..., :1] * 0, VOLUMES], axis=3) / scales).astype("<i2")
    (directory / "betas+orig.BRIK.gz").write_bytes(gzip.compress(stored.tobytes(order="F")))
    attributes = {
        "DATASET_RANK": [3, 13],
        "DATASET_DIMENSIONS": [6, 5, 4],
        "BRICK_TYPES": [1] * 13,
        "BRICK_FLOAT_FACS": scales.tolist(),
        "DELTA": [-2.0, -2.0, 2.0],
        "IJK_TO_DICOM_REAL": (AFFINE[:3] * [[-1], [-1], [1]]).ravel().tolist(),
        "BYTEORDER_STRING": "LSB_FIRST",
        "BRICK_LABS": "~".join(["Full_Fstat", *(f"image#{index}_Coef" for index in range(12))]),
    }
    blocks = []
    for name, value in attributes.items():
        kind = {str: "string", int: "integer", float: "float"}[type(value[0])]
        text = f"'{value}~" if kind == "string" else " ".join(map(str, value))
        blocks.append(f"type = {kind}-attribute\nname = {name}\ncount = {len(value)}\n{text}")
    (directory / "betas+orig.HEAD").write_text("\n\n".join(blocks))


VOLUME_WRITERS = {
    "mgh": lambda directory: save_volume(directory / "betas.mgh"),
    "mgz": lambda directory: save_volume(directory / "betas.mgz"),
    "nifti pair": lambda directory: save_volume(directory / "betas.img"),
    "analyze": lambda directory: nibabel.Spm2AnalyzeImage(VOLUMES, AFFINE).to_filename(directory / "betas.img"),
    "afni": save_afni_bucket,
    "spm": save_spm_betas,
    "spm pairs": lambda directory: save_spm_betas(directory, ".img"),
    "unpadded trials": lambda directory: [save_volume(directory / f"beta{n}.nii", VOLUMES[..., n]) for n in range(12)],
    "runs": lambda directory: [
        save_volume(directory / f"betas_run-{run}.nii.gz", part)
        for run, part in zip((2, 10), np.split(VOLUMES, [5], 3))
    ],
}


@pytest.mark.parametrize("name", VOLUME_WRITERS)
def test_volume_containers_give_equal_rows(name, subject_directory):
    VOLUME_WRITERS[name](subject_directory)
    save_volume(subject_directory / "mask.nii", LABELS)
    [recording] = table.read(subject_directory).subjects[0].recordings
    np.testing.assert_array_equal(recording.fmri, EXPECTED)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(recording.fmri))[[11, 2, 11]], EXPECTED[[11, 2, 11]])
    assert recording.files and all(path.exists() for path in recording.files)


def test_spm_betas_need_no_mask_but_a_trial_table(subject_directory):
    save_spm_betas(subject_directory)
    [subject] = table.read(subject_directory).subjects
    np.testing.assert_array_equal(subject.voxels.coordinates, np.argwhere(LABELS))
    (subject_directory / "trials.csv").rename(subject_directory / "events.tsv")
    with pytest.raises(ValueError, match="need not be the order of the onsets"):
        table.read(subject_directory)


def test_other_orientation_gives_equal_voxels():
    betas, mask = nibabel.Nifti1Image(VOLUMES, AFFINE), nibabel.Nifti1Image(LABELS, AFFINE)
    result = read_subject("a", betas, STIMULI, mask=mask.as_reoriented(PERMUTATION))
    np.testing.assert_array_equal(result.recordings[0].fmri, EXPECTED)
    assert result.voxels.regions == [f"label{label}" for label in LABELS[LABELS > 0]]
    np.testing.assert_allclose(result.voxels.affine, AFFINE)
    geometry = {"coordinates": np.argwhere(LABELS), "grid": LABELS.shape, "affine": AFFINE}
    np.testing.assert_array_equal(read_betas(betas.as_reoriented(PERMUTATION), **geometry).fmri, EXPECTED)


def test_scaled_atlas_keeps_its_labels_and_probabilities_are_rejected(subject_directory):
    save_volume(subject_directory / "betas.nii")
    nibabel.Nifti1Image(LABELS * 1.0, AFFINE, dtype=np.uint8).to_filename(subject_directory / "mask.nii")
    assert table.read(subject_directory).subjects[0].voxels.regions == [f"label{n}" for n in LABELS[LABELS > 0]]
    nibabel.Nifti1Image(LABELS / 12, AFFINE, dtype=np.uint8).to_filename(subject_directory / "mask.nii")
    with pytest.raises(ValueError, match="holds fractions"):
        table.read(subject_directory)


def build_cifti(values):
    left, right = (BrainModelAxis.from_surface(np.arange(9), 9, name) for name in ("CortexLeft", "CortexRight"))
    image = nibabel.Cifti2Image(values, (ScalarAxis(STIMULI[: len(values)]), left + right))
    image.nifti_header.set_intent("ConnDenseScalar")
    return image


def save_surface(directory, template, stem, values):
    if "{side}" not in template:
        build_cifti(values).to_filename(directory / template.format(stem=stem))
        return
    for side, part in zip("lr", np.hsplit(values, 2)):
        if template.endswith(".gii"):
            image = GiftiImage(darrays=[GiftiDataArray(row.copy()) for row in part])
        else:
            image = nibabel.MGHImage(part.T.squeeze()[:, None, None], np.eye(4))
        image.to_filename(directory / template.format(stem=stem, side=side))


@pytest.mark.parametrize(
    "template", ["{stem}.dscalar.nii", "{stem}.nii", "{stem}_hemi-{side}.func.gii", "{side}h.{stem}.mgz"]
)
def test_surface_containers_keep_values_and_geometry(template, subject_directory, tmp_path):
    save_surface(subject_directory, template, "betas", EXPECTED)
    np.testing.assert_array_equal(table.read(subject_directory).subjects[0].recordings[0].fmri, EXPECTED)
    columns = [2, 3, 17]
    save_surface(subject_directory, template, "mask", np.float32([np.isin(np.arange(18), columns)]))
    data = PreparedDataset(prepare("table", subject_directory, tmp_path / "data"))
    trials = data.trials("sub1", "train")
    np.testing.assert_array_equal(trials.fmri, EXPECTED[[*map(STIMULI.index, trials.stimulus)]][:, columns])
    assert data.voxels("sub1").surface["structures"] == [
        {"name": "cortex_left", "vertex_count": 9, "ranges": [[2, 4]]},
        {"name": "cortex_right", "vertex_count": 9, "ranges": [[8, 9]]},
    ]


@pytest.mark.parametrize(
    "betas",
    [
        EXPECTED,
        EXPECTED.tolist(),
        VOLUMES,
        pd.DataFrame(EXPECTED).convert_dtypes(),
        {"betasmd": VOLUMES},
        {"betasmd": EXPECTED.T[:, None, None]},
        nibabel.Nifti1Image(VOLUMES, AFFINE),
        nibabel.four_to_three(nibabel.Nifti1Image(VOLUMES, AFFINE)),
    ],
)
def test_objects_give_equal_rows(betas):
    np.testing.assert_array_equal(read_betas(betas, LABELS > 0).fmri, EXPECTED)


@pytest.mark.parametrize(
    ("betas", "mask", "message"),
    [
        (EXPECTED.T, None, r"shape \(18, 12\) of betas looks transposed"),
        (EXPECTED.T, LABELS, r"shape \(18, 12\) looks transposed"),
        (pd.DataFrame(EXPECTED).assign(stimulus=STIMULI), None, "betas is not a rectangular array of numbers"),
        (VOLUMES[0], None, r"betas has shape \(5, 4, 12\)"),
        (VOLUMES, None, "needs a mask"),
        (EXPECTED[:0], None, "is empty"),
        (build_cifti(EXPECTED), LABELS, "needs a GIFTI, CIFTI or MGH mask"),
        (VOLUMES, build_cifti(EXPECTED[:1]), "expected a volume"),
    ],
)
def test_invalid_objects_are_rejected(betas, mask, message):
    with pytest.raises(ValueError, match=message):
        read_subject("a", betas, STIMULI, mask=mask)


def test_tensor_that_numpy_cannot_represent_is_read():
    import torch

    betas = torch.tensor(EXPECTED % 256, dtype=torch.bfloat16, requires_grad=True)
    np.testing.assert_array_equal(read_betas(betas, torch.from_numpy(LABELS)).fmri, EXPECTED % 256)


def test_two_kinds_of_betas_are_rejected(subject_directory):
    np.save(subject_directory / "betas.npy", EXPECTED)
    save_volume(subject_directory / "betas.nii")
    with pytest.raises(ValueError, match="holds betas.nii and betas.npy"):
        table.read(subject_directory)


def test_latest_glmsingle_step_is_read(subject_directory):
    np.save(subject_directory / "TYPEB_FITHRF.npy", {"betasmd": EXPECTED.T * 0})
    np.save(subject_directory / "TYPEC_FITHRF_GLMDENOISE.npy", {"betasmd": EXPECTED.T})
    [subject] = table.read(subject_directory, allow_pickle=True).subjects
    np.testing.assert_array_equal(subject.recordings[0].fmri, EXPECTED)


def test_bids_tree_error_names_the_bids_source(tmp_path):
    (tmp_path / "sub-01/func").mkdir(parents=True)
    (tmp_path / "sub-01/func/sub-01_task-a_bold.nii.gz").touch()
    with pytest.raises(FileNotFoundError, match="yomind prepare bids"):
        table.read(tmp_path)
