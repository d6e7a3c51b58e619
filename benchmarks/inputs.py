"""Generated inputs of a given size. The voxels are noise, since only time and memory are measured."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

# NSD's subject 1.
REGIONS = {"early": 5917, "midventral": 986, "ventral": 7604, "midlateral": 834, "lateral": 7799, "midparietal": 950}
REGIONS["parietal"] = 3548
VOXEL_COUNT = sum(REGIONS.values())
# Each is one token to GPT-2 and to CLIP.
WORDS = "a the on in with man woman dog cat bus train table plate field street water red white large small".split()  # noqa: SIM905


def write_table_source(
    root: Path,
    subject_count: int,
    train_trial_count: int,
    test_trial_count: int,
    repeat_count: int = 3,
    caption_count: int = 5,
    image_size: int = 16,
) -> list[object]:
    """Write a `table` source in which only the test stimuli are shared. Returns the arguments of `prepare table`.

    Captions have 11.6 tokens on average, as COCO's do. The baseline omits the end token.
    """
    rng, total_trial_count = np.random.default_rng(0), train_trial_count + test_trial_count
    (root / "images").mkdir(parents=True)
    betas = np.lib.format.open_memmap(root / "betas.npy", "w+", np.float32, (total_trial_count, VOXEL_COUNT))
    for block in np.array_split(betas, 50):
        block[:] = rng.random(block.shape, np.float32)
    captions: dict[str, list[str]] = {}
    for subject_index in range(subject_count):
        subject_directory = root / "scans" / f"subject{subject_index}"
        subject_directory.mkdir(parents=True)
        (subject_directory / "betas.npy").hardlink_to(root / "betas.npy")
        (subject_directory / "regions.txt").write_text("".join(f"{name}\n" * count for name, count in REGIONS.items()))
        rows = [(f"train{subject_index}-{index // repeat_count}.png", "train") for index in range(train_trial_count)]
        rows += [(f"shared{index // repeat_count}.png", "test") for index in range(test_trial_count)]
        table = pd.DataFrame(rows, columns=["stimulus", "split"]).sample(frac=1, random_state=subject_index)
        table.assign(session=np.arange(total_trial_count) // 750).to_csv(subject_directory / "trials.csv", index=False)
        for name in sorted(set(table.stimulus) - set(captions)):
            Image.fromarray(rng.integers(256, size=(image_size, image_size, 3), dtype=np.uint8)).save(
                root / "images" / name
            )
            captions[name] = [" ".join(rng.choice(WORDS, 7 + rng.poisson(4.6))) for _ in range(caption_count)]
    (root / "captions.json").write_text(json.dumps(captions))
    return [root / "scans", "--images", root / "images", "--captions", root / "captions.json", "--simulated"]
