"""Small generated trees in every source's layout. All their brain data is simulated.

A beta's value encodes its subject, trial and voxel, and an image's color its index, so any mismatch is detected.
`PREPARED` maps each source's name to a function from a temporary directory to a prepared dataset.
"""

import io
import json
import tarfile

import nibabel
import numpy as np
import pandas as pd
import pytest
import scipy.io
from PIL import Image

from dataset_scripts.prepare import prepare

GRID = (5, 6, 4)
AFFINE = np.diag([1.8, 1.8, 1.8, 1])
SESSION_COUNT, TRIALS_PER_SESSION = 3, 32
TRIAL_COUNT = SESSION_COUNT * TRIALS_PER_SESSION
IMAGE_COUNT, SHARED_IMAGE_COUNT, UNIQUE_IMAGE_COUNT = 300, 8, 32  # the last two are per subject
STREAMS = ["early", "midventral", "midlateral", "midparietal", "ventral", "lateral", "parietal"]
NOUNS = ["dog", "train", "pizza", "surfer", "clock"]

_rng = np.random.default_rng(0)
_image_ids = _rng.permutation(IMAGE_COUNT)
SHARED_IDS = np.sort(_image_ids[:SHARED_IMAGE_COUNT])
SUBJECT_IMAGES = np.hstack(
    [
        np.tile(SHARED_IDS, (8, 1)),
        _image_ids[SHARED_IMAGE_COUNT : SHARED_IMAGE_COUNT + 8 * UNIQUE_IMAGE_COUNT].reshape(8, UNIQUE_IMAGE_COUNT),
    ]
)
ORDERING = _rng.permutation(
    np.arange(TRIAL_COUNT) % (SHARED_IMAGE_COUNT + UNIQUE_IMAGE_COUNT)
)  # two or three trials an image
COCO_IDS = _rng.permutation(IMAGE_COUNT) + 1  # the same range as nsdIds, so confusing the two raises no error


def get_trial_stimuli(subject):
    """The 0-based nsdId of each trial."""
    return SUBJECT_IMAGES[subject - 1, ORDERING]


def build_labels(subject=1):
    """A streams volume: -1 outside cortex, 0 without a label."""
    return np.random.default_rng(subject).integers(-1, 8, GRID)


def build_volumes(subject=1):
    """(X, Y, Z, trials) int16, different for every subject, trial and voxel."""
    voxel_indices = np.arange(np.prod(GRID)).reshape(*GRID, 1)
    return (voxel_indices * TRIAL_COUNT + np.arange(TRIAL_COUNT) + 6_000 * subject - 30_000).astype(np.int16)


def build_masked_betas(subject=1):
    """(trials, voxels), in NumPy's mask order."""
    return build_volumes(subject)[build_labels(subject) > 0].T


def build_image(index):
    pixels = np.zeros((16, 16, 3), np.uint8)
    pixels[:] = (index % 20 * 12, index // 20 * 12, 0)
    pixels[:4, :, 2] = 255  # a band along the top shows a transposition
    return pixels


def encode_png(index):
    buffer = io.BytesIO()
    Image.fromarray(build_image(index)).save(buffer, "PNG")
    return buffer.getvalue()


def build_captions(index):
    return [f"A {NOUNS[index % 5]} with the number {index}.", f"There is a {NOUNS[index % 5]} here."]


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def create_parent_directory(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def save_nifti(path, array, affine=AFFINE):
    nibabel.save(nibabel.Nifti1Image(array, affine), create_parent_directory(path))


def save_hdf5(path, key, array, **options):
    h5py = pytest.importorskip("h5py")
    with h5py.File(create_parent_directory(path), "a") as file:
        file.create_dataset(key, data=array, **options)


def save_tar(path, samples):
    with tarfile.open(create_parent_directory(path), "w") as archive:
        for index, sample in enumerate(samples):
            for kind, content in sample.items():
                if not isinstance(content, bytes):
                    np.save(buffer := io.BytesIO(), content)
                    content = buffer.getvalue()
                member = tarfile.TarInfo(f"sample{index:09d}.{kind}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))


def write_table_tree(root, subjects=(1, 2)):
    """`scans` with .npy betas, beside `images` and `captions.json`."""
    for subject in subjects:
        directory, ids = root / "scans" / f"sub{subject}", get_trial_stimuli(subject)
        np.save(create_parent_directory(directory / "betas.npy"), build_masked_betas(subject).astype(np.float32))
        columns = {"stimulus": [f"{n}.png" for n in ids], "session": np.arange(TRIAL_COUNT) // TRIALS_PER_SESSION + 1}
        split = np.where(np.isin(ids, SHARED_IDS), "test", "train")
        pd.DataFrame(columns).assign(split=split).to_csv(directory / "trials.csv", index=False)
        volume = build_labels(subject)
        (directory / "regions.txt").write_text("".join(f"{STREAMS[label - 1]}\n" for label in volume[volume > 0]))
        for index in ids:
            create_parent_directory(root / "images" / f"{index}.png").write_bytes(encode_png(index))
    (root / "captions.json").write_text(json.dumps({f"{n}.png": build_captions(n) for n in range(IMAGE_COUNT)}))
    return root / "scans"


def write_nsd_annotations(root, images=True):
    """The table of images, COCO's captions, and the images themselves."""
    ids = np.arange(IMAGE_COUNT)
    info = {"cocoId": COCO_IDS, "cocoSplit": np.where(ids % 7, "train2017", "val2017"), "cropBox": "(0, 0, 0.1, 0.1)"}
    info |= {"nsdId": ids, "shared1000": np.isin(ids, SHARED_IDS)}
    pd.DataFrame(info).to_csv(create_parent_directory(root / "nsddata/experiments/nsd/nsd_stim_info_merged.csv"))
    directory = root / "nsddata_stimuli/stimuli/nsd"
    for part in ("train2017", "val2017"):
        nsd_ids = {int(COCO_IDS[n]): n for n in ids[info["cocoSplit"] == part]}
        content = {
            "images": [{"id": coco, "file_name": f"{coco:012d}.jpg"} for coco in nsd_ids],
            "annotations": [
                {"image_id": coco, "caption": f"{c} "} for coco, n in nsd_ids.items() for c in build_captions(n)
            ],
        }
        create_parent_directory(directory / f"annotations/captions_{part}.json").write_text(json.dumps(content))
    if images:
        save_hdf5(directory / "nsd_stimuli.hdf5", "imgBrick", np.stack([build_image(n) for n in ids]))


def write_nsd_tree(root, subjects=(1, 2), file_format="nifti", order="design"):
    write_nsd_annotations(root)
    if order in ("design", "both"):
        fields = {
            "masterordering": ORDERING[None] + 1,
            "subjectim": SUBJECT_IMAGES + 1,
            "sharedix": SHARED_IDS[None] + 1,
        }
        fields = {name: value.astype(np.uint16) for name, value in fields.items()}
        fields["stimpattern"] = np.ones((SESSION_COUNT, 4, TRIALS_PER_SESSION // 4), np.uint8)
        scipy.io.savemat(root / "nsddata/experiments/nsd/nsd_expdesign.mat", fields)
    for subject in subjects:
        directory = root / f"nsddata/ppdata/subj0{subject}"
        save_nifti(directory / "func1pt8mm/roi/streams.nii.gz", build_labels(subject).astype(np.float32))
        if order in ("responses", "both"):
            trial = np.arange(TRIAL_COUNT)
            columns = {"SUBJECT": subject, "SESSION": trial // TRIALS_PER_SESSION + 1, "TRIAL": trial % 8 + 1}
            columns |= {
                "73KID": get_trial_stimuli(subject) + 1,
                "10KID": ORDERING + 1,
                "RT": np.where(trial % 3, 900, np.nan),
            }
            pd.DataFrame(columns).to_csv(
                create_parent_directory(directory / "behav/responses.tsv"), sep="\t", index=False, na_rep="NaN"
            )
        betas = root / f"nsddata_betas/ppdata/subj0{subject}/func1pt8mm/betas_fithrf_GLMdenoise_RR"
        for session, block in enumerate(np.split(build_volumes(subject), SESSION_COUNT, axis=3), start=1):
            if file_format == "nifti":
                save_nifti(betas / f"betas_session{session:02d}.nii.gz", block)
            else:
                save_hdf5(
                    betas / f"betas_session{session:02d}.hdf5", "betas", block.T, chunks=(TRIALS_PER_SESSION, 1, 1, 1)
                )
    return root


def write_mindeye2_tree(root, subjects=(1, 2)):
    write_nsd_annotations(root, images=False)
    stack = np.stack([build_image(n).transpose(2, 0, 1) for n in range(IMAGE_COUNT)])
    save_hdf5(root / "coco_images_224_float16.hdf5", "images", (stack / 255).astype(np.float16))
    for subject in subjects:
        save_hdf5(
            root / f"betas_all_subj0{subject}_fp32_renorm.hdf5", "betas", build_masked_betas(subject).astype(np.float32)
        )
        behavior, is_shared = np.full((TRIAL_COUNT, 1, 17), -1.0), np.isin(get_trial_stimuli(subject), SHARED_IDS)
        session = np.arange(TRIAL_COUNT) // TRIALS_PER_SESSION
        behavior[:, 0, [0, 2, 5, 16]] = np.stack(
            [get_trial_stimuli(subject), session + 1, np.arange(TRIAL_COUNT), is_shared], axis=1
        )
        tars = {f"train/{n}.tar": ~is_shared & (session == n) for n in range(SESSION_COUNT)} | {
            "new_test/0.tar": is_shared
        }
        for name, mask in tars.items():
            samples = [{"past_behav.npy": np.zeros((15, 17)), "behav.npy": row} for row in behavior[mask][::-1]]
            save_tar(root / f"wds/subj0{subject}" / name, samples)
    return root


def write_mindeye1_tree(root, subjects=(1, 2)):
    write_nsd_annotations(root, images=False)
    for subject in subjects:
        samples, betas = [], build_masked_betas(subject).astype(np.float32)
        for index in SUBJECT_IMAGES[subject - 1]:
            rows = betas[get_trial_stimuli(subject) == index]
            slots = np.vstack([rows, rows.mean(0)])[:3]
            samples.append(
                {
                    "nsdgeneral.npy": slots,
                    "num_uniques.npy": [len(rows)],
                    "coco73k.npy": [index],
                    "png": encode_png(index),
                }
            )
        parts = [
            ("test", 0, 0, SHARED_IMAGE_COUNT),
            ("val", 0, SHARED_IMAGE_COUNT, 12),
            ("train", 0, 12, 25),
            ("train", 1, 25, None),
        ]
        for split, index, start, end in parts:
            save_tar(root / f"webdataset_avg_split/{split}/{split}_subj0{subject}_{index}.tar", samples[start:end])
    return root


def write_takagi_tree(root, subjects=(1, 2)):
    write_nsd_annotations(root)
    for subject in subjects:
        name, is_shared = f"subj0{subject}", np.isin(get_trial_stimuli(subject), SHARED_IDS)
        np.save(create_parent_directory(root / f"mrifeat/{name}/{name}_stims.npy"), get_trial_stimuli(subject))
        for label, stream in enumerate(STREAMS, start=1):
            betas = build_volumes(subject).T[:, label == build_labels(subject).T]
            np.save(root / f"mrifeat/{name}/{name}_{stream}_betas_tr.npy", betas[~is_shared])
            np.save(root / f"mrifeat/{name}/{name}_{stream}_betas_te.npy", betas[is_shared])
    return root


def write_algonauts_tree(root, subjects=(1, 2)):
    write_nsd_annotations(root, images=False)
    for subject in subjects:
        directory, ids = root / f"subj0{subject}", np.unique(get_trial_stimuli(subject))
        means = np.stack(
            [build_masked_betas(subject)[get_trial_stimuli(subject) == index].mean(0) for index in ids]
        ).astype(np.float32)
        for side, columns in (("lh", slice(40)), ("rh", slice(40, None))):
            np.save(
                create_parent_directory(directory / f"training_split/training_fmri/{side}_training_fmri.npy"),
                means[:, columns],
            )
            np.save(
                create_parent_directory(directory / f"roi_masks/{side}.streams_challenge_space.npy"),
                (np.arange(means.shape[1]) % 8)[columns],
            )
        for row, index in enumerate(ids, start=1):
            create_parent_directory(
                directory / f"training_split/training_images/train-{row:04d}_nsd-{index:05d}.png"
            ).write_bytes(encode_png(index))
    return root


DIR_NAMES = {
    "Training": sorted(f"n0{1518878 + 1000 * (n % 8)}_{5958 + 430 * n}" for n in range(32)),
    "Test": sorted(f"n0{1443537 + 1000 * n}_{19020 + n}" for n in range(8)),
}
DIR_ROIS = {
    "V1": (0, 10),
    "V2": (10, 20),
    "V3": (20, 28),
    "V4": (28, 35),
    "LOC": (35, 54),
    "FFA": (44, 50),
    "PPA": (52, 58),
}
DIR_VOXEL_COUNT = 60


def save_bdpy(path, fmri, columns, old=False, vmap=None, v4="ROI_V4"):
    """`columns` maps keys to (samples, n) labels. They come first, so a reader must not assume that they are last."""
    matrix = np.hstack([*columns.values(), fmri])
    start, spans = 0, {}
    for key, values in columns.items():
        spans[key], start = (start, start + values.shape[1]), start + values.shape[1]
    rois = {v4 if name == "V4" else f"ROI_{name}": span for name, span in DIR_ROIS.items()}
    spans |= {key: (start + a, start + b) for key, (a, b) in {"VoxelData": (0, DIR_VOXEL_COUNT), **rois}.items()}
    value = np.full((len(spans) + 1, matrix.shape[1]), np.nan)
    for row, (a, b) in zip(value, spans.values()):
        row[a:b] = 1
    value[-1, start:] = np.arange(DIR_VOXEL_COUNT) - 3
    save_hdf5(path, "dataSet" if old else "dataset", matrix)
    save_hdf5(path, f"{'metaData' if old else 'metadata'}/key", np.array([*spans, "voxel_x"], "S"))
    save_hdf5(path, f"{'metaData' if old else 'metadata'}/value", value)
    for index, name in (vmap or {}).items():
        save_hdf5(path, f"vmap/stimulus_name/{index:.1f}", name)


def build_dir_trials(part, names=DIR_NAMES):
    """Each trial's 0-based row in the list of names, its stimulus id, and its voxels."""
    rows = np.random.default_rng(1).permutation(np.arange(2 * len(names[part])) // 2)
    ids = np.array([float(f"{name[1:9]}.{int(name[10:]):06d}") for name in names[part]])[rows]
    return rows, ids, np.arange(len(rows) * DIR_VOXEL_COUNT).reshape(len(rows), -1) * (1.0 if part == "Test" else -1.0)


def write_dir_tree(root, release="v2", names=DIR_NAMES):
    for part, split_names in names.items():
        rows, ids, fmri = build_dir_trials(part, names)
        index = {"image_index": rows[:, None] + 1}
        if release == "v2":
            save_bdpy(root / f"sub-03_perceptionNaturalImage{part}_VC_v2.h5", fmri, index)
            (root / f"stimulus_ImageNet{part}.tsv").write_text("".join(f"{name}\t0\n" for name in split_names))
        elif release == "first":
            label = {"Label": np.stack([np.ones(len(ids)), ids], axis=1)}
            save_bdpy(root / f"sub-03_perceptionNaturalImage{part}_original_VC.h5", fmri, index | label, old=True)
        else:
            path, vmap = (
                root / f"sub-03_ImageNet{part}_fmriprep_volume_native.h5",
                dict(enumerate(split_names, start=1)),
            )
            save_bdpy(path, fmri, {"stimulus_name": rows[:, None] + 1}, vmap=vmap, v4="ROI_hV4")
    return root


def _prepare_table(directory):
    options = {"images": directory / "images", "captions": directory / "captions.json", "simulated": True}
    return prepare("table", write_table_tree(directory), directory / "data", **options)


def _prepare_dir(directory):
    names = [name for split_names in DIR_NAMES.values() for name in split_names]
    for index, name in enumerate(names):
        Image.fromarray(build_image(index)).save(
            create_parent_directory(directory / "images" / name[:9] / f"{name}.JPEG"), "JPEG"
        )
    texts = directory / "captions.json"
    texts.write_text(json.dumps({f"{name}.JPEG": build_captions(index)[0] for index, name in enumerate(names)}))
    return prepare(
        "dir", write_dir_tree(directory / "dir"), directory / "data", images=directory / "images", captions=texts
    )


def _create_nsd_preparer(source, write_tree):
    return lambda directory: prepare(source, write_tree(directory / source), directory / "data", subjects=[1, 2])


PREPARED = {
    "table": _prepare_table,
    "nsd": _create_nsd_preparer("nsd", write_nsd_tree),
    "mindeye2": _create_nsd_preparer("mindeye2", write_mindeye2_tree),
    "mindeye1": _create_nsd_preparer("mindeye1", write_mindeye1_tree),
    "takagi": _create_nsd_preparer("takagi", write_takagi_tree),
    "algonauts": _create_nsd_preparer("algonauts", write_algonauts_tree),
    "dir": _prepare_dir,
}
