"""The output of `reconstruct`: scores with intervals, the images, and a report with both."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from urllib.parse import quote

import numpy as np

from dataset_scripts.image_decoding import decode_image
from dataset_scripts.outputs import Output, OutputKind
from dataset_scripts.store import PreparedDataset
from yomind.core.reporting import Thumbnails, write_page
from yomind.core.statistics import Estimate, Resampler
from yomind.reconstruction.metrics import StageScores
from yomind.reconstruction.reconstructor import SubjectImages
from yomind.reconstruction.settings import resize_to_square

RECORDS_FILE = "reconstructions.jsonl"
IMAGE_PATTERNS = [f"images/*-*[0-9][0-9][0-9][0-9]-{stage}-*[0-9].png" for stage in ("latents", "diffusion")]
RECONSTRUCTION_OUTPUT = OutputKind(
    "reconstruction", ("metrics.json", RECORDS_FILE, "report.html", *IMAGE_PATTERNS), '(?s)"diffusion_model".*"stages"'
)
MAX_GALLERY_STIMULI, THUMBNAIL_SIDE = 200, 160  # a few MB of the report per subject
LABELS = {
    "latents": "From latents",
    "diffusion": "After diffusion",
    "ssim": "SSIM",
    "two_way_pixels": "Two-way, pixels",
    "clip_score": "CLIP score",
    "two_way_clip": "Two-way, CLIP",
    "clip_text_10way": "10-way, CLIP text",
    "fid": "FID",
}


def summarize_stage(resampler: Resampler, scores: dict[str, StageScores]) -> dict[str, object]:
    """Return one stage's `mean` and `subjects`. `scores` is by subject, in the order of the items of `resampler`."""
    true_scores, shuffled_scores, fids = zip(*scores.values())
    systems = [
        {metric: np.concatenate([table[metric] for table in tables]) for metric in tables[0]}
        for tables in (true_scores, shuffled_scores)
    ]
    true, shuffled = resampler.compute_estimates(systems, paired=True)

    def build_row(
        estimates: dict[str, Estimate], controls: dict[str, Estimate], fid: float | None
    ) -> dict[str, object]:
        row: dict[str, object] = {
            metric: {**estimates[metric], "p_value": control.pop("p_value"), "shuffled": control}
            for metric, control in controls.items()
        }
        return row if fid is None else row | {"fid": {"value": fid}}

    return {
        "mean": build_row(true["mean"], shuffled["mean"], None if None in fids else fmean(fids)),
        "subjects": {
            subject: build_row(estimates, shuffled["subjects"][subject], scores[subject].fid)
            for subject, estimates in true["subjects"].items()
        },
    }


def write_results(
    output: Output,
    data: PreparedDataset,
    images: dict[str, SubjectImages],
    scores: dict[str, dict[str, StageScores]],
    results: Mapping[str, object],
) -> None:
    """Publish the images, their records, metrics.json and the report. `scores` is by subject, then by stage."""
    records, cards, thumbnails = [], [], Thumbnails(THUMBNAIL_SIDE)
    with output.publish() as directory:
        (directory / "images").mkdir()
        for subject, (stimuli, captions, paths, _) in images.items():
            for index, (stimulus, caption) in enumerate(zip(stimuli, captions)):
                record: dict[str, object] = {"subject": subject, "stimulus": stimulus, "caption": caption}
                for stage, stage_paths in paths.items():
                    # Files are named by index, because a stimulus's name need not be a valid file name.
                    stem = f"images/{quote(subject, safe='')}-{index:04}-{stage}"
                    names = [f"{stem}-{sample}.png" for sample in range(len(stage_paths[index]))]
                    for path, name in zip(stage_paths[index], names):
                        shutil.copyfile(path, directory / name)
                    values = {metric: float(column[index]) for metric, column in scores[subject][stage].true.items()}
                    record[stage] = {"files": names, **values}
                    if index < MAX_GALLERY_STIMULI:
                        thumbnails.add(names[0], directory / names[0])
                records.append(record)
            cards += records[-len(stimuli) :][:MAX_GALLERY_STIMULI]
        for stimulus, image in data.images(str(card["stimulus"]) for card in cards):
            thumbnails.add(f"stimulus {stimulus}", resize_to_square(decode_image(image), THUMBNAIL_SIDE))
        (directory / RECORDS_FILE).write_text("".join(json.dumps(record) + "\n" for record in records), "utf-8")
        (directory / "metrics.json").write_text(json.dumps(results, indent=2), "utf-8")
        template = Path(__file__).with_name("report.html.jinja")
        write_page(directory / "report.html", template, **results, cards=cards, thumbnails=thumbnails, labels=LABELS)
