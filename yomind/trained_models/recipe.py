"""The settings of a training that belong to neither the model's config nor `TrainingArguments`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from pydantic import Field

from yomind.core.pretrained_names import OPENAI_CLIP

TEXT_KEYS = ("descriptions", "targets")  # the fields that are paths of text files
type SettingValue = float | str | Path | Sequence[SettingValue] | Mapping[str, SettingValue] | None


@dataclass
class Recipe:
    """The pretrained models, data and sampling of a training. Each field is a setting of `train`.

    Attributes:
        language_model: The frozen GPT-2, as a Hub id or a directory.
        clip: The open_clip ViT that encodes the semantic sets, as `hf-hub:NAME` or `local-dir:DIRECTORY`.
        prompt: The words before each caption.
        modalities: What the semantic sets hold: image, text or both. A dataset with no images gives text alone.
        descriptions: A file of text for the semantic sets, instead of the training captions.
        targets: A file of captions to train on, instead of the dataset's.
        subjects: Train on these subjects only.
        task: The task to train on, if the dataset has several. By default, the one with the most training trials.
        regions: Use these regions only. The model still takes all of a subject's voxels as input.
        split_first: Regions that get a second voxel patch before the largest region does.
        max_trials: Use only this many training trials of each subject, the earliest.
        remove_drift: Estimate and subtract the drift of each session and run.
        mixing: How training trials are mixed: `none`; `repeats` averages a random number of a stimulus's repeats;
            `category` draws convex mixtures of a category's trials.
        trials_per_caption: Trials per example that train the caption bank. Only one passes through GPT-2.
        min_steps: The minimum step count, for small datasets. Setting `num_train_epochs` or `max_steps` overrides it.
    """

    language_model: str = "openai-community/gpt2"
    clip: str = OPENAI_CLIP
    prompt: str = ""
    modalities: list[str] = field(default_factory=lambda: ["image", "text"])
    descriptions: str | None = None
    targets: str | None = None
    subjects: list[str] = field(default_factory=list)
    task: Annotated[str | None, Field(exclude_if=lambda task: task is None)] = None
    regions: list[str] = field(default_factory=list)
    split_first: list[str] = field(default_factory=list)
    max_trials: int | None = None
    remove_drift: bool = True
    mixing: str = "none"
    trials_per_caption: int = 1
    min_steps: int = 1

    def __post_init__(self) -> None:
        if not self.modalities or set(self.modalities) - {"image", "text"}:
            raise ValueError(f"modalities is {self.modalities}; choose image, text or both.")
        if self.mixing not in ("none", "repeats", "category"):
            raise ValueError(f"mixing is {self.mixing!r}; choose none, repeats or category.")
        for key in ("max_trials", "trials_per_caption", "min_steps"):
            if (value := getattr(self, key)) is not None and value < 1:
                raise ValueError(f"{key} is {value}; it must be 1 or more.")
