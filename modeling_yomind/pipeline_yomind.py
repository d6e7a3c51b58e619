"""`pipeline("fmri-to-text", model=..., trust_remote_code=True)`: arrays or files in, captions with confidence out."""

import os
from pathlib import Path

import numpy as np
from transformers import GenerationConfig, Pipeline

from .generation import CaptionOutput, Options
from .private_hub import HubOption, PrivateHubMixin
from .rows import Names, Rows

TASK = "fmri-to-text"
PROCESSOR_OPTIONS = ("subject", "session", "run", "check_input")

type FilePath = str | os.PathLike
type Results = list[dict[str, str | float]]  # a caption and a confidence per trial
type Option = Names | float | GenerationConfig


class FmriToTextPipeline(PrivateHubMixin, Pipeline):
    """Takes a (trials, voxels) array, a list of rows, a `.npy` file or a NIfTI file, as one scan session by default.

    In a list of files, each is a session, unless every file holds a single trial: then together they are one.
    Returns a `{"caption", "confidence"}` per trial. `subject`, `session`, `run` and `check_input` go to the
    processor, and any other argument to `generate`.
    """

    _load_processor = True
    _load_image_processor = _load_feature_extractor = _load_tokenizer = False

    def __call__(self, inputs: Rows | FilePath | list[FilePath], **kwargs: Option) -> Results | list[Results]:
        process = super().__call__
        if not isinstance(inputs, list):
            return process(inputs, **kwargs)
        paths = [item for item in inputs if isinstance(item, str | os.PathLike)]
        if not inputs or len(paths) < len(inputs):
            # transformers processes the items of a list separately, but the trials of a session must stay together.
            return process({"rows": inputs}, **kwargs)
        files = [self._read_file(path, (self._preprocess_params | kwargs).get("subject")) for path in paths]
        if all(len(fmri) == 1 for fmri in files):
            return [[result] for result in process(np.concatenate(files), **kwargs)]
        return [process(fmri, **kwargs) for fmri in files]

    def save_pretrained(
        self, save_directory: str | Path, *, push_to_hub: bool = False, **kwargs: HubOption
    ) -> list[str]:
        """As in transformers, and with the processor."""
        self.processor.save_pretrained(save_directory)
        return super().save_pretrained(save_directory, push_to_hub=push_to_hub, **kwargs)

    def _sanitize_parameters(self, **kwargs: Option) -> tuple[Options, Options, Options]:
        return {key: kwargs.pop(key) for key in PROCESSOR_OPTIONS if key in kwargs}, kwargs, {}

    def preprocess(self, inputs: Rows | FilePath | dict[str, Rows], **options: Option) -> Options:
        if isinstance(inputs, dict):
            inputs = inputs["rows"]
        elif isinstance(inputs, str | os.PathLike):
            inputs = self._read_file(inputs, options.get("subject"))
        return self.processor(inputs, **options)

    def _forward(self, model_inputs: Options, **options: Option) -> CaptionOutput:
        return self.model.generate(**model_inputs, **options, return_dict_in_generate=True)

    def postprocess(self, model_outputs: CaptionOutput) -> Results:
        captions = self.processor.batch_decode(model_outputs["sequences"], skip_special_tokens=True)
        confidences = model_outputs["confidence"].tolist()
        return [{"caption": caption, "confidence": value} for caption, value in zip(captions, confidences)]

    def _read_file(self, path: FilePath, subject: Option) -> np.ndarray:
        """Read a `.npy` file, or the subject's voxels from each volume of a NIfTI file: (trials, voxels)."""
        if os.fspath(path).lower().endswith(".npy"):
            return np.atleast_2d(np.load(path))
        try:
            import nibabel
        except ImportError as error:
            raise ImportError("Reading NIfTI files needs nibabel: pip install nibabel") from error
        record = self.model.config.get_subject(subject)
        name, grid, affine = record["name"], record["grid"], record["affine"]
        if not grid:
            raise ValueError(f"Subject {name!r} was trained without a mask, so pass a (trials, voxels) array.")
        image = nibabel.load(os.fspath(path), keep_file_open=True)
        if list(image.shape[:3]) != grid or not (affine is None or np.allclose(image.affine, affine, atol=1e-2)):
            raise ValueError(
                f"{path} has grid {image.shape[:3]} and affine {image.affine.round(2).tolist()}, but subject "
                f"{name!r} was trained on {tuple(grid)} and {affine}. Resample it to the training mask's grid."
            )
        voxels = tuple(self.model.get_subject_input(name).coordinates.cpu().numpy().T)
        if len(image.shape) == 3:
            return np.asarray(image.dataobj)[voxels][None]
        return np.stack([image.dataobj[..., trial][voxels] for trial in range(image.shape[3])])
