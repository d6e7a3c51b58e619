import json
import shutil

import numpy as np
import pandas as pd

import yomind

QUICK = {"metrics": "fast", "single_trials": False, "resamples": 100}
TRAINING = {"max_steps": 4, "disable_tqdm": True}


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def copy_scenes(scenes, directory, transform):
    """A copy of the `scenes` fixture, with each subject's trial table and betas passed through `transform`."""
    shutil.copytree(scenes, directory)
    for subject in (directory / "subjects").iterdir():
        trials, betas = transform(pd.read_csv(subject / "trials.csv"), np.load(subject / "betas.npy"))
        trials.to_csv(subject / "trials.csv", index=False)
        np.save(subject / "betas.npy", betas)
    return directory


def prepare_scenes(scenes, output_directory):
    options = {"images": scenes / "images", "captions": scenes / "captions.json", "simulated": True}
    return yomind.prepare("table", scenes / "subjects", output_directory, **options)
