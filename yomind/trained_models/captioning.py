"""`caption`: captions and confidences for a betas file, and for trials in memory."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from tqdm.auto import tqdm

if TYPE_CHECKING:
    from torch import Tensor

    from dataset_scripts.betas import BetasObject
    from dataset_scripts.tables import TableObject
    from dataset_scripts.volumes import MaskObject
    from yomind.trained_models.loading import TrainedModel


class Caption(NamedTuple):
    text: str
    confidence: float  # from 0 to 1


def caption(
    model: str | Path,
    betas: "str | Path | BetasObject",
    subject: str | None = None,
    *,
    trials: "str | Path | TableObject | None" = None,
    mask: "str | Path | MaskObject | None" = None,
    allow_pickle: bool = False,
    check_input: bool = True,
) -> list[Caption]:
    """Caption every trial of a betas file. In Python, arrays, tensors, images and DataFrames work in place of files.

    Args:
        model: A model directory or Hub id.
        betas: A `.npy`, NIfTI or GLMsingle file. Volumes are read at the voxels that the model was trained on.
        subject: The subject's name. A one-subject model needs none.
        trials: A table with each trial's `session`, `run` or both. Without it, the file counts as one new session.
        mask: A mask for volumes, if the model was trained without one.
        allow_pickle: Read GLMsingle's pickled `.npy` files, which can run code.
        check_input: Refuse values that do not match training in units, voxel order or subject.
    """
    from yomind.trained_models.betas_input import load_betas_trials
    from yomind.trained_models.loading import load_trained_model

    trained = load_trained_model(model)
    corrected = load_betas_trials(trained, betas, subject, trials, mask, allow_pickle, check_input)
    captions = []
    with tqdm(total=len(corrected.trials), desc=f"Captioning {corrected.subject}", unit="trial") as progress:
        for _, fmri in corrected.iterate_blocks():
            captions += decode_captions(trained, corrected.subject, fmri, progress)
    return captions


def decode_captions(
    trained: "TrainedModel", subject: str, fmri: "Tensor", progress: tqdm | None = None
) -> list[Caption]:
    """Caption `fmri`, (trials, voxels), which is already checked and drift-corrected, with the default decoding."""
    from modeling_yomind.generation import BATCH_TRIALS

    captions: list[Caption] = []
    for batch in fmri.split(BATCH_TRIALS):
        output = trained.model.generate(fmri=batch, subject=subject, check_input=False, return_dict_in_generate=True)
        assert isinstance(output, Mapping)
        texts = trained.processor.batch_decode(output["sequences"], skip_special_tokens=True)
        captions += map(Caption, texts, output["confidence"].tolist())
        if progress is not None:
            progress.update(len(batch))
    return captions
