"""Real fMRI: how many of Haxby et al.'s 96 blocks get exactly their sentence, holding out three runs at a time."""

import json
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd

import yomind
from benchmarks.timing import SHARED

SOURCE = SHARED / "data" / "haxby" / "sub01"
FOLD_COUNT, RUNS_PER_FOLD = 4, 3


def measure(working_directory: Path, is_large: bool) -> dict[str, float]:
    """Prepare, train and evaluate on block means with default settings: all folds if `is_large`, else the first."""
    if not SOURCE.is_dir():
        print(f"Skipped: {SOURCE} is absent.")
        return {}
    mask = np.asarray(nibabel.load(SOURCE / "mask.nii.gz").dataobj) > 0
    volumes = np.asarray(nibabel.load(SOURCE / "betas.nii.gz").dataobj)[mask].T
    table = pd.read_csv(SOURCE / "trials.csv")
    blocks = table.dropna().drop_duplicates("stimulus")
    references = dict(zip(blocks.stimulus, blocks.caption))
    subject_directory = working_directory / "source" / "sub01"
    subject_directory.mkdir(parents=True)
    np.save(subject_directory / "betas.npy", [volumes[table.stimulus == name].mean(0) for name in references])

    results = {}
    for fold in range(FOLD_COUNT if is_large else 1):
        split = np.where((blocks.session - 1) // RUNS_PER_FOLD == fold, "test", "train")
        blocks.assign(split=split).to_csv(subject_directory / "trials.csv", index=False)
        data, model, output_directory = (working_directory / f"{name}{fold}" for name in ("data", "model", "eval"))
        yomind.prepare("table", subject_directory.parent, data, real=True)
        metrics = yomind.evaluate(yomind.train(data, model), data, output_directory, metrics="fast")
        rows = [json.loads(line) for line in (output_directory / "predictions.jsonl").read_text().splitlines()]
        results[f"fold {fold + 1}, exact captions of {len(rows)}"] = float(
            sum(row["caption"] == references[row["stimulus"]] for row in rows)
        )
        for system, scores in metrics["conditions"]["averaged"]["systems"].items():
            results[f"fold {fold + 1}, CIDEr of {system}"] = scores["mean"]["cider"]["value"]
    return results
