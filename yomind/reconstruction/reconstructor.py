"""The images of one subject. Each expensive step is stored under its inputs, so that an interrupted call resumes."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from tqdm.auto import tqdm

from dataset_scripts.hub import fingerprint_model
from dataset_scripts.image_decoding import decode_image
from dataset_scripts.outputs import Output, hash_json
from dataset_scripts.store import PreparedDataset
from yomind.core.trials import CorrectedTrials, StimulusAverages, load_corrected_trials
from yomind.reconstruction.diffusion import StableDiffusion
from yomind.reconstruction.latents import predict_latents
from yomind.reconstruction.settings import Settings
from yomind.trained_models.captioning import decode_captions
from yomind.trained_models.loading import TrainedModel

ENCODE_BATCH_SIZE, IMAGES_PER_STEP = 4, 64


class SubjectImages(NamedTuple):
    stimuli: list[str]
    captions: Sequence[str | None]  # None with `latents_only`
    paths: dict[str, list[list[Path]]]  # by stage, then by stimulus: one for "latents", one per sample for "diffusion"
    ridge_summary: dict[str, list[str] | float]


class ImageReconstructor:
    def __init__(self, data: PreparedDataset, trained: TrainedModel, settings: Settings, output: Output) -> None:
        self.data, self.trained, self.settings, self.output = data, trained, settings, output
        self.diffusion = StableDiffusion(settings)
        config_file = "unet/config.json" if settings.vae else "vae/config.json"
        uses_pipeline = not (settings.latents_only and settings.vae)
        fingerprint = fingerprint_model(settings.diffusion_model, config_file) if uses_pipeline else None
        self._autoencoder_key = [fingerprint_model(settings.vae) if settings.vae else fingerprint, settings.size]
        self._diffusion_key = asdict(settings) | {"diffusion_model": fingerprint, "vae": None}

    def reconstruct_subject(
        self, test: CorrectedTrials, regions: list[str], max_images: int | None, max_train_images: int | None
    ) -> SubjectImages:
        """Predict latents from the voxels of `regions`, decode them, and diffuse with the decoded captions."""
        subject = test.subject
        voxel_mask = torch.tensor([region in regions for region in self.data.voxels(subject).regions])
        train = load_corrected_trials(self.data, subject, "train", self.trained.processor).average_repeats()
        train = StimulusAverages(train.stimuli[:max_train_images], train.fmri[:max_train_images, voxel_mask])
        stimuli, fmri = test.average_repeats()
        stimuli, fmri = stimuli[:max_images], fmri[:max_images]
        prediction = predict_latents(train, fmri[:, voxel_mask], self.encode_stimuli)
        captions = (
            [None] * len(stimuli)
            if self.settings.latents_only
            else [caption.text for caption in decode_captions(self.trained, subject, fmri)]
        )
        steps = tqdm(
            zip(stimuli, prediction.latents, captions), f"Reconstructing {subject}", len(stimuli), unit="image"
        )
        paths = [self._reconstruct_stimulus(subject, *step) for step in steps]
        ridge_summary: dict[str, list[str] | float] = {
            "regions": regions,
            "voxels": int(voxel_mask.sum()),
            "train_images": len(train.stimuli),
            "test_images": len(stimuli),
            "penalty": prediction.penalty,
            "explained_variance": prediction.explained_variance,
        }
        return SubjectImages(
            stimuli, captions, {stage: [row[stage] for row in paths] for stage in paths[0]}, ridge_summary
        )

    def encode_stimuli(self, stimuli: Sequence[str]) -> torch.Tensor:
        """Return (stimuli, latent_size). Subjects who saw the same images share the stored steps."""
        latents = dict.fromkeys(stimuli, torch.empty(0))
        in_file_order = [stimulus for stimulus in self.data.stimuli if stimulus in latents]  # reads each shard once
        for batch in batched(tqdm(in_file_order, "Encoding training images", unit="image"), IMAGES_PER_STEP):
            inputs = [self._autoencoder_key, self.data.get_image_hashes(batch)]
            [path] = self._run_file_step(inputs, [".npy"], partial(self._save_latents, batch))
            latents.update(zip(batch, torch.from_numpy(np.load(path))))
        return torch.stack([latents[stimulus] for stimulus in stimuli])

    def _save_latents(self, stimuli: Sequence[str], paths: list[Path]) -> None:
        images = dict(self.data.images(stimuli))
        batches = batched((decode_image(images[stimulus]) for stimulus in stimuli), ENCODE_BATCH_SIZE)
        np.save(paths[0], torch.cat([self.diffusion.encode_images(batch) for batch in batches]).numpy())

    def _reconstruct_stimulus(
        self, subject: str, stimulus: str, latent: torch.Tensor, caption: str | None
    ) -> dict[str, list[Path]]:
        inputs = [subject, stimulus, self._autoencoder_key, hashlib.sha256(latent.numpy().tobytes()).hexdigest()]
        [path] = self._run_file_step(
            inputs, [".png"], lambda paths: self.diffusion.decode_latent(latent).save(paths[0])
        )
        if caption is None:
            return {"latents": [path]}

        def save_samples(sample_paths: list[Path]) -> None:
            samples = self.diffusion.sample_images(decode_image(path.read_bytes()), caption, stimulus)
            for sample, sample_path in zip(samples, sample_paths):
                sample.save(sample_path)

        suffixes = [f"-{index}.png" for index in range(self.settings.samples)]
        sample_paths = self._run_file_step([inputs, caption, self._diffusion_key], suffixes, save_samples)
        return {"latents": [path], "diffusion": sample_paths}

    def _run_file_step(self, inputs: object, suffixes: list[str], write: Callable[[list[Path]], None]) -> list[Path]:
        """Return one path per suffix. `write` creates those files, unless a stored step has the same JSON `inputs`."""
        paths = [self.output.working_directory / f"{hash_json(inputs)}{suffix}" for suffix in suffixes]
        if not self.output.load_step(inputs):
            write(paths)
            self.output.save_step(inputs, True, paths)
        return paths
