"""`reconstruct`: images of the test stimuli from brain activity, scored beside a shuffled control."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from dataset_scripts.caption_reader import CaptionSource
from dataset_scripts.outputs import check_output, open_output
from dataset_scripts.store import PreparedDataset
from yomind.core.reporting import get_display_name
from yomind.core.statistics import Resampler
from yomind.reconstruction.settings import Settings
from yomind.semantics.texts import get_stimulus_texts, resolve_text_file

logger = logging.getLogger(__name__)


def reconstruct(
    model: str | Path,
    data: str | Path,
    out: str | Path,
    *,
    subjects: Sequence[str] | None = None,
    regions: Sequence[str] | None = None,
    max_images: int | None = None,
    max_train_images: int | None = None,
    references: CaptionSource | None = None,
    clip: str | None = None,
    fid: bool | str | Path | Callable = False,
    overwrite: bool = False,
    diffusion_model: str | Path = Settings.diffusion_model,
    vae: str | Path | None = Settings.vae,
    latents_only: bool = Settings.latents_only,
    size: int = Settings.size,
    output_size: int = Settings.output_size,
    steps: int = Settings.steps,
    strength: float = Settings.strength,
    guidance: float = Settings.guidance,
    samples: int = Settings.samples,
    seed: int = Settings.seed,
) -> dict[str, Any]:
    """Reconstruct the test images with Stable Diffusion, score them, and return the content of metrics.json.

    Calling again after an interruption resumes.

    Args:
        model: A model's directory or Hub id.
        data: The directory or Hub id of a prepared dataset with images.
        out: The directory for the images, scores and report.
        subjects: The subjects to reconstruct; by default all that the model and the dataset share.
        regions: The regions whose voxels predict latents; by default `early` if there is one, else all.
        max_images: Use only this many of each subject's first test images.
        max_train_images: Fit on only this many of each subject's first training images.
        references: A caption file for the 10-way score, instead of the dataset's captions.
        clip: The CLIP that scores the images, as hf-hub:OWNER/NAME; by default the one used in training.
        fid: Add FID, with Inception's weights downloaded or from the given file. In Python, also any torch module
            from uint8 images to features.
        overwrite: Replace earlier results in the output directory.
        diffusion_model: A Stable Diffusion 1 or 2 pipeline.
        vae: An autoencoder to use instead of the diffusion model's.
        latents_only: Stop before diffusion, which needs only an autoencoder.
        size: The side in pixels of the images whose latents are predicted, and at which all are scored.
        output_size: The side in pixels of the images after diffusion.
        steps: The number of steps in the whole DDIM schedule.
        strength: The fraction of the steps that run.
        guidance: The caption's guidance scale, from 0 to 100.
        samples: The number of diffusion samples per test image.
        seed: The seed of the noise, the control and the intervals.
    """
    try:
        from yomind.core.split_assessment import assess_split
        from yomind.reconstruction import latents, metrics, reconstructor, report
        from yomind.trained_models.loading import load_trained_model
    except ModuleNotFoundError as error:
        raise OSError(f'{error}. Run `pip install ".[reconstruct]"` in a clone of Yo\'Mind.') from error

    pipeline_name, vae_name = str(diffusion_model), str(vae) if vae else None
    settings = Settings(
        pipeline_name, vae_name, latents_only, size, output_size, steps, strength, guidance, samples, seed
    )
    dataset = PreparedDataset(data)
    check_output(out, report.RECONSTRUCTION_OUTPUT, overwrite)
    if not dataset.has_images:
        raise ValueError(f"{dataset.name} has no images to fit latents to. Prepare it with images.")
    for parameter, value, minimum in (("max_images", max_images, 2), ("max_train_images", max_train_images, 3)):
        if value is not None and value < minimum:
            raise ValueError(f"{parameter} is {value}; it must be {minimum} or more.")
    trained = load_trained_model(model)
    tests = {test.subject: test for test in trained.load_test_trials(dataset, subjects)}
    dataset, references = trained.select_tasks(dataset), resolve_text_file(references)
    stimuli = {subject: test.index_stimuli()[0][:max_images] for subject, test in tests.items()}
    if too_small := [subject for subject, names in stimuli.items() if len(names) < 2]:
        raise ValueError(f"{too_small[0]!r} has 1 test stimulus, but a shuffled control needs 2. Change subjects.")
    selected_regions = {subject: latents.select_regions(subject, dataset.voxels(subject), regions) for subject in tests}
    texts, skipped = _load_references(dataset, stimuli, references, metrics.TEXT_CANDIDATE_COUNT)
    scoring_clip = metrics.load_scoring_clip(clip, trained, skipped)
    scorer = metrics.ImageScorer(dataset, settings, scoring_clip, None if fid is False else metrics.load_fid(fid))
    if fid is False:
        skipped["fid"] = "it needs Inception's weights; set fid to download them, or to their file"
    for metric, reason in skipped.items():
        logger.info("Skipping %s: %s.", metric, reason)

    with open_output(out, report.RECONSTRUCTION_OUTPUT, overwrite) as output:
        image_reconstructor = reconstructor.ImageReconstructor(dataset, trained, settings, output)
        images = {
            subject: image_reconstructor.reconstruct_subject(
                test, selected_regions[subject], max_images, max_train_images
            )
            for subject, test in tests.items()
        }
        captions = {name: [text or name] for item in images.values() for name, text in zip(item.stimuli, item.captions)}
        reference_texts = {name: group for subject in texts for name, group in zip(stimuli[subject], texts[subject])}
        units, not_evidence = assess_split(dataset, list(tests), captions, reference_texts)
        logger.info("Scoring the images.")
        scores = {
            subject: scorer.score_subject(names, [units[name] for name in names], texts.get(subject), paths)
            for subject, (names, _, paths, _) in images.items()
        }
        row_subjects, row_stimuli = zip(*((subject, name) for subject, names in stimuli.items() for name in names))
        resampler = Resampler(row_subjects, row_stimuli, seed=seed, units=units)
        results = {
            "model": get_display_name(trained.name),
            "dataset": get_display_name(dataset.name),
            "simulated": dataset.simulated,
            "origin": dataset.origin,
            "settings": asdict(settings),
            "clip": scoring_clip and scoring_clip.name,
            "subjects": {subject: item.ridge_summary for subject, item in images.items()},
            "stages": {
                stage: report.summarize_stage(resampler, {subject: scores[subject][stage] for subject in tests})
                for stage in scores[row_subjects[0]]
            },
            "not_evidence": not_evidence,
            "skipped": skipped,
        }
        report.write_results(output, dataset, images, scores, results)
    logger.info("Wrote %s.", Path(out) / "report.html")
    return results


def _load_references(
    data: PreparedDataset, stimuli: dict[str, list[str]], file: str | Path | None, min_count: int
) -> tuple[dict[str, list[list[str]]], dict[str, str]]:
    """Return each subject's reference texts; or, if any subject cannot have the 10-way score, its `skipped` entry."""
    if file is None and not all(all(data.captions(names)) for names in stimuli.values()):
        return {}, {"clip_text_10way": "some test stimuli have no captions; pass references"}
    texts = {subject: get_stimulus_texts(data, names, file, "references") for subject, names in stimuli.items()}
    if (count := min(map(len, stimuli.values()))) < min_count:
        return {}, {"clip_text_10way": f"it needs {min_count} test stimuli per subject, and got {count}"}
    return texts, {}
